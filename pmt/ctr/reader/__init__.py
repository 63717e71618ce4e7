"""Streams click logs as batches: file -> blocks of cells -> labels, dense values and ids."""

from __future__ import annotations

import contextlib
import itertools
import os
import stat
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pmt.ctr.batch import Batch, rebatch
from pmt.ctr.reader import parquet, stream
from pmt.ctr.reader.ahead import ahead
from pmt.ctr.reader.delimited import Delimited
from pmt.ctr.reader.ids import read_bags
from pmt.ctr.reader.numbers import DenseReader, read_labels
from pmt.ctr.reader.source import MAX_COLUMNS, Source
from pmt.ctr.schema import USUAL_LABELS, LogError, Schema, choose_schema, require_columns


class Survey(NamedTuple):
    rows: int
    checksum: int  # of the values read, so it does not depend on how they were saved


class ClickLog:
    """The rows of some files, in order, parsed ahead in threads. Making one checks the headers."""

    def __init__(self, files: Sequence[str], schema: Schema) -> None:
        self.schema = schema
        self._sources = [_open(file, schema.columns) for file in files]
        for source in self._sources:
            require_columns(source.file, source.names, schema.columns)

    @classmethod
    def discover(
        cls,
        files: Sequence[str],
        label: str | None = None,
        dense: Sequence[str] = (),
        ignore: Sequence[str] = (),
    ) -> ClickLog:
        """Open files with the schema that these options give for the first of them."""
        expected = [*(USUAL_LABELS if label is None else [label]), *dense, *ignore]
        names = column_names(files[0], expected)
        return cls(files, choose_schema(files[0], names, label, dense, ignore))

    def batches(self, size: int) -> Iterator[Batch]:
        return self.between(itertools.count(0, size))

    def between(self, cuts: Iterable[int]) -> Iterator[Batch]:
        """A batch from each row in `cuts` to the next, counted from 0 over all files."""
        return rebatch(ahead(self._blocks()), cuts)

    def survey(self, advance: Callable[[int], None] = lambda rows: None) -> Survey:
        """Read every row, so that a broken one is found before any work is spent on the others."""
        rows = checksum = 0
        for batch in self.batches(4096):
            for values in batch.labels, batch.dense, batch.ids, batch.offsets:
                checksum = zlib.crc32(values.ravel().data, checksum)
            rows += len(batch)
            advance(len(batch))
        return Survey(rows, checksum)

    def _blocks(self) -> Iterator[Batch]:
        schema = self.schema
        for source in self._sources:
            numbers = DenseReader()
            for block in ahead(source.blocks(schema.columns), depth=1):
                columns, rows = {column.name: column for column in block}, len(block[0].rows)
                if schema.label is None:
                    labels = np.zeros(rows, np.float32)
                else:
                    labels = read_labels(columns[schema.label])
                dense = numbers.read([columns[name] for name in schema.dense], rows)
                bags = [read_bags(columns[name]) for name in schema.categorical]
                ids, lengths = zip(*bags, strict=True)
                yield Batch.from_lengths(labels, dense, ids, np.stack(lengths))


def column_names(file: str, expected: Collection[str]) -> Sequence[str]:
    """A file's header, which the `expected` names help to tell from any titles above it."""
    return _open(file, expected).names


def _open(file: str, expected: Collection[str]) -> Source:
    try:
        if not stat.S_ISREG(os.stat(file).st_mode):
            raise LogError(f"{file}: this is a folder or a pipe; name the files themselves")
        open(file, "rb").close()
    except OSError as error:
        raise LogError(f"{file}: {error.strerror}") from None
    start = b""
    with contextlib.suppress(*stream.DAMAGE):  # the text reader will say where
        start = next(stream.decompressed(file), b"")
    source = parquet.Parquet(file) if start.startswith(parquet.MAGIC) else Delimited(file, expected)
    if len(source.names) > MAX_COLUMNS:
        raise LogError(f"{file}: it has more than the limit of {MAX_COLUMNS:,} columns")
    return source
