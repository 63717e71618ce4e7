"""CSV files, and tables with other separators."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from pmt.ctr.reader.layout import find_layout
from pmt.ctr.reader.source import LogColumn
from pmt.ctr.reader.text import TextFile, is_endless
from pmt.ctr.schema import LogError


class Delimited:
    def __init__(
        self, text: TextFile, head: bytes, expected: Collection[str], columns: Sequence[str]
    ) -> None:
        self.file, self._text = text.file, text
        if not head.strip():
            raise LogError(f"{self.file}: it is empty")
        if not (layout := find_layout(self.file, head, expected, columns)):
            raise text.too_long(1) if is_endless(head) else self._open_quote(1)
        self._layout, self.names = layout, layout.names

    def blocks(self, names: Sequence[str]) -> Iterator[list[LogColumn]]:
        grammar, row, empty = self._layout.grammar, self._layout.first_row, 0

        def next_row() -> int:
            return row

        def cut(text: bytes) -> int:
            if not (size := grammar.whole_rows(text)) and not is_endless(text):
                raise self._open_quote(row, self.names[grammar.closed_cells(text) :])
            return size

        for block in self._text.blocks(self._layout.start, next_row, cut):
            table, rows, count = self._parse(grammar.standard(block), row)
            row, empty = row + count, empty + count - len(rows)
            if len(rows):
                cells = (table.column(self.names.index(name)).chunk(0) for name in names)
                yield [LogColumn(self.file, *pair, rows) for pair in zip(names, cells, strict=True)]
        self._text.report({"title row(s)": self._layout.titles, "empty row(s)": empty})

    def _open_quote(self, row: int, open_names: Sequence[str] = ()) -> LogError:
        where = f"row {row}, column {open_names[0]!r}" if open_names else f"row {row}"
        return LogError(f"{self.file}, {where}: the cell opens a quote and does not close it")

    def _parse(self, text: bytes, first_row: int) -> tuple[pa.Table, np.ndarray, int]:
        """Give the rows that are not empty, their numbers, and how many rows there were in all."""
        separator = self._layout.grammar.separator
        invalid: list[csv.InvalidRow] = []

        def skip_if_empty(row: csv.InvalidRow) -> str:
            invalid.append(row)
            return "error" if row.text.strip(separator + ' \t"') else "skip"

        keys = [str(index) for index in range(len(self.names))]
        try:
            table = csv.read_csv(
                pa.BufferReader(text),
                csv.ReadOptions(column_names=keys, use_threads=False, block_size=len(text) + 1),
                csv.ParseOptions(
                    delimiter=separator,
                    quote_char=self._layout.grammar.quote,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=skip_if_empty,
                ),
                csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.binary())),
            )
        except pa.ArrowInvalid as error:
            if not invalid:
                raise LogError(f"{self.file}, from row {first_row}: {error}") from None
            raise self._wrong_width(invalid[-1], first_row) from None

        table, count = table.combine_chunks(), len(table) + len(invalid)
        rows = first_row + np.delete(np.arange(count), [row.number - 1 for row in invalid])
        if len(header := self._rows_like(table, self.names)) and len(self.names) > 1:
            raise LogError(
                f"{self.file}, row {rows[header[0]]}: the header is repeated; "
                "pass the files one by one instead of joining them"
            )
        if len(empty := self._rows_like(table, [""] * len(keys))):
            kept = np.delete(np.arange(len(table)), empty)
            table, rows = table.take(kept), rows[kept]
        return table, rows, count

    @staticmethod
    def _rows_like(table: pa.Table, cells: Sequence[str]) -> np.ndarray:
        """The rows that equal `cells`. Each column is compared only in the rows still left."""
        found = np.arange(len(table))
        for column, cell in zip(table.columns, cells, strict=True):
            if not len(found):
                break
            text = column.take(found).combine_chunks().view(pa.string())
            same = pc.equal(pc.ascii_lower(pc.ascii_trim_whitespace(text)), cell)
            found = found[same.to_numpy(zero_copy_only=False)]
        return found

    def _wrong_width(self, row: csv.InvalidRow, first_row: int) -> LogError:
        cells, width = row.actual_columns, row.expected_columns
        if cells < width:
            column, problem = self.names[cells], "the row ends before this column"
        else:
            column, problem = self.names[-1], "the row goes on past this last column"
        return LogError(
            f"{self.file}, row {first_row + row.number - 1}, column {column!r}: "
            f"{problem} (it has {cells} of {width} cells)"
        )
