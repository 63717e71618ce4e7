"""AUC and log loss over any number of rows, in fixed memory."""

import numpy as np
import torch
import torch.distributed as dist

# Logits within 0.00004 of each other may tie, which moves a real model's AUC by about 1e-7.
_BINS = 1 << 20
_LIMIT = 20.0


class Metrics:
    def __init__(self) -> None:
        self._counts = np.zeros((2, _BINS), np.int64)  # rows by label and logit
        self._loss = 0.0

    def add(self, logits: np.ndarray, labels: np.ndarray) -> None:
        logits = logits.astype(np.float64)
        bins = (np.clip(logits / _LIMIT, -1, 1) + 1) / 2 * (_BINS - 1)
        np.add.at(self._counts, (labels.astype(np.intp), bins.astype(np.intp)), 1)
        self._loss += float(np.sum(np.logaddexp(0, logits) - labels * logits))

    def sum_over_ranks(self) -> None:
        """Give every trainer the metrics of the rows that they all have added."""
        loss = torch.tensor(self._loss, dtype=torch.float64)
        dist.all_reduce(loss)
        dist.all_reduce(torch.from_numpy(self._counts))
        self._loss = loss.item()

    @property
    def auc(self) -> float | None:
        """The chance that a positive row outranks a negative one; None unless there are both."""
        negatives, positives = self._counts[:, self._counts.any(0)].astype(np.float64)
        pairs = negatives.sum() * positives.sum()
        outranked = np.cumsum(negatives) - negatives / 2
        return float(positives @ outranked / pairs) if pairs else None

    @property
    def logloss(self) -> float | None:
        rows = int(self._counts.sum())
        return self._loss / rows if rows else None
