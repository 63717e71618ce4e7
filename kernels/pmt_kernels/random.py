"""Counter-based randomness: initial values, and the noise of stochastic rounding.

Both depend only on a seed and on the row and column, never on the thread, shard or order of work.
"""

import math
from typing import Any

import numpy as np
from numba.extending import overload

from pmt_kernels import constants
from pmt_kernels.compiler import helper, inline, parallel
from pmt_kernels.records import CONSTANT, NORMAL, TABLE, packer, pointer, record, record_at
from pmt_kernels.rows import column_numbers, item_bytes, lanes, promote, row_at, zeros
from pmt_kernels.threads import begin, draw, finish
from pmt_kernels.tiles import from_bits, sqrt, to_bits, to_float, where

GENERATE = record("table ids count out")
pack_generate = packer(GENERATE)

_GOLDEN_64 = np.uint64(constants.GOLDEN_64)
_MIX_64_A, _MIX_64_B = np.uint64(constants.MIX_64_A), np.uint64(constants.MIX_64_B)
_ONE, _SQRT_HALF = 0x3F800000, 0x3F3504F3  # as float32 bits
_ROWS_PER_TASK = 256


@inline
def mix64(x: Any) -> Any:
    x = np.uint64(x)
    x = (x ^ (x >> np.uint64(30))) * _MIX_64_A
    x = (x ^ (x >> np.uint64(27))) * _MIX_64_B
    return np.int64(x ^ (x >> np.uint64(31)))


@inline
def rotation(block: int, shards: int) -> Any:
    """The shard that has the first of a block's `shards` rows. The next shard has the second."""
    return (mix64(block) >> 32 & 0xFFFFFFFF) * shards >> 32


@inline
def row_key(table: Any, id: int, seed: int) -> Any:
    place = table.shard - rotation(id, table.shards)
    global_id = id * table.shards + place + (table.shards if place < 0 else 0)
    return mix64(np.uint64(global_id) * _GOLDEN_64 + np.uint64(seed))


@inline
def _mix32(x: Any) -> Any:
    x = (x ^ (x >> 16)) * constants.MIX_32_A
    x = (x ^ (x >> 15)) * constants.MIX_32_B
    return x ^ (x >> 16)


@inline
def _normal(uniform: Any, half_turns: Any) -> Any:
    """Box and Muller's transform. Series stand in for libm, which is neither vectorised nor the
    same on every machine."""
    bits = to_bits(1.0 - uniform) + (_ONE - _SQRT_HALF)
    mantissa = from_bits((bits & 0x7FFFFF) + _SQRT_HALF)  # within a factor of sqrt(2) of 1
    s = (mantissa - 1.0) / (mantissa + 1.0)
    q = s * s
    log = s * (2.0 + q * (2 / 3 + q * (2 / 5 + q * (2 / 7 + q * (2 / 9)))))
    log += (to_float(bits >> 23) - 127.0) * math.log(2.0)
    x = (half_turns - 0.5) * math.pi
    q = x * x
    series = 1 / 120 + q * (-1 / 5040 + q * (1 / 362880 - q * (1 / 39916800)))
    return sqrt(log * -2.0) * x * (1.0 + q * (-1 / 6 + q * series))


@helper
def initialise(format: Any, table_address: int, id: int, address: int) -> None:
    """Write the initial values of row `id` at `address`."""
    table = record_at(table_address, TABLE)
    row = row_at(format, address, table.width)
    key = row_key(table, id, table.seed)
    for column in range(0, table.width, lanes(format)):
        z = zeros(format)
        if table.distribution != CONSTANT:
            counter = _mix32(column_numbers(row, column) * constants.GOLDEN_32 + key) ^ (key >> 32)
            sample = to_float(_mix32(counter) >> 8) * 2.0**-24
            if table.distribution == NORMAL:
                half_turns = to_float(_mix32(counter + constants.GOLDEN_32) >> 8) * 2.0**-24
                sample = _normal(sample, half_turns)
            z = promote(format, sample)
        row[column] = z * table.scale + table.shift


@parallel
def generate(format: Any, job_address: int) -> None:
    """Write the initial rows of `count` ids to the contiguous [count, width] array at `out`."""
    job = record_at(job_address, GENERATE)
    ids = pointer(job.ids, np.int64)
    stride = record_at(job.table, TABLE).width * item_bytes(format)
    start = begin(job_address) * _ROWS_PER_TASK
    while start < job.count:
        for i in range(start, min(start + _ROWS_PER_TASK, job.count)):
            initialise(format, job.table, ids[i], job.out + i * stride)
        start = draw(job_address) * _ROWS_PER_TASK
    finish(job_address)


def round_randomly(row: Any, column: int, tile: Any, key: int) -> Any:
    """Round a tile up or down to the row's dtype, so that its expected value stays the same."""
    raise NotImplementedError("only kernels can call this")


@inline
def _noise(row: Any, column: int, key: int) -> Any:
    """16 bits for each column, pairwise independent."""
    return (column_numbers(row, column) * (key >> 32 | 1) + key) >> 16


def _round_bfloat16(row: Any, column: int, tile: Any, key: int) -> Any:
    return from_bits((to_bits(tile) + _noise(row, column, key)) & 0xFFFF0000)


def _round_float16(row: Any, column: int, tile: Any, key: int) -> Any:
    # Subnormals are spaced like the smallest normal numbers, so they are rounded among those.
    smallest, bits = 0x38800000, to_bits(tile)
    lift = from_bits(where(smallest > (bits & 0x7FFFFFFF), bits & 0x80000000 | smallest, 0))
    return from_bits((to_bits(tile + lift) + (_noise(row, column, key) >> 3)) & 0xFFFFE000) - lift


def _keep(row: Any, column: int, tile: Any, key: int) -> Any:
    return tile


@overload(round_randomly, jit_options={"forceinline": True}, strict=False)
def _choose_rounding(row: Any, column: Any, tile: Any, key: Any) -> Any:
    return {"bfloat16": _round_bfloat16, "float16": _round_float16}.get(row.dtype, _keep)
