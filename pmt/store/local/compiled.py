"""Lookups and updates by the Numba kernels: lays out their records and launches them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pmt.store.base import Bags, Rule, wide_dtype
from pmt.store.local.part import Part
from pmt.store.local.table import LocalTable
from pmt.store.snapshot import address
from pmt_kernels import pool as pooling
from pmt_kernels import records, terms, threads
from pmt_kernels import update as updating

_MODES = {"sum": records.SUM, "mean": records.MEAN, "max": records.MAX}
_RULES = {
    "sgd": updating.SGD,
    "adagrad": updating.ADAGRAD,
    "rowwise_adagrad": updating.ROWWISE_ADAGRAD,
    "adam": updating.ADAM,
}
_IDS_PER_THREAD = 1024  # with fewer, waking a thread costs more than it saves


def _threads(ids: int) -> int:
    return max(1, min(torch.get_num_threads(), ids // _IDS_PER_THREAD))


def _records(fields: list[int], dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    return np.array(fields, np.int64).view(dtype)


def pool(tables: Sequence[LocalTable], bags: Bags) -> tuple[Tensor, Sequence[Tensor | None]]:
    """Give the pooled rows, and for each feature the winners of "max"."""
    dtype, dims = tables[0].spec.dtype, [table.spec.dim for table in tables]
    batch, item = (bags.offsets.shape[0] - 1) // len(tables), dtype.itemsize
    out = torch.empty(batch, sum(dims), dtype=dtype, device="cpu")
    winners: list[Tensor | None] = [None] * len(tables)
    if bags.mode == "max":
        winners = [out.new_empty(batch, dim, dtype=wide_dtype(dtype)) for dim in dims]
    by_format: dict[Any, list[int]] = defaultdict(list)
    offsets, column = address(bags.offsets), out.data_ptr()
    for table, dim, won in zip(tables, dims, winners, strict=True):
        by_format[table.format] += table.address(), offsets, column, address(won)
        offsets += 8 * batch
        column += dim * item
    count = _threads(bags.ids.shape[0] + bags.offsets.shape[0])
    lookup = address(bags.ids), address(bags.weights), batch, _MODES[bags.mode], sum(dims) * item
    for format, features in by_format.items():
        threads.run(pooling.pool, count, format, _records(features, pooling.FEATURE), *lookup)
    return out, winners


def update(rule: Rule, work: Sequence[tuple[Any, Sequence[Part]]]) -> None:
    """Apply each `Update`'s parts. Lazy tables have room for all their ids."""
    by_format: dict[Any, list[int]] = defaultdict(list)
    fields: list[int] = []
    number = total = 0
    for (table, _, state, step, seed), parts in work:
        load = 0
        for bags, batch, feature, size, gradient, column, winners in parts:
            item = table.spec.dtype.itemsize
            fields += address(bags.ids), address(bags.offsets) + 8 * batch * feature, batch
            fields += address(gradient) + column * item, gradient.stride(0) * item
            fields += address(bags.weights), address(winners), _MODES[bags.mode]
            load += size
        task = by_format[table.format]
        task += table.address(), state[0].address() if state else 0
        task += state[1].address() if len(state) > 1 else 0, number, number + len(parts)
        task += step, seed, load, 0, 1
        number, total = number + len(parts), total + load
    count, parts_array = _threads(total), _records(fields, terms.PART)
    settings = np.array([(_RULES[rule.name], *rule[1:])], updating.RULE)
    for format, whole in by_format.items():
        tasks = updating.share_out(_records(whole, updating.TASK), count)
        threads.run(updating.update, count, format, settings, tasks, parts_array)
