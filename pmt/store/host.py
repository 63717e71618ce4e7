"""Rows in the RAM of this process."""

import weakref
from typing import Any

from pmt.errors import Error
from pmt.store.base import Spec
from pmt.store.local.memory import Memory, Ram, claim, memory_limits
from pmt.store.local.store import LocalStore

ALWAYS_FITS = 16 << 20  # bytes; not worth a look at the system's figures

# Dense tables count in full, although the system sees only the pages that they have touched.
_reserved: weakref.WeakKeyDictionary[Memory, int] = weakref.WeakKeyDictionary()


class Host(LocalStore):
    """Keeps rows in RAM.

    Args:
        lazy: If false, a table holds all its rows in one buffer, and takes every torch operation.
            If true, a row takes memory only once it is written, so a table may have 2**48 of them.
            Until then it reads as its initial value, which is computed from a seed.

    Making or growing a table raises `pmt.Error` if that needs more memory than is available.

    Example:
        >>> users = pmt.Embedding(2**40, 8, storage=pmt.Host(lazy=True))
        >>> users(torch.tensor([5, 2**39])).shape
        torch.Size([2, 8])
    """

    def __init__(self, lazy: bool = False) -> None:
        self.lazy = lazy

    def __repr__(self) -> str:
        return "Host(lazy=True)" if self.lazy else "Host()"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.lazy,)

    def _allocate(self, size: int) -> Memory:
        return GrowingRam(size)

    def _allocate_dense(self, spec: Spec) -> Memory:
        size, what = spec.nbytes, f"a table of {spec.rows:,} x {spec.dim}"
        check_capacity(what, size)
        try:
            memory = Ram(size)
        except OSError:  # a limit on the address space
            raise _too_large(what, size) from None
        claim(memory, what=what)
        if size >= ALWAYS_FITS:
            _reserved[memory] = size
        return memory


def _available() -> int:
    reserved = sum(_reserved.values())
    return min(min(total - reserved, free) for total, free in memory_limits())


def check_capacity(what: str, size: int) -> None:
    if size >= ALWAYS_FITS and size > _available():
        raise _too_large(what, size)


def has_ample_memory(size: int) -> bool:
    """Whether so many bytes may be spent on speed, with half of all memory left after them."""
    return size < ALWAYS_FITS or 2 * (_available() - size) >= min(memory_limits())[0]


def _too_large(what: str, size: int) -> Error:
    return Error(
        f"{what} needs {size / 2**30:,.1f} GiB ({size:,} bytes), more memory than this process "
        "can get; pmt.Host(lazy=True), pmt.Disk(path) and pmt.Sharded(n) hold larger tables"
    )


class GrowingRam(Ram):
    """Refuses to grow past the memory that is free, where the system would kill the process."""

    def __init__(self, size: int) -> None:
        check_free(size)
        super().__init__(size)
        claim(self)

    def grow(self, size: int) -> None:
        check_free(size - (before := self.size()))
        super().grow(size)
        try:
            claim(self, before)
        except Error:
            super().grow(before)  # which gives the new pages back
            raise


def check_free(
    size: int, advice: str = "store it in pmt.Disk(path, lazy=True) or pmt.Sharded(num_shards)"
) -> None:
    if size >= ALWAYS_FITS and size > (free := min(free for _, free in memory_limits())):
        raise Error(
            f"that takes {size:,} more bytes of memory, and only {free:,} are free; {advice}"
        )


# Tables in one store are looked up and updated together, so those that name none share these.
DEFAULT, DEFAULT_LAZY = Host(), Host(lazy=True)
