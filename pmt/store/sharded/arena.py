"""Shared memory, from which one process allocates blocks that others on its node can map.

It is a sparse memfd, so the system frees it when the processes end, even if they are killed.
"""

import math
import mmap
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from pmt.internals import reshaped
from pmt.store.sharded.wire import Shared

AVAILABLE = hasattr(os, "memfd_create")

_FIRST_SIZE = 256 << 20
_MAX_IDLE = 256 << 20


class _Watch(weakref.ref[memoryview]):
    __slots__ = ("offset", "size")
    offset: int
    size: int


class Mirror:
    """A mapping of an arena's file, which notices when the last tensor on a block is freed."""

    def __init__(self, file: int) -> None:
        self.file = file
        self._mapping: mmap.mmap | None = None
        self._bytes = memoryview(b"")
        self._watches: dict[int, _Watch] = {}
        self._dropped: list[_Watch] = []
        weakref.finalize(self, os.close, file)

    def block(self, offset: int, size: int, dtype: torch.dtype = torch.uint8) -> Tensor:
        if offset + size > len(self._bytes):  # earlier blocks keep the smaller mapping alive
            self._mapping = mmap.mmap(self.file, 0)
            self._bytes = memoryview(self._mapping)
        view = self._bytes[offset : offset + size]
        # The callback is a C method, since a KeyboardInterrupt in a Python one would be ignored.
        watch = _Watch(view, self._dropped.append)
        watch.offset, watch.size = offset, size
        self._watches[id(watch)] = watch
        return torch.frombuffer(view, dtype=dtype)

    def dropped(self) -> Iterator[tuple[int, int]]:
        """The offset and size of each block that has been freed since the last call."""
        while self._dropped:
            watch = self._watches.pop(id(self._dropped.pop()))
            yield watch.offset, watch.size


class Arena(Mirror):
    """Hands out blocks, and takes each back when nothing refers to its tensor any more."""

    def __init__(self) -> None:
        super().__init__(os.memfd_create("pmt"))
        self._lock = threading.Lock()
        self._end = self._capacity = self._idle = 0
        # Free offsets by block size: those that still have their pages, and those that do not.
        self._warm: dict[int, list[int]] = defaultdict(list)
        self._cold: dict[int, list[int]] = defaultdict(list)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Shared:
        """Allocate an uninitialised tensor. The shape must have at least one element."""
        size = math.prod(shape) * dtype.itemsize
        with self._lock:
            offset = self._take(_rounded(size))
            flat = self.block(offset, size, dtype)
        return Shared(offset, reshaped(flat, shape))

    def _take(self, size: int) -> int:
        for offset, used in self.dropped():
            self._keep(offset, _rounded(used), max(_MAX_IDLE, 4 * size))
        if self._warm[size]:
            self._idle -= size
            return self._warm[size].pop()
        if self._cold[size]:
            return self._cold[size].pop()
        offset, self._end = self._end, self._end + size
        if self._end > self._capacity:
            os.ftruncate(self.file, capacity := max(_FIRST_SIZE, 2 * self._end))
            self._capacity = capacity
        return offset

    def _keep(self, offset: int, size: int, budget: int) -> None:
        if self._idle + size <= budget:
            self._idle += size
            self._warm[size].append(offset)
        else:
            assert self._mapping is not None
            self._mapping.madvise(mmap.MADV_REMOVE, offset, size)
            self._cold[size].append(offset)


def _rounded(size: int) -> int:
    """Round up to a power of two, so that blocks are easy to reuse. Unused pages take no RAM."""
    return max(mmap.PAGESIZE, 1 << (size - 1).bit_length())
