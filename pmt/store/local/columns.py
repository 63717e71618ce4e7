"""The memory of a local table: a column with one row in each slot.

A lazy weight and its optimizer state are columns of one index, so that a step hashes an id once.
That index has exactly the weight's rows, so state that has other rows needs an index of its own.
Each column has its own memory. Unused slots hold zeros in every column.

Callers hold the lock of a table that has the column, except for the readers of snapshots.
"""

from __future__ import annotations

import copy
import functools
import sys
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pmt.errors import Error
from pmt.store.base import Ids, Spec, wide_dtype
from pmt.store.blocks import as_tensor, split
from pmt.store.init import ZEROS, Init
from pmt.store.local.index import CounterIndex, Index, published
from pmt.store.local.journal import Journal
from pmt.store.local.memory import Allocate, Memory, Ram
from pmt_kernels import index as hashed
from pmt_kernels import random, records, rows, threads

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
        published(self, lambda: setattr(self, "journal", journal))

    def changing(self, change: Callable[[], None]) -> None:
        published(self, change)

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
        published(self, lambda: setattr(self, "init", init))

    def grow(self, slots: int) -> int:
        """Have at least that many slots, and say how many."""
        size = slots * self.stride
        if self.memory is None:
            published(self, lambda: setattr(self, "memory", self.allocate(size)))
        elif size > self.memory.size():
            published(self, functools.partial(self.memory.grow, size))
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


NewColumn = Callable[[Spec, Init], LazyColumn]
"""Makes a column that has an index of its own."""


class Counters(LazyColumn):
    """Admission counters. Each is stored in the index in place of a slot, to save memory."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec, ZEROS, Ram, CounterIndex(spec.rows))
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
