"""A table whose rows are on shards. Each shard holds its part, the local shard, as a table."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pmt.atomic import check_consistent, uninterrupted
from pmt.errors import Error
from pmt.store.base import Ids, Spec, Store, Table
from pmt.store.init import ZEROS, Init
from pmt.store.sharded import placement
from pmt.store.sharded.session import Calls, Handle
from pmt.store.sharded.worker import Call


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

    def __init__(
        self, store: Store, apply: Callable[[Change], list[Any]], handle: Handle, spec: Spec
    ) -> None:
        self.store, self._apply, self.handle, self.spec = store, apply, handle, spec
        self.lazy = True  # as a gradient is; the shards decide for other tables

    @property
    def shards(self) -> range:
        return self.handle.shards

    @property
    def key(self) -> int:
        """The table's key on the shards. Raises if they are lost or the table is inconsistent."""
        self.handle.session.check()
        check_consistent([self])
        return self.handle.key

    def new_gradient(self) -> ShardedTable:
        """A handle for a gradient of this table. A later call creates it on the shards."""
        self.trained, own = True, self.handle
        gradient = ShardedTable(self.store, self._apply, Handle(own.session, own.shards), self.spec)
        gradient.label = self.label
        return gradient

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
        key, routes = self.key, placement.route(ids, self.shards)
        calls = [(shard, ("write", key, own, rows[at])) for shard, at, own in routes]
        if self.name is None:
            self.handle.session.call(calls)
            return
        purpose = f"write rows (checksum {_checksum(ids)})"
        self._apply(Change(purpose, calls, [self], terms=self.trained and _checksum(rows)))

    def fill(self, init: Init, *, keep_written: bool = False) -> None:
        if not keep_written:
            self.unshare(keep_rows=False)
        call = ("fill", self.key, init, keep_written)

        def record() -> None:
            self.handle.session.defer(self.shards if self.lazy else (), call)
            self.init = init

        if self.name is not None:
            # Trainers draw different seeds, so those are not compared, and rank 0's is used.
            terms = tuple(init._replace(seed=0)), keep_written
            change = Change("fill a table", self.for_each_shard(call), [self], terms=terms)
            self.init = self._apply(change)[0]
            return
        uninterrupted(record)
        if not self.lazy:  # this takes memory or disk space, and so it can fail
            self._call_shards(call)

    def written(self) -> Ids:
        call = "ask", self.key, "written"
        return _merged(self._call_shards(call)) if self.lazy else range(self.spec.rows)

    def mark(self, name: str) -> None:
        if self.lazy:
            self._on_local_shards("mark", name)

    def remembers(self, mark: str) -> bool:
        return self.lazy and all(self._on_local_shards("remembers", mark))

    def changes(self, mark: str, then_mark: str) -> tuple[Tensor, Tensor] | None:
        if None in (by_shard := self._on_local_shards("changes", mark, then_mark)):
            return None
        written, removed = zip(*by_shard, strict=True)
        return _merged(written), _merged(removed)

    def pack(self) -> None:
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
        call = ("accumulate", self.handle.key, addend.handle.key)
        if self.name is None:
            self._defer(call)
        else:
            self._apply(Change("add to a table", self.for_each_shard(call), [self], [addend]))

    def join(self, weight: Table) -> None:
        self._call_shards(("join", self.key, sharded(weight).key))

    def rename(self, label: str | None) -> None:
        self.label = label
        self._defer(("ask", self.handle.key, "rename", label))

    def unshare(self, *, keep_rows: bool = True) -> None:
        """If this is the mean gradient that all trainers share, switch to a private copy."""
        if self.is_mean:
            self._defer(("unshare", self.handle.key, keep_rows))
            self.name, self.is_mean = None, False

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


def _merged(by_shard: Sequence[Tensor]) -> Tensor:
    """Merge the shards' sorted local ids into sorted ids of the whole table."""
    ids = torch.cat([own * len(by_shard) + number for number, own in enumerate(by_shard)])
    ids.numpy().sort(kind="stable")  # which merges sorted runs in linear time
    return ids


def _checksum(values: Ids) -> int:
    if isinstance(values, range):
        return zlib.crc32(repr(values).encode())
    return zlib.crc32(_bytes(values.detach().cpu().flatten().contiguous()).data)


def _bytes(values: Tensor) -> np.ndarray:
    return values.view(torch.uint8).numpy()
