"""The kinds of memory that can hold a local table's rows."""

import contextlib
import mmap
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pmt.errors import Error

_HUGE_PAGE = 2 << 20
SMALL = 256 << 10  # bytes; up to here, the heap is faster than faulting in fresh pages
_STEP = 16 << 20  # bytes; how much `claim` touches between two looks

_limit: tuple[Callable[[], int], str] | None = None
_unchecked = 0  # the bytes taken since the last look, so that many small tables count too


class Memory(ABC):
    """Bytes that start as zeros and can grow."""

    on_disk = False

    @abstractmethod
    def data(self) -> Tensor:
        """All the bytes, as uint8. After `grow` they may be elsewhere."""

    def address(self) -> int:
        return self.data().data_ptr()

    def size(self) -> int:
        return self.data().numel()

    def first(self, size: int) -> Tensor:
        """So many bytes, if possible with a storage of exactly that size."""
        return self.data()[:size]

    @abstractmethod
    def grow(self, size: int) -> None:
        """Hold at least `size` bytes, or raise and stay as before."""

    def is_cold(self, slots: Tensor, stride: int) -> bool:
        """Whether some of a sample of rows would have to wait for a disk."""
        return False

    def read_ahead(self, slots: Tensor, stride: int) -> None:  # noqa: B027
        """Start to bring in rows that are about to be used."""

    def before_write(self) -> None:  # noqa: B027
        """Raise if a write would reach another process."""

    def after_read(self) -> None:  # noqa: B027
        """Raise if another process has written what was read."""


Allocate = Callable[[int], Memory]


class Ram(Memory):
    """Private anonymous pages, which take memory only once they are touched.

    They grow by moving page tables, and not by copying.
    """

    def __init__(self, size: int) -> None:
        self._mapping = mmap.mmap(-1, whole_pages(size), flags=mmap.MAP_PRIVATE)
        self._advise()

    def data(self) -> Tensor:
        return as_bytes(self._mapping)

    def first(self, size: int) -> Tensor:
        return as_bytes(self._mapping, size or -1)[:size]

    def grow(self, size: int) -> None:
        try:
            self._mapping.resize(whole_pages(size))
        except SystemError:  # no mremap, as on macOS
            larger = mmap.mmap(-1, whole_pages(size), flags=mmap.MAP_PRIVATE)
            larger[: len(self._mapping)] = memoryview(self._mapping)
            self._mapping = larger
        self._advise()

    def _advise(self) -> None:
        # Lookups land all over a table, so with small pages most of them would miss the TLB.
        if len(self._mapping) >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
            with contextlib.suppress(OSError):
                self._mapping.madvise(mmap.MADV_HUGEPAGE)


class Heap(Memory):
    """Bytes from one of torch's allocators, which grow by being copied."""

    def __init__(self, allocate: Callable[[int], Tensor], size: int) -> None:
        self._allocate = allocate
        self._data = self._zeros(size)

    def data(self) -> Tensor:
        return self._data

    def _zeros(self, size: int) -> Tensor:
        with torch.inference_mode(False):
            return self._allocate(max(size, 8)).zero_()

    def grow(self, size: int) -> None:
        larger = self._zeros(size)
        larger[: len(self._data)] = self._data
        self._data = larger


class Borrowed(Memory):
    """A tensor's bytes."""

    def __init__(self, rows: Tensor) -> None:
        self._rows = rows

    def data(self) -> Tensor:
        return self._rows.view(-1).view(torch.uint8)

    def address(self) -> int:
        return self._rows.data_ptr()

    def grow(self, size: int) -> None:
        raise TypeError("a dense table does not grow")


def as_bytes(buffer: Any, count: int = -1) -> Tensor:
    with torch.inference_mode(False):  # the bytes outlive the mode in which they were made
        return torch.frombuffer(buffer, dtype=torch.uint8, count=count)


def whole_pages(size: int) -> int:
    page = _HUGE_PAGE if size > 2 * _HUGE_PAGE else mmap.PAGESIZE
    return max(1, -(-size // page)) * page


def impose_limit(free: Callable[[], int], reason: str) -> None:
    """Keep below a level of memory use at which something would kill this process, as Ray does.

    `free` gives the bytes that are left below it, and `reason` completes "are left before".
    """
    global _limit
    _limit = free, reason


def claim(memory: Memory, start: int = 0, what: str = "that") -> None:
    """Under a limit, touch new memory from `start` on, or raise if it does not fit.

    The system counts only the pages that were touched, and other processes fill the same node. So
    it is touched in steps, with a look at what is left before each.
    """
    global _unchecked
    if _limit is None:
        return
    data, (free_bytes, reason) = memory.data().numpy(), _limit
    for first in range(start, len(data), _STEP):
        step = data[first : first + _STEP]
        _unchecked += len(step)
        if _unchecked >= _STEP:
            if len(data) - first > (free := free_bytes()):
                raise Error(
                    f"{what} takes {len(data) - start:,} more bytes of memory, and only "
                    f"{max(0, free + first - start):,} are left before {reason}"
                )
            _unchecked = 0
        step[:: mmap.PAGESIZE] = 0


def free_memory() -> int:
    """The bytes that this process can still take."""
    return min([*(free for _, free in memory_limits()), *([_limit[0]()] if _limit else [])])


def memory_limits(root: Path = Path("/")) -> Iterator[tuple[int, int]]:
    """The total and the available bytes of the machine, and of each cgroup around this process."""
    total = free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, KeyError):
        free = _figures(root / "proc/meminfo")["MemAvailable:"] * 1024
    yield total, free
    for folder, maximum, usage, prefix in _cgroups(root):
        with contextlib.suppress(OSError, KeyError, ValueError):  # no limit here, or "max"
            total, used = (int((folder / name).read_text()) for name in (maximum, usage))
            stat = _figures(folder / "memory.stat")
            cached = stat[f"{prefix}active_file"] + stat[f"{prefix}inactive_file"]
            yield total, total - used + cached


def _cgroups(root: Path) -> Iterator[tuple[Path, str, str, str]]:
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            own = Path(name.lstrip("/"))
            for group in (own, *own.parents):
                if not controllers:
                    yield root / "sys/fs/cgroup" / group, "memory.max", "memory.current", ""
                elif "memory" in controllers.split(","):
                    folder = root / "sys/fs/cgroup/memory" / group
                    yield folder, "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"


def _figures(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
