"""A table whose rows are on shards. Each shard holds its part, the local shard, as a table."""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pmt.atomic import check_consistent
from pmt.errors import Error
from pmt.store.base import Ids, Spec, Store, Table
from pmt.store.init import ZEROS, Init
from pmt.store.sharded import placement
from pmt.store.sharded.means import RowChanges
from pmt.store.sharded.reservations import NO_ROWS, Reservation
from pmt.store.sharded.session import Calls, Handle
from pmt.store.sharded.worker import Call
from pmt_kernels.signals import uninterrupted


class Change(NamedTuple):
    """Calls that write tables. If the trainers share any of those, all must ask for the same."""

    purpose: str  # completes "trainer 0 wants to"
    calls: Calls
    writes: Sequence[ShardedTable]
    reads: Sequence[ShardedTable] = ()
    terms: Any = None  # what else the result depends on
    checks: Calls = ()  # run first and change no value; if they pass, `calls` cannot fail


class ShardedTable(Table):
    """With several trainers, a table is private to one of them, or shared and changed once for all.

    Weights and optimizer state are shared. Each trainer knows a table by a key of its own.
    """

    init = ZEROS
    # A shared table's name on all trainers: the sequence number of the call that shared it, and its
    # position in that call.
    name: tuple[int, int] | None = None
    is_mean = False  # a shared, averaged gradient, of which a trainer that writes it gets a copy
    # What this trainer has done to such a mean's rows, as by clipping. The shards do it with the
    # next change that all trainers vote on, and this trainer reads from a copy until then.
    row_changes: RowChanges = ()
    settled = 0  # how many of those the shards have made
    _copy: tuple[RowChanges, Handle] | None = None

    is_gradient = False
    will_train = False  # whether the lookups that are about to be sent expect a step
    reservation: Reservation | None = None  # of a weight
    covered_by: Reservation | None = None  # of a gradient: the one that has room for all its rows
    writes = 0  # any of them may use up reserved memory

    def __init__(
        self, store: Store, apply: Callable[[Change], list[Any]], handle: Handle, spec: Spec
    ) -> None:
        self.store, self.apply, self.handle, self.spec = store, apply, handle, spec
        self.lazy = True  # as a gradient is; the shards decide for other tables

    @property
    def grows(self) -> bool:
        return self.lazy or self.store.on.caches_dense  # type: ignore[attr-defined]

    @property
    def shards(self) -> range:
        return self.handle.shards

    @property
    def key(self) -> int:
        """The table's key on the shards. Raises if they are lost or the table is inconsistent."""
        key = self.own_key
        return self._current_key() if self.row_changes else key

    @property
    def own_key(self) -> int:
        """Like `key`, but never that of a copy."""
        self.handle.session.check()
        check_consistent([self])
        return self.handle.key

    def _current_key(self) -> int:
        if self.settled == len(changes := self.row_changes):
            return self.handle.key
        if self._copy is None or self._copy[0] != changes:
            copy = Handle(self.handle.session, self.shards)
            self._defer(("copy_mean", copy.key, self.handle.key, True, changes))
            self._copy = changes, copy
        return self._copy[1].key

    def new_gradient(self) -> ShardedTable:
        """A handle for a gradient of this table. A later call creates it on the shards."""
        self.trained, own = True, self.handle
        gradient = ShardedTable(self.store, self.apply, Handle(own.session, own.shards), self.spec)
        gradient.label, gradient.is_gradient = self.label, True
        return gradient

    def note_write(self) -> None:
        self.reservation = self.covered_by = None
        self.writes += 1

    def colocated(self, other: Any) -> bool:
        if self.store is not other.store or self.spec.rows != other.spec.rows:
            return False
        return bool(self.handle.shards == other.handle.shards)

    def read(self, ids: Ids) -> Tensor:
        key, routes = self.key, list(placement.route(ids, self.shards))
        rows = torch.empty(len(ids), self.spec.dim, dtype=self.spec.dtype, device="cpu")
        replies = self.handle.session.call([(s, ("ask", key, "read", own)) for s, _, own in routes])
        for (_, positions, _), reply in zip(routes, replies, strict=True):
            # NumPy copies them, since torch would wake and stop its threads for every block.
            _bytes(rows)[positions] = _bytes(reply)
        return rows

    def write(self, ids: Ids, rows: Tensor) -> None:
        settle([self])
        self.note_write()
        key, routes = self.key, placement.route(ids, self.shards)
        calls = [(shard, ("write", key, own, rows[at])) for shard, at, own in routes]
        if self.name is None:
            self.handle.session.call(calls)
            return
        purpose = f"write rows (checksum {_checksum(ids)})"
        self.apply(Change(purpose, calls, [self], terms=self.trained and _checksum(rows)))

    def fill(self, init: Init, *, keep_written: bool = False) -> None:
        if not keep_written:
            self.unshare(keep_rows=False)
        settle([self])
        self.note_write()
        if self.is_gradient and init == ZEROS and not keep_written:
            self.covered_by = NO_ROWS
        call = ("fill", self.key, init, keep_written)

        def record() -> None:
            self.handle.session.defer(self.shards if self.lazy else (), call)
            self.init = init

        if self.name is not None:
            # Trainers draw different seeds, so those are not compared, and rank 0's is used.
            terms = tuple(init._replace(seed=0)), keep_written
            change = Change("fill a table", self.for_each_shard(call), [self], terms=terms)
            self.init = self.apply(change)[0]
            return
        uninterrupted(record)
        if not self.lazy:  # this takes memory or disk space, and so it can fail
            self._call_shards(call)

    def written(self) -> Ids:
        call = "ask", self.key, "written"
        return _merged(self._call_shards(call)) if self.lazy else range(self.spec.rows)

    def mark(self, name: str) -> None:
        self._on_local_shards("mark", name)

    def pack(self) -> None:
        self.note_write()
        self._on_local_shards("pack")

    def _on_local_shards(self, method: str, *arguments: Any) -> list[Any]:
        return self._call_shards(("ask", self.key, method, *arguments))

    def accumulate(self, other: Table) -> None:
        addend = sharded(other)
        # This runs in backward, where a trainer that raised alone would leave the others waiting.
        # So only a table from replaced shards raises here; a later call reports a new loss.
        if self.handle.session is not addend.handle.session:
            self.handle.session.check()
            addend.handle.session.check()
        self.unshare()
        if self.name is not None:
            settle([addend])
        self._take_reservation(addend)
        call = ("accumulate", self.handle.key, addend._current_key())
        if self.name is None:
            self._defer(call)
        else:
            self.apply(Change("add to a table", self.for_each_shard(call), [self], [addend]))

    def divide_rows(self, ids: Tensor, divisors: Tensor) -> None:
        routes = placement.route(ids, self.shards)
        calls = [
            (s, ("ask", self.handle.key, "divide_rows", own, divisors[at])) for s, at, own in routes
        ]
        self.handle.session.defer_all(calls)

    def _take_reservation(self, addend: ShardedTable) -> None:
        """Room was reserved for the addend's rows once, so it passes to this gradient."""
        ours, theirs = self.covered_by, addend.covered_by
        self.note_write()
        if self.is_gradient and addend.is_gradient and addend is not self:
            if theirs is NO_ROWS:
                self.covered_by = ours
            elif ours is NO_ROWS or ours is theirs:
                self.covered_by, addend.covered_by = theirs, None

    def join(self, weight: Table) -> None:
        self.note_write()
        self._call_shards(("join", self.key, sharded(weight).key))

    def rename(self, label: str | None) -> None:
        self.label = label
        self._defer(("ask", self.handle.key, "rename", label))

    def unshare(self, *, keep_rows: bool = True) -> None:
        """If this is the mean gradient that all trainers share, switch to a private copy."""
        if self.is_mean:
            key = self.handle.key
            self._defer(("copy_mean", key, key, keep_rows, self.row_changes))
            self.name, self.is_mean, self._copy = None, False, None
            self.row_changes, self.settled = (), 0

    def for_each_shard(self, call: Call) -> Calls:
        return [(shard, call) for shard in self.shards]

    def _call_shards(self, call: Call) -> list[Any]:
        return self.handle.session.call(self.for_each_shard(call))

    def _defer(self, call: Call) -> None:
        uninterrupted(lambda: self.handle.session.defer(self.shards, call))


