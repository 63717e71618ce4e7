"""Notices columns whose values an export has mostly never seen."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from pmt.ctr.batch import Batch
from pmt.ctr.model import table_names
from pmt.ctr.schema import Schema
from pmt.files import Location
from pmt.serving import Exported
from pmt.serving.folder import read_manifest

MOSTLY = 0.75
MIN_VALUES = 20  # a few new values say nothing about how the file was written
_SAMPLE = 256  # ids of each column in a batch; searching for all would slow `predict` down


class UnseenValues:
    """Counts, for each categorical column, the values that have no row in an export."""

    def __init__(self, export: Location, model: Exported, schema: Schema) -> None:
        entries, banks = read_manifest(export)["tables"], model._current.banks
        by_table = {name.split(".")[-2]: entry for name, entry in entries.items()}
        self._tables = {
            column: (banks[by_table[name]["files"][0]], by_table[name]["first_key"])
            for column, name in zip(schema.categorical, table_names(schema), strict=True)
        }
        self._counts = np.zeros((len(self._tables), 2), np.int64)  # values, and unseen ones
        self._random = np.random.default_rng(0)
        self._reported: set[str] = set()

    def count(self, batch: Batch) -> None:
        for counts, (bank, first_key), ids in zip(
            self._counts, self._tables.values(), batch.ids_by_feature(), strict=True
        ):
            sample = self._random.choice(ids, _SAMPLE) if len(ids) > _SAMPLE else ids
            held, _ = bank.read(sample + first_key)
            counts += len(held), len(held) - held.sum()

    def warnings(self) -> Iterator[str]:
        """Judge the batches that were counted since the last call. No column is named twice."""
        counts, self._counts = self._counts, np.zeros_like(self._counts)
        for column, (values, unseen) in zip(self._tables, counts, strict=True):
            if values >= MIN_VALUES and unseen >= MOSTLY * values and column not in self._reported:
                self._reported.add(column)
                yield (
                    f"{unseen / values:.0%} of the values in column {column!r} are new to the "
                    "model; check that they are written as they were in training"
                )
