"""The forward pass: reduce each bag of ids to one row."""

from typing import Any

import numpy as np
from numba import carray

from pmt_kernels.compiler import inline, parallel
from pmt_kernels.index import find
from pmt_kernels.random import initialise
from pmt_kernels.records import MAX, MEAN, TABLE, keep_alive, packer, pointer, record, record_at
from pmt_kernels.rows import (
    item_bytes,
    lanes,
    prefetch_tile,
    row_at,
    single,
    sum_columns,
    widened,
    zeros,
)
from pmt_kernels.threads import begin, draw, finish
from pmt_kernels.tiles import where

# A feature has the bags from `number * batch` on, and the output's columns from `column` on.
FEATURE = record("table number column")
pack_feature = packer(FEATURE)

# `features` points to `count` FEATURE records, and `out` to a [batch, width] array. `weights` may
# be 0. With MAX, `winners` points to a widened array of that shape, which receives the position in
# its bag of the id that gave each value.
LOOKUP = record("features count ids offsets weights batch mode out winners width")
pack_lookup = packer(LOOKUP)

_FEATURE_BYTES = FEATURE.itemsize
_AHEAD = 24
_IDS_PER_TASK = 4096


@inline
def weight_of(format: Any, weights: int, i: int) -> Any:
    value = row_at(single(format), weights + i * item_bytes(format), 1)
    return sum_columns(value, 0, value[0])


@parallel
def pool(format: Any, job_address: int) -> None:
    """Run a LOOKUP. A task is a run of one feature's bags, and alone writes their output."""
    job = record_at(job_address, LOOKUP)
    ticket, passed, batch = begin(job_address), 0, job.batch
    for f in range(job.count):
        feature = record_at(job.features + f * _FEATURE_BYTES, FEATURE)
        offsets = pointer(job.offsets + 8 * batch * feature.number, np.int64)
        tasks = min(batch, (offsets[batch] - offsets[0]) // _IDS_PER_TASK + 1)
        while ticket < passed + tasks:
            task = ticket - passed
            first, last = batch * task // tasks, batch * (task + 1) // tasks
            _pool_bags(format, job, feature, offsets, first, last)
            ticket = draw(job_address)
        passed += tasks
    finish(job_address)


@inline
def _pool_bags(format: Any, job: Any, feature: Any, offsets: Any, first: int, last: int) -> None:
    ids, weights, mode = job.ids, job.weights, job.mode
    outs, out_stride = job.out + feature.column * item_bytes(format), job.width * item_bytes(format)
    width = record_at(feature.table, TABLE).width
    base = offsets[first]
    own = carray(pointer(ids + 8 * base, np.int64), offsets[last] - base)
    located, unwritten = _locate(format, feature.table, own)
    rows = pointer(located.ctypes.data - 8 * base, np.int64)
    for bag in range(first, last):
        start, stop = offsets[bag], offsets[bag + 1]
        out = row_at(format, outs + bag * out_stride, width)
        for column in range(0, width, lanes(format)):
            prefetch_tile(row_at(format, outs + (bag + 8) * out_stride, width), column)
            total = zeros(format)
            if mode == MAX:
                winner = zeros(format)
                for i in range(start, stop):
                    prefetch_tile(row_at(format, rows[i + _AHEAD], width), column)
                    tile = row_at(format, rows[i], width)[column]
                    winner = where(tile > total, i - start, winner)
                    total = tile if i == start else where(tile > total, tile, total)
                at = (bag * job.width + feature.column) * item_bytes(widened(format))
                row_at(widened(format), job.winners + at, width)[column] = winner
            elif weights:
                for i in range(start, stop):
                    prefetch_tile(row_at(format, rows[i + _AHEAD], width), column)
                    total += row_at(format, rows[i], width)[column] * weight_of(format, weights, i)
            else:
                for i in range(start, stop):
                    prefetch_tile(row_at(format, rows[i + _AHEAD], width), column)
                    total += row_at(format, rows[i], width)[column]
                if mode == MEAN and stop > start:
                    total /= stop - start
            out[column] = total
    keep_alive((located, unwritten))


@inline
def _locate(format: Any, table_address: int, ids: Any) -> Any:
    """The address of each id's row, with padding for prefetches, and the array behind the addresses
    of unwritten rows: reading those stores nothing in the table."""
    table = record_at(table_address, TABLE)
    address, stride = table.address, table.stride
    rows = np.empty(len(ids) + _AHEAD, np.int64)
    missing = find(table.index, ids, rows) if table.index else 0
    unwritten = np.empty(missing * stride, np.uint8)
    if table.index:
        spare = np.int64(unwritten.ctypes.data)
        for i in range(len(ids)):
            if rows[i] < 0:
                initialise(format, table_address, ids[i], spare)
                rows[i] = spare
                spare += stride
            else:
                rows[i] = address + rows[i] * stride
    else:
        for i in range(len(ids)):
            rows[i] = address + ids[i] * stride
    for i in range(_AHEAD):
        rows[len(ids) + i] = address
    return rows, unwritten
