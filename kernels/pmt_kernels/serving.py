"""Lookups in an export's tables. Unlike the kernels of training, these check their own input.

Each id and offset is read once, so a caller who changes them meanwhile cannot get past the checks.
"""

from typing import Any

import numpy as np

from pmt_kernels.compiler import helper, inline, kernel, parallel
from pmt_kernels.keys import search
from pmt_kernels.packed import prefetch_stored, stored_tile
from pmt_kernels.pool import weight_of
from pmt_kernels.random import initialise
from pmt_kernels.records import (
    MAX,
    MEAN,
    TABLE,
    copy_bytes,
    keep_alive,
    packer,
    pointer,
    record,
    record_at,
)
from pmt_kernels.rows import item_bytes, lanes, row_at, widened, zeros
from pmt_kernels.threads import begin, draw, finish
from pmt_kernels.tiles import where

# A table of `rows` ids, whose keys start at `first_key`. The row at position p is at
# `data + p * stride`. `index` gives a key's position, or is 0 if the key is its position. Keys that
# `overlay` finds have their rows at its position in `addresses` instead, where 0 stands for a
# removed row. Both are KEYS records. `initial` is a TABLE record, for ids that have no row.
STORED = record("rows first_key data stride index overlay addresses initial")
pack_stored = packer(STORED)

# One lookup's part of a request: `count` ids in `batch` bags for each feature. Past its `given`
# offsets, bags end with the ids. Without `offsets`, there are `given` bags of one size. `weights`
# may be 0.
CALL = record("ids count offsets given batch weights out")
pack_call = packer(CALL)

# The bags of a call from `number * batch` on, which go to the output's columns from `column` on, of
# `width`. If `stacked`, they go below the rows of the features before. `padding` is an id to skip,
# or -1. With `closed`, the last offset must be the count.
FEATURE = record("stored call number column width stacked mode padding closed")
pack_feature = packer(FEATURE)

# `faults` points to two int64: a flag for bad offsets, and the STORED record that had a bad id.
REQUEST = record("features count calls faults")
pack_request = packer(REQUEST)

_FEATURE_BYTES, _CALL_BYTES = FEATURE.itemsize, CALL.itemsize
# Rows are prefetched about so many bytes ahead. Narrow ones are quickly summed, and need more lead.
_BYTES_AHEAD, _LEAST_AHEAD, _MOST_AHEAD = 8192, 24, 96
_IDS_PER_TASK = 4096


