"""The memory that some tables' caches have together, and each one's share of it.

While there is enough, a cache grows as its table does. After that, a table's share follows the
bytes that it has recently looked up, and what a small table does not need goes to the others.
"""

from __future__ import annotations

import math
import time
import weakref
from typing import Protocol

from pmt.store.local.memory import free_memory, memory_limits

DEFAULT_SHARE = 0.25  # of the machine's or the container's memory
MIN_DEFAULT = 64 << 20  # bytes

_HEADROOM = 1 / 16  # is left out of the shares, for new tables, such as the results of ops
_DECAY = 0.97  # of the traffic, at each rebalancing
_RECHECK = 1.0  # seconds for which a look at the free memory holds


class Cache(Protocol):
    size: int  # the bytes that its cache may hold at present
    share: float
    traffic: float

    @property
    def need(self) -> int:
        """The bytes that would hold all its rows."""

    def shrink(self, size: int) -> None: ...


class Budget:
    """Its tables are all locked together, since a lookup in one may shrink another's cache."""

    def __init__(self, asked: int | None) -> None:
        self._asked, self._limit, self._checked = asked, 0, -math.inf
        self.members = weakref.WeakSet[Cache]()
        self._traffic = 0.0  # since the last rebalancing

    def _used(self) -> int:
        return sum([member.size for member in self.members])

    def limit(self) -> int:
        """Less than was asked for, if the memory is not there. Shards may share a machine."""
        if (now := time.monotonic()) > self._checked + _RECHECK:
            available = self._used() + free_memory()
            if self._asked is None:
                total = min(total for total, _ in memory_limits())
                self._limit = max(MIN_DEFAULT, min(int(DEFAULT_SHARE * total), available // 2))
            else:
                self._limit = min(self._asked, max(MIN_DEFAULT, available * 7 // 8))
            self._checked = now
        return self._limit

    def spare(self) -> int:
        return self.limit() - self._used()

    def note_lookup(self, member: Cache, size: int) -> None:
        member.traffic += size
        self._traffic += size

    def note_overdraft(self) -> None:
        """A batch has not fitted, so the next lookup takes back what it has borrowed."""
        self._traffic = math.inf

    def rebalance(self) -> None:
        """Now and then, set the shares anew and take back what is held beyond them."""
        if self._traffic <= self._limit / 8:
            return
        self._traffic, members = 0.0, list(self.members)
        left = self.limit() * (1 - _HEADROOM)
        is_crowded = self._used() > left
        # Fill the needs in the order in which a rising number of bytes per traffic meets them.
        weights = {member: member.traffic + 1 for member in members}
        weight, rate = sum(weights.values()), math.inf
        for member in sorted(members, key=lambda member: member.need / weights[member]):
            if member.need * weight > left * weights[member]:
                rate = left / weight
                break
            left, weight = left - member.need, weight - weights[member]
        for member in members:
            member.share, member.traffic = rate * weights[member], member.traffic * _DECAY
            target = min(member.share, member.need * (1 + _HEADROOM / 2))
            if is_crowded and member.size > target * (1 + _HEADROOM):
                member.shrink(int(target))
