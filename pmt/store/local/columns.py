"""The memory of a local table: a column with one row in each slot, and an index from ids to slots.

A lazy weight and its optimizer state are columns of one index, so that a step hashes an id once.
That index has exactly the weight's rows, so state that has other rows needs an index of its own.
Each column has its own memory. Unused slots hold zeros in every column.

Callers hold the lock of a table that has the column, except for the readers of snapshots.
"""

from __future__ import annotations

import copy
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pmt.atomic import holding
from pmt.errors import Error
from pmt.internals import wait_for_accelerators
from pmt.store.base import Ids, Spec, wide_dtype
from pmt.store.blocks import as_tensor, split
from pmt.store.init import ZEROS, Init
from pmt.store.local.journal import Journal
from pmt.store.local.memory import SMALL, Allocate, Memory, Ram, claim
from pmt_kernels import index as hashed
from pmt_kernels import random, records, rows, threads

OUT_OF_SPACE = (Error, OSError, MemoryError, torch.OutOfMemoryError)

_DISTRIBUTIONS = {
    "constant": records.CONSTANT,
    "uniform": records.UNIFORM,
    "normal": records.NORMAL,
}
_READ_AHEAD_SAMPLE = 32


@functools.cache
def row_format(dtype: torch.dtype, dim: int) -> rows.Format | None:
    return rows.row_format(str(dtype).removeprefix("torch."), dim)


def table_record(
    spec: Spec, init: Init, address: int = 0, index: int = 0, journal: int = 0
) -> bytes:
    return records.pack_table(
        address=address,
        stride=spec.dim * spec.dtype.itemsize,
        width=spec.dim,
        index=index,
        journal=journal,
        shard=spec.shard,
        shards=spec.shards,
        distribution=_DISTRIBUTIONS[init.distribution],
        seed=init.seed,
        shift=init.shift,
        scale=init.scale,
    )


def initial_rows(spec: Spec, init: Init, ids: Ids) -> Tensor:
    """Compute initial rows on the CPU, by the same code that the kernels use for unwritten rows."""
    shape = (len(ids), spec.dim)
    if init.distribution == "constant" or 0 in shape:
        return torch.full(shape, init.shift, dtype=spec.dtype, device="cpu")
    out = torch.empty(shape, dtype=wide_dtype(spec.dtype), device="cpu")
    table, ids = records.Packed(table_record(spec, init)), as_tensor(ids).contiguous()
    job = random.pack_generate(
        table=table.address, ids=ids.data_ptr(), count=len(ids), out=out.data_ptr()
    )
    count = torch.get_num_threads() if out.numel() > 1 << 14 else 1
    threads.run(random.generate, count, row_format(out.dtype, spec.dim), job)
    return out.to(spec.dtype)


class Layout(NamedTuple):
    """All that a plan needs to know of a column. It never changes."""

    record: int  # the address of its TABLE record, which the column keeps up to date
    format: rows.Format | None  # None if the kernels cannot handle its rows
    dim: int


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


