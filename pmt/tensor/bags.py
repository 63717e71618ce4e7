"""Checking a lookup's input. Stores trust what passes here, so nothing else stands guard."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pmt.errors import Error
from pmt.internals import is_traced
from pmt.store.base import Table
from pmt_kernels import bounds

# Kernels number the ids of a call in 32 bits, and note positions within a bag for "max" as floats.
_MAX_IDS = 2**31 - 1
_MAX_BAG_FOR_MAX = 2**24


def out_of_range(id: int, table: Table, rows: int) -> IndexError:
    return IndexError(f"id {id} is out of range for {table.title} ({rows} rows)")


def refuse_tracing() -> None:
    """Tracers see only torch's ops, so they would record a lookup as its empty output buffer."""
    if is_traced():
        raise Error(
            "a lookup in a managed table cannot run under torch.jit.trace, torch.export, make_fx "
            "or torch.func; use pmt.export, or pmt.unmanage the model"
        )


def own_integers(name: str, values: Tensor) -> Tensor:
    """A private int64 copy on the CPU. The caller may refill its buffer before the step."""
    if not isinstance(values, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(values).__name__}")
    if values.dtype not in (torch.int64, torch.int32):
        raise Error(f"{name} must be int32 or int64, not {values.dtype}")
    if values.dim() != 1:
        raise ValueError(f"{name} must have one dimension, not shape {tuple(values.shape)}")
    if values.dtype is torch.int64 and values.is_cpu and values.is_contiguous():
        return values.clone()
    return values.to("cpu", torch.int64, copy=True, memory_format=torch.contiguous_format)


def check_offsets(offsets: Tensor, count: int) -> int:
    """Check private offsets into `count` ids, and give the last: the end of the last bag."""
    array = offsets.numpy()
    if not len(array):
        raise Error("offsets is empty, but must hold at least the end of the last bag")
    if array[0] != 0:
        raise Error(f"offsets must start at 0, not at {array[0]}")
    if (at := bounds.first_bad_offset(array, count)) >= 0:
        problem = f"there are only {count} ids"
        if array[at] <= count:
            problem = f"offsets must not decrease, and offsets[{at - 1}] is {array[at - 1]}"
        raise Error(f"offsets[{at}] is {array[at]}, but {problem}")
    return int(array[-1])


def check_weights(weights: Tensor, ids: Tensor, dtype: torch.dtype, mode: str) -> None:
    if mode != "sum":
        raise NotImplementedError(f"per_sample_weights need mode='sum', not {mode!r}")
    if weights.shape != ids.shape:
        raise ValueError(
            f"per_sample_weights has shape {tuple(weights.shape)}, "
            f"but the ids have {tuple(ids.shape)}"
        )
    if weights.dtype != dtype:
        raise Error(f"per_sample_weights is {weights.dtype}, but the table is {dtype}")


def check_ids(tables: Sequence[Table], ids: Tensor, offsets: Tensor, mode: str) -> None:
    """Check private `ids` against each feature's table. The offsets have been checked."""
    if (count := ids.numel()) > _MAX_IDS:
        raise Error(f"one lookup takes at most {_MAX_IDS:,} ids, not {count:,}")
    if mode == "max" and count > _MAX_BAG_FOR_MAX and offsets.diff().max() > _MAX_BAG_FOR_MAX:
        raise Error(f"with mode='max' a bag holds at most {_MAX_BAG_FOR_MAX:,} ids")
    rows = np.array([table.spec.rows for table in tables])
    if (feature := bounds.first_bad_feature(ids.numpy(), offsets.numpy(), rows)) >= 0:
        own, size = ids[offsets[feature * (len(offsets) - 1) // len(tables)] :], int(rows[feature])
        raise out_of_range(int(own[(own < 0) | (own >= size)][0]), tables[feature], size)
