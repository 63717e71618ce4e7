"""The optimizer step: sort a gradient's ids, sum each row's terms and update it, in one pass.

A gradient arrives as it left autograd, with one row per bag. Terms are added in the order of the
batch, however the work is divided, so the result does not depend on the number of threads.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from pmt_kernels.compiler import inline, kernel
from pmt_kernels.index import find, insert_missing
from pmt_kernels.random import initialise, round_randomly, row_key
from pmt_kernels.records import TABLE, draw, keep_alive, pointer, record, record_at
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
from pmt_kernels.terms import gather
from pmt_kernels.tiles import sqrt, where

SGD, ADAGRAD, ROWWISE_ADAGRAD, ADAM = range(4)

# A task updates one of `shares` disjoint sets of a table's rows, from parts[first_part:last_part],
# which hold `load` ids. `table`, `state` and `state2` point to TABLE records. `step` counts from 1.
# `seed` is 0 for rounding to nearest.
TASK = record("table state state2 first_part last_part step seed load share shares")

RULE = record("name", "lr eps weight_decay beta1 beta2")

_AHEAD = 16  # rows, which come from memory
_BURST = 64  # rows whose pages are looked up together
_TERMS_AHEAD = 6  # packed rows, which come from a cache


@kernel
def share_out(tables: Any, threads: int) -> Any:
    """Cut each table's task into shares of half a thread's load, and put heavy ones first.

    Every share has to scan all its table's ids, so there are no more of them than threads.
    """
    total = 1
    for t in range(len(tables)):
        total += tables[t].load
    tasks = np.empty(len(tables) + 2 * threads, TASK)
    count = 0
    for heavy in (True, False):
        for t in range(len(tables)):
            if (tables[t].load * len(tables) >= total) == heavy:
                shares = min(threads, tables[t].load * 2 * threads // total + 1)
                for share in range(shares):
                    tasks[count] = tables[t]
                    tasks[count].share, tasks[count].shares = share, shares
                    count += 1
    return tasks[:count]


@kernel
def update(format: Any, rule: Any, tasks: Any, parts: Any, tickets: Any) -> None:
    """Run `tasks` [TASK] under `rule` [1 RULE]. Lazy tables have room for all their new rows."""
    ticket = draw(tickets)
    while ticket < len(tasks):
        task = tasks[ticket]
        width, own = record_at(task.table, TABLE).width, parts[task.first_part : task.last_part]
        ids, tags, terms, packed, memory = gather(format, width, own, task.share, task.shares)
        ids, tags, starts = group(ids, tags)
        _update_rows(format, rule[0], task, ids, starts, tags, terms, packed)
        keep_alive(memory)
        ticket = draw(tickets)


@kernel
def _claim(format: Any, table_address: int, ids: Any) -> Any:
    """The address of each id's row, with padding for prefetches. A lazy table adds new rows."""
    rows = np.zeros(len(ids) + _AHEAD + 2 * _BURST, np.int64)
    if table_address:
        table = record_at(table_address, TABLE)
        address, stride, lazy = table.address, table.stride, table.index != 0
        if lazy and find(table_address, ids, rows):
            for i in insert_missing(table_address, ids, rows):
                initialise(format, table_address, ids[i], address + rows[i] * stride)
        for i in range(len(ids)):
            rows[i] = address + (rows[i] if lazy else ids[i]) * stride
    return rows


@inline
def _update_rows(
    format: Any, rule: Any, task: Any, ids: Any, starts: Any, tags: Any, terms: Any, packed: int
) -> None:
    table = record_at(task.table, TABLE)
    wide, width = widened(format), table.width
    name, eps, decay, seed = rule.name, rule.eps, rule.weight_decay, task.seed
    steps = np.float64(task.step)
    rate = rule.lr * math.sqrt(1 - rule.beta2**steps) / (1 - rule.beta1**steps)
    stride = width * item_bytes(wide)
    tag, last = pointer(tags.ctypes.data, np.uint32), len(tags) - 1
    rows = _claim(format, task.table, ids)
    if name == ROWWISE_ADAGRAD:
        states = _claim(single(wide), task.state, ids)
    else:
        states = _claim(wide, task.state, ids)
    states2 = _claim(wide, task.state2, ids)
    scratch = np.empty(width, np.float64)
    gradient = row_at(wide, scratch.ctypes.data, width)

    for r in range(len(ids)):
        # A TLB miss holds up all that follows it. Back to back, many of them share one wait.
        if r % _BURST == 0:
            for later in range(r + _AHEAD + _BURST if r else 0, r + _AHEAD + 2 * _BURST):
                prefetch(rows[later])
                prefetch(states[later] if task.state else rows[later])
        row = row_at(format, rows[r], width)
        squares = 0.0
        for column in range(0, width, lanes(format)):
            prefetch_tile(row_at(format, rows[r + _AHEAD], width), column)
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
            state = row_at(single(wide), states[r], 1)
            state[0] += squares / width
            step = rate / (math.sqrt(sum_columns(state, 0, state[0])) + eps)

        for column in range(0, width, lanes(format)):
            value, change = row[column], gradient[column]
            if name == ADAGRAD:
                prefetch_tile(row_at(wide, states[r + _AHEAD], width), column)
                sums = row_at(wide, states[r], width)
                sums[column] += change * change
                change /= sqrt(sums[column]) + eps
            elif name == ADAM:
                prefetch_tile(row_at(wide, states[r + _AHEAD], width), column)
                prefetch_tile(row_at(wide, states2[r + _AHEAD], width), column)
                means, powers = row_at(wide, states[r], width), row_at(wide, states2[r], width)
                means[column] += (change - means[column]) * (1 - rule.beta1)
                powers[column] += (change * change - powers[column]) * (1 - rule.beta2)
                change = means[column] / (sqrt(powers[column]) + eps)
                value *= 1 - rule.lr * decay
            value -= change * step
            if seed:
                value = round_randomly(row, column, value, row_key(table, ids[r], seed))
            row[column] = value
    keep_alive((scratch, tags))
