"""The optimizer step: sort a gradient's ids, sum each row's terms and update it, in one pass.

A gradient arrives as it left autograd, with one row per bag. Terms are added in the order of the
batch, however the work is divided, so the result does not depend on the number of threads.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from pmt_kernels.compiler import inline, kernel
from pmt_kernels.constants import GOLDEN_64
from pmt_kernels.index import find, insert
from pmt_kernels.pool import weight_of
from pmt_kernels.random import initialise, round_randomly, row_key
from pmt_kernels.records import MEAN, TABLE, draw, keep_alive, pointer, record, record_at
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
from pmt_kernels.tiles import sqrt, where

SGD, ADAGRAD, ROWWISE_ADAGRAD, ADAM = range(4)

# What one lookup of one feature adds to a gradient. `offsets` points to bags + 1 positions in `ids`
# and `weights`, and `gradient` to a contiguous [bags, width] array. `winners` is as in pool.FEATURE.
PART = record("ids offsets bags gradient weights winners mode")

# A task updates one of `shares` disjoint sets of a table's rows, from parts[first_part:last_part].
# `table`, `state` and `state2` point to TABLE records. `rate` is the learning rate, with Adam's
# bias correction. `seed` is 0 for rounding to nearest.
TASK = record("table state state2 first_part last_part share shares seed", "rate")

RULE = record("name", "lr eps weight_decay beta1 beta2")

# What an id adds to its row's gradient: `scale` times the row at `gradient`, and with MAX only in
# the columns where `winners` holds `position`.
_TERM = record("gradient winners position", "scale")

_AHEAD = 8
_SPREAD = np.uint64(GOLDEN_64)


@kernel
def loads(tasks: Any, parts: Any) -> Any:
    """The number of ids in each task's parts."""
    counts = np.zeros(len(tasks), np.int64)
    for t in range(len(tasks)):
        for p in range(tasks[t].first_part, tasks[t].last_part):
            offsets = pointer(parts[p].offsets, np.int64)
            counts[t] += offsets[parts[p].bags] - offsets[0]
    return counts


@kernel
def update(format: Any, rule: Any, tasks: Any, parts: Any, tickets: Any) -> None:
    """Run `tasks` [TASK] under `rule` [1 RULE]. Lazy tables have room for all their new rows."""
    ticket = draw(tickets.ctypes.data)
    while ticket < len(tasks):
        task = tasks[ticket]
        ids, tags, terms = _gather_terms(format, task, parts[task.first_part : task.last_part])
        ids, tags, starts = group(ids, tags)
        _update_rows(format, rule[0], task, ids, starts, tags, terms)
        ticket = draw(tickets.ctypes.data)


@inline
def _gather_terms(format: Any, task: Any, parts: Any) -> Any:
    """The task's ids [n], the number of each one's term [n], and the terms.

    The ids of a bag share one term, unless they have weights or positions of their own.
    """
    width = record_at(task.table, TABLE).width
    id_count = term_count = 0
    for p in range(len(parts)):
        offsets = pointer(parts[p].offsets, np.int64)
        size = offsets[parts[p].bags] - offsets[0]
        id_count += size
        term_count += size if parts[p].weights or parts[p].winners else parts[p].bags
    ids, tags = np.empty(id_count, np.int64), np.empty(id_count, np.uint32)
    terms = np.empty(term_count, _TERM)

    share, shares = np.uint64(task.share), np.uint64(task.shares)
    n, t = np.uint64(0), 0
    for p in range(len(parts)):
        part = parts[p]
        source, offsets = pointer(part.ids, np.int64), pointer(part.offsets, np.int64)
        for bag in range(part.bags):
            start, stop = offsets[bag], offsets[bag + 1]
            run = 1 if part.weights or part.winners else max(1, stop - start)
            for first in range(start, stop, run):
                term = terms[t]
                term.gradient = part.gradient + bag * width * item_bytes(format)
                term.winners = part.winners and (
                    part.winners + bag * width * item_bytes(widened(format))
                )
                term.position = first - start
                term.scale = 1 / (stop - start) if part.mode == MEAN else 1.0
                if part.weights:
                    term.scale = weight_of(format, part.weights, first)
                for i in range(first, first + run):
                    id = source[i]
                    ids[n], tags[n] = id, t
                    # Sixteen neighbours go together, as their state may share a cache line.
                    spread = np.uint64(id >> 4) * _SPREAD >> np.uint64(32)
                    n += np.uint64(spread * shares >> np.uint64(32) == share)
                t += 1
    return ids[:n], tags[:n], terms


@kernel
def _claim(format: Any, table_address: int, ids: Any) -> Any:
    """The address of each id's row, with padding for prefetches. A lazy table adds new rows."""
    rows = np.zeros(len(ids) + _AHEAD, np.int64)
    if table_address:
        table = record_at(table_address, TABLE)
        address, stride, lazy = table.address, table.stride, table.index != 0
        if lazy:
            find(table_address, ids, rows)
        for i in range(len(ids)):
            slot = rows[i] if lazy else ids[i]
            if slot < 0:
                slot = insert(table_address, ids[i])
                initialise(format, table_address, ids[i], address + slot * stride)
            rows[i] = address + slot * stride
    return rows


@inline
def _update_rows(
    format: Any, rule: Any, task: Any, ids: Any, starts: Any, tags: Any, terms: Any
) -> None:
    table = record_at(task.table, TABLE)
    wide, width = widened(format), table.width
    name, rate, eps, decay, seed = rule.name, task.rate, rule.eps, rule.weight_decay, task.seed
    rows = _claim(format, task.table, ids)
    if name == ROWWISE_ADAGRAD:
        states = _claim(single(wide), task.state, ids)
    else:
        states = _claim(wide, task.state, ids)
    states2 = _claim(wide, task.state2, ids)
    scratch = np.empty(width, np.float64)
    gradient = row_at(wide, scratch.ctypes.data, width)

    for r in range(len(ids)):
        row = row_at(format, rows[r], width)
        squares = 0.0
        for column in range(0, width, lanes(format)):
            prefetch_tile(row_at(format, rows[r + _AHEAD], width), column)
            total = zeros(format)
            for i in range(starts[r], starts[r + 1]):
                term = terms[tags[i]]
                tile = row_at(format, term.gradient, width)[column] * term.scale
                if term.winners:
                    won = row_at(wide, term.winners, width)[column] == term.position
                    tile = where(won, tile, 0.0)
                total += tile
            if decay and name != ADAM:
                total += row[column] * decay
            if name == ROWWISE_ADAGRAD:
                squares += sum_columns(row, column, total * total)
            gradient[column] = total

        step = rate
        if name == ROWWISE_ADAGRAD:
            prefetch(states[r + _AHEAD])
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
    keep_alive(scratch)
