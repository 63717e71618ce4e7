"""Tells numbers from categories, row ids and timestamps, by all the cells of a column.

Everything is counted over whole columns, so the rows' order changes no choice.
"""

import enum
import re
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pmt.ctr.reader.dense import split_vectors
from pmt.ctr.reader.ids import read_bags
from pmt.ctr.reader.numbers import is_missing, is_number
from pmt.ctr.reader.sample import DistinctSampler, Sampled, quantiles
from pmt.ctr.reader.source import LogColumn, all_bytes, is_list
from pmt.ctr.schema import ROW_ID, TIMESTAMP, LogError, Schema, check_size, ordered

_SAMPLE = 2048  # distinct values of a column
_MIN_ROWS = 50  # fewer do not show that values never recur
_MAX_STRAYS = 100  # cells of text among decimals, beyond which the column is one of codes
_FEW_WORDS = 5  # different ones, which do not make codes of a column of `_MANY_NUMBERS`
_MANY_NUMBERS = 100
_BUCKETS = 16
_SURE = 4.0  # standard deviations

_THINGS = (
    "user|item|movie|film|product|customer|client|visitor|member|account|ad|advertiser|campaign|"
    "creative|site|app|device|session|shop|store|seller|merchant|brand|category|genre|author|"
    "artist|song|track|video|book|article|publisher|country|region|city|order|row"
)
_ID_NAME = re.compile(
    rf"(.*[\W_])?(ids?|uid|uuid|key|code|zip|zipcode|postcode|sku|isbn|version|({_THINGS})id)"
    rf"|id[\W_].*|({_THINGS})[\W_](no|nr|number|idx|index)"
)
_STATISTIC_NAME = re.compile(r"[\W_](by|per)[\W_]")  # as in ctr_by_item_id
_CATEGORY_NAME = re.compile(rf"({_THINGS})|c\d+|(cat|sparse)[a-z]*_?\d+")
_STAMP_NAME = re.compile(r"time[\W_]?stamp$")
_TIME_NAME = re.compile(r"time|date|(^|[\W_])(ts|at)$")

_WHOLE = r"^[-+]?\d+(\.0+|,00?)?$"
_EXPONENT = r"^-?\d(\.\d+)?[eE]\+\d\d$"  # R writes 100000 so, and pandas any float from 1e16 up
_PADDED = r"^0\d+$"
_CLOCK = r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{2,4}),?[T ]\d\d?:\d\d"
_EPOCH = r"^([6-9]\d{8}|[12]\d{9})(\d{3}){0,3}([.,]\d+)?$"  # from 1989, in s, ms, us or ns


class Role(enum.Flag):
    NUMBER = enum.auto()
    CATEGORY = enum.auto()
    ROW_ID = enum.auto()
    TIMESTAMP = enum.auto()


def choose_roles(
    schema: Schema, names: Sequence[str], blocks: Iterable[tuple[np.ndarray, list[LogColumn]]]
) -> Schema:
    """Give new roles to the categorical columns `names`, from blocks of labels and their cells."""
    profiles = [_Profile(name, schema.list_separator) for name in names]
    for labels, columns in blocks:
        for profile, column in zip(profiles, columns, strict=True):
            profile.add(column, labels)
        if texts := tuple(profile.name for profile in profiles if profile.has_text):
            check_size(columns[0].file, schema._replace(categorical=texts))  # without reading on
    roles = {profile.name: profile.role() for profile in profiles}
    reasons = {Role.ROW_ID: ROW_ID, Role.TIMESTAMP: TIMESTAMP}
    left_out = {name: reasons[role] for name, role in roles.items() if role in reasons}
    return schema._replace(
        dense=ordered({*schema.dense, *(name for name in names if Role.NUMBER in roles[name])}),
        categorical=tuple(
            name for name in schema.categorical if Role.CATEGORY in roles.get(name, Role.CATEGORY)
        ),
        left_out=tuple(sorted([*schema.left_out, *left_out.items()])),
    )