@parallel
def serve(format: Any, job_address: int) -> None:
    """Run a REQUEST. A task is a run of one feature's bags, and alone writes their output."""
    job = record_at(job_address, REQUEST)
    ticket, passed = begin(job_address), 0
    for f in range(job.count):
        feature = record_at(job.features + f * _FEATURE_BYTES, FEATURE)
        call = record_at(job.calls + feature.call * _CALL_BYTES, CALL)
        batch, start = call.batch, feature.number * call.batch
        ids = _bound(call, start + batch) - _bound(call, start)
        tasks = max(1, min(batch, ids // _IDS_PER_TASK + 1))
        while ticket < passed + tasks:
            task = ticket - passed
            first, last = batch * task // tasks, batch * (task + 1) // tasks
            _serve_bags(format, feature, call, first, last, pointer(job.faults, np.int64))
            ticket = draw(job_address)
        passed += tasks
    finish(job_address)


@inline
def _bound(call: Any, bag: int) -> Any:
    if not call.offsets:
        return bag * (call.count // max(1, call.given))
    return pointer(call.offsets, np.int64)[bag] if bag < call.given else call.count


@helper
def _checked_bounds(feature: Any, call: Any, first: int, last: int) -> Any:
    """Where some bags start and the last one ends, or nothing if the offsets are bad."""
    start = feature.number * call.batch + first
    bounds, count = np.empty(last - first + 1, np.int64), call.count
    previous, fine = 0, True
    for i in range(len(bounds)):
        bounds[i] = _bound(call, start + i)
        fine &= previous <= bounds[i] <= count
        previous = bounds[i]
    fine &= start > 0 or bounds[0] == 0
    fine &= not feature.closed or start + len(bounds) < call.given or previous == count
    return bounds if fine else bounds[:0]


@helper
def _locate(stored: Any, ids: Any, keys: Any, rows: Any) -> Any:
    """Set the ids' `keys`, and their addresses in `rows`, with 0 for those that have none.

    Gives the number of those, or -1 if an id is out of range.
    """
    count, first, last, signs = len(keys), stored.first_key, stored.rows - 1, np.int64(0)
    data, stride, wanted = stored.data, stored.stride, pointer(keys.ctypes.data, np.int64)
    for i in range(count):
        id = ids[i]
        signs |= id | (last - id)
        keys[i] = rows[i] = first + id
    if signs < 0:
        return -1
    if stored.index:
        search(stored.index, wanted, count, pointer(rows.ctypes.data, np.int64))
    for i in range(count):
        rows[i] = data + rows[i] * stride if rows[i] >= 0 else 0
    if stored.overlay:
        places, addresses = np.empty(count, np.int64), pointer(stored.addresses, np.int64)
        search(stored.overlay, wanted, count, pointer(places.ctypes.data, np.int64))
        for i in range(count):
            newer = addresses[max(places[i], 0)]
            rows[i] = newer if places[i] >= 0 else rows[i]
    missing = 0
    for i in range(count):
        missing += rows[i] == 0
    return missing


@inline
def _serve_bags(format: Any, feature: Any, call: Any, first: int, last: int, faults: Any) -> None:
    bounds = _checked_bounds(feature, call, first, last)
    if not len(bounds):
        faults[0] = 1
        return
    stored, base, count = record_at(feature.stored, STORED), bounds[0], bounds[-1] - bounds[0]
    ahead = min(max(_BYTES_AHEAD // max(1, stored.stride), _LEAST_AHEAD), _MOST_AHEAD)
    keys, located = np.empty(count, np.int64), np.zeros(count + ahead, np.int64)
    missing = _locate(stored, pointer(call.ids + 8 * base, np.int64), keys, located)
    if missing < 0:
        faults[1] = feature.stored
        return

    # From here on, an address of 0 is padding, and a negative one is that of a plain row.
    width, size = record_at(stored.initial, TABLE).width, item_bytes(format)
    for i in range(min(count, ahead)):
        prefetch_stored(format, located[i], width, 0)
    unwritten = np.empty(missing * width * size, np.uint8)
    irregular = missing > 0 or feature.padding >= 0
    spare = np.int64(unwritten.ctypes.data)
    for i in range(count if irregular else 0):
        if keys[i] - stored.first_key == feature.padding:
            located[i] = 0
        elif located[i] == 0:
            initialise(format, stored.initial, keys[i] - stored.first_key, spare)
            located[i] = -spare
            spare += width * size

    rows = pointer(located.ctypes.data - 8 * base, np.int64)
    mode, weights, stride = feature.mode, call.weights, feature.width * size
    above = first + feature.stacked * feature.number * call.batch
    outs = call.out + above * stride + feature.column * size
    for bag in range(last - first):
        start, stop = bounds[bag], bounds[bag + 1]
        for column in range(0, width, lanes(format)):
            total, taken = zeros(format), stop - start
            if irregular or weights or mode == MAX:
                total, taken = _reduce(
                    format, rows, start, stop, width, column, mode, weights, ahead
                )
            else:
                for i in range(start, stop):
                    prefetch_stored(format, rows[i + ahead], width, column)
                    total += stored_tile(format, rows[i], width, column)
            if mode == MEAN and taken:
                total /= taken
            row_at(format, outs + bag * stride, width)[column] = total
    keep_alive((located, unwritten))


@inline
def _reduce(
    format: Any,
    rows: Any,
    start: int,
    stop: int,
    width: int,
    column: int,
    mode: int,
    weights: int,
    ahead: int,
) -> Any:
    """One tile of any bag, and the number of rows in it."""
    total, taken = zeros(format), 0
    for i in range(start, stop):
        prefetch_stored(format, abs(rows[i + ahead]), width, column)
        if rows[i] == 0:
            continue
        if rows[i] > 0:
            tile = stored_tile(format, rows[i], width, column)
        else:
            tile = row_at(format, -rows[i], width)[column]
        if mode == MAX:
            total = where(tile > total, tile, total) if taken else tile
        elif weights:
            total += tile * weight_of(widened(format), weights, i)
        else:
            total += tile
        taken += 1
    return total, taken


@kernel
def gather(addresses: Any, out: Any) -> None:
    """Copy the rows at `addresses` [n] to the bytes of `out` [n, stride], and skip any 0."""
    for i in range(len(addresses)):
        if addresses[i]:
            copy_bytes(out.ctypes.data + i * out.shape[1], addresses[i], out.shape[1])
