"""Which columns of a click log are the label, the dense features and the categorical ones."""

import fnmatch
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import pmt

USUAL_LABELS = ("label", "click", "clicked")
CRITEO_DENSE = tuple(f"i{n}" for n in range(1, 14))
CRITEO_FEATURES = CRITEO_DENSE + tuple(f"c{n}" for n in range(1, 27))

# A DLRM multiplies every pair of features, so its size grows with the square of their number.
MAX_CATEGORICAL = 1_000
MAX_DENSE = 10_000  # values in a row, counting each element of a vector

LIST_SEPARATOR = "|"
MODEL_VERSION = 2  # 1 has no wide part, and takes the logarithm of each dense value

ROW_ID, TIMESTAMP = "never recurs", "a timestamp"  # why a column is left out


class LogError(pmt.Error):
    """A click log that is broken, ambiguous or does not have the columns asked for."""


class Scale(NamedTuple):
    """An input of the model is `clamp((value - centre) * factor, low, high)`."""

    centre: float
    factor: float
    low: float
    high: float


class Schema(NamedTuple):
    """How a log is read and modelled. Column names are as `plain_name` gives them.

    A column of whole numbers may be both dense and categorical.
    """

    label: str | None  # None reads no label
    dense: tuple[str, ...]
    categorical: tuple[str, ...]
    vectors: tuple[tuple[str, int], ...] = ()  # the dense columns that hold vectors, and lengths
    threshold: float | None = None  # labels from this number up count as 1
    list_separator: str = LIST_SEPARATOR
    positive: str | None = None  # the label's value that counts as 1, if it is not a number
    left_out: tuple[tuple[str, str], ...] = ()  # columns that no option left out, and why
    added: tuple[str, ...] = ()  # the last categorical columns, which the first run did not have
    scales: tuple[Scale, ...] = ()  # none if a checkpoint will give them
    version: int = MODEL_VERSION
    encoding: str | None = None  # the last that --encoding gave, in this run or one before it

    @property
    def dense_width(self) -> int:
        return len(self.dense) + sum(length - 1 for _, length in self.vectors)

    @property
    def columns(self) -> tuple[str, ...]:
        features = tuple(dict.fromkeys(self.dense + self.categorical))
        return features if self.label is None else (self.label, *features)


def plain_name(name: str) -> str:
    """A column's name in lower case and without stray spaces, so that neither matters."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def choose_schema(
    file: str,
    names: Sequence[str],
    label: str | None = None,
    dense: Sequence[str] = (),
    ignore: Sequence[str] = (),
    categorical: Sequence[str] = (),
) -> Schema:
    """Give each of a file's columns its role, from the command's options or else by its name.

    The columns that neither settles are categorical, until `ClickLog.choose_roles` has read them.
    """
    if label is None:
        given = *dense, *ignore, *categorical
        usual = [name for name in USUAL_LABELS if name in names and name not in given]
        if len(usual) != 1:
            raise LogError(f"{file}: say with --label which column is the label: {listed(names)}")
        label = usual[0]
    dense, ignore, categorical = named_columns(file, names, label, dense, ignore, categorical)
    named = {label, *dense, *ignore, *categorical}
    left_out = {name: ROW_ID for name in usual_row_ids(names) if name not in named}
    if set(CRITEO_FEATURES) <= set(names):
        dense += [name for name in CRITEO_DENSE if name not in named]
    rest = {name for name in names if name} - {*named, *dense, *left_out}
    features = ordered(set(dense)), ordered({*categorical, *rest})
    if not any(features):
        raise LogError(f"{file}: no column is left to be a feature")
    return Schema(label, *features, left_out=tuple(left_out.items()))


def named_columns(
    file: str,
    names: Sequence[str],
    label: str,
    dense: Sequence[str],
    ignore: Sequence[str],
    categorical: Sequence[str],
) -> tuple[list[str], list[str], list[str]]:
    """The columns that --dense, --ignore and --categorical name. A name beats a pattern."""
    ignore = expand(file, names, ignore, taken=[label, *dense, *categorical])
    categorical = expand(file, names, categorical, taken=[label, *dense, *ignore])
    dense = expand(file, names, dense, taken=[label, *ignore, *categorical])
    require_columns(file, names, [label, *dense, *categorical])
    require_columns(file, list(dict.fromkeys(names)), ignore)  # an ignored name may repeat
    named = [label, *set(dense), *set(ignore), *set(categorical)]
    if twice := [name for name in named if named.count(name) > 1]:
        options = "--label, --dense, --categorical and --ignore"
        raise LogError(f"column {twice[0]!r} is in more than one of {options}")
    return dense, ignore, categorical


def usual_row_ids(names: Sequence[str]) -> list[str]:
    return ["id"] if {"id", *CRITEO_FEATURES} <= set(names) else []


def check_size(file: str, schema: Schema) -> None:
    """Raise unless a model can be made of these features."""
    if not schema.dense and not schema.categorical:
        raise LogError(
            f"{file}: no column is left to be a feature, without {describe_left_out(schema)}; "
            "--categorical keeps such a column"
        )
    if len(schema.categorical) > MAX_CATEGORICAL:
        raise LogError(
            f"{file}: {len(schema.categorical):,} categorical columns are over the limit of "
            f"{MAX_CATEGORICAL:,}; name some with --dense or --ignore"
        )


def describe_roles(schema: Schema) -> dict[str, str]:
    """The summary's lines on what each column was taken for."""
    lengths = {name: f" (a vector of {length:,})" for name, length in schema.vectors}
    lines = {
        "dense": ", ".join(quoted(name) + lengths.get(name, "") for name in schema.dense) or "none",
        "categorical": ", ".join(map(quoted, schema.categorical)) or "none",
    }
    return lines | {"left out": describe_left_out(schema)} if schema.left_out else lines


def describe_left_out(schema: Schema) -> str:
    return ", ".join(f"{quoted(name)} ({reason})" for name, reason in schema.left_out)


def expand(
    file: str, names: Sequence[str], given: Sequence[str], taken: Sequence[str]
) -> list[str]:
    """Replace each pattern in `given` by the columns that it matches, except those in `taken`."""
    expanded = []
    for text in given:
        if text in names or not {"*", "?"} & set(text):
            expanded.append(text)
        elif found := matching(names, text):
            expanded += [name for name in found if name not in taken]
        else:
            raise LogError(f"{file}: no column matches {text!r}; the columns are {listed(names)}")
    return expanded


def matching(names: Sequence[str], pattern: str) -> list[str]:
    """The column of that name, or else all that fit it, with `*` and `?` as wildcards."""
    if pattern in names:
        return [pattern]
    literal_brackets = pattern.replace("[", "[[]")
    return [name for name in names if name and fnmatch.fnmatchcase(name, literal_brackets)]


def require_columns(file: str, names: Sequence[str], needed: Sequence[str]) -> None:
    """Raise unless the file has each needed column exactly once."""
    for name in needed:
        if name not in names:
            raise LogError(f"{file}: column {name!r} is missing; the columns are {listed(names)}")
        if names.count(name) > 1:
            raise LogError(f"{file}: the header has column {name!r} more than once")


def listed(names: Sequence[str], most: int = 12) -> str:
    shown = ", ".join(map(quoted, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def quoted(value: object, most: int = 40) -> str:
    """A value from a file, made short and safe to print."""
    text = repr(value)
    return text if len(text) <= most else text[:most] + "..."


def ordered(names: set[str]) -> tuple[str, ...]:
    """Sort with c2 before c10, so that the model does not depend on a file's column order."""

    def key(name: str) -> tuple[str, str]:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name

    return tuple(sorted(names, key=key))
