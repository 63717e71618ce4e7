"""Lookups and updates by the Numba kernels: lays out their records and launches them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from pmt.store.base import Bags, Rule, Update, wide_dtype
from pmt.store.local.part import Part
from pmt.store.local.table import LocalTable, row_format
from pmt_kernels import pool as pooling
from pmt_kernels import records, threads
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


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def pool(tables: Sequence[LocalTable], bags: Bags) -> tuple[Tensor, Sequence[Tensor | None]]:
    """Give the pooled rows, and for each feature the winners of "max"."""
    dtype = tables[0].spec.dtype
    batch = (len(bags.offsets) - 1) // len(tables)
    out = torch.empty(batch, sum(table.spec.dim for table in tables), dtype=dtype, device="cpu")
    winners = [
        out.new_empty(batch, table.spec.dim, dtype=wide_dtype(dtype))
        if bags.mode == "max"
        else None
        for table in tables
    ]
    by_format: dict[Any, list[tuple[int, ...]]] = {}
    offsets, column = bags.offsets.data_ptr(), out.data_ptr()
    for table, won in zip(tables, winners, strict=True):
        feature = (table.address(), offsets, column, _address(won))
        by_format.setdefault(row_format(dtype, table.spec.dim), []).append(feature)
        offsets += 8 * batch
        column += table.spec.dim * dtype.itemsize
    stride = out.shape[1] * dtype.itemsize
    arguments = (bags.ids.numpy(), _address(bags.weights), batch, _MODES[bags.mode], stride)
    for format, features in by_format.items():
        count = _threads(len(bags.ids) + batch * len(features))
        threads.run(pooling.pool, count, format, np.array(features, pooling.FEATURE), *arguments)
    return out, winners


def update(rule: Rule, work: Sequence[tuple[Update, Sequence[Part]]]) -> None:
    """Apply each gradient's parts. Lazy tables have room for all their ids."""
    by_format: dict[Any, list[tuple[Any, ...]]] = {}
    parts: list[tuple[int, ...]] = []
    for job, own in work:
        tables = [cast(LocalTable, table).address() for table in (job.table, *job.state)]
        tables += [0] * (3 - len(tables))
        task = (*tables, len(parts), len(parts) + len(own), 0, 1, job.seed, rule.rate(job.step))
        by_format.setdefault(row_format(job.table.spec.dtype, job.table.spec.dim), []).append(task)
        parts += map(_part, own)
    part_records = np.array(parts, updating.PART)
    settings = np.array([(_RULES[rule.name], *rule[1:])], updating.RULE)
    for format, whole in by_format.items():
        tasks = np.array(whole, updating.TASK)
        loads = updating.loads(tasks, part_records)
        count = _threads(int(loads.sum()))
        if count > 1:
            tasks = _share_out(tasks, loads, count)
        threads.run(updating.update, count, format, settings, tasks, part_records)


def _part(part: Part) -> tuple[int, ...]:
    bags, batch = part.bags, part.gradient.shape[0]
    offsets = bags.offsets.data_ptr() + 8 * batch * part.feature
    extras = _address(bags.weights), _address(part.winners), _MODES[bags.mode]
    return (bags.ids.data_ptr(), offsets, batch, part.gradient.data_ptr(), *extras)


def _share_out(tasks: Any, loads: Any, count: int) -> Any:
    """Cut heavy tables into shares of at most half a thread's load, and put the heaviest first."""
    shares = np.maximum(1, -(-loads * 2 * count // loads.sum()))
    tasks["shares"] = shares
    order = np.argsort(-loads / shares)
    tasks = tasks[order].repeat(shares[order])
    tasks["share"] = np.arange(len(tasks)) % tasks["shares"]
    return tasks
