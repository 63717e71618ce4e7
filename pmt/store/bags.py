"""Turning a `Lookup` into checked `Bags`. Nothing below this checks ids or offsets again.

Unpooled lookups become bags too, so that a store has to implement only pooled ones.
"""

from __future__ import annotations

import functools
import math
from array import array
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pmt.errors import Error
from pmt.internals import read_address, reshaped
from pmt.store.lookup import Forward, Lookup
from pmt.store.transfer import CPU, moved
from pmt_kernels import bounds

# Kernels number the ids of a call in 32 bits, and note positions within a bag for "max" as floats.
_MAX_IDS = 2**31 - 1
_MAX_BAG_FOR_MAX = 2**24

_LARGE_ID = 2**20  # a smaller one is more likely a miscounted vocabulary than a hash


class Bags(NamedTuple):
    """A lookup's checked input, without padding: every bag of feature 0, then of 1, and so on.

    The tensors are contiguous and never written again, so a store may keep them. They are all on
    the CPU, or all on the device of a store whose tables in the lookup are dense.
    """

    ids: Tensor  # int64 [n]
    offsets: Tensor  # int64 [features * batch + 1], rising from 0 to n
    weights: Tensor | None = None  # [n], in the tables' dtype; only with "sum"
    mode: Literal["sum", "mean", "max"] = "sum"

    def starts(self, features: int) -> list[int]:
        """Where each feature's ids start, and where the last one's end."""
        batch = (self.offsets.numel() - 1) // features
        offsets = self.offsets.numpy() if self.offsets.is_cpu else self.offsets
        return offsets[::batch].tolist() if batch else [0] * (features + 1)

    def to(self, device: torch.device) -> Bags:
        if self.ids.device == device:
            return self
        weights = None if self.weights is None else moved(self.weights, device)
        return Bags(moved(self.ids, device), moved(self.offsets, device), weights, self.mode)


def checked_bags(lookup: Lookup[Any]) -> Bags:
    """Check a lookup, and copy its input, since the caller may refill that before the step.

    One feature's rows become bags of one id.
    """
    tables, ids, offsets, weights, mode, _, padding, _, _ = lookup
    device = _device_for(tables, ids)
    if weights is not None:
        check_weights(weights, ids, tables[0].spec.dtype, mode)
    if offsets is None:
        count, size = (ids.numel(), 1) if mode == "rows" else ids.shape
        shared = size == 1 and device == CPU
        offsets = one_per_bag(count) if shared else torch.arange(count + 1, device=device) * size
        ids, end = as_integers("ids", ids if ids.dim() == 1 else ids.reshape(-1), device), None
    else:
        ids = as_integers("ids", ids, device)
        offsets, end = checked_offsets(lookup, device)
    kept: Any = None
    if padding is not None:
        is_kept = ids[:end] != padding
        kept = is_kept.nonzero()[:, 0]
        if mode == "rows":  # with a bag for each id, counting is much faster than searching
            offsets = F.pad(is_kept.cumsum(0), (1, 0))
        else:
            offsets = torch.searchsorted(kept, offsets)
    elif end is not None and end < ids.numel():
        kept = slice(end)
    if weights is not None:
        weights = moved(weights.detach(), device).flatten()[... if kept is None else kept]
        weights = weights.clone(memory_format=torch.contiguous_format)
    ids = _checked_ids(tables, ids if kept is None else ids[kept], offsets, mode)
    return Bags(ids, offsets, weights, "sum" if mode == "rows" else mode)


def checked_offsets(lookup: Lookup[Any], device: torch.device = CPU) -> tuple[Tensor, int]:
    """A private copy of a lookup's offsets that includes the end of the last bag, and that end."""
    offsets = as_integers("offsets", lookup.offsets, device)
    count, features = lookup.ids.numel(), len(lookup.tables)
    if not lookup.include_last_offset:
        offsets = F.pad(offsets, (0, 1), value=count if offsets.numel() else 0)
    elif offsets is lookup.offsets:
        offsets = offsets.clone()
    end = _last_offset(offsets, count)
    if (offsets.numel() - 1) % features:
        raise Error(f"{features} features need {features} * batch + 1 offsets, not {len(offsets)}")
    if end != count and not lookup.allow_trailing_ids:
        raise Error(f"the last of the offsets is {end}, but there are {count} ids")
    return offsets, end