class _Profile:
    """What is known of one column. Missing cells are not among its values."""

    def __init__(self, name: str, separator: str) -> None:
        self.name, self._separator = name, separator
        self._filled = self._strays = self._ids = 0
        self._words: set[str] = set()  # of the strays, until there are more than a few
        self._stray: LogError | None = None  # about the first cell that is not a number
        self._gaps = False  # whether any cell is missing
        self._fractions = self._padded = False  # whether any number is so
        self._clock = self._epoch = self._vectors = True  # whether all cells are so
        self._lengths: set[int] = set()  # of the vectors
        self._floats = self._float_lists = False  # whether any has a fraction, as text or typed
        self._sampler = DistinctSampler(_SAMPLE)  # of ids, each with its whole number

    @property
    def has_text(self) -> bool:
        """Whether no later cell can make it dense."""
        return self._strays > _MAX_STRAYS and not (self._clock or self._vectors)

    def add(self, column: LogColumn, labels: np.ndarray) -> None:
        if is_list(kind := column.cells.type) and pa.types.is_floating(kind.value_type):
            # Whole numbers may be ids, which pandas makes floats of once one is missing.
            values = column.cells.flatten().to_numpy(zero_copy_only=False)
            self._float_lists |= bool(np.modf(np.nan_to_num(values))[0].any())
        if self._float_lists:
            return
        numbers = np.zeros(len(labels))
        if not self.has_text or len(self._words) <= _FEW_WORDS:
            numbers = self._add_text(column)
        ids, lengths = read_bags(column, self._separator)
        self._ids += len(ids)
        self._sampler.add(ids, np.repeat(numbers, lengths), np.repeat(labels, lengths))

    def _add_text(self, column: LogColumn) -> np.ndarray:
        """Give each cell's whole number, or NaN."""
        encoded = column.text(self._separator).dictionary_encode()
        words, slots = encoded.dictionary, encoded.indices.to_numpy()
        filled, integers = ~is_missing(words), _integers(words)
        whole = ~np.isnan(integers)
        number = whole if (whole == filled).all() else is_number(words)
        if self._separator.encode() in all_bytes(words) or is_list(column.cells.type):
            split = pc.match_substring(words, self._separator).to_numpy(zero_copy_only=False)
            number = number & ~split & (not is_list(column.cells.type))
        strays = (filled & ~number)[slots]
        if strays.any() and not self._stray:
            advice = f"correct it, or name {self.name!r} with --categorical"
            self._stray = column.error(strays.argmax(), f"is not a number as the others; {advice}")
        if len(self._words) <= _FEW_WORDS:
            self._words.update(words.filter(filled & ~number)[: _FEW_WORDS + 1].to_pylist())
        self._filled += int(filled[slots].sum())
        self._gaps |= not filled.all()
        self._strays += int(strays.sum())
        self._fractions |= bool((number & ~whole).any())
        self._padded = self._padded or bool(_matches(words, _PADDED).any())
        present = words.filter(filled)
        self._clock = self._clock and bool(_matches(present, _CLOCK).all())
        self._epoch = self._epoch and bool(_matches(present, _EPOCH).all())
        if self._vectors:
            self._add_vectors(present)
        return integers[slots]

    def _add_vectors(self, words: pa.Array) -> None:
        vectors = split_vectors(words, self._separator)
        self._lengths |= set(pc.unique(pc.list_value_length(vectors)).to_pylist()) - {None}
        elements = pc.utf8_trim_whitespace(vectors.flatten())
        number = is_number(elements)
        self._vectors = len(self._lengths) < 2 and bool((number | is_missing(elements)).all())
        self._floats |= bool((number & np.isnan(_integers(elements))).any())
        if self._lengths == {1} and not pc.any(pc.starts_with(words, "[")).as_py():
            self._vectors &= self._strays > 0  # plain numbers

    def role(self) -> Role:
        if self._float_lists:
            return Role.NUMBER
        if not self._filled:
            return Role.CATEGORY
        named_id = _ID_NAME.fullmatch(self.name) and not _STATISTIC_NAME.search(self.name)
        sample = self._sampler.result()
        if self._clock or (not named_id and self._is_time(sample)):
            return Role.TIMESTAMP
        if self._vectors and self._floats:
            return Role.NUMBER
        as_text = Role.ROW_ID if self._never_recurs(sample) else Role.CATEGORY
        if named_id:  # a version may have decimals, but a row id has none
            is_measured = as_text is Role.ROW_ID and self._fractions and not self._strays
            return Role.NUMBER if is_measured else as_text
        few_words = len(self._words) <= _FEW_WORDS and sample.distinct > _MANY_NUMBERS
        if self._fractions:
            if not (few_words or self._strays <= min(_MAX_STRAYS, self._filled / 100)):
                return as_text
        elif self._padded or _CATEGORY_NAME.fullmatch(self.name):
            return as_text
        elif not self._strays:
            return self._role_of_integers(sample)
        elif not (few_words and _is_quantity(sample)):  # "guest" may stand among ids
            return as_text
        if self._stray:
            raise self._stray
        return Role.NUMBER

    def _is_time(self, sample: Sampled) -> bool:
        if _STAMP_NAME.search(self.name):
            return True
        if not self._epoch or _CATEGORY_NAME.fullmatch(self.name):
            return False
        return bool(_TIME_NAME.search(self.name)) or sample.distinct > self._filled / 2

    def _never_recurs(self, sample: Sampled) -> bool:
        once = (sample.rows == 1).sum() >= 0.98 * sample.rows.sum()
        return self._ids >= _MIN_ROWS and once and sample.distinct >= 0.9 * self._ids

    def _role_of_integers(self, sample: Sampled) -> Role:
        """A quantity's neighbouring values have about the same share of positives; ids do not."""
        values, rows, positives = _in_order(sample)
        if not len(values):
            return Role.CATEGORY
        span = values[-1] - values[0] + 1
        own, trend = _effects(rows, positives)
        quartiles = quantiles(values, rows, shares := np.array([0.25, 0.5, 0.75]))
        even = np.abs((quartiles - values[0]) / span - shares).max() < 0.1
        largest = np.abs(values).max()
        hashed = largest > 1e15 or (even and span > 1e9 and not trend)
        if self._never_recurs(sample):
            # Among so many quantities in this range, some would be equal by chance.
            serial = self._ids**2 / (2 * span) > 10 and sample.rows.max() == 1
            return Role.ROW_ID if serial or hashed else Role.NUMBER
        if hashed:
            return Role.CATEGORY
        if len(values) <= _BUCKETS:  # as a number, each value gets a bucket of its own anyway
            if largest >= 1e5:
                return Role.CATEGORY
            # A missing number counts as 0, so only a category tells the two apart.
            return Role.NUMBER | Role.CATEGORY if self._gaps and 0 in values else Role.NUMBER
        if own:
            return Role.NUMBER | Role.CATEGORY if trend else Role.CATEGORY
        return Role.CATEGORY if even and not trend and rows.mean() >= 2 else Role.NUMBER


