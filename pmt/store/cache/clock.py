"""Which of a table's cached rows leave next: CLOCK, with protection for rows that were reused.

A row that two lookups have used is protected, and loses that only while three quarters of the rows
have it. So a pass over the table, which uses each row once, takes only the last quarter.

The hand passes the rows in the order of their ids. The log then consists of long ascending runs,
which a save reads in large pieces.
"""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from pmt.store.cache.threads import Ahead
from pmt.store.local.index import Index
from pmt_kernels import clock as kernels
from pmt_kernels.clock import COUNT_MASK, PROTECTED, TICKS

_PROTECTED_SHARE = 0.75
_LISTED_AT_ONCE = 1 << 16  # rows; the ids of more are sorted in another thread


class Clock:
    def __init__(self) -> None:
        self._uses = np.zeros(0, np.uint32)  # for each slot, as the kernels describe
        self._tick = self._protected = 0
        self._lap = np.empty(0, np.int64)  # the ids that the hand has yet to pass
        self._next_lap: Ahead | None = None

    def resize(self, slots: int) -> None:
        uses, kept = np.zeros(slots, np.uint32), min(slots, len(self._uses))
        uses[:kept] = self._uses[:kept]
        self._uses = uses

    def note_lookup(self, slots: Tensor) -> int:
        """Count a use of each slot other than -1, and say how many distinct ones there are."""
        distinct, promoted = kernels.stamp(self._uses, slots.numpy(), self._next_tick(), 1)
        self._protected += promoted
        return int(distinct)

    def move(self, slots: Tensor, targets: Tensor) -> None:
        self._uses[targets.numpy()] = self._uses[slots.numpy()]

    def forget(self, slots: Tensor) -> None:
        self._protected -= int((self._uses[slots.numpy()] & COUNT_MASK >= PROTECTED).sum())
        self._uses[slots.numpy()] = 0

    def _next_tick(self) -> int:
        self._tick = self._tick % (TICKS - 1) + 1
        return self._tick

    def choose(self, index: Index, count: int, spared: Iterable[Tensor]) -> Tensor:
        """The ids of `count` rows to evict, or of all but the `spared` ones if those are fewer."""
        tick, left = self._next_tick(), index.used
        for own in spared:
            left -= kernels.stamp(self._uses, index.find(own).numpy(), tick, 0)[0]
        wanted, laps, chosen = min(count, left), 0, [self._lap[:0]]
        while wanted > 0 and laps < 3:
            if not len(self._lap):
                laps += 1
                self._start_lap(index)
            ids = self._lap[: 4 * wanted + 1024]
            slots, at = index.find(torch.from_numpy(ids)).numpy(), np.empty(wanted, np.int64)
            excess = self._protected - int(_PROTECTED_SHARE * index.used)
            below = PROTECTED if laps < 2 else COUNT_MASK + 1  # a whole lap has found too few
            passed, taken, demoted = kernels.sweep(self._uses, slots, tick, excess, below, at)
            chosen.append(ids[at[:taken]])
            self._lap, wanted = self._lap[passed:], wanted - taken
            self._protected -= demoted
        if index.used > _LISTED_AT_ONCE and len(self._lap) < index.used // 8 and not self._next_lap:
            self._next_lap = Ahead(index.ids_in_slots)
        return torch.from_numpy(np.concatenate(chosen))

    def _start_lap(self, index: Index) -> None:
        ahead, self._next_lap = self._next_lap, None
        ids = ahead.result() if ahead else None
        ids = (index.ids_in_slots() if ids is None else ids).numpy()
        self._lap = ids[np.searchsorted(ids, 0) :]  # a row that left while it was listed is -1
