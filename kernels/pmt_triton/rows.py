"""Reading and writing rows by their addresses, and what else all the kernels use.

A tile is [rows, block(DIM)], for rows of DIM values. Its values are float32, or float64 for such
rows. Every row's address is a multiple of ALIGN.

Triton's interpreter gets bfloat16 wrong, so that dtype is converted with integers.
"""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from pmt_kernels import constants

_GOLDEN = tl.constexpr(constants.GOLDEN_64)
_MIX_A, _MIX_B = tl.constexpr(constants.MIX_64_A), tl.constexpr(constants.MIX_64_B)


def kernel(function: Callable[..., None]) -> Any:
    """Like `triton.jit`, but the value of a number never causes another compilation."""
    parameters = inspect.signature(function).parameters.values()
    numbers = [each.name for each in parameters if each.annotation is tl.int64]
    return triton.jit(function, do_not_specialize=numbers)


@triton.constexpr_function
def wide(dtype: Any) -> Any:
    return tl.float64 if dtype == tl.float64 else tl.float32


@triton.constexpr_function
def block(dim: int) -> int:
    return 1 << (dim - 1).bit_length()


@triton.constexpr_function
def size_of(dtype: Any) -> Any:
    return dtype.primitive_bitwidth // 8


@triton.jit
def array(address: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return address.to(tl.int64).to(tl.pointer_type(DTYPE))


@triton.jit
def places(COUNT: tl.constexpr) -> tl.tensor:
    """This program's share of a flat grid."""
    return tl.program_id(0).to(tl.int64) * COUNT + tl.arange(0, COUNT)


@triton.jit
def last_at_most(
    values: tl.tensor, stride: tl.constexpr, count: tl.tensor, x: tl.tensor
) -> tl.tensor:
    """For each x, the last i below `count` with `values[i * stride] <= x`. The first always is."""
    low = tl.zeros(x.shape, tl.int64)
    high = low + count
    while tl.max(high - low) > 1:
        middle = (low + high) >> 1
        fits = tl.load(values + middle * stride) <= x
        low = tl.where(fits, middle, low)
        high = tl.where(fits, high, middle)
    return low


@triton.jit
def load_values(pointers: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Gives zeros outside the mask."""
    if tl.bfloat16 == DTYPE:
        bits = tl.load(pointers.to(tl.pointer_type(tl.uint16)), mask, other=0)
        return (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        return tl.load(pointers, mask, other=0).to(wide(DTYPE))


@triton.jit
def _tile(
    addresses: tl.tensor, DTYPE: tl.constexpr, DIM: tl.constexpr, ALIGN: tl.constexpr
) -> tl.tensor:
    pointers = array(addresses, DTYPE)[:, None] + tl.arange(0, block(DIM))[None, :]
    return tl.multiple_of(pointers, [size_of(DTYPE), max(ALIGN, size_of(DTYPE))])


@triton.jit
def load_rows(
    addresses: tl.tensor,
    live: tl.tensor,
    DTYPE: tl.constexpr,
    DIM: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tl.tensor:
    """Rows that are not `live`, and columns past DIM, are zeros."""
    mask = live[:, None] & (tl.arange(0, block(DIM)) < DIM)[None, :]
    return load_values(_tile(addresses, DTYPE, DIM, ALIGN), mask, DTYPE)


@triton.jit
def store_rows(
    addresses: tl.tensor,
    live: tl.tensor,
    tile: tl.tensor,
    DTYPE: tl.constexpr,
    DIM: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """Rounds to nearest."""
    mask = live[:, None] & (tl.arange(0, block(DIM)) < DIM)[None, :]
    if tl.bfloat16 == DTYPE:
        bits = tile.to(tl.uint32, bitcast=True)
        rounded = tl.where(tile == tile, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        tl.store(_tile(addresses, tl.uint16, DIM, ALIGN), rounded.to(tl.uint16), mask)
    else:
        tl.store(_tile(addresses, DTYPE, DIM, ALIGN), tile.to(DTYPE), mask)


@triton.jit
def _mix(key: tl.tensor) -> tl.tensor:
    key = (key ^ key >> 30) * _MIX_A
    key = (key ^ key >> 27) * _MIX_B
    return key ^ key >> 31


@triton.jit
def global_ids(ids: tl.tensor, shard: tl.tensor, shards: tl.tensor) -> tl.tensor:
    """As `Spec.global_ids`."""
    place = shard - ((_mix(ids.to(tl.uint64)) >> 32).to(tl.int64) * shards >> 32)
    return ids.to(tl.int64) * shards + tl.where(place < 0, place + shards, place)


@triton.jit
def round_randomly(
    tile: tl.tensor, ids: tl.tensor, seeds: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """Round to a 16-bit dtype with the CPU's noise. Rows whose seed is 0 stay as they are."""
    key = _mix(ids.to(tl.uint64) * _GOLDEN + seeds.to(tl.uint64))[:, None]
    columns = tl.arange(0, tile.shape[1]).to(tl.uint32)[None, :]
    noise = (columns * ((key >> 32).to(tl.uint32) | 1) + key.to(tl.uint32)) >> 16
    if tl.bfloat16 == DTYPE:
        rounded = ((tile.to(tl.uint32, bitcast=True) + noise) >> 16 << 16).to(
            tl.float32, bitcast=True
        )
    else:  # subnormals are spaced like the smallest normal numbers, so they are rounded among those
        bits = tile.to(tl.uint32, bitcast=True)
        lift = tl.where(bits << 1 >> 1 < 0x38800000, bits >> 31 << 31 | 0x38800000, 0)
        lift = lift.to(tl.float32, bitcast=True)
        bits = (tile + lift).to(tl.uint32, bitcast=True) + (noise >> 3)
        rounded = (bits >> 13 << 13).to(tl.float32, bitcast=True) - lift
    return tl.where((seeds != 0)[:, None] & (tile == tile), rounded, tile)


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """For float32, Triton's plain division and root are approximate."""
    if a.dtype == tl.float32:
        return tl.div_rn(a, b.to(tl.float32))
    else:
        return a / b.to(tl.float64)


@triton.jit
def root(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float32:
        return tl.sqrt_rn(x)
    else:
        return tl.sqrt(x)
