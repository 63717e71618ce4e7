"""The optimizer step: group a gradient's ids, sum each row's terms and update it, in one pass.

A gradient arrives as it left autograd, with one row per bag. Terms are added in the order of the
batch, however the work is divided, so the result does not depend on the number of threads.
"""

import math
from typing import Any

import numpy as np
from numba import carray

from pmt_kernels import rules
from pmt_kernels.admission import admit
from pmt_kernels.compiler import as_helper, helper, inline, parallel
from pmt_kernels.grouping import group
from pmt_kernels.index import INDEX, find, insert_missing
from pmt_kernels.journal import note
from pmt_kernels.random import initialise
from pmt_kernels.records import TABLE, advance, keep_alive, packer, pointer, record, record_at
from pmt_kernels.rows import item_bytes, prefetch, widened
from pmt_kernels.rules import ADAGRAD, ADAM, FTRL, ROWWISE_ADAGRAD, SETTINGS, at
from pmt_kernels.terms import PART, count_ids, gather, sum_packed, sum_terms
from pmt_kernels.threads import begin, draw, finish

# A table is updated from `part_count` parts, from `first_part` on. `table`, `state` and `state2`
# point to TABLE records, of which the lazy ones have one index. `step` counts from 1. `seed` is 0
# for rounding to nearest. `last` and `waiting` may point to those of a lazy table's usage.
# With `listing`, the table is an uninitialised matrix that gets one row for each distinct id. It
# points to int64s: the number of those rows, which starts at 0, and then each row's id.
UPDATE = record("table state state2 first_part part_count step seed last waiting listing")
pack_update = packer(UPDATE)

# `updates` points to `count` UPDATE records, `parts` to PART records and `settings` to SETTINGS.
STEP = record("rule settings updates count parts threads admit_after")
pack_step = packer(STEP)

_BLOCK = 4  # rows that go through each stage together
_BURST = 64  # rows whose pages are looked up together
_PADDING = rules.AHEAD + 3 * _BURST

_insert_missing, _note = as_helper(insert_missing), as_helper(note)


@inline
def _parts_of(update: Any, parts: int) -> Any:
    return carray(pointer(parts, PART), update.first_part + update.part_count)[update.first_part :]


@helper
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
        for u in range(len(updates) - 1, -1, -1):  # the last lookup's rows may still be cached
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
        if task.waiting:
            index = record_at(task.table, TABLE).index
            counters = record_at(task.waiting, TABLE).index
            ids = ids[: admit(index, counters, job.admit_after, task.step, ids, tags, starts)]
        _update_rows(format, job, task, ids, starts, tags, terms, packed)
        keep_alive(memory)
        ticket = draw(job_address)
    finish(job_address)


@helper
def _claim(format: Any, table_address: int, ids: Any, is_weight: bool) -> Any:
    """The slot of each id, with padding for prefetches. A lazy table adds new rows."""
    slots = np.empty(len(ids) + _PADDING, np.int64)
    for i in range(_PADDING):
        slots[len(ids) + i] = 0
    table = record_at(table_address, TABLE)
    if not table.index:
        for i in range(len(ids)):
            slots[i] = ids[i]
        return slots
    if find(table.index, ids, slots):
        new = _insert_missing(table.index, ids, slots)
        for i in new[: len(new) if is_weight else 0]:
            initialise(format, table_address, ids[i], table.address + slots[i] * table.stride)
    index = record_at(table.index, INDEX)
    if index.journal:
        _note(index.journal, ids, slots)
    return slots


@helper
def _append(table_address: int, listing: int, ids: Any) -> Any:
    """Like `_claim`, but give the ids the next rows of a matrix, which start as zeros."""
    table, first = record_at(table_address, TABLE), advance(listing, len(ids))
    slots, listed = np.empty(len(ids) + _PADDING, np.int64), pointer(listing, np.int64)
    for i in range(len(slots)):
        slots[i] = first + i
    for i in range(len(ids)):
        listed[1 + first + i] = ids[i]
    data = pointer(table.address + first * table.stride, np.uint8)
    for i in range(len(ids) * table.stride):
        data[i] = 0
    return slots


