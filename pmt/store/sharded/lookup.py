"""A lookup over shards. Each table's part travels as sums of bags or as distinct rows."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from pmt.store import host
from pmt.store.base import ADD, Bags, Table, Update
from pmt.store.sharded.batch import Batch, Columns, Features
from pmt.store.sharded.session import Calls, Handle, Session
from pmt.store.sharded.table import ShardedTable, sharded
from pmt.store.sharded.wire import Joined
from pmt_kernels import routing

Gradients = dict[ShardedTable, ShardedTable]

# With this many times more ids than sums, the distinct rows are not worth counting.
_MAX_REPEATS = 4


class Lookup:
    """Pools bags with one message to each shard. Calling it is the pullback, with one more."""

    def __init__(self, session: Session, tables: Sequence[ShardedTable], bags: Bags) -> None:
        self._session = session
        batch = Batch(tables, bags)
        self._routes = list(_plan(session, batch))
        requests = [route.request(batch) for route in self._routes]
        shape, dtype = (batch.size, batch.columns[-1]), tables[0].spec.dtype
        output = torch.empty(shape, dtype=dtype, device="cpu")

        def finish(replies: list[Tensor]) -> None:
            remaining = iter(replies)
            for route, calls in zip(self._routes, requests, strict=True):
                route.finish(list(itertools.islice(remaining, len(calls))), output)

        session.exchange([call for calls in requests for call in calls], finish)
        self._output = [output]

    def take_output(self) -> Tensor:
        """Autograd keeps the pullback from the output, so the pullback must not keep the output."""
        return self._output.pop()

    def __call__(self, grad: Tensor, tables: Sequence[Table]) -> list[Table]:
        grad = grad.cpu()
        gradients: Gradients = {}
        for table in map(sharded, tables):
            handle = Handle(self._session, table.shards)
            gradients[table] = ShardedTable(table.store, handle, table.spec, True, "batch")
            table.trained = True
        needed = [route for route in self._routes if not gradients.keys().isdisjoint(route.keys)]
        self._session.post([call for route in needed for call in route.pull(grad, gradients)])
        return [gradients[sharded(table)] for table in tables]


def _plan(session: Session, batch: Batch) -> Iterator[_Route]:
    features: Features = {}
    for feature, table in enumerate(batch.tables):
        features.setdefault(table, []).append(feature)
    as_rows = _better_as_rows(batch, features, len(session.shards))
    by_width: dict[int, Features] = {}
    by_place: dict[range, Features] = {}
    for table, own in features.items():
        if table in as_rows:
            by_width.setdefault(table.spec.dim, {})[table] = own
        else:
            by_place.setdefault(table.shards, {})[table] = own
    for group in by_width.values():
        yield _Rows(Handle(session, session.shards), batch, group)
    for shards, group in by_place.items():
        yield _Sums(Handle(session, shards), batch, group)


def _better_as_rows(batch: Batch, features: Features, num_shards: int) -> set[ShardedTable]:
    """The choice depends on the batch and the placement alone, so a rerun rounds the same way."""
    chosen = set()
    sums = {table: len(own) * batch.size * len(table.shards) for table, own in features.items()}
    doubtful: Features = {}
    for table, own in features.items():
        if len(table.shards) == 1:
            continue
        # A maximum's gradient must know which row won, and 16-bit sums must be rounded only once.
        inexact = batch.bags.mode == "max" or table.spec.dtype.itemsize < 4
        if inexact or min(batch.count(own), table.spec.rows) < sums[table]:
            chosen.add(table)
        elif batch.count(own) < _MAX_REPEATS * sums[table]:
            doubtful[table] = own
    if doubtful:
        counts = batch.distinct_rows(doubtful, num_shards)[1].sum(axis=0)
        chosen.update(t for t, rows in zip(doubtful, counts, strict=True) if rows < sums[t])
    return chosen


class _Route(ABC):
    """The way of some tables' features to the shards and back."""

    def __init__(self, handle: Handle, batch: Batch, features: Features) -> None:
        self.keys = {table: table.key for table in features}
        self._handle = handle
        self._features = [feature for own in features.values() for feature in own]
        self._columns = Columns(batch.columns, self._features)
        self._group = features

    @abstractmethod
    def request(self, batch: Batch) -> Calls: ...

    @abstractmethod
    def finish(self, replies: list[Tensor], output: Tensor) -> None: ...

    @abstractmethod
    def pull(self, grad: Tensor, gradients: Gradients) -> Calls: ...


