"""A lookup over shards, in stages: plan the routes, request, assemble, and backward.

Each table's part travels as sums of bags or as distinct rows. Shards that share this trainer's
memory write their sums straight into its output.
"""

from __future__ import annotations

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pmt.store import host
from pmt.store.bags import Bags
from pmt.store.base import ADD, CPU, Update
from pmt.store.sharded.batch import Batch, Columns, Features
from pmt.store.sharded.session import Calls, Handle, Session
from pmt.store.sharded.table import ShardedTable
from pmt.store.sharded.wire import Joined, Shared
from pmt_kernels import routing

Gradients = dict[ShardedTable, int]  # the key of each one that is wanted

# With this many times more ids than sums, send sums without counting the distinct rows.
_MAX_REPEATS = 4
# Within a node, adding up the sums of this many shards takes less time than fetching rows.
_FEW_SHARDS = 4
# Fetching rows makes the trainer pool them, so for an unsplit table they must save this much.
_MIN_SAVED_BYTES, _MIN_SAVED_SHARE = 32 << 10, 0.25


class Routed:
    """The calls that pool all the bags of a lookup, and those that carry its gradient."""

    def __init__(self, session: Session, batch: Batch, same_node: bool) -> None:
        self._batch, self._links = batch, session.links
        self._routes = list(_plan(session, batch, same_node))

    def request(self) -> Calls:
        batch, routes = vars(self).pop("_batch"), self._routes
        self._shape = shape = batch.size, batch.columns[-1]
        self._dtype = dtype = batch.tables[0].spec.dtype
        self._shared = self._links.empty(shape, dtype) if type(routes[0]) is _InPlace else None
        requests = [route.request(batch, self._shared) for route in routes]
        self._counts = [len(calls) for calls in requests]
        self.shards = {shard for calls in requests for shard, _ in calls}
        return [call for calls in requests for call in calls]

    def assemble(self, replies: Sequence[Any]) -> Tensor:
        shared, self._shared, rest = self._shared, None, iter(replies)
        output = None if shared is None else shared.tensor
        for route, count in zip(self._routes, self._counts, strict=True):
            if (part := route.assemble(list(itertools.islice(rest, count)))) is None:
                continue
            if route.columns.is_whole:
                return part
            if output is None:
                output = torch.empty(self._shape, dtype=self._dtype, device=CPU)
            route.columns.put(part, output)
        assert output is not None
        return output

    def backward(self, grad: Tensor, keys: Gradients) -> Calls:
        """Only the calls for another node may still refer to `grad`."""
        needed = [route for route in self._routes if not keys.keys().isdisjoint(route.keys)]
        return [call for route in needed for call in route.backward(grad, keys)]


def _plan(session: Session, batch: Batch, same_node: bool) -> Iterator[_Route]:
    features: Features = {}
    for feature, table in enumerate(batch.tables):
        features.setdefault(table, []).append(feature)
    as_rows = _better_as_rows(batch, features, len(session.shards), same_node)
    in_place: Features = {}
    by_width: dict[int, Features] = {}
    by_shards: dict[range, Features] = {}
    for table, own in features.items():
        shards = table.handle.shards
        if table in as_rows:
            by_width.setdefault(table.spec.dim, {})[table] = own
        elif len(shards) == 1 and session.links.same_node[shards[0]] and batch.ids.size:
            in_place[table] = own
        else:
            by_shards.setdefault(shards, {})[table] = own
    if in_place:
        yield _InPlace(Handle(session, session.shards), in_place)
    for group in by_width.values():
        yield _Rows(Handle(session, session.shards), group)
    for shards, group in by_shards.items():
        yield _Sums(Handle(session, shards), group)


