"""Rows of a click log in the layout that the model takes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

MAX_IDS = 1 << 18  # in a batch that is only read or scored, where splitting changes no result


@dataclass(frozen=True)
class LogBatch:
    labels: np.ndarray  # float32 [rows]; zeros if no label was read
    dense: np.ndarray  # float32 [rows, dense features]
    ids: np.ndarray  # int64: every bag of feature 0, then of feature 1, ...
    offsets: np.ndarray  # int64 [categorical features * rows + 1]

    @classmethod
    def from_lengths(
        cls, labels: np.ndarray, dense: np.ndarray, ids: Sequence[np.ndarray], lengths: np.ndarray
    ) -> LogBatch:
        """`ids` are concatenated. The bags' `lengths` have shape [categorical features, rows]."""
        offsets = np.zeros(lengths.size + 1, np.int64)
        np.cumsum(lengths, out=offsets[1:])
        return cls(labels, dense, np.concatenate([offsets[:0], *ids]), offsets)

    @classmethod
    def from_bags(
        cls, labels: np.ndarray, dense: np.ndarray, bags: Sequence[tuple[np.ndarray, np.ndarray]]
    ) -> LogBatch:
        """`bags` has the ids and the lengths of each categorical feature, if there is any."""
        lengths = np.array([lengths for _, lengths in bags], np.int64)
        return cls.from_lengths(labels, dense, [ids for ids, _ in bags], lengths)

    def __len__(self) -> int:
        return len(self.labels)

    def lengths(self) -> np.ndarray:
        """The bags' lengths, [categorical features, rows]."""
        return np.diff(self.offsets).reshape(-1, len(self))

    @property
    def nbytes(self) -> int:
        return self.labels.nbytes + self.dense.nbytes + self.ids.nbytes + self.offsets.nbytes

    def take(self, rows: np.ndarray) -> LogBatch:
        """The rows with these numbers, in this order."""
        starts = self.offsets[:-1].reshape(-1, len(self)).take(rows, 1).ravel()
        lengths = self.offsets[1:].reshape(-1, len(self)).take(rows, 1).ravel() - starts
        offsets = np.zeros(len(starts) + 1, np.int64)
        np.cumsum(lengths, out=offsets[1:])
        places = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
        return LogBatch(self.labels[rows], self.dense.take(rows, 0), self.ids.take(places), offsets)

    def ids_by_feature(self) -> list[np.ndarray]:
        return np.split(self.ids, self.offsets[len(self) :: len(self)])[:-1]

    def inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        """The model's arguments."""
        return torch.as_tensor(self.dense), torch.as_tensor(self.ids), torch.as_tensor(self.offsets)


Span = tuple[LogBatch, int, int]
"""The rows of a batch from a start up to a stop."""


def join(spans: Sequence[Span]) -> LogBatch:
    """One batch of all the rows in `spans`. A span may be empty, but not the batch it is from."""
    labels, dense, ids, lengths = [], [], [], []
    for batch, start, stop in spans:
        starts = np.arange(0, len(batch.offsets) - 1, len(batch))[:, None]
        offsets = batch.offsets[starts + np.arange(start, stop + 1)]  # [features, rows + 1]
        labels.append(batch.labels[start:stop])
        dense.append(batch.dense[start:stop])
        ids.append([batch.ids[first:last] for first, last in offsets[:, [0, -1]].tolist()])
        lengths.append(np.diff(offsets))
    by_feature = [part for feature in zip(*ids, strict=True) for part in feature]
    return LogBatch.from_lengths(
        np.concatenate(labels), np.concatenate(dense), by_feature, np.concatenate(lengths, axis=1)
    )


def rebatch(
    blocks: Iterable[LogBatch], cuts: Iterable[int], max_ids: int | None = None
) -> Iterator[LogBatch]:
    """Cut a stream of rows into batches at the sorted row numbers `cuts`, until either ends.

    A batch is split where it would have more than `max_ids` ids, but a row is never split.
    """
    cuts = iter(cuts)
    row, stop = next(cuts), next(cuts, None)
    first = 0  # the number of the block's first row
    spans: list[Span] = []
    ids = 0  # in `spans`
    for block in blocks:
        end = first + len(block)
        if max_ids:
            before = np.concatenate([[0], block.lengths().sum(0).cumsum()])  # ids before each row
        while stop is not None and row < end:
            start, last = row - first, min(end, stop) - first
            full = False
            if max_ids:
                fit = int(before.searchsorted(before[start] + max_ids - ids, "right")) - 1
                if full := fit < last:
                    last = max(fit, start if spans else start + 1)
                ids += before[last] - before[start]
            spans.append((block, start, last))
            row = first + last
            if full or row == stop:
                yield join(spans)
                spans, ids = [], 0
            if row == stop:
                stop = next(cuts, None)
        if stop is None:
            return
        first = end
    if spans:
        yield join(spans)
