"""An index whose slots hold only the rows in use. The others are in a log.

To the kernels this is an ordinary lazy table, in which an id without a slot has never been
written. So the ids of a launch are loaded first.

The log has only current records: a row that is loaded keeps its record until it changes. A row
without one is dirty, and is written when it leaves.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pmt.atomic import holding
from pmt.store.blocks import as_tensor, bytes_of, distinct
from pmt.store.cache.budget import Budget
from pmt.store.cache.clock import Clock
from pmt.store.cache.prefetched import Prefetched
from pmt.store.cache.threads import Ahead
from pmt.store.local.index import OUT_OF_SPACE, Index
from pmt.store.log import records
from pmt.store.log.log import Log
from pmt.store.log.records import Fields

SLOT_BYTES = 72  # the most that a slot takes in the index, the clock and the journal

_MIN_EVICTED = 256 << 10  # bytes; a smaller write takes as long
_CHUNK = 8 << 20  # bytes of records that are put together at a time


@dataclasses.dataclass(eq=False)
class Pin:
    """While it lives, its ids' rows stay in the cache, and so do slots for those that have none."""

    ids: Tensor
    room: int


class CachedIndex(Index):
    """Its columns are `CachedColumn`s. Every change of the log or the slots holds `steady`."""

    is_partial = True

    def __init__(self, rows: int, budget: Budget, log: Log) -> None:
        super().__init__(rows)
        self.budget, self.log = budget, log
        self.size, self.share, self.traffic = 0, math.inf, 0.0  # as a member of the budget
        self.slot_bytes = SLOT_BYTES
        self._clock, self._prefetched, self._pins = Clock(), Prefetched(log), weakref.WeakSet[Pin]()
        self._ids_looked_up, self._last_lookup = 0, as_tensor(range(0))
        self._clean = 0  # the number of rows that have both a slot and a record

    # What the table holds, wherever it is.

    @property
    def count(self) -> int:
        return self.used + self.log.count - self._clean

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.log.directory.nbytes

    def has(self, ids: Tensor) -> Tensor:
        return super().has(ids) | self._is_logged(ids)

    def _is_logged(self, ids: Tensor) -> Tensor:
        return torch.from_numpy(self.log.has(ids.contiguous().numpy()))

    def ids(self) -> Tensor:
        if not self.log.count:
            return self.ids_in_slots()
        dirty = (cached := self.ids_in_slots())[~self._is_logged(cached)]
        ids = np.empty(len(dirty) + self.log.count, np.int64)
        ids[: len(dirty)] = dirty.numpy()
        self.log.directory.list_into(ids[len(dirty) :])
        ids.sort()
        return torch.from_numpy(ids)

    def sample(self, count: int) -> Tensor:
        logged = np.empty(min(count, self.log.count), np.int64)
        if len(logged):
            self.log.directory.list_into(logged)
        return torch.cat([torch.from_numpy(logged), super().sample(count)]).unique()[:count]

    def _journal_capacity(self) -> int:
        """Its log takes up to 4 bytes for each row, and so lasts until a quarter have changed."""
        return max(self.capacity, 1 << (self.count // 8).bit_length())

    def fits(self, more: int) -> bool:
        return True  # room is made for given ids, by `load` or `store`

    def remove(self, ids: Tensor) -> int:
        if len(ids := ids[self.has(ids)]):
            self.before_change(ids)
            self.note(ids, torch.full_like(ids, -1))

            def remove() -> None:
                self.outdate(cached := ids[self.find(ids) >= 0])
                self._vacate(cached, self.find(cached))
                self.log.remove(ids.numpy())

            holding(self.steady, remove)
        return len(ids)

    def add(self, ids: Tensor, given: Any = None, rows: Tensor | None = None) -> None:
        self.log.before_write()
        self.before_change(ids)
        self.note(ids, torch.full_like(ids, -1))
        self.store(ids, given, rows)

    def store(self, ids: Tensor, given: Any, rows: Tensor | None) -> None:
        """Write the rows of distinct ids that have no slot, without evicting any other.

        In the other columns they keep their values, or get their `first_values` if they are new.
        """
        columns, fields = self._columns()
        for chunk in _chunks(len(ids), fields):
            own = ids[chunk].contiguous()
            new, known = records.blank(own.numpy(), fields), self.log.has(own.numpy())
            if known.any() and columns != [given]:
                new[known] = self.log.read(own.numpy()[known], fields)
            for column in columns:
                span = records.span_of(column.field, fields)
                if column is given and rows is not None:
                    new[:, span] = bytes_of(rows[chunk])
                elif not known.all():
                    new[~known, span] = bytes_of(column.first_values(own[~known]))
            holding(self.steady, functools.partial(self._keep, new, columns, fields))

    def _keep(self, new: np.ndarray, columns: Sequence[Any], fields: Fields) -> None:
        taken = self.used + self._promised()
        self._grow_within_budget(taken + len(new))
        room = max(0, self.capacity - taken)
        if room < len(new):
            self._write(new[room:], fields)
        if room:
            self.log.remove(self._insert(new[:room], columns, fields).numpy())

    def outdate(self, ids: Tensor) -> None:
        """Some rows that have a slot, or are new, are about to change. The ids may repeat."""

        def forget() -> None:
            self._clean -= self.log.remove(ids.contiguous().numpy())

        if self._clean:
            holding(self.steady, forget)

    # Bringing rows in.

    @property
    def hits(self) -> int:  # type: ignore[override]
        return max(0, self._ids_looked_up - self.misses)

    def load_for_lookup(self, ids: Tensor) -> None:
        rows = len(ids)
        if self.log.count or self.share < math.inf:  # until then, nothing has to leave
            slots, self._last_lookup = self.find(ids), ids.clone()
            rows = self._clock.note_lookup(slots)
            if len(loaded := self._load(ids, slots, adds=False)[0]):
                rows += self._clock.note_lookup(self.find(loaded))
        self._ids_looked_up += len(ids)
        self.budget.note_lookup(self, rows * self.slot_bytes)

    def load_for_update(self, ids: Tensor) -> int:
        """Also make room for the ids that have no row yet, and say for how many at most."""
        if not self.log.count:  # room for them all costs less than finding out which are new
            most = min(self.used + self._promised() + len(ids), self._rows)
            if most > self.capacity and 16 * len(ids) * self.slot_bytes < self.budget.spare():
                holding(self.steady, functools.partial(self._grow_within_budget, most))
            if most <= self.capacity:
                return len(ids)
        return self._load(ids, self.find(ids), adds=True)[1]

    def pin(self, ids: Tensor) -> Pin:
        """Let an update of some ids run later without the disk. They must not be overwritten."""
        self._pins.add(pin := Pin(ids, self.load_for_update(ids)))
        return pin

    def prefetch(self, ids: Tensor) -> Iterator[Ahead]:
        """Load rows in three stages, each under the lock. Between them, the reads go on."""
        if not len(stored := self._missing(ids, self.find(ids))[0]):
            return
        yield (reading := self._prefetched.start(stored, self._columns()[1], self.size // 8))
        if len(stored) + 2 * len(ids) > self.capacity:  # it would push out the present batch
            return
        missing = int((self.find(torch.from_numpy(stored)) < 0).sum())
        holding(self.steady, functools.partial(self._make_room, missing, ids, self._last_lookup))
        yield reading
        self._load(ids, self.find(ids), False, self._last_lookup)

    def _missing(self, ids: Tensor, slots: Tensor) -> tuple[np.ndarray, int]:
        """Of the distinct ids without a slot: those in the log, and the number of the others."""
        missing = distinct(ids.numpy()[slots.numpy() < 0])
        stored = missing[self.log.has(missing)]
        return stored, len(missing) - len(stored)

    def _load(self, ids: Tensor, slots: Tensor, adds: bool, *spared: Tensor) -> tuple[Tensor, int]:
        (stored, new), (columns, fields) = self._missing(ids, slots), self._columns()

        def make_room() -> None:
            holding(self.steady, lambda: self._make_room(len(stored) + new * adds, ids, *spared))

        def install(found: np.ndarray) -> None:
            self._insert(found, columns, fields)
            self._clean, self.misses = self._clean + len(found), self.misses + len(found)

        if len(stored):
            found = self._prefetched.take(stored, fields, make_room)
            holding(self.steady, functools.partial(install, found))
        elif new and adds:
            make_room()
        return torch.from_numpy(stored), new

    def _insert(self, new: np.ndarray, columns: Sequence[Any], fields: Fields) -> Tensor:
        slots = self._occupy(ids := torch.from_numpy(records.ids_of(new))).numpy()
        for column in columns:
            column.as_bytes()[slots] = new[:, records.span_of(column.field, fields)]
        return ids

    def _columns(self) -> tuple[list[Any], Fields]:
        columns: list[Any] = list(self.columns)
        columns.sort(key=lambda column: column.field.number)
        return columns, tuple([column.field for column in columns])

    # Making room.

    @property
    def need(self) -> int:
        return min(self.count + self._promised(), self._rows) * self.slot_bytes

    def _promised(self) -> int:
        return sum([pin.room for pin in self._pins]) if self._pins else 0

    def _make_room(self, more: int, *spared: Tensor) -> None:
        """Have so many more free slots. A batch that is larger than the cache makes it grow."""
        more = min(more + self._promised(), self._rows - self.used)
        self._grow_within_budget(self.used + more)
        if (excess := self.used + more - self.capacity) > 0:
            worthwhile = min(self.capacity // 64, _MIN_EVICTED // self.slot_bytes)
            self._evict(max(excess, worthwhile), *spared)
        if self.used + more > self.capacity:
            self._resize(self.used + more)
            self.budget.note_overdraft()

    def _grow_within_budget(self, needed: int) -> None:
        if needed <= self.capacity or self.size >= self.share or self.log.is_inherited:
            return
        spare = int(min(self.budget.spare(), self.share - self.size)) // self.slot_bytes
        ample = needed + min(needed // 4, spare // 4)
        capacity = min(ample, self.capacity + spare, max(needed, self._rows))
        if capacity >= min(needed, self.capacity + self.capacity // 64 + 1):
            with contextlib.suppress(*OUT_OF_SPACE):  # then rows go to the disk instead
                self._resize(capacity)

    def before_new_column(self, stride: int) -> None:
        """Have fewer slots, if the budget cannot pay for a wider row in each."""
        wider = SLOT_BYTES + stride + sum([column.stride for column in self.columns])
        if self.capacity and (allowed := self.size + self.budget.spare()) < self.capacity * wider:
            self.shrink(max(0, allowed) * self.slot_bytes // wider)
        self.size, self.slot_bytes = self.capacity * wider, wider

    def shrink(self, size: int) -> None:
        def shrink() -> None:
            slots, promised = (
                size // self.slot_bytes,
                min(self._promised(), self._rows - self.used),
            )
            self._evict(self.used + promised - slots)
            if (capacity := max(slots, self.used + promised)) < self.capacity:
                self._clock.move(*self._compact(capacity))
                self._resize(capacity)

        if not self.log.is_inherited:
            holding(self.steady, shrink)

    def _resize(self, capacity: int) -> None:
        self.capacity = min(self.capacity, capacity)  # which every part has, should one fail
        self._fit_entries(capacity, exactly=True)
        for column in (columns := self._columns()[0]):
            column.resize(capacity)
        self._clock.resize(capacity)
        if self.journal is not None:
            self.journal.fit(capacity, slots=capacity)
        self.slot_bytes = SLOT_BYTES + sum([column.stride for column in columns])
        self.capacity, self.size = capacity, capacity * self.slot_bytes
        if not self.log.is_inherited:
            self.budget.members.add(self)

    def _evict(self, count: int, *spared: Tensor) -> None:
        chosen = self._clock.choose(self, count, [*spared, *(pin.ids for pin in self._pins)])
        columns, fields = self._columns()
        for chunk in _chunks(len(chosen), fields):
            ids = chosen[chunk]
            slots, clean = self.find(ids), self._is_logged(ids)
            if self.log.is_inherited:
                ids, slots = ids[clean], slots[clean]
            elif len(dirty := ids[~clean].numpy()):
                leaving, own = records.blank(dirty, fields), slots[~clean].numpy()
                for column in columns:
                    leaving[:, records.span_of(column.field, fields)] = column.as_bytes()[own]
                self._write(leaving, fields)
                self._clean += len(dirty)
            self._vacate(ids, slots)
            self._clean -= len(ids)

    def _write(self, new: np.ndarray, fields: Fields) -> None:
        self.log.write(new, fields)
        if self.journal is not None:
            with contextlib.suppress(MemoryError):  # a delta then compares the rows
                self.journal.fit(self._journal_capacity(), slots=self.capacity)

    def _vacate(self, ids: Tensor, slots: Tensor) -> None:
        super()._vacate(ids, slots)
        self._clock.forget(slots)


def _chunks(count: int, fields: Fields) -> Iterator[slice]:
    step = max(1, _CHUNK // records.size_of(fields))
    return (slice(start, start + step) for start in range(0, count, step))