def _better_as_rows(
    batch: Batch, features: Features, shards: int, same_node: bool
) -> set[ShardedTable]:
    """Choose the tables that travel as distinct rows, and not as sums of bags.

    The two forms round differently, so the choice must not depend on which node has a shard.
    """
    chosen, doubtful, worth = set(), {}, []
    for table, own in features.items():
        spread = len(table.handle.shards)
        rows, dim, dtype, _, _ = table.spec
        # A maximum's gradient must know which row won, and 16-bit sums must be rounded only once.
        inexact = batch.bags.mode == "max" or dtype.itemsize < 4
        if same_node and (spread == 1 or (spread <= _FEW_SHARDS and not inexact)):
            continue
        limit: float = len(own) * batch.size * spread  # fewer rows than this beat the sums
        if spread == 1:
            saving = max(_MIN_SAVED_BYTES / (dim * dtype.itemsize), _MIN_SAVED_SHARE * limit)
            limit, inexact = 0 if inexact else limit - saving, False
        if inexact or min(batch.count(own), rows) < limit:
            chosen.add(table)
        elif batch.count(own) < _MAX_REPEATS * limit:
            doubtful[table] = own
            worth.append(limit)
    if doubtful:
        counts = batch.distinct_rows(doubtful, shards)[1].sum(axis=0)
        chosen.update(itertools.compress(doubtful, counts < worth))
    return chosen


class _Route(ABC):
    """How some tables' features are sent to the shards, and how their results come back."""

    columns: Columns

    def __init__(self, handle: Handle, features: Features) -> None:
        self.keys = handle.session.keys_of(features)
        self._handle, self._links, self._group = handle, handle.session.links, features

    @abstractmethod
    def request(self, batch: Batch, output: Shared | None) -> Calls: ...

    def assemble(self, replies: list[Any]) -> Tensor | None:
        """Give this route's `columns` of the output, unless the shards have written them."""
        return None

    @abstractmethod
    def backward(self, grad: Tensor, gradients: Gradients) -> Calls: ...

    def _wanted(self, tables: Any, gradients: Gradients) -> dict[int, int]:
        return {self.keys[table]: gradients[table] for table in tables if table in gradients}


class _InPlace(_Route):
    """Whole tables on this node. Their shards read one copy of the input and of the gradient."""

    def request(self, batch: Batch, output: Shared | None) -> Calls:
        self._tables: dict[int, list[ShardedTable]] = {}
        keys: dict[int, dict[int, int]] = {}
        for table, own in self._group.items():
            self._tables.setdefault(shard := table.handle.shards[0], []).append(table)
            keys.setdefault(shard, {}).update(dict.fromkeys(own, self.keys[table]))
        *tensors, mode = batch.bags
        bags = [None if each is None else self._links.share(Joined([each])) for each in tensors]
        dims = [table.spec.dim for table in batch.tables]
        return [(s, ("pool", self._handle.key, keys[s], dims, output, *bags, mode)) for s in keys]

    def backward(self, grad: Tensor, gradients: Gradients) -> Calls:
        head = "backward", self._handle.key, self._links.share(Joined([grad]))
        return [(s, (*head, self._wanted(own, gradients))) for s, own in self._tables.items()]


