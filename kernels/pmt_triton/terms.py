"""A gradient's terms: one for each id that was looked up.

A term has the key of the row that it adds to, the address of its bag's gradient, and a scale. The
caller sorts the keys stably, which makes each row's terms a run. So no sum needs an atomic, and
each is added in the same order every time.

A popular row's run is too long for one thread. So the sorted terms are cut into chunks, and those
that lie within one run are summed beforehand, side by side.
"""

import triton
import triton.language as tl

from pmt_kernels.records import packer, record
from pmt_triton.rows import (
    array,
    block,
    divide,
    kernel,
    last_at_most,
    load_rows,
    load_values,
    places,
    size_of,
    store_rows,
    wide,
)

CHUNK = tl.constexpr(32)

# One feature of one lookup. `won` is the address of its winners, or 0, and strides are in bytes.
pack_part = packer(
    record(
        "first_term first_key ids offsets batch weights "
        "gradient stride won won_stride is_mean divisor"
    )
)


@kernel
def list_terms(
    parts: tl.int64,
    part_count: tl.int64,
    count: tl.int64,
    keys: tl.int64,
    sources: tl.int64,
    scales: tl.int64,
    winners: tl.int64,
    KEY: tl.constexpr,
    DTYPE: tl.constexpr,
    MAX: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Write `count` terms to the last four arrays, part after part. No part is empty.

    With MAX, `winners` is [count, 2]. A term of a "max" lookup has the address of its bag's winners
    there, and its own position in the bag. Any other term has 0 for that address.
    """
    term = tl.minimum(places(ROWS), count - 1)  # spare lanes repeat the last one's work
    part = array(parts, tl.int64)
    part += 12 * last_at_most(part, 12, part_count, term)
    first_term, first_key = tl.load(part), tl.load(part + 1)
    ids, offsets = array(tl.load(part + 2), tl.int64), array(tl.load(part + 3), tl.int64)
    batch, weights = tl.load(part + 4), tl.load(part + 5)
    gradient, stride = tl.load(part + 6), tl.load(part + 7)
    won, won_stride = tl.load(part + 8), tl.load(part + 9)
    is_mean, divisor = tl.load(part + 10), tl.load(part + 11)

    at = tl.load(offsets) + term - first_term
    bag = last_at_most(offsets, 1, batch, at)
    start = tl.load(offsets + bag)
    divisor *= tl.where(is_mean != 0, tl.load(offsets + bag + 1) - start, 1)
    weight = load_values(array(weights, DTYPE) + at, weights != 0, DTYPE)
    scale = divide(tl.where(weights != 0, weight, 1), divisor)
    tl.store(array(keys, KEY) + term, (first_key + tl.load(ids + at)).to(KEY))
    tl.store(array(sources, tl.int64) + term, gradient + bag * stride)
    tl.store(array(scales, wide(DTYPE)) + term, scale)
    if MAX:
        tl.store(array(winners, tl.int64) + 2 * term, tl.where(won != 0, won + bag * won_stride, 0))
        tl.store(array(winners, tl.int64) + 2 * term + 1, at - start)


@triton.jit
def load_terms(
    terms: tl.tuple,
    place: tl.tensor,
    live: tl.tensor,
    DTYPE: tl.constexpr,
    DIM: tl.constexpr,
    ALIGN: tl.constexpr,
    MAX: tl.constexpr,
) -> tl.tensor:
    """The scaled gradients of the terms at some places in the sorted order, or zeros."""
    order, sources, scales, winners = terms
    term = tl.load(array(order, tl.int64) + place, live, other=0)
    tile = load_rows(tl.load(array(sources, tl.int64) + term), live, DTYPE, DIM, ALIGN)
    if MAX:
        won = tl.load(array(winners, tl.int64) + 2 * term)
        position = tl.load(array(winners, tl.int64) + 2 * term + 1).to(tile.dtype)
        wins = load_rows(won, live & (won != 0), wide(DTYPE), DIM, ALIGN) == position[:, None]
        tile = tl.where(wins | (won == 0)[:, None], tile, 0)
    return tile * tl.load(array(scales, wide(DTYPE)) + term, live, other=0)[:, None]


@kernel
def sum_chunks(
    count: tl.int64,
    keys: tl.int64,
    order: tl.int64,
    sources: tl.int64,
    scales: tl.int64,
    winners: tl.int64,
    sums: tl.int64,
    KEY: tl.constexpr,
    DTYPE: tl.constexpr,
    MAX: tl.constexpr,
    DIM: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Write `sums` [count // CHUNK, DIM] for each chunk whose sorted `keys` are all the same."""
    chunk = places(ROWS)
    first, live = chunk * CHUNK, chunk < count // CHUNK
    own = array(keys, KEY) + first
    live &= tl.load(own, live) == tl.load(own + CHUNK - 1, live)
    if tl.max(live.to(tl.int32)) > 0:
        total = tl.zeros([ROWS, block(DIM)], wide(DTYPE))
        for step in range(CHUNK):
            total += load_terms(
                (order, sources, scales, winners), first + step, live, DTYPE, DIM, ALIGN, MAX
            )
        store_rows(
            sums + chunk * (DIM * size_of(wide(DTYPE))), live, total, wide(DTYPE), DIM, ALIGN
        )


@triton.jit
def sum_runs(
    keys: tl.tensor,
    count: tl.tensor,
    terms: tl.tuple,
    sums: tl.tensor,
    place: tl.tensor,
    live: tl.tensor,
    DTYPE: tl.constexpr,
    DIM: tl.constexpr,
    ALIGN: tl.constexpr,
    MAX: tl.constexpr,
) -> tl.tensor:
    """The sums of the runs that start at some places."""
    key = tl.load(keys + place, live)
    total = tl.zeros([place.shape[0], block(DIM)], wide(DTYPE))
    while tl.max(live.to(tl.int32)) > 0:
        whole = live & (place % CHUNK == 0) & (place + CHUNK <= count)
        whole &= tl.load(keys + place + CHUNK - 1, whole) == key
        chunks = sums + place // CHUNK * (DIM * size_of(wide(DTYPE)))
        total += load_rows(chunks, whole, wide(DTYPE), DIM, ALIGN)
        total += load_terms(terms, place, live & ~whole, DTYPE, DIM, ALIGN, MAX)
        place += tl.where(whole, CHUNK, 1)
        live &= place < count
        live &= tl.load(keys + place, live) == key
    return total
