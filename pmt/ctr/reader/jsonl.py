"""JSON Lines: an object on each line, whose keys are the columns.

pyarrow's reader is not used, as it refuses a key whose values differ in type, and rewrites dates.
"""

import functools
import json
import math
import os
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from pmt.ctr import terminal
from pmt.ctr.reader.source import MAX_COLUMNS, Form, LogColumn
from pmt.ctr.reader.text import HEAD_ROWS, TextFile
from pmt.ctr.schema import LogError, listed, plain_name

MAX_KEYS = 100  # a nested object with more in the whole file is a map, and is one column

_START = re.compile(rb"""\s*+(\[\s*+)?\{\s*+(\}|"[^"\n]*+"\s*+:|'[^'\n]*+'\s*+:)""")
_SEVERAL_LINES = re.compile(rb"\s*+(\[|\{[ \t]*+[\r\n])")
_Keys = dict[str, "_Keys | None"]  # None for a key with values other than objects
_plain = functools.lru_cache(1 << 16)(plain_name)
_decode = json.JSONDecoder(strict=False).decode


def is_json(head: bytes) -> bool:
    """Whether a file starts with an object, or most of its first lines do."""
    lines = [line for line in head.splitlines()[:HEAD_ROWS] if line.strip()]
    return bool(_START.match(head)) or 2 * sum(bool(_START.match(x)) for x in lines) > len(lines)


class JsonLines:
    """The key `b` of an object under the key `a` is the column `a.b`."""

    def __init__(self, text: TextFile, head: bytes) -> None:
        self.file, self._text = text.file, text
        if _SEVERAL_LINES.match(head):
            raise LogError(
                f"{self.file}: this is JSON, but not JSON Lines; write one object on each line, "
                "as `jq -c '.[]'` does with an array"
            )
        status = os.stat(self.file)
        self.names = [*_all_names(self.file, text.form, (status.st_size, status.st_mtime_ns))]

    def allow_missing(self, names: Sequence[str]) -> None:
        """Read those `names` that no row has as empty cells, unless that is all of them."""
        # A map with few keys in this file was listed by its keys, but is there.
        self.names += sorted(_parents(self.names).intersection(names).difference(self.names))
        if 0 < len(missing := [name for name in names if name not in self.names]) < len(names):
            terminal.warn(f"{self.file}: no row has {listed(missing)}; read as empty")
            self.names += missing

    def blocks(self, names: Sequence[str]) -> Iterator[list[LogColumn]]:
        parents = _parents(names)
        for objects, rows in _objects(self._text, report=True):
            values: dict[str, list[Any]] = {name: [None] * len(rows) for name in names}
            for index, each in enumerate(objects):
                if twice := _scatter(each, "", values, parents, index):
                    raise LogError(f"{self.file}, row {rows[index]}: it has {twice!r} twice")
            numbers = np.array(rows)
            yield [LogColumn(self.file, name, _cells(values[name]), numbers) for name in names]


def _parents(names: Sequence[str]) -> set[str]:
    return {name[:i] for name in names for i, mark in enumerate(name) if mark == "."}


def _objects(text: TextFile, report: bool) -> Iterator[tuple[list[dict[str, Any]], list[int]]]:
    """The objects in blocks, with their rows."""
    empty = 0
    for lines, first in text.lines():
        objects, rows = [], []
        for row, line in enumerate(lines, first):
            if line.strip():
                objects.append(_parse(line, text.file, row))
                rows.append(row)
        empty += len(lines) - len(rows)
        if rows:
            yield objects, rows
    if report:
        text.report({"empty row(s)": empty})


def _parse(line: bytes, file: str, row: int) -> dict[str, Any]:
    try:
        # Bytes that are not UTF-8 are kept, and reported with their column if that is read.
        if isinstance(value := _decode(line.decode(errors="surrogateescape")), dict):
            return value
        problem = "each line must be one"
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
    except (ValueError, RecursionError) as error:
        problem = str(error)
    raise LogError(f"{file}, row {row}: the line is not a JSON object ({problem})")


@functools.lru_cache(256)
def _all_names(file: str, form: Form, version: object) -> tuple[str, ...]:
    """The columns of all rows, since a key may first come in the last. `version` keys the cache."""
    keys: _Keys = {}
    for objects, _ in _objects(TextFile(file, form), report=False):
        for each in objects:
            _add_keys(keys, each)
        if len(keys) > MAX_COLUMNS:  # the caller refuses so many
            break
    return tuple(dict.fromkeys(_paths(keys, "")))


def _add_keys(keys: _Keys, item: dict[str, Any]) -> None:
    for key, value in item.items():
        if value is None:
            keys.setdefault(key, {})
        elif type(value) is not dict:
            keys[key] = None
        elif (inner := keys.setdefault(key, {})) is not None:
            _add_keys(inner, value)
            if len(inner) > MAX_KEYS:
                keys[key] = None


def _paths(keys: _Keys, prefix: str) -> Iterator[str]:
    for key, inner in keys.items():
        name = prefix + _plain(key)
        yield from _paths(inner, name + ".") if inner else [name]


def _scatter(
    item: dict[str, Any],
    prefix: str,
    values: dict[str, list[Any]],
    parents: Collection[str],
    index: int,
) -> str | None:
    """Put an object's values at `index` of their columns. Give the name of any that has two."""
    for key, value in item.items():
        name = prefix + _plain(key)
        if value is not None and (column := values.get(name)) is not None:
            if column[index] is not None:
                return name
            column[index] = value
        if (
            type(value) is dict
            and name in parents
            and (twice := _scatter(value, name + ".", values, parents, index))
        ):
            return twice
    return None


def _cells(values: list[Any]) -> pa.Array:
    """Lists if any value is a list or an object, floats if they are decimals, and else text."""
    kinds = set(map(type, values)) - {type(None)}
    if kinds & {list, dict}:
        lists = [[] if value is None else [*_leaves(value, "")] for value in values]
        flat = _cells([leaf for each in lists for leaf in each])
        return pa.ListArray.from_arrays(np.cumsum([0, *map(len, lists)]), flat)
    if kinds == {float} or (kinds == {int, float} and all(abs(v or 0) < 2**53 for v in values)):
        return pa.array(values, pa.float64())
    return pa.array([_text(value).encode(errors="surrogatepass") for value in values], pa.binary())


def _leaves(value: Any, path: str) -> Iterator[Any]:
    """The plain values inside `value`. One under a key is written as `key=value`."""
    if type(value) is list:
        for each in value:
            yield from _leaves(each, path)
    elif type(value) is dict:
        for key, each in value.items():
            yield from _leaves(each, f"{path}.{_plain(key)}" if path else _plain(key))
    elif not path:
        yield value
    elif value is not None:
        yield f"{path}={_text(value)}"


def _text(value: Any) -> str:
    if type(value) is str:
        return value
    if type(value) is float:  # written as in a column of floats, so that it has the same id
        if value.is_integer() and abs(value) < 2**63:
            return str(int(value))
        if not 1e-4 <= abs(value) < 1e9:  # otherwise Python agrees with Arrow, and is quicker
            return "" if math.isnan(value) else str(pa.scalar(value).cast(pa.string()))
    return "" if value is None else str(value).lower()
