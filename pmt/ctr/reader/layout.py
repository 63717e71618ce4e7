"""Works out a text file's separator, its column names and where its data starts."""

from __future__ import annotations

import itertools
import re
import statistics
from collections.abc import Collection, Iterator
from typing import NamedTuple

from pmt.ctr.reader.source import MAX_COLUMNS
from pmt.ctr.reader.text import HEAD_ROWS, whole_lines
from pmt.ctr.schema import CRITEO_FEATURES, plain_name

SEPARATORS = ",\t;|"
_VALUE = re.compile(r"[-+\d.,e]+|true|false|yes|no")


class Grammar:
    """Finds where cells and rows end.

    After a quote that is never closed, pyarrow silently reads the following rows as one cell. Here
    a quoted cell may span lines only if its closing quote also ends the cell.
    """

    def __init__(self, separator: str) -> None:
        self.separator = separator
        mark = re.escape(separator)
        rest = rf"[^{mark}\r\n]*+"
        quoted = r'"(?:[^"]++|"")*+"'
        cell = rf'(?! *"){rest}| *+{quoted} *+(?=[{mark}\r\n])| *+"(?:[^"\r\n]++|"")*+"{rest}'
        line_end = r"\r\n|\n|\r(?!\Z)"  # a last CR may be half of a CRLF
        self._cell = re.compile(f"({cell})(?:{mark}|({line_end}))".encode())
        self._rows = re.compile(f"(?:(?:{cell})(?:{mark}(?:{cell}))*+(?:{line_end}))*+".encode())
        self._padded = re.compile(rf"(?<![^{mark}\r\n]) *+({quoted})".encode())

    def whole_rows(self, text: bytes) -> int:
        """The length of the complete rows at the start of `text`."""
        if b'"' not in text:
            return whole_lines(text)
        match = self._rows.match(text)
        return match.end() if match else 0

    def closed_cells(self, text: bytes) -> int:
        """How many complete cells `text` starts with, up to the limit on columns."""
        count = position = 0
        while count < MAX_COLUMNS and (match := self._cell.match(text, position)):
            count, position = count + 1, match.end()
        return count

    def unpad(self, text: bytes) -> bytes:
        """Drop the spaces before opening quotes, which would hide them from pyarrow."""
        return self._padded.sub(rb"\1", text) if b'"' in text and b' "' in text else text

    def split(self, text: bytes) -> Iterator[TextRow]:
        """The rows at the start of `text`. One with too many cells is cut short and is the last."""
        cells: list[str] = []
        start = position = 0
        while match := self._cell.match(text, position):
            position = match.end()
            cell = match[1].decode(errors="replace").strip()
            cells.append(plain_name(cell[1:-1].replace('""', '"') if cell[:1] == '"' else cell))
            if match[2] or len(cells) > MAX_COLUMNS:
                yield TextRow(cells, start, position)
                if not match[2]:
                    return
                cells, start = [], position


class TextRow(NamedTuple):
    cells: list[str]
    start: int
    end: int

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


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


def find_layout(head: bytes, expected: Collection[str]) -> FileLayout | None:
    """Read the layout from the start of a file, whose header should have some `expected` names.

    If it has none of them and is not Criteo's, this gives the likeliest header, for the caller to
    say what is missing. If there is no row with any text, it gives None.
    """
    headers: list[_Header] = []
    criteo: list[FileLayout] = []
    for grammar in map(Grammar, SEPARATORS):
        rows = list(itertools.islice(grammar.split(head), HEAD_ROWS))
        headers += _possible_headers(grammar, rows)
        criteo += _headerless_criteo(grammar, rows)
    if not headers:
        return None

    def matches(header: _Header) -> int:
        return len(set(header.layout.names).intersection(expected))

    likeliest = max(headers, key=lambda header: header.likelihood)
    # One expected name, such as "click", may be a value in a list. Several are no accident.
    headers = [h for h in headers if matches(h) > 1 or not h.is_data_under(likeliest)]
    best = max(headers, key=lambda header: (matches(header), header.likelihood))
    return criteo[0] if criteo and not matches(best) else best.layout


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
