"""The optimizers' arithmetic, on a block of rows whose gradients have been summed.

A column is an (address, stride) pair. `slots` and `places` point to the slots of the block's rows,
in the weight and in its state, and go on for `AHEAD` more rows, which are prefetched.
"""

import math
from typing import Any

from pmt_kernels.compiler import helper, inline
from pmt_kernels.random import round_randomly, row_key
from pmt_kernels.records import TABLE, packer, record, record_at
from pmt_kernels.rows import lanes, prefetch, prefetch_tile, row_at, single, sum_columns, widened
from pmt_kernels.tiles import sqrt, where

SGD, ADAGRAD, ROWWISE_ADAGRAD, ADAM, FTRL = range(5)

SETTINGS = record("", "lr eps weight_decay beta1 beta2 l1 l2")
pack_settings = packer(SETTINGS)

AHEAD = 6


@inline
def at(column: Any, slot: int) -> Any:
    return column[0] + slot * column[1]


@helper
def add_decay(
    format: Any, width: int, count: int, sums: Any, rows: Any, slots: Any, decay: float
) -> None:
    for k in range(count):
        gradient = row_at(widened(format), at(sums, k), width)
        row = row_at(format, at(rows, slots[k]), width)
        for column in range(0, width, lanes(format)):
            gradient[column] += row[column] * decay


@helper
def rowwise_adagrad(
    wide: Any, width: int, count: int, sums: Any, state: Any, places: Any, eps: float, rates: Any
) -> None:
    """Update the state, and divide each row's entry of `rates` by its root."""
    for k in range(count):
        prefetch(at(state, places[k + AHEAD]))
        gradient, squares = row_at(wide, at(sums, k), width), 0.0
        for column in range(0, width, lanes(wide)):
            squares += sum_columns(gradient, column, gradient[column] * gradient[column])
        total = row_at(single(wide), at(state, places[k]), 1)
        total[0] += squares / width
    for k in range(count):  # on their own, the roots and divisions of several rows overlap
        total = row_at(single(wide), at(state, places[k]), 1)
        rates[k] /= math.sqrt(sum_columns(total, 0, total[0])) + eps


@helper
def adagrad(
    wide: Any, width: int, count: int, sums: Any, state: Any, places: Any, eps: float
) -> None:
    """Update the state, and turn each gradient into its row's direction."""
    for k in range(count):
        gradient = row_at(wide, at(sums, k), width)
        squares = row_at(wide, at(state, places[k]), width)
        for column in range(0, width, lanes(wide)):
            prefetch_tile(row_at(wide, at(state, places[k + AHEAD]), width), column)
            change = gradient[column]
            squares[column] += change * change
            gradient[column] = change / (sqrt(squares[column]) + eps)


@helper
def adam(
    wide: Any,
    width: int,
    count: int,
    sums: Any,
    first: Any,
    second: Any,
    places: Any,
    settings: Any,
) -> None:
    """Update both moments, and turn each gradient into its row's direction."""
    eps, rest1, rest2 = settings.eps, 1 - settings.beta1, 1 - settings.beta2
    for k in range(count):
        gradient, place, later = row_at(wide, at(sums, k), width), places[k], places[k + AHEAD]
        means = row_at(wide, at(first, place), width)
        powers = row_at(wide, at(second, place), width)
        for column in range(0, width, lanes(wide)):
            prefetch_tile(row_at(wide, at(first, later), width), column)
            prefetch_tile(row_at(wide, at(second, later), width), column)
            change = gradient[column]
            means[column] += (change - means[column]) * rest1
            powers[column] += (change * change - powers[column]) * rest2
            gradient[column] = means[column] / (sqrt(powers[column]) + eps)


@helper
def ftrl(
    format: Any,
    width: int,
    count: int,
    sums: Any,
    rows: Any,
    slots: Any,
    first: Any,
    second: Any,
    places: Any,
    settings: Any,
) -> None:
    """Update z and n, and turn each gradient into its row's new value."""
    wide, lr, beta, l1, l2 = widened(format), settings.lr, settings.eps, settings.l1, settings.l2
    for k in range(count):
        gradient, row = row_at(wide, at(sums, k), width), row_at(format, at(rows, slots[k]), width)
        zs, ns = (
            row_at(wide, at(first, places[k]), width),
            row_at(wide, at(second, places[k]), width),
        )
        for column in range(0, width, lanes(wide)):
            prefetch_tile(row_at(wide, at(first, places[k + AHEAD]), width), column)
            prefetch_tile(row_at(wide, at(second, places[k + AHEAD]), width), column)
            change, weight, z, n = gradient[column], row[column], zs[column], ns[column]
            pull = where(weight > 0.0, l1, where(weight * -1.0 > 0.0, -l1, weight))
            z = where(n == 0.0, where(z == 0.0, weight * -(beta / lr + l2) - pull, z), z)
            total = n + change * change
            z = z + (change - (sqrt(total) - sqrt(n)) / lr * weight)
            zs[column], ns[column] = z, total
            clamped = where(z > l1, l1, where(z * -1.0 > l1, -l1, z))
            divisor = (sqrt(total) + beta) / lr + l2
            gradient[column] = where(divisor == 0.0, weight, (clamped - z) / divisor)


@helper
def move(
    format: Any,
    table_address: int,
    count: int,
    sums: Any,
    slots: Any,
    ids: Any,
    rates: Any,
    kept: float,
    seed: int,
) -> None:
    """Multiply each row by `kept`, and subtract its direction times its rate."""
    table = record_at(table_address, TABLE)
    rows, width = (table.address, table.stride), table.width
    for k in range(count):
        row, rate = row_at(format, at(rows, slots[k]), width), rates[k]
        for column in range(0, width, lanes(format)):
            value = row[column] * kept - row_at(widened(format), at(sums, k), width)[column] * rate
            if seed:
                value = round_randomly(row, column, value, row_key(table, ids[k], seed))
            row[column] = value
