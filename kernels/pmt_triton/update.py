"""The four updates, each fused with the sum of its gradient."""

import triton
import triton.language as tl

from pmt_triton.rows import (
    array,
    block,
    divide,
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

TABLE = "7q6d"
"""A table's first key, the addresses of its rows and of two states, its rounding seed, and the
`first` and `step` of its spec. Then its rate, eps, decay, the share of a row that Adam keeps, and
1 - beta for both moments."""


@triton.jit
def _setting(table: tl.tensor, NUMBER: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.load(table + 7 + NUMBER).to(tl.float64, bitcast=True).to(DTYPE)[:, None]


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
    WIDE: tl.constexpr = wide(DTYPE)
    place, sorted_keys = places(ROWS), array(keys, KEY)
    key = tl.load(sorted_keys + tl.minimum(place, count - 1)).to(tl.int64)
    live = place < count
    live &= tl.load(sorted_keys + place - 1, live & (place > 0), other=-1) != key
    if tl.max(live.to(tl.int32)) == 0:
        return

    table = array(tables, tl.int64)
    table += 13 * last_at_most(table, 13, table_count, key)
    id = key - tl.load(table)
    rows = tl.load(table + 1) + id * (DIM * size_of(STORED))
    row = load_rows(rows, live, STORED, DIM, ALIGN)
    terms = order, sources, scales, winners
    change = sum_runs(sorted_keys, count, terms, sums, place, live, DTYPE, DIM, ALIGN, MAX)

    eps, decay = _setting(table, 1, WIDE), _setting(table, 2, WIDE)
    state = tl.load(table + 2) + id * ((1 if RULE == "rowwise_adagrad" else DIM) * size_of(WIDE))
    if RULE == "adam":
        second = tl.load(table + 3) + id * (DIM * size_of(WIDE))
        mean, power = (
            load_rows(state, live, WIDE, DIM, ALIGN),
            load_rows(second, live, WIDE, DIM, ALIGN),
        )
        mean += (change - mean) * _setting(table, 4, WIDE)
        power += (change * change - power) * _setting(table, 5, WIDE)
        store_rows(state, live, mean, WIDE, DIM, ALIGN)
        store_rows(second, live, power, WIDE, DIM, ALIGN)
        change = divide(mean, root(power) + eps)
        row *= _setting(table, 3, WIDE)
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

    row -= change * _setting(table, 0, WIDE)
    if size_of(STORED) == 2:
        outer = tl.load(table + 5) + id * tl.load(table + 6)
        row = round_randomly(row, outer, tl.load(table + 4), STORED)
    store_rows(rows, live, row, STORED, DIM, ALIGN)
