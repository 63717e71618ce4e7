"""The updates: fused with the sum of the gradient, or from rows that are summed already."""

from typing import Any

import triton
import triton.language as tl

from pmt_kernels.records import packer, record
from pmt_triton.rows import (
    array,
    block,
    divide,
    global_ids,
    kernel,
    last_at_most,
    load_rows,
    places,
    root,
    round_randomly,
    size_of,
    store_rows,
    wide,
)
from pmt_triton.terms import sum_runs

# A table's first key, the addresses of its rows and of two states, its rounding seed, and the
# `shard` and `shards` of its spec. `kept` is the share of a row that Adam's decay leaves, and each
# `blend` is 1 - beta for one of its moments.
pack_table = packer(
    record(
        "first_key rows state state2 seed shard shards", "rate eps decay kept blend blend2 l1 l2"
    )
)


@triton.jit
def _setting(table: tl.tensor, NUMBER: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.load(table + 7 + NUMBER).to(tl.float64, bitcast=True).to(DTYPE)[:, None]


@triton.jit
def _step(
    table: tl.tensor,
    id: tl.tensor,
    addresses: tl.tuple,
    change: tl.tensor,
    live: tl.tensor,
    RULE: tl.constexpr,
    STORED: tl.constexpr,
    DIM: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """Apply the gradients `change`, given the addresses of each row and of its two states."""
    WIDE: tl.constexpr = wide(change.dtype)
    rows, state, second = addresses
    row = load_rows(rows, live, STORED, DIM, ALIGN)
    eps, decay = _setting(table, 1, WIDE), _setting(table, 2, WIDE)
    if RULE == "adam":
        mean = load_rows(state, live, WIDE, DIM, ALIGN)
        power = load_rows(second, live, WIDE, DIM, ALIGN)
        mean += (change - mean) * _setting(table, 4, WIDE)
        power += (change * change - power) * _setting(table, 5, WIDE)
        store_rows(state, live, mean, WIDE, DIM, ALIGN)
        store_rows(second, live, power, WIDE, DIM, ALIGN)
        change = divide(mean, root(power) + eps)
        row *= _setting(table, 3, WIDE)
    elif RULE == "ftrl":
        lr, l1, l2 = _setting(table, 0, WIDE), _setting(table, 6, WIDE), _setting(table, 7, WIDE)
        z = load_rows(state, live, WIDE, DIM, ALIGN)
        n = load_rows(second, live, WIDE, DIM, ALIGN)
        pull = tl.where(row > 0, l1, tl.where(row < 0, -l1, row))
        z = tl.where((n == 0) & (z == 0), -row * (divide(eps, lr) + l2) - pull, z)
        grown, rate = n + change * change, tl.broadcast_to(lr, n.shape)
        z += change - divide(root(grown) - root(n), rate) * row
        store_rows(state, live, z, WIDE, DIM, ALIGN)
        store_rows(second, live, grown, WIDE, DIM, ALIGN)
        divisor = divide(root(grown) + eps, rate) + l2
        clamped = tl.where(z > l1, l1, tl.where(z < -l1, -l1, z))
        row = tl.where(divisor == 0, row, divide(clamped - z, divisor))
    else:
        change += tl.where(decay != 0, row * decay, 0)
    if RULE == "adagrad":
        squares = load_rows(state, live, WIDE, DIM, ALIGN) + change * change
        store_rows(state, live, squares, WIDE, DIM, ALIGN)
        change = divide(change, root(squares) + eps)
    if RULE == "rowwise_adagrad":
        squares = tl.where(tl.arange(0, block(DIM))[None, :] < DIM, change * change, 0)
        total = divide(tl.sum(squares, 1), tl.full([1], DIM, WIDE))
        total += tl.load(array(state, WIDE), live, other=0)
        tl.debug_barrier()  # each of a row's threads reads its state before one of them writes it
        tl.store(array(state, WIDE), total, live)
        change = divide(change, root(total)[:, None] + eps)

    if RULE != "ftrl":
        row -= change * _setting(table, 0, WIDE)
    if size_of(STORED) == 2:
        outer = global_ids(id, tl.load(table + 5), tl.load(table + 6))
        row = round_randomly(row, outer, tl.load(table + 4), STORED)
    store_rows(rows, live, row, STORED, DIM, ALIGN)


@triton.constexpr_function
def _state_size(rule: str, dtype: Any, dim: int) -> Any:
    return (1 if rule == "rowwise_adagrad" else dim) * size_of(wide(dtype))


@kernel
def update(
    tables: tl.int64,
    table_count: tl.int64,
    count: tl.int64,
    keys: tl.int64,
    order: tl.int64,
    sources: tl.int64,
    scales: tl.int64,
    winners: tl.int64,
    sums: tl.int64,
    RULE: tl.constexpr,
    STORED: tl.constexpr,
    KEY: tl.constexpr,
    DTYPE: tl.constexpr,
    MAX: tl.constexpr,
    DIM: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program takes ROWS sorted terms, and alone updates each row whose run starts among them.

    The rows are of the dtype STORED, and their gradients of DTYPE.
    """
    place, sorted_keys = places(ROWS), array(keys, KEY)
    live = place < count
    key = tl.load(sorted_keys + place, live, other=0).to(tl.int64)
    live &= tl.load(sorted_keys + place - 1, live & (place > 0), other=-1) != key
    if tl.max(live.to(tl.int32)) == 0:
        return

    table = array(tables, tl.int64)
    table += 15 * last_at_most(table, 15, table_count, key)
    id = key - tl.load(table)
    rows = tl.load(table + 1) + id * (DIM * size_of(STORED))
    state = id * _state_size(RULE, DTYPE, DIM)
    addresses = rows, tl.load(table + 2) + state, tl.load(table + 3) + state
    terms = order, sources, scales, winners
    change = sum_runs(sorted_keys, count, terms, sums, place, live, DTYPE, DIM, ALIGN, MAX)
    _step(table, id, addresses, change, live, RULE, STORED, DIM, ALIGN)


@triton.jit
def _listed(values: tl.tensor, place: tl.tensor, live: tl.tensor, default: tl.tensor) -> tl.tensor:
    """The int64 values at some places of an array, or the default if its address is 0."""
    found = tl.load(array(values, tl.int64) + place, live & (values != 0), other=0)
    return tl.where(values != 0, found, default)


@kernel
def update_rows(
    record: tl.int64,
    count: tl.int64,
    ids: tl.int64,
    gradient_slots: tl.int64,
    row_slots: tl.int64,
    state_slots: tl.int64,
    gradient: tl.int64,
    rows: tl.int64,
    state: tl.int64,
    second: tl.int64,
    RULE: tl.constexpr,
    STORED: tl.constexpr,
    DTYPE: tl.constexpr,
    DIM: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program alone updates ROWS of `count` distinct ids, whose gradient is summed already.

    The last four addresses are of matrices with a row in each slot, and take the place of those in
    the TABLE `record`. The ids and the slots are int64 [count]. If their address is 0, the ids are
    0, 1, ..., and an id is its own slot. A gradient slot of -1 stands for zeros.
    """
    place = places(ROWS)
    live = place < count
    id = _listed(ids, place, live, place)
    slot = _listed(gradient_slots, place, live, id)
    sources = gradient + slot * (DIM * size_of(DTYPE))
    change = load_rows(sources, live & (slot >= 0), DTYPE, DIM, ALIGN)
    own = rows + _listed(row_slots, place, live, id) * (DIM * size_of(STORED))
    offset = _listed(state_slots, place, live, id) * _state_size(RULE, DTYPE, DIM)
    table = array(record, tl.int64) + tl.zeros_like(place)
    _step(table, id, (own, state + offset, second + offset), change, live, RULE, STORED, DIM, ALIGN)
