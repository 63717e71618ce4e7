"""Lookups and updates by the Numba kernels. The caller has locked the tables."""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from pmt.store.base import Bags, Rule, wide_dtype
from pmt.store.local.backward import MODES, Part, address
from pmt.store.local.plan import Plan
from pmt_kernels import compiler, rules, threads
from pmt_kernels import pool as pooling
from pmt_kernels import update as updating

_RULES = {
    "sgd": rules.SGD,
    "adagrad": rules.ADAGRAD,
    "rowwise_adagrad": rules.ROWWISE_ADAGRAD,
    "adam": rules.ADAM,
}
_IDS_PER_THREAD = 1024  # with fewer, waking a thread costs more than it saves
_UPDATE_FIELDS = updating.UPDATE.itemsize // 8


def threads_for(ids: int) -> int:
    return max(1, min(torch.get_num_threads(), ids // _IDS_PER_THREAD))


def pool(tables: Sequence[Any], plan: Plan, bags: Bags, out: Tensor) -> Tensor | None:
    """Write the pooled rows to a contiguous matrix, and give the winners of "max"."""
    ids, offsets, weights, mode = bags
    batch = (offsets.numel() - 1) // len(tables)
    winners = torch.empty_like(out, dtype=wide_dtype(out.dtype)) if mode == "max" else None
    lookup = address(ids), address(offsets), address(weights), batch, MODES[mode]
    results = out.data_ptr(), address(winners), plan.width
    count = threads_for(ids.numel() + offsets.numel())
    for launch in plan.launches:
        threads.run(pooling.pool, count, *launch, *lookup, *results)
    return winners


def prepare(formats: Iterable[Any]) -> None:
    """Compile the update, which takes seconds that should stay open to Ctrl-C."""
    for format in formats:
        compiler.entry_points(updating.update, format)


def update(rule: Rule, work: Sequence[tuple[Any, Sequence[Part]]]) -> None:
    """Apply each `Update`'s parts. A lazy table has room for them, and has joined its state."""
    by_format: dict[Any, list[int]] = defaultdict(list)
    all_parts: list[Part] = []
    for (table, _, state, step, seed, ledger), parts in work:
        record, format, _ = table.column.layout
        sums = state[0].column.layout.record if state else 0
        squares = state[1].column.layout.record if len(state) > 1 else 0
        last = ledger[0].column.layout.record if ledger else 0
        waiting = ledger[1].column.layout.record if len(ledger) > 1 else 0
        own = record, sums, squares, len(all_parts), len(parts), step, seed, last, waiting
        by_format[format] += own
        all_parts += parts
    part_records = array(
        "q", [x for lookup, feature in all_parts for x in (lookup.record, feature)]
    )
    count = threads_for(sum([lookup.size for lookup in dict(all_parts)]))
    settings = array("d", rule[1:])
    rest = _at(part_records), count, rule.admit_after
    for format, fields in by_format.items():
        updates = array("q", fields)
        step = _RULES[rule.name], _at(settings), _at(updates), len(fields) // _UPDATE_FIELDS
        threads.run(updating.update, count, format, *step, *rest)


def _at(records: array[Any]) -> int:
    return records.buffer_info()[0]
