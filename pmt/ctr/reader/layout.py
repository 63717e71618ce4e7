"""Works out a text file's separator, its column names and where its data starts."""

from __future__ import annotations

import itertools
import re
import statistics
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from pmt.ctr.reader.grammar import Colons, Grammar, Spaces, TextRow
from pmt.ctr.reader.numbers import is_missing, is_number
from pmt.ctr.reader.text import HEAD_ROWS
from pmt.ctr.schema import CRITEO_FEATURES, USUAL_LABELS, LogError, listed

SEPARATORS = ",\t;|"
# A label and a tag, then one set of features without a name, or several with: `1 |user 7 |item 42`.
_VOWPAL = re.compile(
    rb"([-+\d.:, ]+ ('?\w\S* ?)?)?\|( [^|]+|\w[^|\s]* +[^|\s][^|]*((?<= )\|[^|]+)*)"
    rb"|[-+\d.]+(\|\w+ +[^|\s][^|]*(?<= ))+\|\w+ [^|]+"
)
_VALUE = re.compile(r"[-+\d.,e]+|true|false|yes|no")


Tables = dict[Grammar, list[TextRow]]  # the first rows of a file, as each grammar splits them


class FileLayout(NamedTuple):
    grammar: Grammar
    names: list[str]
    titles: int  # rows of text above the table
    start: int  # the first byte of the data
    first_row: int  # its row, counted from 1


class _Header(NamedTuple):
    """A row that may be the header."""

    layout: FileLayout
    start: int
    table: set[int]  # where the rows with as many cells start; empty if it has only one cell

    @property
    def likelihood(self) -> tuple[int, int]:
        words = sum(bool(name) and not _VALUE.fullmatch(name) for name in self.layout.names)
        return len(self.table), words

    def is_data_under(self, other: _Header) -> bool:
        """Whether this is really a data row of `other`'s table, split at a wrong separator."""
        return self.start in other.table and len(self.table) < len(other.table)


def find_layout(
    file: str, head: bytes, expected: Collection[str], columns: Sequence[str]
) -> FileLayout | None:
    """Read the layout from the start of a file, whose header should have some `expected` names.

    A file without a header has the given `columns`, or else Criteo's. If a header has no expected
    name, this gives the likeliest, for the caller to say what is missing. If there is no row with
    any text, it gives None.
    """
    wanted = {*expected, *columns}

    def matches(header: _Header) -> int:
        return len(wanted.intersection(header.layout.names))

    tables: Tables = {}
    best = None
    # Titles and cells are full of spaces, so those separate cells only if nothing else does.
    for grammars in map(Grammar, SEPARATORS), (Colons(), Spaces()):
        rows = {g: list(itertools.islice(g.split(head), HEAD_ROWS)) for g in grammars}
        tables |= rows
        if not (headers := [h for each in rows.items() for h in _possible_headers(*each)]):
            return best and best.layout
        likeliest = max(headers, key=lambda header: header.likelihood)
        # One expected name, such as "click", may be a value in a list. Several are no accident.
        headers = [h for h in headers if matches(h) > 1 or not h.is_data_under(likeliest)]
        found = max(headers, key=lambda header: (matches(header), header.likelihood))
        named = 2 * matches(found) > len(columns)
        is_table = best is None or len(found.table) > len(best.table)
        if named and is_table and (matches(found) > 1 or not _is_value(found, tables, wanted)):
            return found.layout
        if not columns and (criteo := [c for e in rows.items() for c in _headerless_criteo(*e)]):
            return criteo[0]
        _refuse_vowpal_wabbit(file, head)
        if best is None or len(found.table) > 2 * len(best.table):
            best = found
    assert best
    if columns:
        return _headerless(file, tables, columns)
    data = _data(tables[best.layout.grammar], best.start)
    if expected and _is_like_those_below(data):
        label = "; say with --label which is the label" if {*USUAL_LABELS} <= wanted else ""
        raise LogError(
            f"{file}: it seems to have no header; name its {len(data[0])} columns with --columns "
            f"(if it has one, that lacks {listed([*expected], 3)}{label})"
        )
    return best.layout


def _refuse_vowpal_wabbit(file: str, head: bytes) -> None:
    lines = [line.strip() for line in head.splitlines()[:HEAD_ROWS] if line.strip()]
    if 2 * sum(bool(_VOWPAL.fullmatch(line)) for line in lines) > len(lines):
        raise LogError(
            f"{file}: this is Vowpal Wabbit's notation, which is not read; "
            "convert it to CSV or Parquet, with a column for each namespace"
        )


def _data(rows: list[TextRow], start: int) -> list[list[str]]:
    """The row at `start`, and those of its width below it."""
    below = [row.cells for row in rows if row.start >= start and row.filled]
    return [cells for cells in below if len(cells) == len(below[0])]


def _is_like_those_below(data: list[list[str]]) -> bool:
    """Whether the first row has a number, or a value that its column has again."""
    return any(
        first and (first in below or is_number(pa.array([first]))[0])
        for first, *below in zip(*data, strict=True)
    )


