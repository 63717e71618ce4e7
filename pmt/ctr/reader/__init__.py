"""Streams click logs as batches: file -> blocks of cells -> labels, dense values and ids."""

from __future__ import annotations

import contextlib
import copy
import itertools
import os
import stat
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from pmt.ctr.batch import LogBatch, rebatch
from pmt.ctr.reader import jsonl, parquet, stream
from pmt.ctr.reader.advice import advise, giveaways
from pmt.ctr.reader.delimited import Delimited
from pmt.ctr.reader.dense import find_vectors, read_dense
from pmt.ctr.reader.first_pass import Survey, survey
from pmt.ctr.reader.ids import read_feature
from pmt.ctr.reader.libfm import LibFM, first_libsvm_line
from pmt.ctr.reader.numbers import LabelReader, NamedLabels, NumberReader
from pmt.ctr.reader.roles import choose_roles
from pmt.ctr.reader.sample import RowSample, RowSampler
from pmt.ctr.reader.source import MAX_COLUMNS, UNSTATED, Form, LogColumn, Source
from pmt.ctr.reader.text import TextFile
from pmt.ctr.schema import (
    CRITEO_FEATURES,
    LIST_SEPARATOR,
    USUAL_LABELS,
    LogError,
    Schema,
    choose_schema,
    matching,
    plain_name,
    require_columns,
)

T = TypeVar("T")


class ClickLog:
    """The rows of some files, in order, parsed in threads. The headers are checked at once."""

    def __init__(self, files: Sequence[str], schema: Schema, form: Form = UNSTATED) -> None:
        self.schema = schema
        self._sources = [_open(file, schema.columns, form.for_model(schema)) for file in files]
        for source in self._sources:
            if isinstance(source, jsonl.JsonLines):
                source.allow_missing(schema.dense + schema.categorical)
            require_columns(source.file, source.names, schema.columns)

    @classmethod
    def discover(
        cls,
        files: Sequence[str],
        label: str | None = None,
        dense: Sequence[str] = (),
        ignore: Sequence[str] = (),
        threshold: float | None = None,
        list_separator: str = LIST_SEPARATOR,
        form: Form = UNSTATED,
        categorical: Sequence[str] = (),
    ) -> ClickLog:
        """Open files with the schema that these options give for the first of them."""
        expected = [*(USUAL_LABELS if label is None else [label]), *dense, *ignore, *categorical]
        names = column_names(files[0], expected, form)
        schema = choose_schema(files[0], names, label, dense, ignore, categorical)
        log = cls(files, schema._replace(threshold=threshold, list_separator=list_separator), form)
        log.schema = log.schema._replace(vectors=find_vectors(log._sources, log.schema))
        return log

    def choose_roles(
        self, keep: Sequence[str] = (), advance: Callable[[int], None] = lambda rows: None
    ) -> None:
        """Read the categorical columns that `keep` does not match, and give each its true role."""
        schema = self.schema
        kept = {name for pattern in keep for name in matching(schema.categorical, pattern)}
        if set(CRITEO_FEATURES) <= set(self._sources[0].names):
            kept.update(CRITEO_FEATURES)
        if names := [name for name in schema.categorical if name not in kept]:
            self.schema = choose_roles(schema, names, self._labelled_cells(names, advance))
            self.schema = self.schema._replace(vectors=find_vectors(self._sources, self.schema))

    def _labelled_cells(
        self, names: Sequence[str], advance: Callable[[int], None]
    ) -> Iterator[tuple[np.ndarray, list[LogColumn]]]:
        assert self.schema.label is not None
        named = self._named_labels()
        for source in self._sources:
            reader = named or LabelReader(self.schema.threshold, NumberReader())
            for label, *columns in ahead(source.blocks([self.schema.label, *names]), depth=1):
                yield reader.read(label), columns
                advance(len(label.rows))

    def batches(self, size: int, max_ids: int | None = None) -> Iterator[LogBatch]:
        """Batches of `size` rows, or of fewer where those have more than `max_ids` ids."""
        return rebatch(self.blocks(), itertools.count(0, size), max_ids)

    def blocks(self) -> Iterator[LogBatch]:
        """The rows in the pieces in which they are parsed."""
        return ahead(self._parsed())

    def by_file(self) -> Iterator[ClickLog]:
        for source in self._sources:
            log = copy.copy(self)
            log._sources = [source]
            yield log

    def survey(
        self,
        advance: Callable[[int], None] = lambda rows: None,
        see_labels: Callable[[np.ndarray], None] = lambda labels: None,
    ) -> Survey:
        """Read every row, so that a broken one is found before any work is spent on the others."""
        sampler = RowSampler(self.schema.dense_width, len(self.schema.categorical))
        found = survey(self.blocks(), advance, sampler, see_labels)
        if self.schema.positive is not None and found.rows and not found.positives:
            files = ", ".join(source.file for source in self._sources)
            raise LogError(f"{files}: --positive {self.schema.positive!r} never occurs")
        return found

    def cells(self, names: Sequence[str]) -> Iterator[list[LogColumn]]:
        """Some columns of all the files, in blocks, before they are read as numbers or ids."""
        return (block for source in self._sources for block in source.blocks(names))

    def warnings(self, sample: RowSample | None = None) -> Iterator[str]:
        """A line for each column that gives the label away in `sample`, or seems to hold lists."""
        for name in dict.fromkeys(giveaways(self.schema, sample) if sample else ()):
            yield (
                f"column {name!r} gives the label away; if it is not known when a prediction "
                "is needed, leave it out with --ignore"
            )
        names = self.schema.categorical
        for column in next(self.cells(names), []) if names else []:
            if advice := advise(column, self.schema.list_separator):
                yield f"{column.file}: column {column.name!r} {advice}"

    def _named_labels(self) -> NamedLabels | None:
        schema = self.schema
        if schema.positive is not None and schema.threshold is not None:
            raise LogError("--positive and --threshold each say which labels count as 1; give one")
        return None if schema.positive is None else NamedLabels(schema.positive)

    def _parsed(self) -> Iterator[LogBatch]:
        schema, named = self.schema, self._named_labels()
        for source in self._sources:
            numbers = NumberReader()
            label_reader = named or LabelReader(schema.threshold, numbers)
            for block in ahead(source.blocks(schema.columns), depth=1):
                columns, rows = {column.name: column for column in block}, len(block[0].rows)
                dense = read_dense([columns[name] for name in schema.dense], rows, schema, numbers)
                if schema.label is None:
                    labels = np.zeros(rows, np.float32)
                else:
                    labels = label_reader.read(columns[schema.label])
                bags = [read_feature(columns[name], schema, numbers) for name in schema.categorical]
                yield LogBatch.from_bags(labels, dense, bags)


