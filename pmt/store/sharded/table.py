"""A table whose pieces are on shards."""

from __future__ import annotations

import zlib

import numpy as np
import torch
from torch import Tensor

from pmt.atomic import uninterrupted
from pmt.errors import Error
from pmt.internals import backward_pass
from pmt.store import blocks
from pmt.store.base import Ids, Spec, Table
from pmt.store.init import ZEROS, Init
from pmt.store.sharded import placement, sharing
from pmt.store.sharded.session import Handle
from pmt.store.sharded.sharing import Role, SharedStore, SharedTable
from pmt.store.sharded.worker import Call

NOT_AVERAGED = (
    "this gradient is one trainer's, but its table is shared by all; wrap the model in "
    "pmt.DistributedDataParallel, run the last backward before a step outside no_sync(), "
    "and change .grad only in place"
)


class ShardedTable(SharedTable):
    def __init__(
        self, store: SharedStore, handle: Handle, spec: Spec, lazy: bool, role: Role = "own"
    ) -> None:
        self.store, self.handle, self.spec, self.lazy, self.init = store, handle, spec, lazy, ZEROS
        self.shards = handle.shards
        self.role = role
        self.trained = False  # from then on, trainers that write to it must write the same

    @property
    def objection(self) -> Error | None:
        """Why this table cannot go into a change of one that several trainers share."""
        return Error(NOT_AVERAGED) if self.role == "batch" else None

    @property
    def averaged(self) -> bool:
        return self.store.trainers.size == 1 or self.role == "mean"

    def beside(self, other: Table) -> bool:
        return super().beside(other) and self.shards == sharded(other).shards

    def read(self, ids: Ids) -> Tensor:
        key, routes = self.key, list(placement.route(ids, self.shards))
        rows = torch.empty(len(ids), self.spec.dim, dtype=self.spec.dtype, device="cpu")
        calls = [(shard, ("read", key, own)) for shard, _, own in routes]

        def gather(replies: list[Tensor]) -> Tensor:
            for (_, positions, _), reply in zip(routes, replies, strict=True):
                # Not by torch, whose threads would be woken and stopped again for every block.
                _bytes(rows)[positions] = _bytes(reply)
            return rows

        return self.handle.session.exchange(calls, gather)

    def write(self, ids: Ids, rows: Tensor) -> None:
        def scatter() -> None:
            key, routes = self.key, placement.route(ids, self.shards)
            self.handle.session.call([(s, ("write", key, own, rows[at])) for s, at, own in routes])

        self.note_change()
        if self.store.trainers.alone or not self.shared:
            return scatter()
        # As in DistributedDataParallel, a model starts from the first trainer's values.
        purpose = f"write rows (checksum {_checksum(ids)})"
        sharing.change(purpose, [self], scatter, _checksum(rows) if self.trained else None)

    def fill(self, init: Init, *, keep_written: bool = False) -> None:
        if not keep_written:
            self.leave_mean(keep_rows=False)

        def reset() -> None:
            call = ("fill", self.key, init, keep_written)

            def note() -> None:
                self.handle.session.defer(self.shards if self.lazy else (), call)
                self.init = init

            uninterrupted(note)
            if not self.lazy:  # this takes memory or disk space, and so it can fail
                self.everywhere(call)

        sharing.change("fill a table", [self], reset)
        if self.role == "batch" and not keep_written:
            self.role = "own"
        self.note_change()

    def written(self) -> Ids:
        key, n = self.key, len(self.shards)
        if not self.lazy:
            return range(self.spec.rows)
        pieces = self.everywhere(("written", key))
        if n == 1:
            return pieces[0]
        ids = torch.cat([blocks.as_tensor(own) * n + i for i, own in enumerate(pieces)])
        ids.numpy().sort(kind="stable")  # which merges sorted runs in linear time
        return ids

    def accumulate(self, other: Table) -> None:
        addend = sharded(other)
        # This runs in backward, where a trainer must not fail alone: a new loss can wait.
        if self.handle.session is not addend.handle.session:
            self.handle.session.check()
            addend.handle.session.check()
        self.leave_mean()
        call = ("accumulate", self.handle.key, addend.handle.key)
        sharing.change("add to a table", [self], lambda: self._defer(call), addend.objection)
        if addend.role == "batch":
            self.role = "batch"

    def join(self, weight: Table) -> None:
        self.everywhere(("join", self.key, sharded(weight).key))

    def rename(self, label: str | None) -> None:
        self.label = label
        self._defer(("rename", self.handle.key, label))

    def note_change(self) -> None:
        """Whatever a backward pass writes comes from this trainer's batch."""
        if self.role == "own" and backward_pass() != -1:
            self.role = "batch"

    def leave_mean(self, *, keep_rows: bool = True) -> None:
        """Become this trainer's own gradient, if this is the one that all trainers share."""
        if self.role == "mean":
            self._defer(("unshare", self.handle.key, keep_rows))
            self.role, self.name = "own", None

    def everywhere(self, call: Call) -> list[Ids]:
        return self.handle.session.call([(shard, call) for shard in self.shards])

    def _defer(self, call: Call) -> None:
        uninterrupted(lambda: self.handle.session.defer(self.shards, call))


def sharded(table: Table) -> ShardedTable:
    if not isinstance(table, ShardedTable):
        raise Error("a sharded table cannot be combined with one in another storage")
    return table


def _checksum(values: Ids) -> int:
    if isinstance(values, range):
        return zlib.crc32(repr(values).encode())
    return zlib.crc32(_bytes(values.detach().cpu().flatten().contiguous()).data)


def _bytes(values: Tensor) -> np.ndarray:
    return values.view(torch.uint8).numpy()
