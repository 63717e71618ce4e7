"""`pmt predict`, and what an export records for it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

import pmt
from pmt.checkpoint.places import PathLike, place_at
from pmt.ctr.reader import ClickLog
from pmt.ctr.reader.ids import HASH
from pmt.ctr.schema import Schema
from pmt.serving import is_export

_BATCH_PRODUCTS = 1 << 22  # bounds a batch's memory, which grows with the features squared


def describe_inputs(schema: Schema) -> dict[str, object]:
    return {"dense": list(schema.dense), "categorical": list(schema.categorical), "hash": HASH}


def predict(path: PathLike, files: Sequence[str]) -> Iterator[np.ndarray]:
    """The probabilities that an export gives for the rows of `files`, in order and in batches."""
    export = place_at(path)
    if is_export(export / "export"):  # a run's folder
        export /= "export"
    model = pmt.load_exported(export)
    inputs = model.extra
    if not isinstance(inputs, dict) or "hash" not in inputs:
        raise pmt.Error(f"{export} was not written by pmt train, so its columns are unknown")
    if inputs["hash"] != HASH:
        raise pmt.Error(f"{export} hashes ids by {inputs['hash']!r}, which this pmt does not know")
    schema = Schema(None, tuple(inputs["dense"]), tuple(inputs["categorical"]))
    return probabilities(model, ClickLog(files, schema))


@torch.no_grad()
def probabilities(model: Callable[..., Tensor], log: ClickLog) -> Iterator[np.ndarray]:
    size = min(4096, _BATCH_PRODUCTS // len(log.schema.categorical) ** 2)
    for batch in log.batches(size):
        yield model(*batch.inputs()).numpy()
