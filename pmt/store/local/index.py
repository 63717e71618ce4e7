"""The index of a lazy table, from ids to the slots of its columns.

Callers hold the lock of a table that has the index, except for the readers of snapshots.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pmt.atomic import holding
from pmt.errors import Error
from pmt.internals import wait_for_accelerators
from pmt.store.base import Ids
from pmt.store.blocks import as_tensor, split
from pmt.store.local.journal import Journal
from pmt.store.local.memory import SMALL, Ram, claim
from pmt_kernels import index as hashed

OUT_OF_SPACE = (Error, OSError, MemoryError, torch.OutOfMemoryError)


class Watched:
    """A dense table or an index, which tells its snapshots of each change before it happens."""

    snapshots: tuple[Any, ...] = ()

    @property
    def reading(self) -> AbstractContextManager[Any]:
        """What a thread holds while it uses a `reader`, unless it has the table's lock."""
        return nullcontext()

    def before_change(self, ids: Ids | None) -> None:
        """Some rows are about to be written, added or removed. None stands for all that it has."""
        for snapshot in self.snapshots:
            snapshot.set_aside(ids)


class Index(Watched):
    """Gives ids their slots, in all its columns at once. Freed slots are used again."""

    has_slots = True
    is_partial = False  # whether it may have rows that are in no slot, as behind a cache
    hits = misses = 0  # of such a cache
    max_load = 0.7

    def __init__(self, rows: int) -> None:
        self.columns = weakref.WeakSet[Any]()  # each a `LazyColumn`
        self.capacity = 0  # the number of ids that the entries and every column can take
        self.journal: Journal | None = None
        self.steady = threading.RLock()  # while a snapshot's reader holds it, nothing moves
        self._rows = rows
        self._entries, self._vacant = np.zeros((2, 2), np.int64), np.empty(0, np.int64)
        self._record = np.zeros(1, hashed.INDEX)
        self._count, self.address = self._record["count"], self._record.ctypes.data
        self.publish()

    @property
    def reading(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.is_partial else self.steady  # a cache locks between its reads

    def publish(self) -> None:
        record = self._record
        record["entries"], record["mask"] = self._entries.ctypes.data, len(self._entries) - 1
        record["vacant"] = self._vacant.ctypes.data if self.has_slots else 0
        record["journal"] = self.journal.address if self.journal else 0

    def mark(self, name: Hashable) -> None:
        if self.journal is None:
            journal = Journal(self._journal_capacity(), self.capacity * self.has_slots)
            published(self, lambda: setattr(self, "journal", journal))
        assert self.journal is not None
        self.journal.mark(name)

    def _journal_capacity(self) -> int:
        return self.capacity

    def forget_marks(self) -> None:
        """Drop the journal, before a change that it would not record."""
        if self.journal is not None:
            published(self, lambda: setattr(self, "journal", None))

    def note(self, ids: Tensor, slots: Tensor) -> None:
        if self.journal is not None:
            self.journal.note(ids, slots)

    @property
    def used(self) -> int:
        """The number of ids that have a slot."""
        return self._count.item()

    @property
    def count(self) -> int:
        """The number of ids that have a row."""
        return self._count.item()

    @property
    def extent(self) -> int:
        """The number of slots that have ever been used."""
        return max(self.used, self._record["top"].item())

    @property
    def nbytes(self) -> int:
        return self._entries.nbytes + self._vacant.nbytes

    def ids_in_slots(self) -> Tensor:
        """In rising order."""
        keys = self._entries[:, 0]
        ids = keys[keys != 0]
        ids -= 1
        ids.sort()
        return torch.from_numpy(ids)

    def ids(self) -> Tensor:
        """The ids that have a row, in rising order."""
        return self.ids_in_slots()

    def sample(self, count: int) -> Tensor:
        """Up to so many of those ids, in a time that does not grow with their number."""
        keys = self._entries[: 4 * count * (len(self._entries) // max(1, self.used) + 1), 0]
        return torch.from_numpy(keys[keys != 0][:count] - 1)

    def has(self, ids: Tensor) -> Tensor:
        return self.find(ids) >= 0

    def find(self, ids: Tensor) -> Tensor:
        """The slot of each id, or -1."""
        slots = np.empty(len(ids), np.int64)
        hashed.find(self.address, ids.contiguous().numpy(), slots)
        return torch.from_numpy(slots)

    def fits(self, more: int) -> bool:
        return min(self.used + more, self._rows) <= self.capacity

    def reserve(self, more: int) -> None:
        """Make room for that many more ids, or raise one of `OUT_OF_SPACE` and lose nothing."""
        if not self.fits(more):
            holding(self.steady, functools.partial(self._grow, min(self.used + more, self._rows)))

    def _grow(self, needed: int) -> None:
        self._fit_entries(needed)
        indexed = int(self.max_load * len(self._entries))
        ample = min(needed + needed // 4, self._rows) if self.used else needed
        try:
            capacity = min(indexed, *(column.grow(ample) for column in self.columns))
        except OUT_OF_SPACE:
            capacity = min(indexed, *(column.grow(needed) for column in self.columns))
        if self.journal is not None:
            self.journal.fit(capacity, capacity * self.has_slots)
        self.capacity = capacity
        if self.snapshots:  # their readers are on other streams
            wait_for_accelerators()

    def _fit_entries(self, ids: int, exactly: bool = False) -> None:
        """Have enough entries for so many ids. `exactly` gives back any that are not needed."""
        size, present = 1 << int(ids / self.max_load + 1).bit_length(), len(self._entries)
        if ids > self.max_load * present or (exactly and size < present):
            hashed.rehash(self._entries, entries := _empty_entries(size))
            published(self, lambda: setattr(self, "_entries", entries))

    def _compact(self, slots: int) -> tuple[Tensor, Tensor]:
        """Move all rows into the first so many slots. Gives the slots they left, and their new."""
        if self.extent <= slots:
            return as_tensor(range(0)), as_tensor(range(0))
        at = np.flatnonzero((self._entries[:, 1] >= slots) & (self._entries[:, 0] != 0))
        vacant = self._vacant[: self.extent - self.used]
        vacant = vacant[vacant < slots]
        old, new = torch.from_numpy(self._entries[at, 1]), torch.from_numpy(vacant[: len(at)])
        for column in self.columns:
            for own, targets in zip(*(split(x, column.spec.dim) for x in (old, new)), strict=True):
                column.put(as_tensor(targets), column.at(as_tensor(own)))
                column.matrix(self.capacity).index_fill_(0, as_tensor(own), 0)
        self._entries[at, 1], self._record["top"] = new.numpy(), slots
        published(self, lambda: setattr(self, "_vacant", vacant[len(at) :].copy()))
        return old, new

    def add(self, ids: Tensor, given: Any = None, rows: Tensor | None = None) -> None:
        """Give slots to distinct ids that have none and for which there is room.

        They hold `rows` in the `given` column, and their `first_values` in the others.
        """
        self.before_change(ids)
        try:
            self.note(ids, slots := self._occupy(ids))
            for column in self.columns:
                if column is given and rows is not None:
                    column.put(slots, rows)
                elif not column.starts_as_zeros:
                    for run in split(range(len(ids)), column.spec.dim):
                        own = slice(run[0], run[-1] + 1)
                        column.put(slots[own], column.first_values(ids[own]))
        except BaseException:
            self.remove(ids)
            raise

    def _occupy(self, ids: Tensor) -> Tensor:
        slots = torch.full_like(ids, -1)
        hashed.insert_missing(self.address, ids.contiguous().numpy(), slots.numpy())
        return slots

    def remove(self, ids: Tensor) -> int:
        """Forget some distinct ids, which then read as if they were never written."""
        slots = self.find(ids)
        ids, slots = ids[slots >= 0], slots[slots >= 0]
        if len(ids):
            self.before_change(ids)
            self.note(ids, torch.full_like(ids, -1))
            self._vacate(ids, slots)
        return len(ids)

    def free(self, ids: Tensor) -> None:
        """Take back the slots of some distinct ids that have one, without clearing them."""
        size = self.extent - self.used + len(ids)
        if self.has_slots and size > len(self._vacant):
            published(self, lambda: setattr(self, "_vacant", np.resize(self._vacant, 2 * size)))
        with self.steady:
            hashed.remove(self.address, ids.numpy())

    def _vacate(self, ids: Tensor, slots: Tensor) -> None:
        self.free(ids)
        if self.has_slots and len(slots):
            if self.journal is not None:
                self.journal.vacate(slots)
            for column in self.columns:
                held = column.matrix(self.capacity)
                held.index_fill_(0, slots.to(held.device), 0)


def published(owner: Any, change: Callable[[], None]) -> None:
    """Change a column or an index and then `publish` it, even if Ctrl-C comes between the two."""
    try:
        change()
        owner.publish()
    except BaseException:
        owner.publish()
        raise


def _empty_entries(count: int) -> np.ndarray:
    if count * 16 <= SMALL:
        return np.zeros((count, 2), np.int64)
    claim(memory := Ram(count * 16))
    return memory.data()[: count * 16].view(torch.int64).view(count, 2).numpy()


class CounterIndex(Index):
    has_slots = False
    max_load = 0.75