def column_names(file: str, expected: Collection[str], form: Form = UNSTATED) -> Sequence[str]:
    """A file's header, which the `expected` names help to tell from any titles above it."""
    return _open(file, expected, form).names


def _open(file: str, expected: Collection[str], form: Form) -> Source:
    try:
        if not stat.S_ISREG(os.stat(file).st_mode):
            raise LogError(f"{file}: this is a folder or a pipe; name the files themselves")
        open(file, "rb").close()
    except OSError as error:
        raise LogError(f"{file}: {error.strerror}") from None
    start = b""
    with contextlib.suppress(stream.Damaged):  # the text reader will say where
        start = next(stream.decompressed(file), b"")
    if start.startswith(parquet.MAGIC):
        source: Source = parquet.Parquet(file)
    else:
        text = TextFile(file, form)
        if jsonl.is_json(head := text.head()):
            source = jsonl.JsonLines(text, head)
        elif words := first_libsvm_line(head):
            source = LibFM(text, words)
        else:
            source = Delimited(text, head, expected, [*map(plain_name, form.columns)])
    if len(source.names) > MAX_COLUMNS:
        raise LogError(f"{file}: it has more than the limit of {MAX_COLUMNS:,} columns")
    return source


def ahead(items: Iterator[T], depth: int = 2) -> Iterator[T]:
    """Yield `items`, none of them None, while a thread works on the next `depth`.

    An error is raised after all the items before it, and the thread ends with the generator.
    """
    pool = ThreadPoolExecutor(1, "pmt-reader")
    try:
        pending = deque(pool.submit(next, items, None) for _ in range(depth))
        while (item := pending.popleft().result()) is not None:
            pending.append(pool.submit(next, items, None))
            yield item
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