class _Sums(_Route):
    """Each shard pools its own rows of every bag. The tables must be on the same shards."""

    _lengths: Tensor | None = None  # [batch, features], where the trainer has to take the mean

    def request(self, batch: Batch, output: Shared | None) -> Calls:
        features = [feature for own in self._group.values() for feature in own]
        shards, tables = self._handle.shards, [batch.tables[feature] for feature in features]
        self.columns = Columns(batch.columns, features)
        dims = [table.spec.dim for table in tables]
        head = "pool", self._handle.key, dict(enumerate([self.keys[t] for t in tables])), dims
        ids, _, weights, mode = batch.bags
        shape, links = (batch.size, sum(dims)), self._links
        self._sums = [
            links.empty(shape, tables[0].spec.dtype) if links.same_node[s] and batch.size else None
            for s in shards
        ]
        if len(shards) == 1:
            own = Joined(batch.slices(ids, features)), batch.offsets_of(features)
            scales = None if weights is None else Joined(batch.slices(weights, features))
            return [(shards[0], (*head, self._sums[0], *own, scales, mode))]
        if mode == "mean":
            lengths = batch.offsets_of(features).diff().view(len(features), batch.size)
            self._lengths, self._dims = lengths.clamp_(min=1).T, torch.tensor(dims, device="cpu")
        order, trace = np.array(features), weights is not None
        split = routing.split_bags(batch.ids, batch.offsets, order, batch.size, len(shards), trace)
        rows, offsets, sources = map(torch.from_numpy, split)
        counts = offsets[:, -1].tolist()
        shares = [None] * len(shards) if weights is None else weights[sources].split(counts)
        parts = zip(shards, self._sums, rows.split(counts), offsets, shares, strict=True)
        return [(shard, (*head, *arguments, "sum")) for shard, *arguments in parts]

    def assemble(self, replies: list[Tensor]) -> Tensor:
        shared = vars(self).pop("_sums")
        first, *rest = [r if s is None else s.tensor for s, r in zip(shared, replies, strict=True)]
        total = first if shared[0] else first.clone()  # a reply is a view of its whole message
        return self._divided(functools.reduce(Tensor.add_, rest, total))

    def backward(self, grad: Tensor, gradients: Gradients) -> Calls:
        own = self.columns.pack(grad)
        if self._lengths is not None:
            own = Joined([self._divided(self.columns.take(grad))])
        shards, same_node, key = self._handle.shards, self._links.same_node, self._handle.key
        shared = self._links.share(own) if any(same_node[shard] for shard in shards) else own
        wanted = self._wanted(self.keys, gradients)
        return [(s, ("backward", key, shared if same_node[s] else own, wanted)) for s in shards]

    def _divided(self, sums: Tensor) -> Tensor:
        if self._lengths is None:
            return sums
        return sums / self._lengths.repeat_interleave(self._dims, 1)


class _Rows(_Route):
    """The trainer fetches each distinct row once and pools. The tables must have the same width."""

    def request(self, batch: Batch, output: Shared | None) -> Calls:
        self._features = features = [feature for own in self._group.values() for feature in own]
        self.columns, shards = Columns(batch.columns, features), self._handle.shards
        self._size = batch.size
        rows, counts, positions = batch.distinct_rows(self._group, len(shards))
        _, _, weights, mode = batch.bags
        scales = None if weights is None else torch.cat(batch.slices(weights, features))
        self._bags = Bags(torch.from_numpy(positions), batch.offsets_of(features), scales, mode)
        self._counts = counts.sum(axis=1).tolist()
        calls = []
        for shard, own in zip(shards, torch.from_numpy(rows).split(self._counts), strict=True):
            if held := {t: table for t, table in enumerate(self.keys) if shard in table.shards}:
                keys, sizes = [self.keys[t] for t in held.values()], counts[shard, [*held]].tolist()
                calls.append((shard, ("fetch", self._handle.key, keys, own, sizes)))
        self._asked = [shard for shard, _ in calls]
        return calls

    def assemble(self, replies: list[Tensor]) -> Tensor:
        self._rows = host.DEFAULT.borrow(rows := torch.cat(replies))
        tables = [self._rows] * len(self._features)
        pooled = rows.new_empty(self._size, len(tables) * self._rows.spec.dim)
        self._pooled = host.DEFAULT.pool_into(pooled, tables, self._bags)
        return pooled

    def backward(self, grad: Tensor, gradients: Gradients) -> Calls:
        own = self.columns.take(grad).contiguous()
        gradient = self._pooled.backward([own], [self._rows])[self._rows]
        summed = torch.zeros_like(self._rows.expose())
        host.DEFAULT.update(ADD, [Update(host.DEFAULT.borrow(summed), gradient)])
        parts, wanted = summed.split(self._counts), self._wanted(self.keys, gradients)
        return [(s, ("push", self._handle.key, parts[s], wanted)) for s in self._asked]
