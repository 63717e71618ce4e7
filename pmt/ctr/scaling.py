"""Turns raw dense values into a model's inputs, whatever their units and spread.

A number is encoded piecewise linearly between its quantiles (Gorishniy et al., 2022): each bucket
is an input that rises by 1 as the number crosses it. A vector's elements are standardised.
"""

import numpy as np
import torch
from torch import Tensor, nn

from pmt.ctr.reader.sample import RowSample, quantiles
from pmt.ctr.schema import Scale, Schema

BUCKETS = 32
_MAX_INPUTS = 4096  # with many columns, each has fewer buckets
_MAX_DEVIATIONS = 5.0
_UNUSED = Scale(centre=0.0, factor=0.0, low=0.0, high=0.0)
_TINY = 1e-30  # a narrower bucket's factor would overflow


class Scaling(nn.Module):
    """Its scales are buffers, so checkpoints carry them into the runs that continue this one."""

    sources: Tensor
    scales: Tensor

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        buckets = _buckets(schema)
        sources = torch.repeat_interleave(torch.where(torch.tensor(_in_vector(schema)), 1, buckets))
        self.width = len(sources)
        self.register_buffer("sources", sources, persistent=False)
        scales = torch.tensor(schema.scales or [_UNUSED] * self.width, dtype=torch.float32)
        self.register_buffer("scales", scales.T.contiguous())

    def forward(self, dense: Tensor) -> Tensor:
        centre, factor, low, high = self.scales.unbind()
        return dense.index_select(1, self.sources).sub_(centre).mul_(factor).clamp_(low, high)


def fit_scales(schema: Schema, sample: RowSample) -> tuple[Scale, ...]:
    scales, buckets = [], _buckets(schema)
    for values, in_vector in zip(sample.dense.T, _in_vector(schema), strict=True):
        values = values.astype(np.float64)
        if in_vector:
            scales.append(_standardised(values, sample.rows))
        else:
            scales += _bucketed(values, sample.rows, buckets)
    return tuple(scales)


def _standardised(values: np.ndarray, rows: np.ndarray) -> Scale:
    mean = np.average(values, weights=rows)
    deviation = np.sqrt(np.average((values - mean) ** 2, weights=rows))
    if deviation < _TINY or values.min() == values.max():
        return _UNUSED
    return Scale(float(mean), float(1 / deviation), -_MAX_DEVIATIONS, _MAX_DEVIATIONS)


def _bucketed(values: np.ndarray, rows: np.ndarray, buckets: int) -> list[Scale]:
    knots, slots = np.unique(values, return_inverse=True)
    if len(knots) > buckets + 1:
        # A value in most rows, such as 0, must not use up the buckets of all the others.
        counts = np.bincount(slots, rows)
        for _ in range(8):
            counts = np.minimum(counts, counts.sum() / buckets)
        knots = np.unique(quantiles(knots, counts, np.linspace(0, 1, buckets + 1)))
    scales = []
    for left, width in zip(knots[:-1].tolist(), np.diff(knots).tolist(), strict=True):
        if width > _TINY:
            mean = float(np.average(np.clip((values - left) / width, 0, 1), weights=rows))
            scales.append(Scale(left + mean * width, 1 / width, -mean, 1 - mean))
    return scales + [_UNUSED] * (buckets - len(scales))


def _buckets(schema: Schema) -> int:
    return min(BUCKETS, max(2, _MAX_INPUTS // max(1, len(schema.dense))))


def _in_vector(schema: Schema) -> list[bool]:
    lengths = dict(schema.vectors)
    return [name in lengths for name in schema.dense for _ in range(lengths.get(name, 1))]
