"""Turns cells into numbers and labels, however their decimals and thousands are written."""

import contextlib
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pmt.ctr.reader.source import LogColumn, all_bytes
from pmt.ctr.schema import LogError, listed, plain_name, quoted

_TRUTHS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_MISSING = pa.array(
    [
        *["", "na", "n/a", "nan", "null", "none", r"\n", "?", "#n/a", "<na>"],
        *["unknown", "missing", ".", "-", "--", "\N{EN DASH}", "\N{EM DASH}"],
    ]
)

_GROUPING = {".": r"[,'\pZ]", ",": r"[.'\pZ]"}  # between thousands, by decimal mark
_NUMBER = {
    mark: rf"^[-+]?((\d+|[1-9]\d?\d?({grouping}\d\d\d)+)([{mark}]\d*)?|[{mark}]\d+)(e[-+]?\d+)?$"
    for mark, grouping in _GROUPING.items()
}


class NumberReader:
    """Reads the numeric columns of one file, whose decimal mark it learns from their cells."""

    def __init__(self) -> None:
        self._mark: str | None = None

    def read(self, columns: Sequence[LogColumn]) -> list[np.ndarray]:
        """Give each column's values as float64, with 0 or NaN for a missing one."""
        texts = {column.name: column.text() for column in columns if not is_numeric(column)}
        if self._mark is None:
            marked = [(c, texts[c.name]) for c in columns if _has_marks(texts.get(c.name))]
            self._mark = _decimal_mark(marked) if marked else None
        numbers = []
        for column in columns:
            text = texts.get(column.name)
            cells = column.cells if text is None else self._parse(column, text)
            values = cells.cast(pa.float64(), safe=False).fill_null(0.0).to_numpy()
            if (bad := np.abs(values) > np.finfo(np.float32).max).any():
                raise column.error(bad.argmax(), "is infinite or too large for float32")
            numbers.append(values)
        return numbers

    def _parse(self, column: LogColumn, text: pa.Array) -> pa.Array:
        mark = self._mark or "."
        if mark == "." or b"." not in all_bytes(text):
            with contextlib.suppress(pa.ArrowInvalid):  # nearly every file stops here
                return pc.if_else(pc.equal(text, ""), None, text).cast(pa.float64())

        text = _plain(text)
        text = pc.if_else(pc.is_in(text, _MISSING), "0", text)
        for word, value in _TRUTHS.items():
            text = pc.if_else(pc.equal(text, word), str(int(value)), text)
        if (bad := ~_matches(text, _NUMBER[mark])).any():
            index, other = bad.argmax(), "," if mark == "." else "."
            mixed = _matches(text, _NUMBER[other])[index]
            why = f" like the file's others, whose decimal mark is {mark!r}" if mixed else ""
            raise column.error(index, f"is not a number{why}")
        text = pc.replace_substring_regex(text, _GROUPING[mark], "")
        return pc.replace_substring(text, ",", ".").cast(pa.float64())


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
        values = np.array([_label_value(word) for word in encoded.dictionary.to_pylist()])
        labels = values[encoded.indices.to_numpy()]
        if (bad := (labels != 0) & (np.abs(labels) != 1)).any():
            first = bad.argmax()
            is_number = np.isfinite(labels[first])
            hint = "; with --threshold X, numbers from X up count as 1" if is_number else ""
            if encoded[int(first)].as_py():
                hint += "; if the column has two values, say with --positive which counts as 1"
            problem = f"is not a label: 0 or 1, -1 or 1, true or false, yes or no{hint}"
            raise column.error(bad.argmax(), problem)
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


class NamedLabels:
    """Reads labels of two values, of which the user has named the one that counts as 1."""

    def __init__(self, positive: str) -> None:
        self._positive = positive
        self._seen: dict[object, str] = {}  # each value so far, and how it was first written

    def read(self, column: LogColumn) -> np.ndarray:
        encoded = column.text().dictionary_encode()
        words, indices = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
        positive = _meaning(self._positive)
        for index, word in enumerate(words):  # in the order of their first rows
            problem = "is not a label" if not word else None
            if word and _meaning(word) not in self._seen and len(self._seen) == 2:
                seen = " and ".join(map(quoted, self._seen.values()))
                problem = f"is a third label, after {seen}; --positive needs a column of two values"
            if problem:
                raise column.error((indices == index).argmax(), problem)
            self._seen.setdefault(_meaning(word), word)
        if len(self._seen) == 2 and positive not in self._seen:
            raise LogError(
                f"{column.file}: --positive {quoted(self._positive)} is not one of the labels "
                f"{listed([*self._seen.values()])}"
            )
        return np.array([_meaning(word) == positive for word in words], np.float32)[indices]


def _meaning(word: str) -> object:
    """The same for all spellings of a label, such as Yes and yes, or 2 and 2.0."""
    value = _label_value(word.strip())
    return value if np.isfinite(value) else plain_name(word)


def _label_value(word: str) -> float:
    try:
        return float(word.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return _TRUTHS.get(word.lower(), np.nan)


def is_missing(text: pa.Array) -> np.ndarray:
    return pc.is_in(pc.ascii_lower(text), _MISSING).to_numpy(zero_copy_only=False)


def is_number(text: pa.Array) -> np.ndarray:
    """Which cells are numbers, with either decimal mark."""
    return _matches(_plain(text), "|".join(_NUMBER.values()))


def _plain(text: pa.Array) -> pa.Array:
    """In lower case and without a currency sign, and with an exponent for a percent sign."""
    content, text = all_bytes(text), pc.utf8_lower(text)
    if b"$" in content or not content.isascii():
        text = pc.replace_substring(text, "\N{MINUS SIGN}", "-")
        text = pc.replace_substring_regex(text, r"^\((.*\p{Sc}.*)\)$", r"-\1")  # as accountants do
        text = pc.replace_substring_regex(text, r"^([-+]?)\p{Sc}\pZ*|\pZ*\p{Sc}$", r"\1")
    return pc.replace_substring_regex(text, r"\pZ*%$", "e-2") if b"%" in content else text


def is_numeric(column: LogColumn) -> bool:
    kind = column.cells.type
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def _has_marks(text: pa.Array | None) -> bool:
    content = b"" if text is None else all_bytes(text)
    return b"." in content or b"," in content


def _decimal_mark(columns: Sequence[tuple[LogColumn, pa.Array]]) -> str:
    """The decimal mark of the first cell that can be read with only one of the two marks."""
    for _, text in columns:
        point, comma = (_matches(_plain(text), _NUMBER[mark]) for mark in ".,")
        if (evident := point != comma).any():
            return "." if point[evident.argmax()] else ","
    # No cell settles it, so 1,234 is ambiguous. 1.234 counts as ambiguous only if there are
    # numbers like 987, which suggest that the column holds whole numbers.
    if any(_matches(text, r"[$£¥₹]\d+,\d\d\d").any() for _, text in columns):
        return "."  # no price in these has three decimals after a comma
    for column, text in columns:
        plain = _plain(text)
        marks = ".," if _matches(plain, r"^[-+]?\d\d\d$").any() else ","
        if (bad := _matches(plain, rf"^[-+]?[1-9]\d?\d?[{marks}]\d\d\d(e-2)?$")).any():
            raise column.error(
                bad.argmax(),
                "may have decimals or a thousands separator; "
                "write it without the separator, or with a fourth decimal",
            )
    return "."


def _matches(text: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(text, pattern).to_numpy(zero_copy_only=False)
