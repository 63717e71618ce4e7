"""Checking and reducing bags in torch's own ops, for tracing.

Nothing here turns a tensor's value into a Python number, so every size stays symbolic. A bag's
`bounds` are its offsets with the last one included. Ids past the last bound fall into one more
bag, which is dropped.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pmt.exporter.targets import Target
from pmt.internals import assert_value
from pmt.serving.lookups import BAD_OFFSETS
from pmt.store.base import wide_dtype
from pmt.store.lookup import Lookup


class Pooling(NamedTuple):
    """How some rows are pooled."""

    bounds: Tensor  # checked
    weights: Tensor | None  # one for each row
    mode: str
    padding: Tensor | None = None  # for each row, whether it is skipped

    @classmethod
    def of(cls, lookup: Lookup[str], target: Target) -> Pooling:
        ids, offsets, weights = lookup.ids, lookup.offsets, lookup.weights
        flat = ids.flatten()
        if offsets is None:
            bounds = torch.arange(ids.shape[0] + 1) * ids.shape[1]
        else:
            bounds = as_dtype(offsets, torch.int64)
            count = torch.full((1,), flat.shape[0], dtype=torch.int64)
            if not lookup.include_last_offset:
                bounds = torch.cat([bounds, count])
            last = bounds.shape[0] - 1
            ends = torch.cat([bounds.narrow(0, 1, last), count])
            good = [bounds.narrow(0, 0, 1) == 0, bounds <= ends]
            if not lookup.allow_trailing_ids:
                good.append(bounds.narrow(0, last, 1) == count)
            bounds = checked(bounds, torch.cat(good), BAD_OFFSETS, target)
        padding = None if lookup.padding_idx is None else flat == lookup.padding_idx
        return cls(bounds, None if weights is None else weights.flatten(), lookup.mode, padding)

    @property
    def number(self) -> int:
        return self.bounds.shape[0] - 1

    def pool(self, matrix: Tensor, rows: Tensor) -> Tensor:
        """Reduce the `rows` of a float32 or float64 matrix, of which none is padding."""
        weights = None if self.weights is None else as_dtype(self.weights, matrix.dtype)
        pooled = F.embedding_bag(
            rows, matrix, self.bounds, mode=self.mode, per_sample_weights=weights
        )
        return pooled.narrow(0, 0, self.number)

    def reduce(self, rows: Tensor, target: Target) -> Tensor:
        """Reduce rows that have been gathered, one for each id."""
        wide = as_dtype(rows, wide_dtype(rows.dtype))
        if self.padding is None and not target.portable:
            return as_dtype(self.pool(wide, torch.arange(rows.shape[0])), rows.dtype)
        bag = segments(self.bounds, rows)
        if self.padding is not None:
            bag = torch.where(self.padding, self.number, bag)
        if self.weights is not None:
            wide = wide * as_dtype(self.weights, wide.dtype).unsqueeze(1)
        pooled = _scatter(wide, bag, self.number + 1, self.mode)
        return as_dtype(pooled.narrow(0, 0, self.number), rows.dtype)


def _scatter(rows: Tensor, bag: Tensor, bags: int, mode: str) -> Tensor:
    index, shape = bag.unsqueeze(1).expand_as(rows), (bags, rows.shape[1])
    if mode == "max":
        pooled = rows.new_full(shape, -torch.inf).scatter_reduce(0, index, rows, "amax")
    else:
        pooled = rows.new_zeros(shape).scatter_add(0, index, rows)
    if mode == "sum":
        return pooled
    counts = bag.new_zeros(bags).scatter_add(0, bag, torch.ones_like(bag)).unsqueeze(1)
    return torch.where(counts > 0, pooled / counts if mode == "mean" else pooled, 0)


def segments(bounds: Tensor, ids: Tensor) -> Tensor:
    """For each id, the number of the segment that it is in."""
    ends = bounds.new_zeros(ids.shape[0] + 1).scatter_add(0, bounds, torch.ones_like(bounds))
    return ends.cumsum(0).narrow(0, 0, ids.shape[0]) - 1


def bounds_of(lengths: Tensor) -> Tensor:
    # Not F.pad, which AOTInductor compiles into a read past an empty tensor.
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0, dtype=lengths.dtype)])


def padded(values: Tensor, bounds: Tensor, length: int, padding: float) -> Tensor:
    """[bags, length, ...]: the first values of each bag, and then the padding."""
    bags, bounds = bounds.shape[0] - 1, as_dtype(bounds, torch.int64).unsqueeze(1)
    positions = bounds.narrow(0, 0, bags) + torch.arange(length)
    positions = torch.where(positions < bounds.narrow(0, 1, bags), positions + 1, 0)
    source = torch.cat([values.new_full((1, *values.shape[1:]), padding), values])
    return source.index_select(0, positions.flatten()).view(bags, length, *values.shape[1:])


def as_dtype(values: Tensor, dtype: torch.dtype) -> Tensor:
    """`values.to(dtype)`, without the two nodes that it adds to a graph when it does nothing."""
    return values if values.dtype == dtype else values.to(dtype)


def checked(values: Tensor, good: Tensor, message: str, target: Target) -> Tensor:
    """Make the program raise unless all is good. It never goes on to use bad values as indices."""
    if target.eager:
        assert_value(good.all(), message)
        return values
    if target.portable:
        return values + zero_if(good).view(())
    assert_value(fine := _all(good), message)
    return values * fine.view(())  # a compiler may move the assertion to after the lookup


def zero_if(good: Tensor) -> Tensor:
    """[0] if all is good. Otherwise it fails, as every runtime refuses an index past the end."""
    return torch.zeros(1, dtype=torch.int64).index_select(0, 1 - _all(good).long())


def _all(good: Tensor) -> Tensor:
    return good.logical_not().flatten().sum(0, keepdim=True, dtype=torch.int64) == 0
