"""Nameless files, mapped side by side as one range of memory.

No file stays open, or a thousand tables would exhaust the process's descriptors. Python's `mmap`
keeps one for each mapping, so this calls the C library.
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

from pmt.errors import Error

_libc = ctypes.CDLL(None, use_errno=True)
_MAP_FIXED, _MREMAP_MAYMOVE, _MREMAP_FIXED, _PROT_NONE = 0x10, 1, 2, 0


def _function(name: str, result: Any, *arguments: Any) -> Any:
    def check(value: int, *_: object) -> int:
        if value == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return value

    if function := getattr(_libc, name, None):
        function.restype, function.argtypes, function.errcheck = result, arguments, check
    return function


_mmap = _function("mmap", c_long, c_void_p, c_size_t, c_int, c_int, c_int, c_long)
_mremap = _function("mremap", c_long, c_void_p, c_size_t, c_size_t, c_int, c_void_p)
_munmap = _function("munmap", c_int, c_void_p, c_size_t)
_madvise = _function("madvise", c_int, c_void_p, c_size_t, c_int)
_mincore = _function("mincore", c_int, c_void_p, c_size_t, c_char_p)

# Each file is a mapping, of which a process may have only so many. Up to here, growing copies.
_MAX_COPIED = 16 << 20


class Mapping:
    """`size` bytes at `address`, which start with those of an earlier mapping and then are zeros.

    They stay mapped for as long as `buffer` lives.
    """

    size: int

    def __init__(self, folder: Path, size: int, earlier: Mapping | None = None) -> None:
        kept = earlier._files if earlier and earlier.size > _MAX_COPIED and _mremap else []
        start = kept[-1].stop if kept else 0
        self._files: list[range] = [*kept, range(start, size)]
        with _new_file(folder, size - start) as file:
            self.address = _mmap(None, size, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1, 0)
            self.size, self.buffer = size, (ctypes.c_char * size).from_address(self.address)
            weakref.finalize(self.buffer, _munmap, self.address, size).atexit = False
            access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
            _mmap(self.address + start, size - start, access, flags, file, 0)
        for span in kept:  # with an old size of 0, this maps the same file once more
            assert earlier is not None
            old, new = earlier.address + span.start, self.address + span.start
            _mremap(old, 0, len(span), _MREMAP_MAYMOVE | _MREMAP_FIXED, new)
        self.advise(mmap.MADV_RANDOM, 0, size)  # a fault reads one page, and not its neighbours too
        if earlier is not None and not start:
            earlier.advise(mmap.MADV_WILLNEED, 0, earlier.size)
            ctypes.memmove(self.address, earlier.address, earlier.size)

    def advise(self, advice: int, start: int, size: int) -> None:
        _madvise(self.address + start, size, advice)

    def is_resident(self, position: int) -> bool:
        answer = ctypes.create_string_buffer(1)
        _mincore(self.address + position // mmap.PAGESIZE * mmap.PAGESIZE, 1, answer)
        return bool(answer.raw[0] & 1)


@contextlib.contextmanager
def _new_file(folder: Path, size: int) -> Iterator[int]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = tempfile.TemporaryFile(dir=folder, prefix="pmt-")  # noqa: SIM115
    except OSError as error:
        raise Error(f"cannot make a working file in {folder}: {error.strerror}") from error
    with file:
        _take_space(folder, file.fileno(), size)
        yield file.fileno()


def _take_space(folder: Path, descriptor: int, size: int) -> None:
    """Take the blocks now. A mapped write that found the disk full would be a SIGBUS."""
    free = shutil.disk_usage(folder).free
    cause = f"only {free:,} bytes are free"
    if size <= free:
        try:
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(descriptor, 0, size)
            else:
                for start in range(0, size, 1 << 20):
                    os.pwrite(descriptor, bytes(min(1 << 20, size - start)), start)
            return
        except OSError as error:
            cause = str(error.strerror)
    raise Error(f"no space for {size:,} more bytes of rows in {folder}: {cause}")
