"""`pmt predict`, and the description of the columns that it needs in an export's `extra`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

import pmt
from pmt.ctr import terminal
from pmt.ctr.batch import MAX_IDS, LogBatch
from pmt.ctr.model import table_names
from pmt.ctr.reader import ClickLog
from pmt.ctr.reader.ids import HASH
from pmt.ctr.schema import LIST_SEPARATOR, Schema
from pmt.files import location_of
from pmt.serving import Exported, is_export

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
    }


@torch.no_grad()
def predict(path: str | Path, files: Sequence[str]) -> Iterator[np.ndarray]:
    """The probabilities that an export gives for the rows of `files`, in order and in batches."""
    export = location_of(path)
    if is_export(export / "export"):  # a run's folder
        export /= "export"
    model = pmt.load_exported(export)
    inputs = model.extra
    if not isinstance(inputs, dict) or "hash" not in inputs:
        raise pmt.Error(f"{export} was not written by pmt train, so its columns are unknown")
    if inputs["hash"] != HASH:
        raise pmt.Error(f"{export} hashes ids by {inputs['hash']!r}, which this pmt does not know")
    schema = Schema(
        None,
        tuple(inputs["dense"]),
        tuple(inputs["categorical"]),
        vectors=tuple(inputs.get("vectors", {}).items()),
        list_separator=inputs.get("list_separator", LIST_SEPARATOR),
    )
    logs = [ClickLog([file], schema) for file in files]  # checks every header before any output
    unseen = _UnseenValues(model, schema)
    for file, log in zip(files, logs, strict=True):
        for batch in batches_to_score(log):
            unseen.count(batch)
            yield model(*batch.inputs()).numpy()
        for warning in unseen.warnings():
            terminal.warn(f"{file}: {warning}")


def batches_to_score(log: ClickLog) -> Iterator[LogBatch]:
    return log.batches(min(4096, _BATCH_PRODUCTS // len(log.schema.categorical) ** 2), MAX_IDS)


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
