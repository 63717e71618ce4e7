"""Rows in mapped files."""

import mmap
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from pmt.errors import Error
from pmt.store.local.mapping import Mapping
from pmt.store.local.memory import Memory, as_bytes, whole_pages
from pmt.store.local.store import LocalStore

_PAGES_PER_REQUEST = 32  # Linux cuts a longer read-ahead down to the device's window


class Disk(LocalStore):
    """Keeps rows and optimizer state in working files under `path`, cached by the system.

    The files have no names, so they cannot clash with others, and the system removes them when the
    program ends, however it ends. Use `pmt.save` to keep a model.

    Args:
        path: A local folder, which is made if it is missing.
        lazy: Whether a row takes space only once it is written, as for `pmt.Host`.

    Raises:
        pmt.Error: If `path` is a URL. Making or growing a table raises it if the disk is full.

    Example:
        >>> items = pmt.Embedding(1000, 8, storage=pmt.Disk("rows"))
    """

    on_disk = True

    def __init__(self, path: str | os.PathLike[str], lazy: bool = False) -> None:
        if re.match(r"[a-zA-Z][\w+.-]+:/", os.fspath(path)):
            raise Error("pmt.Disk takes a local folder, not a URL; pmt.save can write to one")
        self.path, self.lazy = Path(path).absolute(), lazy

    def __repr__(self) -> str:
        return f"Disk({str(self.path)!r}{', lazy=True' if self.lazy else ''})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self.path), self.lazy)

    def _allocate(self, size: int) -> Memory:
        return _File(self.path, size)


class _File(Memory):
    """A forked child maps the same files. It may read them until the parent changes them."""

    on_disk = True

    def __init__(self, folder: Path, size: int) -> None:
        self._folder, self._owner = folder, os.getpid()
        self._mapping = Mapping(folder, whole_pages(size))
        # The number of writes, as children see it and as it was when this process was forked.
        self._writes, self._known = memoryview(mmap.mmap(-1, 8)).cast("q"), 0

    def data(self) -> Tensor:
        return as_bytes(self._mapping.buffer)

    def first(self, size: int) -> Tensor:
        return as_bytes(self._mapping.buffer, size or -1)[:size]

    def grow(self, size: int) -> None:
        self._mapping = Mapping(self._folder, whole_pages(size), self._mapping)

    def before_write(self) -> None:
        if os.getpid() != self._owner:
            raise Error(
                "a forked process cannot change a table on Disk, whose files it shares with its "
                "parent; clone the table, or make it in this process"
            )
        self._writes[0] = self._known = self._known + 1

    def after_read(self) -> None:
        if self._writes[0] != self._known and os.getpid() != self._owner:
            raise Error(
                "this process was forked with a table on Disk, which its parent has changed since; "
                "look rows up in the parent, or fork again"
            )

    def is_cold(self, slots: Tensor, stride: int) -> bool:
        held = (slot for slot in slots.tolist() if slot >= 0)
        return not all(self._mapping.is_resident(slot * stride) for slot in held)

    def read_ahead(self, slots: Tensor, stride: int) -> None:
        starts = slots.numpy()[slots.numpy() >= 0] * stride
        spans = np.append(np.arange(0, stride, mmap.PAGESIZE), stride - 1)
        pages = np.unique((starts[:, None] + spans) // mmap.PAGESIZE)
        opens = (np.diff(pages, prepend=-2) != 1) | (pages % _PAGES_PER_REQUEST == 0)
        lengths = np.diff(np.flatnonzero(opens), append=len(pages))
        for page, length in zip(pages[opens].tolist(), lengths.tolist(), strict=True):
            self._mapping.advise(mmap.MADV_WILLNEED, page * mmap.PAGESIZE, length * mmap.PAGESIZE)
