"""Where the cells and rows of a text table end, for each kind of separator."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from pmt.ctr.reader.source import MAX_COLUMNS
from pmt.ctr.reader.text import whole_lines
from pmt.ctr.schema import plain_name


class Grammar:
    """Finds where cells and rows end.

    After a quote that is never closed, pyarrow silently reads the following rows as one cell. Here
    a quoted cell may span lines only if its closing quote also ends the cell.
    """

    quote: str | bool = '"'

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

    def standard(self, text: bytes) -> bytes:
        """Whole rows as pyarrow reads them. Spaces before an opening quote would hide it."""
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


class _Rewritten(Grammar):
    """Rows of one line each, whose separator pyarrow does not take, and so is replaced."""

    def __init__(self) -> None:
        super().__init__("\x1f")

    def split(self, text: bytes) -> Iterator[TextRow]:
        start = 0
        for line in text[: whole_lines(text)].splitlines(keepends=True):
            cells = self.standard(line).decode(errors="replace").split(self.separator, MAX_COLUMNS)
            yield TextRow([plain_name(c).strip('"') for c in cells], start, start + len(line))
            start += len(line)


class Colons(_Rewritten):
    """MovieLens's `1::1193::5`, in which a quote is a character like any other."""

    quote = False

    def whole_rows(self, text: bytes) -> int:
        return whole_lines(text)

    def standard(self, text: bytes) -> bytes:
        return text.replace(b"::", b"\x1f")


class Spaces(_Rewritten):
    """Cells between runs of spaces, as R and NumPy write them."""

    _CELL = re.compile(rb'"(?:[^"]|"")*+"(?!\S)|\S+')

    def whole_rows(self, text: bytes) -> int:
        if b'"' not in (text := text[: whole_lines(text)]):
            return len(text)
        lines = text.splitlines(keepends=True)
        return sum(map(len, itertools.takewhile(self._is_closed, lines)))

    def _is_closed(self, line: bytes) -> bool:
        return bool(super().whole_rows(self.standard(line)))

    def standard(self, text: bytes) -> bytes:
        split = self._CELL.findall if b'"' in text else bytes.split
        return b"".join(b"\x1f".join(split(line)) + b"\n" for line in text.splitlines())


class TextRow(NamedTuple):
    cells: list[str]
    start: int
    end: int

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))
