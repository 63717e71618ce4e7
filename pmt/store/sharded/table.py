"""A table whose pieces are on shards."""

from __future__ import annotations

import operator
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pmt.atomic import uninterrupted
from pmt.errors import Error
from pmt.store.base import Ids, Spec, Store, Table
from pmt.store.init import ZEROS, Init
from pmt.store.sharded import placement
from pmt.store.sharded.session import Calls, Handle
from pmt.store.sharded.team import Change, SharedTable, Team
from pmt.store.sharded.worker import Call


class ShardedTable(SharedTable):
    init = ZEROS

    def __init__(self, store: Store, team: Team, handle: Handle, spec: Spec, lazy: bool) -> None:
        self.store, self.team, self.handle, self.spec, self.lazy = store, team, handle, spec, lazy

    def new_gradient(self) -> ShardedTable:
        """A handle for a gradient of this table. A later call creates it on the shards."""
        self.trained, own = True, self.handle
        return ShardedTable(self.store, self.team, Handle(own.session, own.shards), self.spec, True)

    def colocated(self, other: Any) -> bool:
        if self.store is not other.store or self.spec.rows != other.spec.rows:
            return False
        return bool(self.handle.shards == other.handle.shards)

    def read(self, ids: Ids) -> Tensor:
        key, routes = self.key, list(placement.route(ids, self.shards))
        rows = torch.empty(len(ids), self.spec.dim, dtype=self.spec.dtype, device="cpu")
        replies = self.handle.session.call([(s, ("read", key, own)) for s, _, own in routes])
        for (_, positions, _), reply in zip(routes, replies, strict=True):
            # NumPy copies them, since torch would wake and stop its threads for every block.
            _bytes(rows)[positions] = _bytes(reply)
        return rows

    def write(self, ids: Ids, rows: Tensor) -> None:
        key, routes = self.key, placement.route(ids, self.shards)
        calls = [(shard, ("write", key, own, rows[at])) for shard, at, own in routes]
        if self.role == "own":
            self.handle.session.call(calls)
            return
        purpose = f"write rows (checksum {_checksum(ids)})"
        self.team.apply(Change(purpose, calls, [self], terms=self.trained and _checksum(rows)))

    def fill(self, init: Init, *, keep_written: bool = False) -> None:
        if not keep_written:
            self.leave_mean(keep_rows=False)
        call = ("fill", self.key, init, keep_written)

        def note() -> None:
            self.handle.session.defer(self.shards if self.lazy else (), call)
            self.init = init

        if self.role != "own":
            # Trainers draw different seeds, so those are not compared, and rank 0's is used.
            terms = tuple(init._replace(seed=0)), keep_written
            change = Change("fill a table", self.to_all(call), [self], terms=terms)
            self.init = self.team.apply(change)[0]
            return
        uninterrupted(note)
        if not self.lazy:  # this takes memory or disk space, and so it can fail
            self.everywhere(call)

    def written(self) -> Ids:
        key = self.key
        return _merged(self.everywhere(("written", key))) if self.lazy else range(self.spec.rows)

    def mark(self, name: str) -> None:
        if self.lazy:
            self._on_pieces("mark", name)

    def remembers(self, mark: str) -> bool:
        return self.lazy and all(self._on_pieces("remembers", mark))

    def changes(self, mark: str, then_mark: str) -> tuple[Tensor, Tensor] | None:
        if None in (pieces := self._on_pieces("changes", mark, then_mark)):
            return None
        written, removed = zip(*pieces, strict=True)
        return _merged(written), _merged(removed)

    def pack(self) -> None:
        self._on_pieces("pack")

    def _on_pieces(self, method: str, *arguments: Any) -> list[Any]:
        return self.store.visit(operator.methodcaller(method, *arguments), [self])

    def accumulate(self, other: Table) -> None:
        addend = sharded(other)
        # This runs in backward, where a trainer that raised alone would leave the others waiting.
        # So only a table from replaced shards raises here; a later call reports a new loss.
        if self.handle.session is not addend.handle.session:
            self.handle.session.check()
            addend.handle.session.check()
        self.leave_mean()
        call = ("accumulate", self.handle.key, addend.handle.key)
        if self.role == "own":
            self._defer(call)
        else:
            self.team.apply(Change("add to a table", self.to_all(call), [self], [addend]))

    def join(self, weight: Table) -> None:
        self.everywhere(("join", self.key, sharded(weight).key))

    def rename(self, label: str | None) -> None:
        self.label = label
        self._defer(("rename", self.handle.key, label))

    def leave_mean(self, *, keep_rows: bool = True) -> None:
        """If this is the mean gradient that all trainers share, switch to a private copy."""
        if self.role == "mean":
            self._defer(("unshare", self.handle.key, keep_rows))
            self.role, self.name = "own", None

    def to_all(self, call: Call) -> Calls:
        return [(shard, call) for shard in self.shards]

    def everywhere(self, call: Call) -> list[Any]:
        return self.handle.session.call(self.to_all(call))

    def _defer(self, call: Call) -> None:
        uninterrupted(lambda: self.handle.session.defer(self.shards, call))


def sharded(table: Table) -> ShardedTable:
    if not isinstance(table, ShardedTable):
        raise Error("a sharded table cannot be combined with one in another storage")
    return table


def _merged(pieces: Sequence[Tensor]) -> Tensor:
    """Merge the pieces' sorted local ids into sorted ids of the whole table."""
    ids = torch.cat([own * len(pieces) + number for number, own in enumerate(pieces)])
    ids.numpy().sort(kind="stable")  # which merges sorted runs in linear time
    return ids


def _checksum(values: Ids) -> int:
    if isinstance(values, range):
        return zlib.crc32(repr(values).encode())
    return zlib.crc32(_bytes(values.detach().cpu().flatten().contiguous()).data)


def _bytes(values: Tensor) -> np.ndarray:
    return values.view(torch.uint8).numpy()
