"""A lookup's input and output, cut up by feature."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pmt.store.base import Bags
from pmt.store.sharded.table import ShardedTable
from pmt.store.sharded.wire import Joined
from pmt_kernels import routing

Features = dict[ShardedTable, list[int]]


class Batch:
    """A lookup's input, feature by feature."""

    def __init__(self, tables: Sequence[ShardedTable], bags: Bags) -> None:
        self.tables, self.bags = tables, bags
        self.ids, self.offsets = bags.ids.numpy(), bags.offsets.numpy()
        self.size = (len(self.offsets) - 1) // len(tables)
        self.starts = bags.starts(len(tables))
        self.columns = [0, *itertools.accumulate(table.spec.dim for table in tables)]
        self._distinct: tuple[Features, tuple[np.ndarray, ...]] | None = None

    def count(self, features: list[int]) -> int:
        return sum(self.starts[feature + 1] - self.starts[feature] for feature in features)

    def slices(self, values: Tensor, features: list[int]) -> list[Tensor]:
        """The features' part of the ids, or of anything that has one value for each id."""
        return [values[self.starts[first] : self.starts[end]] for first, end in _runs(features)]

    def offsets_of(self, features: list[int]) -> Tensor:
        offsets = np.zeros(len(features) * self.size + 1, np.int64)
        at = 0
        for first, end in _runs(features):
            own = self.offsets[first * self.size + 1 : end * self.size + 1]
            np.add(own, offsets[at] - self.starts[first], out=offsets[at + 1 :][: len(own)])
            at += len(own)
        return torch.from_numpy(offsets)

    def distinct_rows(self, features: Features, num_shards: int) -> tuple[np.ndarray, ...]:
        """Find the distinct rows on each shard. Cached, since planning and routing both ask."""
        if self._distinct is None or list(self._distinct[0]) != list(features):
            order = np.array([feature for own in features.values() for feature in own])
            tables = np.array([(len(o), t.shards[0], len(t.shards)) for t, o in features.items()])
            lookup = self.ids, self.offsets, order, self.size
            self._distinct = features, routing.distinct_rows(*lookup, tables, num_shards)
        return self._distinct[1]


def _runs(features: list[int]) -> list[tuple[int, int]]:
    """Merge consecutive features into (first, end) pairs."""
    runs: list[tuple[int, int]] = []
    for feature in features:
        first = runs.pop()[0] if runs and runs[-1][1] == feature else feature
        runs.append((first, feature + 1))
    return runs


class Columns:
    """Some features' part of an output or of its gradient, given where each feature starts."""

    def __init__(self, starts: list[int], features: list[int]) -> None:
        self._spans = [(starts[first], starts[end]) for first, end in _runs(features)]
        self._widths = [end - start for start, end in self._spans]
        self.is_whole = self._spans == [(0, starts[-1])]
        gaps = {b[0] - a[0] for a, b in itertools.pairwise(self._spans)}
        # Equal tables go to the shards round-robin, so a shard's spans are often evenly spaced.
        # One strided view then covers them all, and copies faster.
        self._gap = max(0, *gaps) if len(gaps) == len(set(self._widths)) == 1 else 0

    def _views(self, whole: Tensor) -> list[Tensor]:
        if not self._gap:
            return [whole[:, start:end] for start, end in self._spans]
        return [
            whole[:, self._spans[0][0] : self._spans[-1][1]].unfold(1, self._widths[0], self._gap)
        ]

    def put(self, part: Tensor, whole: Tensor) -> None:
        sources = [part] if self._gap else part.split(self._widths, 1)
        for target, source in zip(self._views(whole), sources, strict=True):
            target.copy_(source.view(target.shape))

    def take(self, whole: Tensor) -> Tensor:
        """These features' columns of `whole`, possibly as a view."""
        views = self._views(whole)
        return views[0].flatten(1) if len(views) == 1 else torch.cat(views, 1)

    def pack(self, whole: Tensor) -> Joined:
        """Like `take`, but for a message and with no copy. The receiver must `flatten(1)` it."""
        return Joined(self._views(whole), 1)
