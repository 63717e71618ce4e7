"""Scoring files or rows with an export of `pmt train`, whose `extra` describes the columns."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

import pmt
from pmt.ctr import terminal
from pmt.ctr.batch import MAX_IDS, LogBatch, rebatch
from pmt.ctr.model import table_names
from pmt.ctr.reader import ClickLog
from pmt.ctr.reader.dense import read_dense
from pmt.ctr.reader.ids import HASH, read_feature
from pmt.ctr.reader.numbers import NumberReader
from pmt.ctr.reader.source import UNSTATED, Form, LogColumn
from pmt.ctr.schema import LIST_SEPARATOR, LogError, Schema, plain_name, require_columns
from pmt.files import location_of
from pmt.serving import Exported, Version, is_export

_BATCH_PRODUCTS = 1 << 22  # bounds a batch's memory, which grows with the features squared
_MIN_SHARE = 0.75  # of a column's values that must be new to the model, for a warning
_MIN_VALUES = 20  # a few new values say nothing about how the file was written
_SAMPLE = 256  # ids of each column in a batch; searching for all would slow `predict` down


def describe_inputs(schema: Schema) -> dict[str, object]:
    return {
        "dense": list(schema.dense),
        "categorical": list(schema.categorical),
        "vectors": dict(schema.vectors),
        "list_separator": schema.list_separator,
        "threshold": schema.threshold,
        "hash": HASH,
        "version": schema.version,
        "encoding": schema.encoding,
    }


def _schema_of(inputs: object, export: object) -> Schema:
    if not isinstance(inputs, dict) or "hash" not in inputs:
        raise LogError(f"{export} was not written by pmt train, so its columns are unknown")
    if inputs["hash"] != HASH:
        raise LogError(f"{export} hashes ids by {inputs['hash']!r}, which this pmt does not know")
    return Schema(
        None,
        tuple(inputs["dense"]),
        tuple(inputs["categorical"]),
        vectors=tuple(inputs.get("vectors", {}).items()),
        list_separator=inputs.get("list_separator", LIST_SEPARATOR),
        version=inputs.get("version", 1),
        encoding=inputs.get("encoding"),
    )


@torch.no_grad()
def predict(path: str | Path, files: Sequence[str], form: Form = UNSTATED) -> Iterator[np.ndarray]:
    """The probabilities that an export gives for the rows of `files`, in order and in batches."""
    export = location_of(path)
    if is_export(export / "export"):  # a run's folder
        export /= "export"
    model = pmt.load_exported(export)
    schema = _schema_of(model.extra, export)
    logs = [ClickLog([file], schema, form) for file in files]  # checks every header first
    unseen = _UnseenValues(model, schema)
    for file, log in zip(files, logs, strict=True):
        for batch in batches_to_score(log):
            unseen.count(batch)
            yield model(*batch.inputs()).numpy()
        for warning in unseen.warnings():
            terminal.warn(f"{file}: {warning}")


def predict_rows(
    model: Version, rows: Sequence[Mapping[str, object]], max_values: int
) -> list[float]:
    """The probabilities that `predict` would give for a file of these rows, which JSON gave."""
    schema = _schema_of(model.extra, "the export")
    cells = (value for row in rows for value in row.values())
    listed = sum(_separators(cell, schema.list_separator) for cell in cells)
    if max(len(rows) * (schema.dense_width + len(schema.categorical)), listed) > max_values:
        raise LogError(f"{len(rows):,} rows have more than the limit of {max_values:,} values")
    blocks = [_read_rows(rows, schema)] if rows else []
    batches = rebatch(blocks, itertools.count(0, _batch_rows(schema)), MAX_IDS)
    return [p for batch in batches for p in model(*batch.inputs()).tolist()]


def _separators(cell: object, separator: str) -> int:
    """How many values a cell may hold beyond its first."""
    if isinstance(cell, list):
        return max(0, len(cell) - 1) + sum(x.count(separator) for x in cell if isinstance(x, str))
    return cell.count(separator) if isinstance(cell, str) else 0


def _read_rows(rows: Sequence[Mapping[str, object]], schema: Schema) -> LogBatch:
    """Write each value as the cell of a text file, and read those as a file's are read."""
    source, numbers = "the request", np.arange(1, len(rows) + 1)
    keys_of: dict[tuple[str, ...], list[str]] = {}  # most rows spell their columns alike
    table, dense, plain = [], set(schema.dense), functools.cache(plain_name)
    for number, row in enumerate(rows, 1):
        if (keys := tuple(row)) not in keys_of:
            names = [*map(plain, keys)]
            require_columns(f"{source}, row {number}", names, schema.columns)
            keys_of[keys] = [keys[names.index(name)] for name in schema.columns]
        table.append([row[key] for key in keys_of[keys]])
    columns = {}
    for name, values in zip(schema.columns, zip(*table, strict=True), strict=True):
        cells = [_as_cell(value, name in dense, schema.list_separator) for value in values]
        if None in cells:
            where = f"{source}, row {cells.index(None) + 1}, column {name!r}"
            raise LogError(f"{where}: a cell is text, a number, null, or a flat list of those")
        columns[name] = LogColumn(source, name, pa.array(cells, pa.binary()), numbers)
    reader = NumberReader()
    numeric = read_dense([columns[n] for n in schema.dense], len(rows), schema, reader)
    bags = [read_feature(columns[name], schema, reader) for name in schema.categorical]
    return LogBatch.from_bags(np.zeros(len(rows), np.float32), numeric, bags)