def sharded(table: Table) -> ShardedTable:
    if not isinstance(table, ShardedTable):
        raise Error("a sharded table cannot be combined with one in another storage")
    return table


def keys_by_shard(keys: Iterable[tuple[ShardedTable, int]]) -> dict[int, list[int]]:
    by_shard = defaultdict(list)
    for table, key in keys:
        for shard in table.handle.shards:
            by_shard[shard].append(key)
    return by_shard


class Unsettled:
    """What this trainer has done to some means, and the shards have not."""

    def __init__(self, tables: Sequence[ShardedTable]) -> None:
        self.tables = {t: t.row_changes for t in tables if t.settled < len(t.row_changes)}
        groups: dict[RowChanges, dict[ShardedTable, int]] = defaultdict(dict)
        for table, changes in self.tables.items():
            groups[changes][table] = table.handle.key
        self.terms = [(changes, repr([t.name for t in own])) for changes, own in groups.items()]
        self.calls = [
            (shard, ("change_means", keys, changes))
            for changes, own in groups.items()
            for shard, keys in keys_by_shard(own.items()).items()
        ]

    def done(self) -> None:
        for table, changes in self.tables.items():
            table.settled, table._copy = len(changes), None


def settle(tables: Sequence[ShardedTable]) -> None:
    """Bring some means up to date, before a change that all trainers make with them."""
    if means := list((unsettled := Unsettled(tables)).tables):
        means[0].apply(Change("scale some gradients", unsettled.calls, means, (), unsettled.terms))
        unsettled.done()


def _merged(by_shard: Sequence[Tensor]) -> Tensor:
    """Merge the shards' sorted local ids into sorted ids of the whole table."""
    specs = (Spec(0, 0, torch.int64, shard, len(by_shard)) for shard in range(len(by_shard)))
    ids = torch.cat([spec.global_ids(own) for spec, own in zip(specs, by_shard, strict=True)])
    ids.numpy().sort(kind="stable")  # which merges sorted runs in linear time
    return ids


def _checksum(values: Ids) -> int:
    if isinstance(values, range):
        return zlib.crc32(repr(values).encode())
    return zlib.crc32(_bytes(values.detach().cpu().flatten().contiguous()).data)


def _bytes(values: Tensor) -> np.ndarray:
    return values.view(torch.uint8).numpy()