@functools.lru_cache(maxsize=256)
def one_per_bag(count: int) -> Tensor:
    """The offsets of so many bags of one id. They are shared, and must not be written."""
    with torch.inference_mode(False):
        return _numbers(1 << count.bit_length())[: count + 1]


@functools.cache
def _numbers(count: int) -> Tensor:
    return torch.arange(count, device="cpu")


def out_of_range(id: int, table: Any, rows: int) -> IndexError:
    """The error for a bad id. Masking is advised only for likely hashes, as it can hide a bug."""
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


def _device_for(tables: Sequence[Any], ids: Any) -> torch.device:
    """Where a lookup's input is checked and kept. It stays on the device that has the rows."""
    if not isinstance(ids, Tensor):
        raise TypeError(f"ids must be a tensor, not {type(ids).__name__}")
    if ids.is_cpu or any(table.lazy or table.store.device != ids.device for table in tables):
        return CPU
    return ids.device


def as_integers(name: str, values: Any, device: torch.device = CPU) -> Tensor:
    """Contiguous int64 on a device, which may still be the caller's own."""
    if not isinstance(values, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(values).__name__}")
    if values.dtype not in (torch.int64, torch.int32):
        advice = advice_for(values.dtype) if name == "ids" else ""
        raise Error(f"{name} must be int32 or int64, not {values.dtype}{advice}")
    if values.dim() != 1:
        raise ValueError(f"{name} must have one dimension, not shape {tuple(values.shape)}")
    values = moved(values, device)
    if values.dtype is torch.int64 and values.is_contiguous() and not values.is_neg():
        return values
    return values.to(torch.int64, copy=True, memory_format=torch.contiguous_format)


def _last_offset(offsets: Tensor, count: int) -> int:
    """Check offsets into `count` ids, and give the last."""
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


def _checked_ids(tables: Sequence[Any], ids: Tensor, offsets: Tensor, mode: str) -> Tensor:
    """A private copy of int64 ids, each of which is checked against its feature's table."""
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


class RowsAsBags(Forward[Any]):
    """One feature's rows, as bags of one id. Padding is an empty bag, and so gets no gradient."""

    def __init__(self, lookup: Lookup[Any]) -> None:
        tables, bags, device = lookup.tables, checked_bags(lookup), lookup.ids.device
        pool, self._shape = tables[0].store.pool, (*lookup.ids.shape, tables[0].spec.dim)
        self._pooled, self._padding = pool(tables, bags, device), None
        if bags.ids.numel() < lookup.ids.numel():
            row = checked_bags(Lookup(tables, torch.tensor([lookup.padding_idx], device="cpu")))
            self._padding = (bags.offsets.diff() == 0).nonzero()[:, 0], pool(tables, row, device)

    def wait(self) -> list[Tensor]:
        [rows] = self._pooled.wait()
        if self._padding:
            (positions, row), self._padding = self._padding, None
            padding = row.wait()[0].expand(len(positions), -1)
            rows.index_copy_(0, moved(positions, rows.device), padding)
        return [rows if len(self._shape) == 2 else reshaped(rows, self._shape)]

    def backward(self, gradients: Sequence[Any], tables: Sequence[Any]) -> dict[Any, Any]:
        if len(self._shape) != 2:
            gradients = [gradients[0].reshape(math.prod(self._shape[:-1]), self._shape[-1])]
        return self._pooled.backward(gradients, tables)


class RowsByFeature(Forward[Any]):
    """Several features' rows. All their lookups are started before any is waited for."""

    def __init__(self, lookup: Lookup[Any]) -> None:
        tables, lengths = lookup.tables, lookup.lengths
        ids = lookup.ids.unbind() if lengths is None else lookup.ids.split(list(lengths))
        self._features = [
            (table, table.store.start(Lookup([table], own, padding_idx=lookup.padding_idx)))
            for table, own in zip(tables, ids, strict=True)
        ]

    def wait(self) -> list[Tensor]:
        return [forward.wait()[0] for _, forward in self._features]

    def backward(self, gradients: Sequence[Any], tables: Sequence[Any]) -> dict[Any, Any]:
        results: dict[Any, Any] = {}
        for (table, forward), gradient in zip(self._features, gradients, strict=True):
            if gradient is not None and table in tables:
                own = forward.backward([gradient], [table])[table]
                if results.setdefault(table, own) is not own:
                    results[table].accumulate(own)
        return results
