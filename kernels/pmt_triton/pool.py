"""Table-batched pooling."""

import triton.language as tl

from pmt_kernels.records import packer, record
from pmt_triton.rows import (
    array,
    block,
    divide,
    kernel,
    load_rows,
    load_values,
    size_of,
    store_rows,
    wide,
)

# The addresses of a feature's rows and of the ids, its number, and its first output column.
pack_feature = packer(record("rows ids number column"))


@kernel
def pool(
    features: tl.int64,
    offsets: tl.int64,
    weights: tl.int64,
    batch: tl.int64,
    out: tl.int64,
    winners: tl.int64,
    width: tl.int64,
    MODE: tl.constexpr,
    DTYPE: tl.constexpr,
    DIM: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program pools ROWS bags of one feature, and alone writes them to `out` [batch, width].

    MODE is "sum", "weighted", "mean" or "max". With "max", `winners` has the shape of `out`, and
    gets the position in its bag of each value. A bag's rows are added in their order.
    """
    program, programs = tl.program_id(0).to(tl.int64), (batch + ROWS - 1) // ROWS
    feature = array(features, tl.int64) + program // programs * 4
    rows, ids = tl.load(feature), array(tl.load(feature + 1), tl.int64)
    bag = program % programs * ROWS + tl.arange(0, ROWS)
    live = bag < batch
    bounds = array(offsets, tl.int64) + tl.load(feature + 2) * batch + bag
    start = tl.load(bounds, live, other=0)
    size = tl.load(bounds + 1, live, other=0) - start

    total = tl.zeros([ROWS, block(DIM)], wide(DTYPE))
    won = tl.zeros_like(total) - 1
    longest = tl.max(size)
    position = tl.zeros_like(longest)
    while position < longest:
        more = position < size
        id = tl.load(ids + start + position, more, other=0)
        row = load_rows(rows + id * (DIM * size_of(DTYPE)), more, DTYPE, DIM, ALIGN)
        if MODE == "max":  # as in torch, the first row stands until one is greater
            wins = more[:, None] & ((row > total) | (won < 0))
            total = tl.where(wins, row, total)
            won = tl.where(wins, position.to(won.dtype), won)
        elif MODE == "weighted":
            total += (
                row * load_values(array(weights, DTYPE) + start + position, more, DTYPE)[:, None]
            )
        else:
            total += row
        position += 1

    if MODE == "mean":
        total = divide(total, tl.maximum(size, 1)[:, None])
    first = bag * width + tl.load(feature + 3)
    store_rows(out + first * size_of(DTYPE), live, total, DTYPE, DIM, ALIGN)
    if MODE == "max":
        store_rows(winners + first * size_of(wide(DTYPE)), live, won, wide(DTYPE), DIM, ALIGN)