def _integers(words: pa.Array) -> np.ndarray:
    """Each word's whole number, or NaN."""
    digits = pc.if_else(_matches(words, _WHOLE), words, "nan")
    digits = pc.replace_substring_regex(digits, r"[.,].*", "")
    if b"+" in all_bytes(words):
        digits = pc.if_else(_matches(words, _EXPONENT), words, digits)
    values = digits.cast(pa.float64()).to_numpy(zero_copy_only=False)
    return np.where(np.floor(values) == values, values, np.nan)


def _in_order(sample: Sampled) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The whole numbers, sorted, with their rows and positives."""
    order = np.argsort(sample.values)[: np.isfinite(sample.values).sum()]
    return sample.values[order], sample.rows[order], sample.positives[order]


def _is_quantity(sample: Sampled) -> bool:
    """Whether the label follows the whole numbers' size, and nothing else about them."""
    values, rows, positives = _in_order(sample)
    return bool(len(values)) and _effects(rows, positives) == (False, True)


def _effects(rows: np.ndarray, positives: np.ndarray) -> tuple[bool, bool]:
    """Whether sorted values differ from their neighbours beyond chance, and ranges beyond that."""
    rate = positives.sum() / rows.sum()
    if not 0 < rate < 1 or len(rows) <= _BUCKETS:
        return False, False
    pairs = len(rows) // 2
    (n, m), (a, b) = (x[: 2 * pairs].reshape(-1, 2).T for x in (rows, positives))
    pooled = (a + b) / (n + m)
    variance = pooled * (1 - pooled) * (1 / n + 1 / m) * (n + m) / (n + m - 1)
    mixed = variance > 0
    squares, count = ((a / n - b / m)[mixed] ** 2 / variance[mixed]).sum(), mixed.sum()
    own = squares - count > _SURE * np.sqrt(2 * count)

    buckets = np.arange(len(rows)) * _BUCKETS // len(rows)
    residuals = positives - rate * rows
    chance = np.bincount(buckets, rows) * rate * (1 - rate)
    if own:  # then values, and not rows, are what varies independently
        steps = np.diff(positives / rows) ** 2 / 2 - rate * (1 - rate) / rows[1:]
        excess = max(0.0, np.average(steps, weights=np.minimum(rows[1:], rows[:-1])))
        chance += excess * np.bincount(buckets, rows**2)
    between = (np.bincount(buckets, residuals) ** 2 / chance).sum()
    return bool(own), bool(between - _BUCKETS > _SURE * np.sqrt(2 * _BUCKETS))


def _matches(text: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(text, pattern).to_numpy(zero_copy_only=False)
