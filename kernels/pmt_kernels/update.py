"""The optimizer step: sort a gradient's ids, sum each row's terms and update it, in one pass.

A gradient arrives as it left autograd, with one row per bag. Terms are added in the order of the
batch, however the work is divided, so the result does not depend on the number of threads.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numba import carray

from pmt_kernels.compiler import inline, kernel, parallel
from pmt_kernels.index import find, insert_missing
from pmt_kernels.random import initialise, round_randomly, row_key
from pmt_kernels.records import TABLE, keep_alive, pointer, record, record_at
from pmt_kernels.rows import (
    item_bytes,
    lanes,
    prefetch,
    prefetch_tile,
    row_at,
    single,
    sum_columns,
    widened,
    zeros,
)
from pmt_kernels.sort import group
from pmt_kernels.terms import PART, count_ids, gather
from pmt_kernels.threads import begin, draw, finish, job_record
from pmt_kernels.tiles import sqrt, where

SGD, ADAGRAD, ROWWISE_ADAGRAD, ADAM = range(4)

# A table is updated from `part_count` parts, from `first_part` on. `table`, `state` and `state2`
# point to TABLE records, of which the lazy ones have one index. `step` counts from 1. `seed` is 0
# for rounding to nearest.
UPDATE = record("table state state2 first_part part_count step seed")

SETTINGS = record("", "lr eps weight_decay beta1 beta2")

# `updates` points to `count` UPDATE records, `parts` to PART records and `settings` to SETTINGS.
STEP = job_record("rule settings updates count parts threads")

_AHEAD = 16  # rows, which come from memory
_BURST = 64  # rows whose pages are looked up together
_TERMS_AHEAD = 6  # packed rows, which come from a cache


@inline
def _parts_of(update: Any, parts: int) -> Any:
    return carray(pointer(parts, PART), update.first_part + update.part_count)[update.first_part :]


@kernel
def _share_out(updates: Any, parts: int, threads: int) -> Any:
    """Cut updates into tasks of half a thread's load, heavy ones first: (update, share, shares).

    Every share has to scan all its table's ids, so there are no more of them than threads.
    """
    loads, total = np.empty(len(updates), np.int64), 1
    for u in range(len(updates)):
        loads[u] = count_ids(_parts_of(updates[u], parts))
        total += loads[u]
    tasks = np.empty((len(updates) + 2 * threads, 3), np.int64)
    count = 0
    for heavy in (True, False):
        for u in range(len(updates)):
            if (loads[u] * len(updates) >= total) == heavy:
                shares = min(threads, loads[u] * 2 * threads // total + 1)
                for share in range(shares):
                    tasks[count, 0], tasks[count, 1], tasks[count, 2] = u, share, shares
                    count += 1
    return tasks[:count]


@parallel
def update(format: Any, job_address: int) -> None:
    """Run a STEP. A task alone writes its share of a table's rows.

    Lazy tables have room for all their new rows, whose slots hold zeros in the state.
    """
    job = record_at(job_address, STEP)
    ticket = begin(job_address)
    updates = carray(pointer(job.updates, UPDATE), job.count)
    tasks = _share_out(updates, job.parts, job.threads)
    while ticket < len(tasks):
        task, share, shares = updates[tasks[ticket, 0]], tasks[ticket, 1], tasks[ticket, 2]
        parts = _parts_of(task, job.parts)
        width = record_at(task.table, TABLE).width
        ids, tags, terms, packed, memory = gather(format, width, parts, share, shares)
        ids, tags, starts = group(ids, tags)
        _update_rows(format, job, task, ids, starts, tags, terms, packed)
        keep_alive(memory)
        ticket = draw(job_address)
    finish(job_address)


@kernel
def _claim(format: Any, table_address: int, ids: Any, is_weight: bool) -> Any:
    """The slot of each id, with padding for prefetches. A lazy table adds new rows."""
    slots = np.zeros(len(ids) + _AHEAD + 2 * _BURST, np.int64)
    table = record_at(table_address, TABLE)
    if not table.index:
        for i in range(len(ids)):
            slots[i] = ids[i]
    elif find(table.index, ids, slots):
        new = insert_missing(table.index, ids, slots)
        for i in new[: len(new) if is_weight else 0]:
            initialise(format, table_address, ids[i], table.address + slots[i] * table.stride)
    return slots


@inline
def _column(table_address: int) -> Any:
    table = record_at(table_address, TABLE)
    return table.address, table.stride


@inline
def _at(column: Any, slot: int) -> Any:
    return column[0] + slot * column[1]


@inline
def _update_rows(
    format: Any, job: Any, task: Any, ids: Any, starts: Any, tags: Any, terms: Any, packed: int
) -> None:
    table, rule = record_at(task.table, TABLE), record_at(job.settings, SETTINGS)
    wide, width = widened(format), table.width
    name, eps, decay, seed = job.rule, rule.eps, rule.weight_decay, task.seed
    steps = np.float64(task.step)
    rate = rule.lr * math.sqrt(1 - rule.beta2**steps) / (1 - rule.beta1**steps)
    stride = width * item_bytes(wide)
    tag, last = pointer(tags.ctypes.data, np.uint32), len(tags) - 1
    claimed = for_state = _claim(format, task.table, ids, np.bool_(True))
    if task.state and record_at(task.state, TABLE).index != table.index:
        for_state = _claim(format, task.state, ids, np.bool_(False))
    slots, places = pointer(claimed.ctypes.data, np.int64), pointer(for_state.ctypes.data, np.int64)
    rows = _column(task.table)
    states, states2 = _column(task.state or task.table), _column(task.state2 or task.table)
    scratch = np.empty(width, np.float64)
    gradient = row_at(wide, scratch.ctypes.data, width)

    for r in range(len(ids)):
        # A TLB miss holds up all that follows it. Back to back, many of them share one wait.
        if r % _BURST == 0:
            for later in range(r + _AHEAD + _BURST if r else 0, r + _AHEAD + 2 * _BURST):
                prefetch(_at(rows, slots[later]))
                prefetch(_at(states, places[later]))
        row = row_at(format, _at(rows, slots[r]), width)
        squares = 0.0
        for column in range(0, width, lanes(format)):
            prefetch_tile(row_at(format, _at(rows, slots[r + _AHEAD]), width), column)
            total = zeros(format)
            if len(terms):
                for i in range(starts[r], starts[r + 1]):
                    term = terms[tag[i]]
                    tile = row_at(wide, term.packed, width)[column] * term.scale
                    if term.winners:
                        won = row_at(wide, term.winners, width)[column] == term.position
                        tile = where(won, tile, 0.0)
                    total += tile
            else:
                for i in range(starts[r], starts[r + 1]):
                    ahead = tag[min(i + _TERMS_AHEAD, last)]
                    prefetch_tile(row_at(wide, packed + ahead * stride, width), column)
                    total += row_at(wide, packed + tag[i] * stride, width)[column]
            if decay and name != ADAM:
                total += row[column] * decay
            if name == ROWWISE_ADAGRAD:
                squares += sum_columns(row, column, total * total)
            gradient[column] = total

        step = rate
        if name == ROWWISE_ADAGRAD:
            state = row_at(single(wide), _at(states, places[r]), 1)
            state[0] += squares / width
            step = rate / (math.sqrt(sum_columns(state, 0, state[0])) + eps)

        for column in range(0, width, lanes(format)):
            value, change = row[column], gradient[column]
            if name == ADAGRAD:
                prefetch_tile(row_at(wide, _at(states, places[r + _AHEAD]), width), column)
                sums = row_at(wide, _at(states, places[r]), width)
                sums[column] += change * change
                change /= sqrt(sums[column]) + eps
            elif name == ADAM:
                prefetch_tile(row_at(wide, _at(states, places[r + _AHEAD]), width), column)
                prefetch_tile(row_at(wide, _at(states2, places[r + _AHEAD]), width), column)
                means = row_at(wide, _at(states, places[r]), width)
                powers = row_at(wide, _at(states2, places[r]), width)
                means[column] += (change - means[column]) * (1 - rule.beta1)
                powers[column] += (change * change - powers[column]) * (1 - rule.beta2)
                change = means[column] / (sqrt(powers[column]) + eps)
                value *= 1 - rule.lr * decay
            value -= change * step
            if seed:
                value = round_randomly(row, column, value, row_key(table, ids[r], seed))
            row[column] = value
    keep_alive((scratch, tags, claimed, for_state))
