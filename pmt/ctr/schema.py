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


class LogError(pmt.Error):
    """A click log that is broken, ambiguous or does not have the columns asked for."""


class Schema(NamedTuple):
    """How a log is read. Column names are as `plain_name` gives them."""

    label: str | None  # None reads no label
    dense: tuple[str, ...]
    categorical: tuple[str, ...]
    vectors: tuple[tuple[str, int], ...] = ()  # the dense columns that hold vectors, and lengths
    threshold: float | None = None  # labels from this number up count as 1
    list_separator: str = LIST_SEPARATOR
    positive: str | None = None  # the label's value that counts as 1, if it is not a number

    @property
    def dense_width(self) -> int:
        return len(self.dense) + sum(length - 1 for _, length in self.vectors)

    @property
    def columns(self) -> tuple[str, ...]:
        features = self.dense + self.categorical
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
) -> Schema:
    """Give each of a file's columns its role, from the command's options or else by its name."""
    if label is None:
        usual = [name for name in USUAL_LABELS if name in names and name not in (*dense, *ignore)]
        if len(usual) != 1:
            raise LogError(f"{file}: say with --label which column is the label: {listed(names)}")
        label = usual[0]
    ignore = expand(file, names, ignore, taken=[label, *dense])
    dense = expand(file, names, dense, taken=[label, *ignore])
    if set(CRITEO_FEATURES) <= set(names):
        dense = dense or [name for name in CRITEO_DENSE if name not in (label, *ignore)]
        if "id" in names and "id" not in (label, *dense, *ignore):
            ignore = [*ignore, "id"]

    named = [label, *set(dense), *set(ignore)]
    require_columns(file, names, [label, *dense])
    require_columns(file, list(dict.fromkeys(names)), ignore)  # an ignored name may repeat
    if twice := [name for name in named if named.count(name) > 1]:
        raise LogError(f"column {twice[0]!r} is in more than one of --label, --dense and --ignore")
    categorical = {name for name in names if name and name not in named}
    if not categorical:
        raise LogError(f"{file}: no column is left to be a categorical feature")
    if len(categorical) > MAX_CATEGORICAL:
        raise LogError(
            f"{file}: {len(categorical):,} categorical columns are over the limit of "
            f"{MAX_CATEGORICAL:,}; name some with --dense or --ignore"
        )
    return Schema(label, _ordered(set(dense)), _ordered(categorical))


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


def _ordered(names: set[str]) -> tuple[str, ...]:
    """Sort with c2 before c10, so that the model does not depend on a file's column order."""

    def key(name: str) -> tuple[str, str]:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name

    return tuple(sorted(names, key=key))
