"""`pmt predict`, and the description of the columns that it needs in an export's `extra`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import pmt
from pmt.ctr import terminal
from pmt.ctr.batch import MAX_IDS, LogBatch
from pmt.ctr.reader import ClickLog
from pmt.ctr.reader.ids import HASH
from pmt.ctr.schema import LIST_SEPARATOR, Schema
from pmt.ctr.unseen import UnseenValues
from pmt.files import location_of
from pmt.serving import is_export

_BATCH_PRODUCTS = 1 << 22  # bounds a batch's memory, which grows with the features squared


def describe_inputs(schema: Schema) -> dict[str, object]:
    return {
        "dense": list(schema.dense),
        "categorical": list(schema.categorical),
        "vectors": dict(schema.vectors),
        "list_separator": schema.list_separator,
        "threshold": schema.threshold,
        "hash": HASH,
    }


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
    unseen = UnseenValues(model, schema)
    for file, log in zip(files, logs, strict=True):
        yield from probabilities(model, log, unseen.count)
        for warning in unseen.warnings():
            terminal.warn(f"{file}: {warning}")


@torch.no_grad()
def probabilities(
    model: Callable[..., Tensor],
    log: ClickLog,
    watch: Callable[[LogBatch], None] = lambda batch: None,
) -> Iterator[np.ndarray]:
    size = min(4096, _BATCH_PRODUCTS // len(log.schema.categorical) ** 2)
    for batch in log.batches(size, MAX_IDS):
        watch(batch)
        yield model(*batch.inputs()).numpy()
