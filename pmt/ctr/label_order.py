"""Finds a log whose order follows its label so closely that shuffling cannot make up for it."""

import math

import numpy as np

from pmt.ctr.options import Options
from pmt.ctr.schema import LogError

_BINS = 1 << 16
_MAX_ODDS_RATIO = 10  # between the training rows and the holdout
_CHANCE = 1e-5  # what is likelier than this in a shuffled log is let through


class LabelOrder:
    """Counts the positive labels in runs of rows, which grow so that memory does not."""

    def __init__(self) -> None:
        self._positives = np.zeros(_BINS, np.int64)
        self._rows, self._width = 0, 1  # rows in all, and in a bin
        self._changes = 0  # from one row's label to the next
        self._last = np.zeros(0, np.float32)

    def add(self, labels: np.ndarray) -> None:
        while self._rows + len(labels) > _BINS * self._width:
            self._positives = np.pad(self._positives.reshape(-1, 2).sum(1), (0, _BINS // 2))
            self._width *= 2
        np.add.at(self._positives, (self._rows + np.flatnonzero(labels)) // self._width, 1)
        self._changes += int(np.count_nonzero(np.diff(labels, prepend=self._last)))
        self._rows, self._last = self._rows + len(labels), labels[-1:]

    def check(self, options: Options, rows_train: int) -> None:
        files = ", ".join(options.files)
        if options.max_rows and options.shuffle and len(options.files) > 1 and self._is_sorted():
            raise LogError(
                f"{files}: the rows are sorted by label, and with --max-rows the files are trained "
                "in that order; join them into one file, and add --split random"
            )
        if options.split == "last":
            self._check_split(rows_train, files)

    def _is_sorted(self) -> bool:
        orders = _log_choices(self._rows, int(self._positives.sum()))  # two of which are sorted
        return self._changes == 1 and math.log(2) - orders < math.log(_CHANCE)

    def _check_split(self, rows_train: int, files: str) -> None:
        """Refuse to hold out the rows from `rows_train` on, if their scores would mean nothing."""
        before, after = rows_train // self._width, -(-rows_train // self._width)
        rows = np.array([before * self._width, self._rows - after * self._width])
        if rows.min() <= 0:
            return
        ones = np.array([self._positives[:before].sum(), self._positives[after:].sum()])
        zeros, is_sorted = rows - ones, self._is_sorted()
        low, high = sorted([float(ones[0]) * zeros[1], float(ones[1]) * zeros[0]])
        # The chance of these very counts if the rows were shuffled, which is hypergeometric.
        chance = sum(map(_log_choices, rows, ones)) - _log_choices(rows.sum(), ones.sum())
        if is_sorted or (high > _MAX_ODDS_RATIO * low and chance < math.log(_CHANCE)):
            training, holdout = (f"{100 * rate:.3g}%" for rate in ones / rows)
            order = "are sorted by label" if is_sorted else "are in an order that follows the label"
            raise LogError(
                f"{files}: the rows {order}: it is 1 in {training} of the training rows, but in "
                f"{holdout} of the last {self._rows - rows_train:,}, which would be held out; "
                "add --split random"
            )


def _log_choices(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)
