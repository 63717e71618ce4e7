"""Samples of bounded size that do not depend on the order of the rows."""

from typing import NamedTuple

import numpy as np

from pmt.ctr.batch import LogBatch

_ROWS = 1 << 14
_CELLS = 1 << 22


class Sampled(NamedTuple):
    """Some distinct keys: the values that come with each, its rows, and how many are positive."""

    values: np.ndarray
    rows: np.ndarray
    positives: np.ndarray
    distinct: float  # keys in all; an estimate if some were dropped


class DistinctSampler:
    """Keeps the `size` distinct keys with the lowest hashes. A key's values never differ."""

    def __init__(self, size: int) -> None:
        self._size, self._limit = size, np.uint64(2**64 - 1)
        self._parts: list[tuple[np.ndarray, ...]] = []
        self._held = 0

    def add(self, keys: np.ndarray, values: np.ndarray, labels: np.ndarray) -> None:
        hashes = _mixed(keys)
        low = np.flatnonzero(hashes <= self._limit)
        if len(low) or not self._parts:
            self._parts.append((hashes[low], values[low], np.ones(len(low)), labels[low]))
            self._held += len(low)
        if self._held > 2 * self._size:
            self.result()

    def result(self) -> Sampled:
        parts = self._parts or [(np.zeros(0),) * 4]
        hashes, values, *counts = map(np.concatenate, zip(*parts, strict=True))
        hashes, first, slots = np.unique(hashes, return_index=True, return_inverse=True)
        hashes, values = hashes[: self._size], values[first[: self._size]]
        rows, positives = (np.bincount(slots, each)[: self._size] for each in counts)
        self._parts, self._held = [(hashes, values, rows, positives)], len(hashes)
        if len(hashes) == self._size:
            self._limit = hashes[-1]
        return Sampled(values, rows, positives, len(hashes) * 2.0**64 / float(self._limit))


class RowSample(NamedTuple):
    """Some of a log's distinct rows, how often each occurs, and how often as a positive."""

    dense: np.ndarray
    cells: np.ndarray  # one number for each categorical cell
    rows: np.ndarray
    positives: np.ndarray


class RowSampler:
    def __init__(self, dense: int, categorical: int) -> None:
        self._sampler = DistinctSampler(min(_ROWS, _CELLS // (dense + categorical)))
        self._dense = dense
        self._weights = _mixed(np.arange(dense + categorical)) | np.uint64(1)

    def add(self, batch: LogBatch) -> None:
        sums = np.concatenate([[0], batch.ids.cumsum()])[batch.offsets]
        cells = np.diff(sums).astype(np.uint32).reshape(-1, len(batch)).T
        values = np.concatenate([batch.dense.view(np.uint32), cells], axis=1)
        self._sampler.add(values @ self._weights, values, batch.labels)

    def result(self) -> RowSample:
        values, rows, positives, _ = self._sampler.result()
        values = values.astype(np.uint32).reshape(len(rows), len(self._weights))
        dense, cells = np.split(values, [self._dense], axis=1)
        return RowSample(dense.view(np.float32), cells, rows, positives)


def quantiles(values: np.ndarray, rows: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Those of `values`, each of which stands for a number of `rows`."""
    return np.quantile(values, shares, weights=rows, method="inverted_cdf")


def _mixed(keys: np.ndarray) -> np.ndarray:
    """SplitMix64's step, which is one to one."""
    x = keys.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        x = (x ^ x >> np.uint64(shift)) * np.uint64(factor)
    return x ^ x >> np.uint64(31)
