"""Warnings about columns in which most values are new to an export."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch

from pmt.ctr.batch import LogBatch
from pmt.ctr.model import table_names
from pmt.ctr.schema import Schema
from pmt.serving import Exported

MIN_SHARE = 0.75
MIN_VALUES = 20  # a few new values say nothing about how the file was written
_SAMPLE = 256  # ids of each column in a batch; searching for all would slow `predict` down


class UnseenValues:
    """Counts, for each categorical column, the values that have no row in an export."""

    def __init__(self, model: Exported, schema: Schema) -> None:
        self._model, self._columns = model, schema.categorical
        self._tables = [f"model.tables.embedding_bags.{n}.weight" for n in table_names(schema)]
        self._counts = np.zeros((len(self._tables), 2), np.int64)  # values, and unseen ones
        self._random = np.random.default_rng(0)
        self._reported: set[str] = set()

    def count(self, batch: LogBatch) -> None:
        for counts, table, ids in zip(
            self._counts, self._tables, batch.ids_by_feature(), strict=True
        ):
            sample = self._random.choice(ids, _SAMPLE) if len(ids) > _SAMPLE else ids
            held = self._model.holds(table, torch.from_numpy(sample)).numpy()
            counts += len(held), len(held) - held.sum()

    def warnings(self) -> Iterator[str]:
        """Warnings for the batches counted since the last call. No column is named twice."""
        counts, self._counts = self._counts, np.zeros_like(self._counts)
        for column, (values, unseen) in zip(self._columns, counts, strict=True):
            if (
                values >= MIN_VALUES
                and unseen >= MIN_SHARE * values
                and column not in self._reported
            ):
                self._reported.add(column)
                yield (
                    f"{unseen / values:.0%} of the values in column {column!r} are new to the "
                    "model; check that they are written as they were in training"
                )
