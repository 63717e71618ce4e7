"""The forward pass: reduce each bag of ids to one row."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import carray

from pmt_kernels.compiler import inline, kernel
from pmt_kernels.index import find
from pmt_kernels.random import initialise
from pmt_kernels.records import MAX, MEAN, TABLE, draw, keep_alive, pointer, record, record_at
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
from pmt_kernels.tiles import where

# `offsets` points to the feature's batch + 1 offsets, and `out` to its columns in the output's
# first row. With MAX, `winners` points to a widened [batch, width] array, which receives the
# position in its bag of the id that gave each value.
FEATURE = record("table offsets out winners")

_AHEAD = 40
_IDS_PER_TASK = 4096


@inline
def weight_of(format: Any, weights: int, i: int) -> Any:
    value = row_at(single(format), weights + i * item_bytes(format), 1)
    return sum_columns(value, 0, value[0])


@kernel
def pool(
    format: Any,
    features: Any,
    ids: int,
    weights: int,
    batch: int,
    mode: int,
    out_stride: int,
    tickets: Any,
) -> None:
    """Pool `features` [FEATURE]. `ids` is an address, and `weights` is one or 0.

    A task is a run of one feature's bags, and alone writes their output.
    """
    ticket, passed = draw(tickets), 0
    for f in range(len(features)):
        feature = features[f]
        offsets = pointer(feature.offsets, np.int64)
        tasks = min(batch, (offsets[batch] - offsets[0]) // _IDS_PER_TASK + 1)
        while ticket < passed + tasks:
            task = ticket - passed
            first, last = batch * task // tasks, batch * (task + 1) // tasks
            _pool_bags(format, feature, first, last, ids, weights, mode, out_stride)
            ticket = draw(tickets)
        passed += tasks


@inline
def _pool_bags(
    format: Any,
    feature: Any,
    first: int,
    last: int,
    ids: int,
    weights: int,
    mode: int,
    out_stride: int,
) -> None:
    offsets = pointer(feature.offsets, np.int64)
    width = record_at(feature.table, TABLE).width
    base = offsets[first]
    own = carray(pointer(ids + 8 * base, np.int64), offsets[last] - base)
    located, unwritten = _locate(format, feature.table, own)
    rows = pointer(located.ctypes.data - 8 * base, np.int64)
    for bag in range(first, last):
        start, stop = offsets[bag], offsets[bag + 1]
        out = row_at(format, feature.out + bag * out_stride, width)
        for column in range(0, width, lanes(format)):
            prefetch_tile(row_at(format, feature.out + (bag + 8) * out_stride, width), column)
            total = zeros(format)
            if mode == MAX:
                winner = zeros(format)
                for i in range(start, stop):
                    prefetch_tile(row_at(format, rows[i + _AHEAD], width), column)
                    tile = row_at(format, rows[i], width)[column]
                    winner = where(tile > total, i - start, winner)
                    total = tile if i == start else where(tile > total, tile, total)
                winners = feature.winners + bag * width * item_bytes(widened(format))
                row_at(widened(format), winners, width)[column] = winner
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
    missing = find(table_address, ids, rows) if table.index else 0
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
