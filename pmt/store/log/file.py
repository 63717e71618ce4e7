"""The nameless file that all of a process's logs in one folder share, a segment at a time.

Where it can, it bypasses the system's cache, which would hold a page for each small record.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import itertools
import mmap
import os
import weakref
from collections.abc import Iterable, Iterator
from ctypes import c_int, c_long
from pathlib import Path

import numpy as np

from pmt.errors import Error
from pmt.store.local.mapping import libc, no_space, working_file
from pmt_kernels import reading

SEGMENT = 1 << 20  # bytes
PAGE = 4096  # every write covers whole pages, and no page is written twice in a segment's life

_SECTOR = 512
_SPAN = 32 << 10  # the most bytes that one request reads, unless a record is larger
_PUNCH_HOLE = 3  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE

_files = weakref.WeakValueDictionary[Path, "File"]()


class File:
    """Any thread may take, free and read segments. Only one writes a given segment."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.owner = folder, os.getpid()
        with working_file(folder) as descriptor:
            self._descriptor = os.dup(descriptor)
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._free: list[int] = []
        self._unused = itertools.count()
        self._direct, self._sector = False, 0  # they are chosen at the first write

    @classmethod
    def of(cls, folder: Path) -> File:
        return _files.get(folder) or _files.setdefault(folder, cls(folder))

    def take(self) -> int:
        """The offset of a segment that nobody uses."""
        try:
            return self._free.pop()
        except IndexError:
            return next(self._unused) * SEGMENT

    def free(self, offset: int) -> None:
        self._free.append(offset)

    def discard(self, offsets: Iterable[int]) -> None:
        """Free segments, and give their space back to the file system if it can take it."""
        ordered = np.array(sorted(offsets), np.int64)
        for run in np.split(ordered, np.flatnonzero(np.diff(ordered) != SEGMENT) + 1):
            if len(run) and hasattr(libc, "fallocate"):
                extent = c_long(run[0]), c_long(len(run) * SEGMENT)
                libc.fallocate(c_int(self._descriptor), c_int(_PUNCH_HOLE), *extent)
        self._free += ordered[::-1].tolist()

    def write(self, offset: int, data: np.ndarray) -> None:
        """Write bytes, and zeros around them to the ends of their pages."""
        lead = offset % PAGE
        pages = _aligned(whole_pages(lead + data.size))
        pages[:lead], pages[lead + data.size :] = 0, 0
        pages[lead : lead + data.size] = data.reshape(-1)
        try:
            done = 0
            while done < len(pages):
                done += os.pwrite(self._descriptor, pages[done:].data, offset - lead + done)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise no_space(self.folder, len(pages), error.strerror) from error
            raise Error(f"cannot write rows in {self.folder}: {error.strerror}") from error
        if not self._sector:
            self._bypass_cache(offset - lead)

    def _bypass_cache(self, written: int) -> None:
        """Direct reads pay only if many can be in flight. A trial finds the sector's size."""
        flags = fcntl.fcntl(self._descriptor, fcntl.F_GETFL)
        with _reader() as reader:
            for size in (_SECTOR, PAGE) if reader.context else ():
                with contextlib.suppress(OSError):
                    fcntl.fcntl(self._descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
                    os.preadv(self._descriptor, [_aligned(size).data], written + size % PAGE)
                    self._direct, self._sector = True, size
                    return
        fcntl.fcntl(self._descriptor, fcntl.F_SETFL, flags)
        self._sector = PAGE

    def read(self, offsets: np.ndarray, size: int) -> np.ndarray:
        """The records at ascending offsets, as [n, size] bytes. One that fails is all zeros."""
        out, longest = (
            np.zeros((len(offsets), size), np.uint8),
            max(_SPAN, whole_pages(size) + PAGE),
        )
        spans = reading.plan_spans(offsets, size, self._sector or PAGE, longest)
        with _reader() as reader:
            context = reader.context if self._direct else 0
            reading.read_spans(
                self._descriptor, context, spans, offsets, out, reader.buffers, longest
            )
        return out

    def failure_at(self, offset: int) -> Error:
        """The error for a record that did not arrive as it was written."""
        cause = "the disk gave other bytes than it was given"
        try:
            os.preadv(self._descriptor, [_aligned(2 * PAGE).data], offset - offset % PAGE)
        except OSError as error:
            cause = str(error.strerror)
        return Error(f"cannot read rows in {self.folder}: {cause}")


class _Reader:
    """What one thread needs to keep reads in flight. It is kept, since freeing it takes 30 ms."""

    def __init__(self) -> None:
        # Shared pages, so that a fork cannot take them from under a read that is in flight.
        self.buffers = np.frombuffer(mmap.mmap(-1, reading.DEPTH * _SPAN), np.uint8)
        context = c_long(0)
        libc.syscall(c_long(reading.IO_SETUP), c_long(reading.DEPTH), ctypes.byref(context))
        self.context = context.value  # 0 if the system has refused


_idle: list[_Reader] = []


@contextlib.contextmanager
def _reader() -> Iterator[_Reader]:
    try:
        reader = _idle.pop()
    except IndexError:
        reader = _Reader()
    try:
        yield reader
    finally:
        _idle.append(reader)


def whole_pages(size: int) -> int:
    return -(-size // PAGE) * PAGE


def _aligned(size: int) -> np.ndarray:
    memory = np.empty(size + PAGE, np.uint8)
    return memory[-memory.ctypes.data % PAGE :][:size]


def _after_fork() -> None:
    _idle.clear()
    _files.clear()


os.register_at_fork(after_in_child=_after_fork)