class Column:
    """A row in each slot. Without an index, an id is its own slot."""

    journal: Journal | None = None  # of a dense table; a lazy one's belongs to its index

    def __init__(self, spec: Spec, memory: Memory | None, index: Index | None = None) -> None:
        self.spec, self.memory, self.index, self.init = spec, memory, index, ZEROS
        self.stride = spec.dim * spec.dtype.itemsize
        self._record = records.Packed(self._describe())
        self.layout = Layout(self._record.address, row_format(spec.dtype, spec.dim), spec.dim)

    def _describe(self) -> bytes:
        address = 0 if self.memory is None else self.memory.address()
        index, journal = (each.address if each else 0 for each in (self.index, self.journal))
        return table_record(self.spec, self.init, address, index, journal)

    def set_journal(self, journal: Journal | None) -> None:
        earlier = self.journal  # noqa: F841  (the record points to it until it is published)
        _published(self, lambda: setattr(self, "journal", journal))

    def changing(self, change: Callable[[], None]) -> None:
        _published(self, change)

    def publish(self) -> None:
        """Tell the kernels where the rows are now, and what unwritten ones read as."""
        self._record.rewrite(self._describe())

    def matrix(self, slots: int) -> Tensor:
        assert self.memory is not None
        data = self.memory.data()[: slots * self.stride]
        return data.view(self.spec.dtype).view(slots, self.spec.dim)

    def at(self, slots: Tensor) -> Tensor:
        """Copy the rows in some slots to the CPU. A slot that it lacks gives any row."""
        assert self.memory is not None
        held = self.matrix(self.memory.size() // self.stride)
        slots = slots.clamp(0, len(held) - 1)
        self.read_ahead(slots)
        rows = held.index_select(0, slots.to(held.device)).cpu()
        self.after_read()
        return rows

    def reader(self) -> Callable[[Ids], Tensor]:
        """What copies rows that it holds to the CPU, while others are written or added."""
        return lambda ids: self.at(as_tensor(ids))

    def read_ahead(self, slots: Tensor) -> None:
        """Let the disk fetch a batch's rows together, unless a sample of them is in memory."""
        sample = slots[:: len(slots) // _READ_AHEAD_SAMPLE + 1]
        if self.memory is not None and self.memory.is_cold(sample, self.stride):
            self.memory.read_ahead(slots, self.stride)

    def before_write(self) -> None:
        if self.memory is not None:
            self.memory.before_write()

    def after_read(self) -> None:
        if self.memory is not None:
            self.memory.after_read()


class LazyColumn(Column):
    """A column of an index. Ids without a slot read as `init` says."""

    index: Index
    weight: weakref.ref[LazyColumn] | None = None  # the column whose index it has joined
    apart_from: object = None  # the `identity` of a column that it could not join
    clock: int | None = None  # in a column of ages, the value that a new row gets

    def __init__(
        self,
        spec: Spec,
        init: Init,
        allocate: Allocate,
        index: Index | None = None,
        default: Init = ZEROS,
    ) -> None:
        """`default` gives the rows of the ids that the index has already."""
        super().__init__(spec, None, index or Index(spec.rows))
        self.allocate = allocate
        self.identity = object()  # tells its marks from those of the index's other columns
        if self.index.capacity:
            self.grow(self.index.capacity)
        if repr(default) != repr(ZEROS):  # -0.0 is not 0.0
            for ids in map(as_tensor, split(self.index.ids_in_slots(), spec.dim)):
                self.put(self.index.find(ids), initial_rows(spec, default, ids))
        self.set_init(init)
        self.index.columns.add(self)

    def beside(self, spec: Spec, init: Init, default: Init) -> LazyColumn:
        """Another column of its index, in the same kind of memory."""
        return LazyColumn(spec, init, self.allocate, self.index, default)

    def reader(self) -> Callable[[Ids], Tensor]:
        own = copy.copy(self)  # which does not keep it in its index once its table has dropped it
        return lambda ids: own._stored(as_tensor(ids))

    def _stored(self, ids: Tensor) -> Tensor:
        return self.at(self.index.find(ids))

    def joined(self) -> LazyColumn | None:
        """The weight's column whose index this one shares, for as long as that is in use."""
        return None if self.weight is None else self.weight()

    def first_values(self, ids: Tensor) -> Tensor:
        """What this column holds for ids that another column has just brought into the index."""
        if self.clock is None:
            return initial_rows(self.spec, self.init, ids)
        return torch.full((len(ids), 1), self.clock, device="cpu")

    @property
    def starts_as_zeros(self) -> bool:
        return self.init == ZEROS and not self.clock

    def set_init(self, init: Init) -> None:
        _published(self, lambda: setattr(self, "init", init))

    def grow(self, slots: int) -> int:
        """Have at least that many slots, and say how many."""
        size = slots * self.stride
        if self.memory is None:
            _published(self, lambda: setattr(self, "memory", self.allocate(size)))
        elif size > self.memory.size():
            _published(self, functools.partial(self.memory.grow, size))
        assert self.memory is not None
        return self.memory.size() // max(1, self.stride)

    def read(self, ids: Ids) -> Tensor:
        if not self.index.count:
            return initial_rows(self.spec, self.init, ids)
        ids = as_tensor(ids)
        slots, held = self.index.find(ids), self.matrix(self.index.capacity)
        out = held.index_select(0, slots.clamp(min=0).to(held.device))
        if (unwritten := slots < 0).any():
            out[unwritten] = initial_rows(self.spec, self.init, ids[unwritten]).to(out.device)
        return out

    def write(self, ids: Tensor, slots: Tensor, rows: Tensor) -> None:
        """Write the rows of distinct ids. The index has room for those whose slot is -1."""
        self.index.before_change(ids)
        if count := int((new := slots < 0).sum()):
            if count == len(ids):
                return self.index.add(ids, self, rows)
            self.index.add(ids[new], self, rows[new])
            ids, slots, rows = ids[~new], slots[~new], rows[~new]
        if len(slots):
            self.index.note(ids, slots)
            self.put(slots, rows)

    def assign(self, ids: Tensor, rows: Tensor) -> None:
        """Like `write`, for ids that the index has, and without telling any snapshot or journal."""
        self.put(self.index.find(ids), rows)

    def put(self, slots: Tensor, rows: Tensor) -> None:
        held = self.matrix(self.index.capacity)
        held.index_copy_(0, slots.to(held.device), rows.detach().to(held.device))


class Index(Watched):
    """Gives ids their slots, in all its columns at once. Freed slots are used again."""

    has_slots = True
    is_partial = False  # whether it may have rows that are in no slot, as behind a cache
    hits = misses = 0  # of such a cache
    max_load = 0.7

    def __init__(self, rows: int) -> None:
        self.columns: weakref.WeakSet[LazyColumn] = weakref.WeakSet()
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
            _published(self, lambda: setattr(self, "journal", journal))
        assert self.journal is not None
        self.journal.mark(name)

    def _journal_capacity(self) -> int:
        return self.capacity

    def forget_marks(self) -> None:
        """Drop the journal, before a change that it would not record."""
        if self.journal is not None:
            _published(self, lambda: setattr(self, "journal", None))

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
            _published(self, lambda: setattr(self, "_entries", entries))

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
        _published(self, lambda: setattr(self, "_vacant", vacant[len(at) :].copy()))
        return old, new

    def add(self, ids: Tensor, given: LazyColumn | None = None, rows: Tensor | None = None) -> None:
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
            _published(self, lambda: setattr(self, "_vacant", np.resize(self._vacant, 2 * size)))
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


def _published(owner: Column | Index, change: Callable[[], None]) -> None:
    """Make a change and update the kernels' record of it, even if Ctrl-C comes between the two."""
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


class _CounterIndex(Index):
    has_slots = False
    max_load = 0.75


NewColumn = Callable[[Spec, Init], LazyColumn]
"""Makes a column that has an index of its own."""


class Counters(LazyColumn):
    """Admission counters. Each is stored in the index in place of a slot, to save memory."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec, ZEROS, Ram, _CounterIndex(spec.rows))
        self.stride = 0

    def grow(self, slots: int) -> int:
        return sys.maxsize

    def read(self, ids: Ids) -> Tensor:
        values = self.index.find(as_tensor(ids))
        return values.masked_fill_(values < 0, int(self.init.shift))[:, None]

    _stored = read

    def write(self, ids: Tensor, slots: Tensor, rows: Tensor) -> None:
        values = rows.detach().cpu()[:, 0].contiguous()
        if (values < 0).any():
            raise Error("the counters of ids that wait for admission cannot be negative")
        self.index.before_change(ids)
        self.index.note(ids, torch.full_like(ids, -1))
        hashed.assign(self.index.address, ids.contiguous().numpy(), values.numpy())