class _Sums(_Route):
    """Each shard pools what it has of every bag. For tables with the same shards."""

    _lengths: Tensor | None = None  # [batch, features], where the trainer has to take the mean

    def request(self, batch: Batch) -> Calls:
        shards, features = self._handle.shards, self._features
        ids, _, weights, mode = batch.bags
        head = ("pool", self._handle.key, [self.keys[batch.tables[f]] for f in features])
        if len(shards) == 1:
            own = Joined(batch.slices(ids, features)), batch.offsets_of(features)
            scales = None if weights is None else Joined(batch.slices(weights, features))
            return [(shards[0], (*head, *own, scales, mode))]
        if mode == "mean":
            lengths = batch.offsets_of(features).diff().view(len(features), batch.size)
            self._lengths = lengths.clamp_(min=1).T
            self._dims = torch.tensor([batch.tables[f].spec.dim for f in features], device="cpu")
        order, trace = np.array(features), weights is not None
        split = routing.split_bags(batch.ids, batch.offsets, order, batch.size, len(shards), trace)
        rows, offsets, sources = map(torch.from_numpy, split)
        counts = offsets[:, -1].tolist()
        shares = [None] * len(shards) if weights is None else weights[sources].split(counts)
        parts = zip(shards, rows.split(counts), offsets, shares, strict=True)
        return [(shard, (*head, *bags, "sum")) for shard, *bags in parts]

    def finish(self, replies: list[Tensor], output: Tensor) -> None:
        total = replies[0]
        for reply in replies[1:]:
            total += reply
        self._columns.put(self._divided(total), output)

    def pull(self, grad: Tensor, gradients: Gradients) -> Calls:
        own = self._columns.pack(grad)
        if self._lengths is not None:
            own = Joined([self._divided(self._columns.take(grad))])
        tables = [table for table in self.keys if table in gradients]
        keys = [self.keys[t] for t in tables], [gradients[t].handle.key for t in tables]
        return [(s, ("pull_back", self._handle.key, own, *keys)) for s in self._handle.shards]

    def _divided(self, sums: Tensor) -> Tensor:
        if self._lengths is None:
            return sums
        return sums / self._lengths.repeat_interleave(self._dims, 1)


class _Rows(_Route):
    """The trainer fetches each row once, and pools. For tables of the same width."""

    def request(self, batch: Batch) -> Calls:
        shards, features = self._handle.shards, self._features
        rows, counts, positions = batch.distinct_rows(self._group, len(shards))
        _, _, weights, mode = batch.bags
        scales = None if weights is None else torch.cat(batch.slices(weights, features))
        self._bags = Bags(torch.from_numpy(positions), batch.offsets_of(features), scales, mode)
        self._counts = counts.sum(axis=1).tolist()
        calls = []
        for shard, own in zip(shards, torch.from_numpy(rows).split(self._counts), strict=True):
            held = [t for t, table in enumerate(self.keys) if shard in table.shards]
            if held:
                keys = [key for table, key in self.keys.items() if shard in table.shards]
                sizes = counts[shard, held].tolist()
                calls.append((shard, ("fetch", self._handle.key, keys, own, sizes)))
        self._asked = [shard for shard, _ in calls]
        return calls

    def finish(self, replies: list[Tensor], output: Tensor) -> None:
        self._matrix = torch.cat(replies)
        self._rows = host.DEFAULT.borrow(self._matrix)
        pooled, self._pullback = host.DEFAULT.pool([self._rows] * len(self._features), self._bags)
        self._columns.put(pooled, output)

    def pull(self, grad: Tensor, gradients: Gradients) -> Calls:
        [gradient] = self._pullback(self._columns.take(grad), [self._rows])
        summed = torch.zeros_like(self._matrix)
        host.DEFAULT.update(ADD, [Update(host.DEFAULT.borrow(summed), gradient)])
        parts = summed.split(self._counts)
        keys = {key: gradients[t].handle.key for t, key in self.keys.items() if t in gradients}
        return [(s, ("push", self._handle.key, parts[s], keys)) for s in self._asked]
