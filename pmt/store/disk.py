"""Rows in mapped files."""

from __future__ import annotations

import ctypes
import mmap
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from pmt.errors import Error
from pmt.store.local.memory import Mapped, Memory
from pmt.store.local.store import LocalStore

_mincore = ctypes.CDLL(None).mincore
_mincore.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p]

_PAGES_PER_REQUEST = 32  # Linux cuts a longer read-ahead down to the device's window


class Disk(LocalStore):
    """Keeps rows and optimizer state in working files under `path`, cached by the system.

    The files have no names, so they cannot clash with others, and the system removes them when the
    program ends, however it ends. Use `pmt.save` to keep a model.
    """

    on_disk = True

    def __init__(self, path: str | os.PathLike[str], lazy: bool = False) -> None:
        self.path, self.lazy = Path(path).absolute(), lazy

    def __repr__(self) -> str:
        return f"Disk({str(self.path)!r}{', lazy=True' if self.lazy else ''})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self.path), self.lazy)

    def _allocate(self, size: int) -> Memory:
        return _File(self.path, size)


class _File(Mapped):
    on_disk = True

    def __init__(self, folder: Path, size: int) -> None:
        self._folder = folder
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder, prefix="pmt-")  # noqa: SIM115
        except OSError as error:
            raise Error(f"cannot make a working file in {folder}: {error.strerror}") from error
        super().__init__(size)

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def _map(self, size: int) -> mmap.mmap:
        self._reserve(size)
        mapping = mmap.mmap(self._file.fileno(), size)
        mapping.madvise(mmap.MADV_RANDOM)  # a fault reads one page, and not its neighbours too
        return mapping

    def _resize(self, size: int) -> None:
        self._mapping = self._map(size)

    def _reserve(self, size: int) -> None:
        """Take the blocks now. A mapped write that found the disk full would be a SIGBUS."""
        descriptor = self._file.fileno()
        held = os.fstat(descriptor).st_size
        free = shutil.disk_usage(self._folder).free
        cause = f"only {free:,} bytes are free"
        if size - held <= free:
            try:
                if hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(descriptor, held, size - held)
                else:
                    for start in range(held, size, 1 << 20):
                        os.pwrite(descriptor, bytes(min(1 << 20, size - start)), start)
                return
            except OSError as error:
                os.ftruncate(descriptor, held)
                cause = str(error.strerror)
        raise Error(f"no space for {size - held:,} more bytes of rows in {self._folder}: {cause}")

    def is_cold(self, slots: Tensor, stride: int) -> bool:
        resident = ctypes.create_string_buffer(1)
        base = self.data.data_ptr()
        for slot in slots.tolist():
            if slot >= 0:
                _mincore(base + slot * stride // mmap.PAGESIZE * mmap.PAGESIZE, 1, resident)
                if not resident.raw[0] & 1:
                    return True
        return False

    def read_ahead(self, slots: Tensor, stride: int) -> None:
        starts = slots.numpy()[slots.numpy() >= 0] * stride
        spans = np.append(np.arange(0, stride, mmap.PAGESIZE), stride - 1)
        pages = np.unique((starts[:, None] + spans) // mmap.PAGESIZE)
        opens = (np.diff(pages, prepend=-2) != 1) | (pages % _PAGES_PER_REQUEST == 0)
        lengths = np.diff(np.flatnonzero(opens), append=len(pages))
        for page, length in zip(pages[opens].tolist(), lengths.tolist(), strict=True):
            self._mapping.madvise(mmap.MADV_WILLNEED, page * mmap.PAGESIZE, length * mmap.PAGESIZE)