@inline
def _column(table_address: int) -> Any:
    table = record_at(table_address, TABLE)
    return table.address, table.stride


@inline
def _from(values: Any, first: int, dtype: Any) -> Any:
    return pointer(np.int64(values.ctypes.data) + first * values.itemsize, dtype)


@inline
def _update_rows(
    format: Any, job: Any, task: Any, ids: Any, starts: Any, tags: Any, terms: Any, packed: int
) -> None:
    table, settings = record_at(task.table, TABLE), record_at(job.settings, SETTINGS)
    wide, width, rule = widened(format), table.width, job.rule
    eps, decay, steps = settings.eps, settings.weight_decay, np.float64(task.step)
    rate, kept = settings.lr, 1.0
    if rule == ADAM:
        rate = settings.lr * math.sqrt(1 - settings.beta2**steps) / (1 - settings.beta1**steps)
        kept = 1 - settings.lr * decay
    elif rule == FTRL:  # whose direction is the new row
        rate, kept = -1.0, 0.0
    if task.listing:
        claimed = for_state = _append(task.table, task.listing, ids)
    else:
        claimed = for_state = _claim(format, task.table, ids, np.bool_(True))
    if task.state and record_at(task.state, TABLE).index != table.index:
        for_state = _claim(format, task.state, ids, np.bool_(False))
    for own_table in (task.table, task.state, task.state2):
        if own_table and record_at(own_table, TABLE).journal:
            _note(record_at(own_table, TABLE).journal, ids, claimed)
    if task.last:
        last_steps = record_at(task.last, TABLE).address
        for i in range(len(ids)):
            prefetch(last_steps + 8 * claimed[i + _BURST])
            pointer(last_steps, np.int64)[claimed[i]] = task.step
    rows, state = _column(task.table), _column(task.state or task.table)
    stride = width * item_bytes(wide)
    scratch = np.empty(_BLOCK + _BLOCK * width + 8, np.float64)
    rates, tag = _from(scratch, 0, np.float64), _from(tags, 0, np.uint32)
    sums = np.int64(scratch.ctypes.data) + 8 * _BLOCK + 63 & -64, stride

    # Each stage runs over a block of rows. The sums' branches cannot be predicted, and would stop
    # the CPU from overlapping the arithmetic of one row with the next one's.
    touched = 0
    for first in range(0, len(ids), _BLOCK):
        count, own = min(_BLOCK, len(ids) - first), _from(starts, first, np.uint32)
        slots, places = _from(claimed, first, np.int64), _from(for_state, first, np.int64)
        # A TLB miss holds up all that follows it. Back to back, many of them share one wait.
        if touched < first + rules.AHEAD + _BURST:
            for later in range(touched - first, touched - first + _BURST):
                prefetch(at(rows, slots[later]))
                prefetch(at(state, places[later]))
            touched += _BURST
        if len(terms):
            sum_terms(
                format, width, count, sums, own, tag, np.int64(terms.ctypes.data), rows, slots
            )
        else:
            sum_packed(format, width, count, sums, own, tag, packed, rows, slots)
        if decay and rule != ADAM and rule != FTRL:
            rules.add_decay(format, width, count, sums, rows, slots, decay)
        for k in range(count):
            rates[k] = rate
        if rule == ROWWISE_ADAGRAD:
            rules.rowwise_adagrad(wide, width, count, sums, state, places, eps, rates)
        elif rule == ADAGRAD:
            rules.adagrad(wide, width, count, sums, state, places, eps)
        elif rule == ADAM:
            rules.adam(wide, width, count, sums, state, _column(task.state2), places, settings)
        elif rule == FTRL:
            second = _column(task.state2)
            rules.ftrl(format, width, count, sums, rows, slots, state, second, places, settings)
        own_ids = _from(ids, first, np.int64)
        rules.move(format, task.table, count, sums, slots, own_ids, rates, kept, task.seed)
    keep_alive((scratch, tags, terms, claimed, for_state, starts, ids))
