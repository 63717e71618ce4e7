"""Samples of bounded size that do not depend on the order of the rows."""

import numpy as np

from pmt.ctr.batch import LogBatch

_ROWS = 1 << 14
_CELLS = 1 << 22


class DistinctSample:
    """Keeps the `size` distinct keys with the lowest hashes, and all that is known of each."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._hashes = np.zeros(0, np.uint64)
        self.values = np.zeros(0)  # the same whenever a key comes
        self.rows = self.positives = np.zeros(0)

    def add(self, keys: np.ndarray, values: np.ndarray, labels: np.ndarray) -> None:
        hashes = _mixed(keys)
        if len(self._hashes) == self._size:
            low = hashes <= self._hashes[-1]
            hashes, values, labels = hashes[low], values[low], labels[low]
        if len(self._hashes):
            values = np.concatenate([self.values, values])
        hashes, first, slots = np.unique(np.append(self._hashes, hashes), True, True)
        self._hashes, self.values = hashes[: self._size], values[first[: self._size]]
        self.rows = np.bincount(slots, np.append(self.rows, np.ones(len(labels))))[: self._size]
        self.positives = np.bincount(slots, np.append(self.positives, labels))[: self._size]

    @property
    def distinct(self) -> float:
        """How many different keys there were; an estimate once the sample is full."""
        if len(self._hashes) < self._size:
            return len(self._hashes)
        return self._size * 2.0**64 / float(self._hashes[-1])


class RowSample(DistinctSample):
    """A sample of a log's rows. Each categorical cell is reduced to one number."""

    def __init__(self, dense: int, categorical: int) -> None:
        super().__init__(min(_ROWS, _CELLS // (dense + categorical)))
        self._width = dense
        self._weights = _mixed(np.arange(1, dense + categorical + 1)) | np.uint64(1)

    def add_batch(self, batch: LogBatch) -> None:
        sums = np.concatenate([[0], batch.ids.cumsum()])[batch.offsets]
        cells = (np.diff(sums) % 2**32).astype(np.uint32).reshape(-1, len(batch)).T
        values = np.concatenate([batch.dense.view(np.uint32), cells], axis=1)
        self.add(values @ self._weights, values, batch.labels)

    @property
    def dense(self) -> np.ndarray:
        return self.values[:, : self._width].view(np.float32)

    @property
    def cells(self) -> np.ndarray:
        return self.values[:, self._width :]


def quantiles(values: np.ndarray, rows: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Those of `values`, each of which stands for a number of `rows`."""
    return np.quantile(values, shares, weights=rows, method="inverted_cdf")


def _mixed(keys: np.ndarray) -> np.ndarray:
    """SplitMix64's step, which is one to one."""
    x = keys.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        x = (x ^ x >> np.uint64(shift)) * np.uint64(factor)
    return x ^ x >> np.uint64(31)
