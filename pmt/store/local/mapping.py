"""Nameless working files, and dense tables that are mapped from them.

No mapped file stays open, or a thousand tables would exhaust the process's descriptors. Python's
`mmap` keeps one for each mapping, so this calls the C library.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from ctypes import c_char_p, c_int, c_long, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from pmt.errors import Error
from pmt.store.local.memory import Memory, as_bytes, whole_pages

_PAGES_PER_REQUEST = 32  # Linux cuts a longer read-ahead down to the device's window

libc = ctypes.CDLL(None, use_errno=True)


def _function(name: str, result: Any, *arguments: Any) -> Any:
    def check(value: int, *_: object) -> int:
        if value == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return value

    function = getattr(libc, name)
    function.restype, function.argtypes, function.errcheck = result, arguments, check
    return function


_mmap = _function("mmap", c_long, c_void_p, c_size_t, c_int, c_int, c_int, c_long)
_munmap = _function("munmap", c_int, c_void_p, c_size_t)
_madvise = _function("madvise", c_int, c_void_p, c_size_t, c_int)
_mincore = _function("mincore", c_int, c_void_p, c_size_t, c_char_p)


class Mapped(Memory):
    """A file, which the system caches. A forked child may read it until the parent changes it."""

    on_disk = True

    def __init__(self, folder: Path, size: int) -> None:
        size, self._owner = whole_pages(size), os.getpid()
        with working_file(folder) as file:
            _take_space(folder, file, size)
            access = mmap.PROT_READ | mmap.PROT_WRITE
            self._address = _mmap(None, size, access, mmap.MAP_SHARED, file, 0)
        self._buffer = (ctypes.c_char * size).from_address(self._address)
        weakref.finalize(self._buffer, _munmap, self._address, size).atexit = False
        self.advise(mmap.MADV_RANDOM, 0, size)  # a fault reads one page, and not its neighbours too
        # The number of writes, as children see it and as it was when this process was forked.
        self._writes, self._known = memoryview(mmap.mmap(-1, 8)).cast("q"), 0

    def data(self) -> Tensor:
        return as_bytes(self._buffer)

    def first(self, size: int) -> Tensor:
        return as_bytes(self._buffer, size or -1)[:size]

    def grow(self, size: int) -> None:
        raise TypeError("a dense table does not grow")

    def advise(self, advice: int, start: int, size: int) -> None:
        _madvise(self._address + start, size, advice)

    def before_write(self) -> None:
        if os.getpid() != self._owner:
            raise forked_write()
        self._writes[0] = self._known = self._known + 1

    def after_read(self) -> None:
        if self._writes[0] != self._known and os.getpid() != self._owner:
            raise forked_read()

    def is_cold(self, slots: Tensor, stride: int) -> bool:
        return not all(self._is_resident(slot * stride) for slot in slots.tolist())

    def _is_resident(self, position: int) -> bool:
        answer = ctypes.create_string_buffer(1)
        _mincore(self._address + position // mmap.PAGESIZE * mmap.PAGESIZE, 1, answer)
        return bool(answer.raw[0] & 1)

    def read_ahead(self, slots: Tensor, stride: int) -> None:
        spans = np.append(np.arange(0, stride, mmap.PAGESIZE), stride - 1)
        pages = np.unique((slots.numpy()[:, None] * stride + spans) // mmap.PAGESIZE)
        opens = (np.diff(pages, prepend=-2) != 1) | (pages % _PAGES_PER_REQUEST == 0)
        lengths = np.diff(np.flatnonzero(opens), append=len(pages))
        for page, length in zip(pages[opens].tolist(), lengths.tolist(), strict=True):
            self.advise(mmap.MADV_WILLNEED, page * mmap.PAGESIZE, length * mmap.PAGESIZE)


def forked_write() -> Error:
    return Error(
        "a forked process cannot change a table on Disk, whose files it shares with its "
        "parent; clone the table, or make it in this process"
    )


def forked_read() -> Error:
    return Error(
        "this process was forked with a table on Disk, which its parent has changed since; "
        "look rows up in the parent, or fork again"
    )


def no_space(folder: Path, size: int, cause: object) -> Error:
    return Error(f"no space for {size:,} more bytes of rows in {folder}: {cause}")


def check_space(folder: Path, size: int) -> None:
    if size > (free := shutil.disk_usage(folder).free):
        raise no_space(folder, size, f"only {free:,} bytes are free")


@contextlib.contextmanager
def working_file(folder: Path) -> Iterator[int]:
    """The descriptor of an empty file that has no name."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = tempfile.TemporaryFile(dir=folder, prefix="pmt-")  # noqa: SIM115
    except OSError as error:
        raise Error(f"cannot make a working file in {folder}: {error.strerror}") from error
    with file:
        yield file.fileno()


def _take_space(folder: Path, descriptor: int, size: int) -> None:
    """Take the blocks now. A mapped write that found the disk full would be a SIGBUS."""
    check_space(folder, size)
    try:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(descriptor, 0, size)
        else:
            for start in range(0, size, 1 << 20):
                os.pwrite(descriptor, bytes(min(1 << 20, size - start)), start)
    except OSError as error:
        raise no_space(folder, size, error.strerror) from None
