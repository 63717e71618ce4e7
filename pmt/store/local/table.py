"""Tables in this process's memory. A `column` may be used only while its table is locked."""

from __future__ import annotations

import contextlib
import functools
import weakref
from abc import abstractmethod
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from pmt.atomic import check_consistent
from pmt.errors import Error
from pmt.store.base import ADD, Ids, Spec, Store, Table, Update
from pmt.store.blocks import as_tensor, split
from pmt.store.init import ZEROS, Init
from pmt.store.local.columns import (
    Column,
    Counters,
    LazyColumn,
    NewColumn,
    initial_rows,
    row_format,
)
from pmt.store.local.index import OUT_OF_SPACE, Index, Watched
from pmt.store.local.journal import Journal
from pmt.store.local.memory import Borrowed, Memory
from pmt.store.locks import Lockable, locked, locking
from pmt_kernels.rows import Format
from pmt_kernels.signals import uninterrupted


class LocalTable(Table, Lockable):
    @functools.cached_property
    def format(self) -> Format | None:
        """What the kernels are compiled for, or None if they cannot handle its rows."""
        return row_format(self.spec.dtype, self.spec.dim)

    @property
    @abstractmethod
    def watcher(self) -> Watched:
        """What reports the changes of its present rows."""

    @abstractmethod
    def reader(self) -> Callable[[Ids], Tensor]:
        """What reads the rows that it holds now, without its lock. Its `watcher` must be heeded."""

    @abstractmethod
    def logged(self, mark: str | None) -> np.ndarray | None:
        """What its journal has `since` a mark. The caller holds the lock."""

    @locking
    def sample(self, count: int, since: str | None = None) -> Tensor:
        if (logged := self.logged(since)) is not None:
            ids = torch.from_numpy(logged[:: len(logged) // count + 1].copy())
            if len(ids := ids[self.holds(ids)]):
                return ids
        index = self.watcher
        return (
            index.sample(count) if self.lazy and isinstance(index, Index) else super().sample(count)
        )


class DenseTable(LocalTable, Watched):
    lazy = False
    init = ZEROS
    # Whether all its writes are `write`s or the CPU's updates, as on a shard. Elsewhere even an
    # extension in C++ may write to a tensor's memory, so a journal could miss rows.
    has_journal = False
    _loans: tuple[Callable[[], object], ...] = ()  # each gives None once it has ended

    def __init__(
        self, store: Store, spec: Spec, rows: Tensor, memory: Memory | None, *, exposed: bool = True
    ) -> None:
        """`rows` are in `memory`, or else in a storage of their own."""
        self.store, self.spec, self._rows = store, spec, rows
        self._on_disk = memory is not None and memory.on_disk
        self._address = -1 if memory is None else rows.data_ptr()
        if memory is None:
            self._loans = (_for_good,)
        else:
            self._column = Column(spec, memory)
        if exposed:
            self.buffer, self.in_ram = rows, not self._on_disk

    @property
    def column(self) -> Column:
        # Torch can move a storage without telling anyone, as when it shares it between processes.
        if self._rows.data_ptr() != self._address:
            self._column = Column(self.spec, Borrowed(self._rows))
            self._address = self._rows.data_ptr()
        return self._column

    def expose(self, *, writes: bool = False) -> Tensor:
        check_consistent([self])
        if self._on_disk:
            (self.column.before_write if writes else self.column.after_read)()
        if writes and (self.snapshots or self.has_journal):
            self._before_any_write()
        return self._rows

    def _before_any_write(self) -> None:
        self.before_change(None)
        if self.has_journal:
            self.column.set_journal(None)

    def lend(self, to: object = None) -> None:
        if _for_good not in self._loans:
            running = [loan for loan in self._loans if loan() is not None]
            self._loans = *running, _for_good if to is None else weakref.ref(to)
        self._before_any_write()

    @property
    def is_lent(self) -> bool:  # type: ignore[override]
        return any(loan() is not None for loan in self._loans)

    @property
    def watcher(self) -> Watched:
        return self

    def reader(self) -> Callable[[Ids], Tensor]:
        return self.column.reader()

    @locking
    def mark(self, name: str) -> None:
        if self.has_journal and self.column.journal is None:
            with contextlib.suppress(MemoryError):  # on Disk, its rows may far outnumber the RAM
                self.column.set_journal(Journal(self.spec.rows, self.spec.rows))
        if self.column.journal is not None:
            self.column.journal.mark(name)

    def logged(self, mark: str | None) -> np.ndarray | None:
        return None if self.column.journal is None else self.column.journal.since(mark)

    def count(self) -> int:
        return self.spec.rows

    def nbytes(self) -> int:
        return self.spec.nbytes

    @locking
    def read(self, ids: Ids) -> Tensor:
        if self._on_disk:
            self.column.read_ahead(as_tensor(ids))
        if isinstance(ids, range):
            out = self._rows[_slice(ids)].clone(memory_format=torch.contiguous_format)
        else:
            out = self._rows.index_select(0, ids.to(self._rows.device))
        self.column.after_read()
        return out

    @locking
    def write(self, ids: Ids, rows: Tensor) -> None:
        rows = rows.detach().to(self._rows.device)
        (column := self.column).before_write()
        self.before_change(ids)
        if column.journal:
            column.journal.note(as_tensor(ids), as_tensor(ids))
        if self._on_disk:
            column.read_ahead(as_tensor(ids))
        if isinstance(ids, range):
            self._rows[_slice(ids)].copy_(rows)
        else:
            self._rows.index_copy_(0, ids.to(rows.device), rows)

    def fill(self, init: Init, *, keep_written: bool = False) -> None:
        if not keep_written:
            for ids in split(self.written(), self.spec.dim):
                self.write(ids, initial_rows(self.spec, init, ids))

    def written(self) -> Ids:
        return range(self.spec.rows)

    def accumulate(self, other: Table) -> None:
        raise TypeError("a dense table is not a sparse gradient")


class LazyTable(LocalTable):
    lazy = True
    column: LazyColumn

    def __init__(self, store: Store, spec: Spec, new_column: NewColumn, label: str | None) -> None:
        self.store, self.spec, self.label, self._new_column = store, spec, label, new_column
        self.column = new_column(spec, ZEROS)

    @property
    def init(self) -> Init:  # type: ignore[override]
        return self.column.init

    def shared(self) -> object:
        return self.store.budget or self.column.index

    @locking
    def count(self) -> int:
        return self.column.index.count

    @locking
    def nbytes(self) -> int:
        count = self.column.index.count
        return count and count * self.column.stride + self.column.index.nbytes

    def reserve(self, more: int) -> None:
        """Make room for that many more rows. The caller holds the lock."""
        try:
            self.column.index.reserve(more)
        except OUT_OF_SPACE as error:
            raise self.out_of_space(self.column.index.count + more, error) from error

    def out_of_space(self, rows: int, cause: Exception) -> Error:
        return Error(f"{self.title} cannot grow to {min(rows, self.spec.rows):,} rows: {cause}")

    @locking
    def read(self, ids: Ids) -> Tensor:
        return self.column.read(ids).to(self.store.device)

    @locking
    def write(self, ids: Ids, rows: Tensor) -> None:
        ids = as_tensor(ids)
        self.column.before_write()
        slots = self.column.index.find(ids)
        new = int((slots < 0).sum())
        if new and self.lazy and self.column.joined() and not self.holds(ids).all():
            self.leave()
            slots = self.column.index.find(ids)
            new = int((slots < 0).sum())
        self.reserve(new)
        self.column.write(ids, slots, rows)

    @locking
    def remove(self, ids: Tensor) -> int:
        self.column.before_write()
        self.column.apart_from = None  # the rows that kept it apart may be among these
        return uninterrupted(lambda: self.column.index.remove(ids))

    @locking
    def hold(self, ids: Tensor) -> None:
        """Give slots to some distinct ids, without changing what they read as."""
        if len(new := ids[~self.column.index.has(ids)]):
            self.reserve(len(new))
            self.column.index.add(new)

    @locking
    def fill(self, init: Init, *, keep_written: bool = False) -> None:
        if keep_written:
            self.column.set_init(init)
        else:  # the other columns keep their index
            self.column = self._new_column(self.spec, init)

    @locking
    def written(self) -> Ids:
        return self.column.index.ids()

    def accumulate(self, other: Table) -> None:
        self.store.update(ADD, [Update(self, other)])

    def join(self, weight: Table) -> None:
        if isinstance(weight, LazyTable) and weight.lazy == self.lazy:
            locked((self, weight), self._join, weight)

    def _join(self, weight: LazyTable) -> None:
        own, theirs = self.column, weight.column
        if own.index is theirs.index or own.apart_from is theirs.identity:
            return
        if not weight.lazy:  # nobody can tell which of its rows are stored
            weight.hold(own.index.ids())
        if theirs.index.has(own.index.ids()).all():
            self._move_beside(theirs, own.init, joins=True)
        else:
            self.leave()
            self.column.apart_from = theirs.identity

    def date(self, weight: Table, step: int) -> None:
        assert isinstance(weight, LazyTable)
        locked((self, weight), self.date_while_locked, weight, step)

    def date_while_locked(self, weight: LazyTable, step: int) -> None:
        if self.column.index is not weight.column.index:
            self._move_beside(weight.column, Init("constant", step), joins=True)
        self.column.clock = step

    def leave(self) -> None:
        """Take an index of its own, if it has joined a weight's. The caller holds the lock."""
        if self.column.joined():
            self.share_index(LazyTable(self.store, self.spec, self._new_column, self.label))

    def share_index(self, other: LazyTable) -> None:
        """Move to another table's index, which gains this one's ids. The caller holds the lock."""
        if self.column.index is not other.column.index:
            other.hold(self.column.index.ids())
            self._move_beside(other.column, self.column.init, joins=False)

    def _move_beside(self, other: LazyColumn, default: Init, joins: bool) -> None:
        """Take its rows to another column's index. `default` gives those that only that has."""
        old = self.column
        try:
            new = other.beside(self.spec, old.init, default)
        except OUT_OF_SPACE as error:
            raise self.out_of_space(other.index.capacity, error) from error
        for ids in map(as_tensor, split(old.index.ids(), self.spec.dim)):
            if len(kept := ids[other.index.has(ids)]):
                new.assign(kept, old.read(kept))
        new.weight = weakref.ref(other) if joins else None
        self.column = new

    @locking
    def pack(self) -> None:
        if not isinstance(old := self.column, Counters):
            packed = LazyTable(self.store, self.spec, lambda spec, _: Counters(spec), self.label)
            for ids in split(old.index.ids(), 1):
                packed.write(ids, old.read(ids))
            self.column = packed.column

    @locking
    def mark(self, name: str) -> None:
        self.column.index.mark((self.column.identity, name))

    def logged(self, mark: str | None) -> np.ndarray | None:
        journal = self.column.index.journal
        return None if journal is None else journal.since((self.column.identity, mark))

    @property
    def watcher(self) -> Index:
        return self.column.index

    def reader(self) -> Callable[[Ids], Tensor]:
        return self.column.reader()

    @locking
    def holds(self, ids: Tensor) -> Tensor:
        return self.column.index.has(ids)


def _for_good() -> object:
    return True


def _slice(ids: range) -> slice:
    return slice(ids.start, ids.stop, ids.step)
