"""Grouping equal ids, with a stable radix sort."""

from __future__ import annotations

from typing import Any

import numpy as np

from pmt_kernels.compiler import kernel


@kernel
def group(ids: Any, tags: Any) -> Any:
    """Sort `tags` [n] by `ids` [n], keeping their order within an id. Both are overwritten.

    Returns the distinct ids [d] in rising order, the sorted tags, and where each id's tags start
    [d + 1].
    """
    n = len(ids)
    used = 0
    for i in range(n):
        used |= ids[i]
    bits = 1
    while used >> bits:
        bits += 1
    widest = 11 if n >= 1024 else 7  # the histogram should be no larger than the data
    passes = (bits + widest - 1) // widest
    digit = (bits + passes - 1) // passes
    mask = (1 << digit) - 1
    next_ids, next_tags = np.empty(n, np.int64), np.empty(n, np.uint32)
    places = np.empty(mask + 1, np.uint32)
    for shift in range(0, bits, digit):
        for value in range(mask + 1):
            places[value] = 0
        for i in range(n):
            places[np.uint64(ids[i] >> shift & mask)] += 1
        total = 0
        for value in range(mask + 1):
            places[value], total = total, total + places[value]
        for i in range(n):
            id = ids[i]
            bucket = np.uint64(id >> shift & mask)
            place = places[bucket]
            places[bucket] = place + 1
            next_ids[place], next_tags[place] = id, tags[i]
        ids, next_ids, tags, next_tags = next_ids, ids, next_tags, tags

    starts = np.empty(n + 1, np.uint32)
    count, previous = np.uint64(0), -1
    for i in range(n):  # without a branch, which skewed ids would keep mispredicting
        id = ids[i]
        next_ids[count], starts[count] = id, i
        count += np.uint64(id != previous)
        previous = id
    starts[count] = n
    return next_ids[:count], tags, starts
