"""Gathering what each id of a batch adds to its row's gradient."""

from __future__ import annotations

from typing import Any

import numpy as np

from pmt_kernels.compiler import inline, kernel
from pmt_kernels.constants import GOLDEN_64
from pmt_kernels.pool import weight_of
from pmt_kernels.records import MEAN, pointer, record
from pmt_kernels.rows import item_bytes, lanes, prefetch_tile, row_at, widened

# What one lookup of one feature adds to a gradient. `offsets` points to bags + 1 positions in `ids`
# and `weights`. Bag b's gradient is at `gradient + b * stride`. `winners` is as in pool.FEATURE.
PART = record("ids offsets bags gradient stride weights winners mode")

# An id adds `scale` times a packed row; with `winners`, only in the columns that hold `position`.
TERM = record("packed winners position", "scale")

_AHEAD = 8
_SPREAD = np.uint64(GOLDEN_64)


@inline
def _belongs(id: int, share: int, shares: int) -> Any:
    """Sixteen neighbours go to the same share, as their state may be in one cache line."""
    spread = np.uint64(id >> 4) * _SPREAD >> np.uint64(32)
    return np.uint64(spread * np.uint64(shares) >> np.uint64(32) == np.uint64(share))


@kernel
def gather(format: Any, width: int, parts: Any, share: int, shares: int) -> Any:
    """Collect one of `shares` disjoint sets of the ids in `parts` [PART].

    Returns the ids [n], a tag for each [n], the terms, the address of the gradient rows that they
    need, widened and packed together so that they stay in cache, and the memory behind it. If any
    id has a weight or a position of its own, a tag is the number of a term. Otherwise there are no
    terms, and a tag is the number of a packed row.
    """
    wide = widened(format)
    stride = width * item_bytes(wide)
    id_count = bag_count = 0
    detailed = False
    for p in range(len(parts)):
        offsets = pointer(parts[p].offsets, np.int64)
        id_count += offsets[parts[p].bags] - offsets[0]
        bag_count += parts[p].bags
        detailed |= parts[p].weights != 0 or parts[p].winners != 0
    ids, tags = np.empty(id_count, np.int64), np.empty(id_count, np.uint32)
    terms = np.empty(id_count if detailed else 0, TERM)
    # The gradient of a lookup in one table is often packed as it is.
    ready = len(parts) == 1 and parts[0].stride == stride and parts[0].mode != MEAN
    ready &= item_bytes(format) == item_bytes(wide)
    memory = np.empty(0 if ready else min(id_count, bag_count) * stride + 64, np.uint8)
    packed = parts[0].gradient if ready else np.int64(memory.ctypes.data) + 63 & -64

    n, row = np.uint64(0), 0
    for p in range(len(parts)):
        part = parts[p]
        source, offsets = pointer(part.ids, np.int64), pointer(part.offsets, np.int64)
        for bag in range(part.bags):
            start, stop, before = offsets[bag], offsets[bag + 1], n
            address = packed + row * stride
            if detailed:
                for i in range(start, stop):
                    ids[n], tags[n], term = source[i], n, terms[n]
                    term.packed, term.position = address, i - start
                    term.winners = part.winners + bag * stride if part.winners else 0
                    term.scale = weight_of(format, part.weights, i) if part.weights else 1.0
                    n += _belongs(source[i], share, shares)
            else:
                for i in range(start, stop):
                    ids[n], tags[n] = source[i], row
                    n += _belongs(source[i], share, shares) if shares > 1 else np.uint64(1)
            if ready:
                row += 1
            elif n > before:
                scale = 1 / (stop - start) if part.mode == MEAN else 1.0
                gradient = part.gradient + bag * part.stride
                for column in range(0, width, lanes(format)):
                    prefetch_tile(row_at(format, gradient + _AHEAD * part.stride, width), column)
                    tile = row_at(format, gradient, width)[column]
                    row_at(wide, address, width)[column] = tile * scale
                row += 1
    return ids[:n], tags[:n], terms, packed, memory
