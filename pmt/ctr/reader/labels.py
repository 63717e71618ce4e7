"""Turns cells into labels."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from pmt.ctr.reader.numbers import TRUTHS, NumberReader, is_missing, is_numeric
from pmt.ctr.reader.source import LogColumn


class LabelReader:
    """Reads the labels of one file as 0 and 1."""

    def __init__(self, threshold: float | None, numbers: NumberReader) -> None:
        self._threshold, self._numbers = threshold, numbers
        self._negative: tuple[float, int] | None = None  # the first 0 or -1, and its row

    def read(self, column: LogColumn) -> np.ndarray:
        if self._threshold is None:
            return (self._classes(column) == 1).astype(np.float32)
        return (self._ratings(column) >= self._threshold).astype(np.float32)

    def _classes(self, column: LogColumn) -> np.ndarray:
        encoded = column.text().dictionary_encode()
        values = np.array([_value(word) for word in encoded.dictionary.to_pylist()])
        labels = values[encoded.indices.to_numpy()]
        if (bad := (labels != 0) & (np.abs(labels) != 1)).any():
            is_number = np.isfinite(labels[bad.argmax()])
            hint = "; with --threshold X, numbers from X up count as 1" if is_number else ""
            raise column.error(
                bad.argmax(), f"is not a label: 0 or 1, -1 or 1, true or false, yes or no{hint}"
            )
        if (negative := labels != 1).any():
            first = negative.argmax()
            value, row = self._negative = self._negative or (labels[first], column.rows[first])
            # In a file with 0 and 1, a -1 may stand for "unknown" or for a third class.
            if (bad := negative & (labels != value)).any():
                raise column.error(
                    bad.argmax(),
                    f"is not a label in a file that has {value:g} in row {row}; "
                    "with --threshold 1, both -1 and 0 count as 0",
                )
        return labels

    def _ratings(self, column: LogColumn) -> np.ndarray:
        text = column.text()
        if (bad := is_missing(text)).any():
            raise column.error(bad.argmax(), "is not a number to compare with --threshold")
        if is_numeric(column):  # through its text, a float32 3.7 reaches a threshold of 3.7
            column = column._replace(cells=text.cast(pa.float64()))
        return self._numbers.read([column])[0]


def _value(word: str) -> float:
    try:
        return float(word.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return TRUTHS.get(word.lower(), np.nan)