def _is_value(header: _Header, tables: Tables, wanted: Collection[str]) -> bool:
    """Whether a row's one wanted name is just a cell of data, like the event in `7,42,click`."""
    first, *below = _data(tables[header.layout.grammar], header.start)
    pairs = (pair for row in below if row != first for pair in zip(first, row, strict=True))
    again = any(name == cell and name in wanted for name, cell in pairs)
    return again and bool(is_number(pa.array(first)).any())


def _headerless(file: str, tables: Tables, columns: Sequence[str]) -> FileLayout:
    """The layout with the separator that gives the rows as many cells as there are `columns`."""

    def fit(grammar: Grammar) -> tuple[bool, int, bool, int]:
        widths = [len(row.cells) for row in tables[grammar] if row.filled] or [0]
        width = statistics.mode(reversed(widths))  # not a title's, if there is one row below it
        trailing = width == len(columns) + 1 and not any(
            row.cells[-1] for row in tables[grammar] if len(row.cells) == width
        )
        fits = trailing or width == len(columns)
        # Tabs and semicolons are seldom inside cells, whereas commas may be decimal marks.
        return fits, widths.count(width) * (fits or width > 1), grammar.separator in "\t;", width

    grammar = max(tables, key=lambda grammar: fit(grammar)[:3])
    rows, (fits, _, _, width) = tables[grammar], fit(grammar)
    if not fits:
        raise LogError(f"{file}: its rows have {width} cells, but --columns names {len(columns)}")
    names = [*columns, ""][:width]
    starts_with_number = 2 * sum(bool(_VALUE.fullmatch(r.cells[0])) for r in rows) > len(rows)

    def is_title(row: TextRow) -> bool:
        if len(row.cells) < width:
            return _is_title(row) and (row.filled < 2 or 2 * row.filled < width)
        return not row.filled or (_is_title(row) and starts_with_number and width > 2)

    above = list(itertools.takewhile(is_title, rows[:-1]))
    first = rows[len(above)]
    if _is_header(_data(rows, first.start)):
        raise LogError(
            f"{file}, row {len(above) + 1}: this looks like a header, {listed(first.cells)}; "
            "--columns is for files without one"
        )
    titles = sum(bool(row.filled) for row in above)
    return FileLayout(grammar, names, titles, first.start, len(above) + 1)


def _is_header(data: list[list[str]]) -> bool:
    """Whether the first row has only new words, and one of them above a column of numbers."""

    def heads_numbers(cells: pa.Array) -> bool:
        numbers = is_number(cells)
        fitting = numbers | is_missing(cells)
        return bool(numbers.any() and fitting[1:].all() and not fitting[0])

    columns = map(pa.array, zip(*data, strict=True))
    return not _is_like_those_below(data) and any(map(heads_numbers, columns))


def _possible_headers(grammar: Grammar, rows: list[TextRow]) -> Iterator[_Header]:
    """Each row that has more text cells than any above it, as a header has under a title."""
    most = titles = 0
    for index, row in enumerate(rows):
        if row.filled > most:
            most = row.filled
            names = _fit_trailing_separator(row.cells, rows[index + 1 :])
            table = {row.start, *(r.start for r in rows if len(r.cells) == len(names))}
            layout = FileLayout(grammar, names, titles, row.end, index + 2)
            yield _Header(layout, row.start, table if len(names) > 1 else set())
        titles += bool(row.filled)


def _headerless_criteo(grammar: Grammar, rows: list[TextRow]) -> Iterator[FileLayout]:
    """Criteo's layout with or without its label, if the rows below any title fit it."""
    above = list(itertools.takewhile(_is_title, rows))
    data = [row for row in rows[len(above) :] if row.filled]
    if not data or sum(cell[:1].isalpha() for cell in data[0].cells[:13]) > 6:
        return
    width = statistics.mode(len(row.cells) for row in data)
    for names in [*CRITEO_FEATURES], ["label", *CRITEO_FEATURES], ["label", *CRITEO_FEATURES, ""]:
        if len(names) == width and (names[-1] or not any(row.cells[-1] for row in data)):
            titles = sum(bool(row.filled) for row in above)
            yield FileLayout(grammar, names, titles, rows[len(above)].start, len(above) + 1)


def _is_title(row: TextRow) -> bool:
    """Whether a row cannot be data, not even a broken row of it."""
    first = row.cells[0]
    return not row.filled or (row.filled <= 2 and first != "" and not _VALUE.fullmatch(first))


def _fit_trailing_separator(names: list[str], below: list[TextRow]) -> list[str]:
    """Some programs end the header, or every row but the header, with one more separator."""
    data = [row.cells for row in below if row.filled]
    widths = {len(cells) for cells in data}
    if widths == {len(names) + 1} and not any(cells[-1] for cells in data):
        return [*names, ""]
    return names[:-1] if widths == {len(names) - 1} and not names[-1] else names
