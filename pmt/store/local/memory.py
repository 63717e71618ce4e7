"""The bytes behind a local table, and host RAM as their plainest source."""

from __future__ import annotations

import contextlib
import mmap
from abc import ABC, abstractmethod

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20


class Memory(ABC):
    """Bytes that start as zeros and can grow."""

    data: Tensor  # uint8; `grow` replaces it, and may leave views of the old one dangling
    on_disk = False

    @abstractmethod
    def grow(self, size: int) -> None:
        """Hold at least `size` bytes, or raise and stay as before."""

    def is_cold(self, slots: Tensor, stride: int) -> bool:
        """Whether some of a sample of rows would have to wait for a disk."""
        return False

    def read_ahead(self, slots: Tensor, stride: int) -> None:  # noqa: B027
        """Start to bring in rows that are about to be used."""


class Mapped(Memory):
    """Bytes in a mapping, which grows by moving page tables and not by copying."""

    def __init__(self, size: int) -> None:
        self._mapping = self._map(_whole_pages(size))
        self._expose()

    @abstractmethod
    def _map(self, size: int) -> mmap.mmap: ...

    def _expose(self) -> None:
        with torch.inference_mode(False):  # the rows outlive the mode in which they were made
            self.data = torch.frombuffer(self._mapping, dtype=torch.uint8)

    def grow(self, size: int) -> None:
        try:
            self._resize(_whole_pages(size))
        finally:
            self._expose()

    @abstractmethod
    def _resize(self, size: int) -> None: ...


class Ram(Mapped):
    """Private anonymous pages, which take memory only once they are touched."""

    def _map(self, size: int) -> mmap.mmap:
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)

    def _resize(self, size: int) -> None:
        try:
            self._mapping.resize(size)
        except SystemError:  # no mremap, as on macOS
            larger = self._map(size)
            larger[: len(self._mapping)] = memoryview(self._mapping)
            self._mapping = larger

    def _expose(self) -> None:
        super()._expose()
        # Lookups land all over a table, so with small pages most of them would miss the TLB.
        if len(self._mapping) >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
            with contextlib.suppress(OSError):
                self._mapping.madvise(mmap.MADV_HUGEPAGE)


def _whole_pages(size: int) -> int:
    page = _HUGE_PAGE if size > 2 * _HUGE_PAGE else mmap.PAGESIZE
    return max(1, -(-size // page)) * page
