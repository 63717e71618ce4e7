"""Parquet files."""

import contextlib
import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pmt.ctr.reader import stream
from pmt.ctr.reader.source import LogColumn
from pmt.ctr.schema import LogError, plain_name

MAGIC = b"PAR1"
BLOCK_CELLS = 1 << 19  # each value of a list counts
BLOCK_BYTES = 16 << 20
_SAMPLE_ROWS = 16


class Parquet:
    def __init__(self, file: str) -> None:
        self.file = file
        with self._open() as parquet:
            self._fields = parquet.schema_arrow.names
        # pandas stores its row numbers under such a name, where in a CSV file it writes none.
        self.names = ["" if f.startswith("__index_level_") else plain_name(f) for f in self._fields]

    def blocks(self, names: Sequence[str]) -> Iterator[list[LogColumn]]:
        fields = {name: self._fields[self.names.index(name)] for name in names}
        row = 1
        with self._open() as parquet:
            wanted = [*fields.values()]
            try:
                # One group at a time, or pyarrow keeps the buffers of all that it has read.
                for group, size in enumerate(_block_rows(parquet, wanted)):
                    for block in parquet.iter_batches(size, [group], wanted, False):
                        rows = np.arange(row, row + len(block))
                        row += len(block)
                        if len(block):
                            cells = {name: _plain(block[f]) for name, f in fields.items()}
                            yield [LogColumn(self.file, *each, rows) for each in cells.items()]
            except pa.ArrowInvalid:
                self._name_bad_column(parquet, fields, row)
                raise

    def _name_bad_column(self, parquet: pq.ParquetFile, fields: dict[str, str], row: int) -> None:
        """Raise an error that names the unreadable column in `row`'s group; pyarrow's does not."""
        sizes = [parquet.metadata.row_group(n).num_rows for n in range(parquet.num_row_groups)]
        ends = np.cumsum(sizes)
        group = int(ends.searchsorted(row))
        for name, field in fields.items():
            try:
                deque(parquet.iter_batches(256, [group], [field], False), maxlen=0)
            except pa.ArrowInvalid as error:
                raise LogError(
                    f"{self.file}, rows {row} to {ends[group]}, column {name!r}: "
                    f"the cells cannot be read ({error})"
                ) from None

    @contextlib.contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        try:
            with contextlib.ExitStack() as stack:
                file: BinaryIO = stack.enter_context(open(self.file, "rb"))
                if file.read(len(MAGIC)) != MAGIC:  # compressed as a whole, but Parquet must seek
                    file = stack.enter_context(tempfile.TemporaryFile())
                    file.writelines(stream.decompressed(self.file))
                yield pq.ParquetFile(
                    file, buffer_size=1 << 16, pre_buffer=False, page_checksum_verification=True
                )
        except (pa.ArrowException, OSError, UnicodeError, stream.Damaged) as error:
            raise LogError(f"{self.file}: the file is cut off or damaged ({error})") from None


def _block_rows(parquet: pq.ParquetFile, fields: Sequence[str]) -> Iterator[int]:
    """For each row group, how many of its rows make a block of bounded size."""
    paths = parquet.reader.column_paths
    leaves = [index for index, path in enumerate(paths) if path[0] in fields]
    row_bytes = 0
    for number in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(number)
        if group.num_rows and not row_bytes:
            # The metadata counts a repeated string once, so some rows are measured as well.
            sample = next(parquet.iter_batches(_SAMPLE_ROWS, [number], fields, False))
            row_bytes = sample.nbytes // len(sample) + 1
        chunks = [group.column(index) for index in leaves]
        values = sum(chunk.num_values for chunk in chunks)
        size = max(sum(c.total_uncompressed_size for c in chunks), row_bytes * group.num_rows)
        yield max(1, int(group.num_rows / max(1, values / BLOCK_CELLS, size / BLOCK_BYTES)))


def _plain(cells: pa.Array) -> pa.Array:
    """A tensor column as the lists that it is stored as."""
    return cells.storage if isinstance(cells, pa.FixedShapeTensorArray) else cells
