"""Parquet files."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pmt.ctr.reader import stream
from pmt.ctr.reader.source import Column
from pmt.ctr.schema import LogError, plain_name

MAGIC = b"PAR1"
BLOCK_CELLS = 1 << 19


class Parquet:
    def __init__(self, file: str) -> None:
        self.file = file
        with self._open() as parquet:
            self._fields = parquet.schema_arrow.names
        # pandas stores its row numbers under such a name, where in a CSV file it writes none.
        self.names = ["" if f.startswith("__index_level_") else plain_name(f) for f in self._fields]

    def blocks(self, names: Sequence[str]) -> Iterator[list[Column]]:
        fields = {name: self._fields[self.names.index(name)] for name in names}
        row = 1
        with self._open() as parquet:
            size = BLOCK_CELLS // len(names)
            # One group at a time, or pyarrow keeps the buffers of all that it has read.
            for group in range(parquet.num_row_groups):
                for block in parquet.iter_batches(size, [group], [*fields.values()], False):
                    rows = np.arange(row, row + len(block))
                    row += len(block)
                    if len(block):
                        yield [Column(self.file, n, block[f], rows) for n, f in fields.items()]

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
        except (pa.ArrowException, *stream.DAMAGE) as error:
            raise LogError(f"{self.file}: the file is cut off or damaged ({error})") from None
