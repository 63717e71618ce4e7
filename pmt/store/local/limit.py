"""Keeping below a level of memory use at which something would kill this process, as Ray does.

The system counts only the pages that were touched, and other processes fill the same node. So
under a limit, new memory is touched at once, in steps, with a look at what is left before each.
"""

from __future__ import annotations

import mmap
from collections.abc import Callable
from typing import NamedTuple

from pmt.errors import Error
from pmt.store.local.memory import Memory

_STEP = 16 << 20  # bytes


class MemoryLimit(NamedTuple):
    free: Callable[[], int]  # the bytes that are left below it
    reason: str  # completes "only so many are left before"


_limit: MemoryLimit | None = None
_unchecked = 0  # the bytes taken since the last look, so that many small tables count too


def impose(limit: MemoryLimit) -> None:
    global _limit
    _limit = limit


def take(memory: Memory, start: int = 0, what: str = "that") -> None:
    """Under a limit, touch new memory from `start` on, or raise if it does not fit."""
    global _unchecked
    if _limit is None:
        return
    data = memory.data().numpy()
    for first in range(start, len(data), _STEP):
        step = data[first : first + _STEP]
        _unchecked += len(step)
        if _unchecked >= _STEP:
            if len(data) - first > (free := _limit.free()):
                raise Error(
                    f"{what} takes {len(data) - start:,} more bytes of memory, and only "
                    f"{max(0, free + first - start):,} are left before {_limit.reason}"
                )
            _unchecked = 0
        step[:: mmap.PAGESIZE] = 0