def _as_cell(value: object, dense: bool, separator: str) -> str | None:
    match value:
        case str():
            return value
        case None:
            return "null" if dense else ""
        case float() if value.is_integer():
            return str(int(value))
        case float() if dense:
            return f"{value:.17e}"  # exact, and its point cannot be taken to separate thousands
        case int() | float():
            return str(value)
        case list() if not any(isinstance(each, list | dict) for each in value):
            parts = [_as_cell(each, dense, separator) or "" for each in value]
            return f"[{', '.join(parts)}]" if dense else separator.join(parts)
    return None


def batches_to_score(log: ClickLog) -> Iterator[LogBatch]:
    return log.batches(_batch_rows(log.schema), MAX_IDS)


def _batch_rows(schema: Schema) -> int:
    return min(4096, _BATCH_PRODUCTS // max(len(schema.categorical) ** 2, schema.dense_width))


class _UnseenValues:
    """Counts, for each categorical column, the values that have no row in an export."""

    def __init__(self, model: Exported, schema: Schema) -> None:
        self._model, self._columns = model, schema.categorical
        self._tables = [f"model.tables.embedding_bags.{n}.weight" for n in table_names(schema)]
        self._counts = np.zeros((len(self._tables), 2), np.int64)  # values, and unseen ones
        self._random = np.random.default_rng(0)
        self._reported: set[str] = set()

    def count(self, batch: LogBatch) -> None:
        features = batch.ids_by_feature()
        for counts, table, ids in zip(self._counts, self._tables, features, strict=True):
            sample = self._random.choice(ids, _SAMPLE) if len(ids) > _SAMPLE else ids
            held = self._model.holds(table, torch.from_numpy(sample)).numpy()
            counts += len(held), len(held) - held.sum()

    def warnings(self) -> Iterator[str]:
        """Warnings for the batches counted since the last call. No column is named twice."""
        counts, self._counts = self._counts, np.zeros_like(self._counts)
        for column, (values, unseen) in zip(self._columns, counts, strict=True):
            mostly_new = values >= _MIN_VALUES and unseen >= _MIN_SHARE * values
            if mostly_new and column not in self._reported:
                self._reported.add(column)
                yield (
                    f"{unseen / values:.0%} of the values in column {column!r} are new to the "
                    "model; check that they are written as they were in training"
                )
