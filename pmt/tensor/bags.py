"""Checking a lookup's input. Stores trust what passes here, so nothing else stands guard."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pmt.errors import Error
from pmt.internals import is_traced, read_address
from pmt.store.base import CPU, Table
from pmt.store.transfer import moved
from pmt.tensor.tensor import ManagedTensor, fetch, is_table
from pmt_kernels import bounds

# Kernels number the ids of a call in 32 bits, and note positions within a bag for "max" as floats.
_MAX_IDS = 2**31 - 1
_MAX_BAG_FOR_MAX = 2**24

_LARGE_ID = 2**20  # a smaller one is more likely a miscounted vocabulary than a hash


def out_of_range(id: int, table: Table, rows: int) -> IndexError:
    """A mask would hide too small a vocabulary, so it is advised only for likely hashes."""
    problem = f"id {id} is out of range for {table.title} ({rows} rows)"
    like_a_hash = table.lazy or abs(int(id)) >= max(_LARGE_ID, 2 * rows)
    if not like_a_hash or not 0 < rows == table.spec.rows:
        return IndexError(problem)
    mask = f"% {rows}" if rows & (rows - 1) else f"& (2**{rows.bit_length() - 1} - 1)"
    return IndexError(f"{problem}; if the ids are hashes, mask them with `ids.long() {mask}`")


def advice_for(dtype: torch.dtype) -> str:
    """What to add when ids are refused for their dtype."""
    if dtype not in (torch.uint32, torch.uint64):
        return ""
    return "; if they are hashes, mask them to the table's rows with `ids.long() % rows`"


def refuse_tracing() -> None:
    """Tracers see only torch's ops, so they would record a lookup as its empty output buffer."""
    if is_traced():
        raise Error(
            "a lookup in a managed table cannot run under torch.jit.trace, torch.export, make_fx "
            "or torch.func; use pmt.export, or pmt.unmanage the model"
        )


def device_for(weights: Sequence[Any], ids: Any) -> torch.device:
    """Where a lookup's input is checked and kept. It stays on the device that has the rows."""
    if not isinstance(ids, Tensor) or ids.is_cpu:
        return CPU
    stay = all(is_table(w) and not w._table.lazy and w.device == ids.device for w in weights)
    return ids.device if stay else CPU


def as_integers(name: str, values: Tensor, device: torch.device = CPU) -> Tensor:
    """Contiguous int64 on a device, which may still be the caller's own."""
    if not isinstance(values, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(values).__name__}")
    if values.dtype not in (torch.int64, torch.int32):
        advice = advice_for(values.dtype) if name == "ids" else ""
        raise Error(f"{name} must be int32 or int64, not {values.dtype}{advice}")
    if values.dim() != 1:
        raise ValueError(f"{name} must have one dimension, not shape {tuple(values.shape)}")
    if isinstance(values, ManagedTensor):
        values = fetch(values)
    values = moved(values, device)
    if values.dtype is torch.int64 and values.is_contiguous() and not values.is_neg():
        return values
    return values.to(torch.int64, copy=True, memory_format=torch.contiguous_format)


def own_integers(name: str, values: Tensor, device: torch.device = CPU) -> Tensor:
    """A private copy. The caller may refill its buffer before the step."""
    integers = as_integers(name, values, device)
    return integers.clone() if integers is values else integers


def check_offsets(offsets: Tensor, count: int) -> int:
    """Check private offsets into `count` ids, and give the last: the end of the last bag."""
    if not offsets.is_cpu and len(offsets):
        falls = (offsets[1:] < offsets[:-1]).sum()
        first, last, bad = torch.stack([offsets[0], offsets[-1], falls]).tolist()
        if first == 0 and last <= count and not bad:
            return int(last)
    ends = offsets.cpu().numpy()
    if not len(ends):
        raise Error("offsets is empty, but must hold at least the end of the last bag")
    if ends[0] != 0:
        raise Error(f"offsets must start at 0, not at {ends[0]}")
    if (at := bounds.first_bad_offset(ends, count)) >= 0:
        problem = f"there are only {count} ids"
        if ends[at] <= count:
            problem = f"offsets must not decrease, and offsets[{at - 1}] is {ends[at - 1]}"
        raise Error(f"offsets[{at}] is {ends[at]}, but {problem}")
    return int(ends[-1])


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


def checked_ids(tables: Sequence[Table], ids: Tensor, offsets: Tensor, mode: str) -> Tensor:
    """A private copy of `as_integers`, each within its feature's table. They end with `offsets`."""
    if (count := ids.numel()) > _MAX_IDS:
        raise Error(f"one lookup takes at most {_MAX_IDS:,} ids, not {count:,}")
    if mode == "max" and count > _MAX_BAG_FOR_MAX and offsets.diff().max() > _MAX_BAG_FOR_MAX:
        raise Error(f"with mode='max' a bag holds at most {_MAX_BAG_FOR_MAX:,} ids")
    rows = array("q", [table.spec.rows for table in tables])
    batch = (offsets.numel() - 1) // len(tables)
    if not ids.is_cpu:
        if not count or _all_within(ids, offsets[batch::batch], rows):
            return ids.clone()
        ids, offsets = ids.cpu(), offsets.cpu()  # to find the bad one
    own = torch.empty_like(ids)
    addresses = read_address(ids), own.data_ptr(), read_address(offsets)
    if (feature := bounds.copy_ids(*addresses, batch, rows.buffer_info()[0], len(rows))) >= 0:
        rest = own[offsets[feature * batch] :]
        bad = rest[(rest < 0) | (rest >= rows[feature])]
        raise out_of_range(int(bad[0]), tables[feature], rows[feature])
    return own


def _all_within(ids: Tensor, ends: Tensor, rows: Sequence[int]) -> bool:
    """On a device: whether each feature's ids, which stop at its entry of `ends`, fit its rows."""
    limits: Any = rows[0]
    if len(set(rows)) > 1:
        positions = torch.arange(len(ids), device=ids.device)
        features = torch.searchsorted(ends.contiguous(), positions, right=True)
        limits = moved(torch.tensor(rows, device="cpu"), ids.device)[features]
    return bool(((ids >= 0) & (ids < limits)).all())
