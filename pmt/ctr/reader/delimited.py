"""CSV and TSV files."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from pmt.ctr import terminal
from pmt.ctr.reader import stream
from pmt.ctr.reader.layout import HEAD_ROWS, Layout, find_layout
from pmt.ctr.reader.source import Column
from pmt.ctr.schema import LogError

MAX_ROW_BYTES = 4 << 20  # also the size of a block


class Delimited:
    """A text file. Rows are numbered as a spreadsheet would: header and empty rows count."""

    def __init__(self, file: str, expected: Collection[str]) -> None:
        self.file = file
        self._layout = self._find_layout(expected)
        self.names = self._layout.names
        self._read_before = False

    def blocks(self, names: Sequence[str]) -> Iterator[list[Column]]:
        grammar, row, empty = self._layout.grammar, self._layout.first_row, 0
        chunks = stream.utf8(self.file)
        text = self._fill(b"", chunks, self._layout.start, 1)[self._layout.start :]
        while text := self._fill(text, chunks, MAX_ROW_BYTES + 1, row):
            if len(text) <= MAX_ROW_BYTES and not text.endswith(b"\n"):
                text += b"\n"
            size = grammar.whole_rows(text[:MAX_ROW_BYTES])
            if not size:
                raise self._endless_row(text, row, self.names[grammar.closed_cells(text) :])
            table, rows, count = self._parse(grammar.unpad(text[:size]), row)
            text, row, empty = text[size:], row + count, empty + count - len(rows)
            if len(rows):
                cells = (table.column(self.names.index(name)).chunk(0) for name in names)
                yield [Column(self.file, *pair, rows) for pair in zip(names, cells, strict=True)]
        skipped = {"title row(s)": self._layout.titles, "empty row(s)": empty}
        for what, count in skipped.items():
            if count and not self._read_before:
                terminal.say(f"{self.file}: skipped {count:,} {what}")
        self._read_before = True

    def _find_layout(self, expected: Collection[str]) -> Layout:
        chunks, head = stream.utf8(self.file), b""
        for size in stream.CHUNK, MAX_ROW_BYTES:
            if head.count(b"\n") < HEAD_ROWS:
                head = self._fill(head, chunks, size, 1)
                ended = len(head) < size
        if b"\0" in head[:16] or head.startswith((b"PK\3\4", b"\x28\xb5\x2f\xfd")):
            raise LogError(
                f"{self.file}: this is not a CSV, TSV or Parquet file, nor a gzip of one"
            )
        if layout := find_layout(head + b"\n" if ended else head, expected):
            return layout
        raise self._endless_row(head, 1) if head.strip() else LogError(f"{self.file}: it is empty")

    def _fill(self, text: bytes, chunks: Iterator[bytes], size: int, row: int) -> bytes:
        """Extend `text`, which starts at `row`, to at least `size` bytes or the end of the file."""
        parts, length = [text], len(text)
        try:
            while length < size and (chunk := next(chunks, None)) is not None:
                parts.append(chunk)
                length += len(chunk)
        except stream.DAMAGE as error:
            row += sum(part.count(b"\n") for part in parts)
            raise LogError(
                f"{self.file}, row {row}: the file is cut off or damaged here ({error})"
            ) from None
        return b"".join(parts)

    def _endless_row(self, text: bytes, row: int, open_names: Sequence[str] = ()) -> LogError:
        place = f"{self.file}, row {row}"
        if len(text.splitlines()[0]) >= MAX_ROW_BYTES - 1:
            return LogError(f"{place}: the row is over the limit of {MAX_ROW_BYTES >> 20} MiB")
        place += f", column {open_names[0]!r}" if open_names else ""
        return LogError(f"{place}: the cell opens a quote and does not close it")

    def _parse(self, text: bytes, first_row: int) -> tuple[pa.Table, np.ndarray, int]:
        """Give the rows that are not empty, their numbers, and how many rows there were in all."""
        separator = self._layout.grammar.separator
        misfits: list[csv.InvalidRow] = []

        def skip_if_empty(row: csv.InvalidRow) -> str:
            misfits.append(row)
            return "error" if row.text.strip(separator + ' \t"') else "skip"

        keys = [str(index) for index in range(len(self.names))]
        try:
            table = csv.read_csv(
                pa.BufferReader(text),
                csv.ReadOptions(column_names=keys, use_threads=False, block_size=len(text) + 1),
                csv.ParseOptions(
                    delimiter=separator,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=skip_if_empty,
                ),
                csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.binary())),
            )
        except pa.ArrowInvalid as error:
            if not misfits:
                raise LogError(f"{self.file}, from row {first_row}: {error}") from None
            raise self._misfit(misfits[-1], first_row) from None

        table, count = table.combine_chunks(), len(table) + len(misfits)
        rows = first_row + np.delete(np.arange(count), [row.number - 1 for row in misfits])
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
        """The rows that hold just these cells. A column or two rule out nearly all others."""
        found = np.arange(len(table))
        for column, cell in zip(table.columns, cells, strict=True):
            if not len(found):
                break
            text = column.take(found).combine_chunks().view(pa.string())
            same = pc.equal(pc.ascii_lower(pc.ascii_trim_whitespace(text)), cell)
            found = found[same.to_numpy(zero_copy_only=False)]
        return found

    def _misfit(self, row: csv.InvalidRow, first_row: int) -> LogError:
        cells, width = row.actual_columns, row.expected_columns
        if cells < width:
            column, problem = self.names[cells], "the row ends before this column"
        else:
            column, problem = self.names[-1], "the row goes on past this last column"
        return LogError(
            f"{self.file}, row {first_row + row.number - 1}, column {column!r}: "
            f"{problem} (it has {cells} of {width} cells)"
        )
