"""The checks that let every other kernel trust its input."""

from typing import Any

import numpy as np

from pmt_kernels.compiler import kernel
from pmt_kernels.records import pointer


@kernel
def first_bad_offset(offsets: Any, count: int) -> int:
    """The first position at which `offsets` falls or passes `count`, or -1."""
    previous = 0
    for i in range(len(offsets)):
        if not previous <= offsets[i] <= count:
            return i
        previous = offsets[i]
    return -1


@kernel
def copy_ids(source: int, target: int, offsets: int, batch: int, rows: int, features: int) -> int:
    """Copy the ids of `features` * `batch` bags, and check them while they are at hand.

    The first three and `rows` are addresses. Gives the first feature f with an id outside
    [0, rows[f]), or -1.
    """
    ends = pointer(offsets, np.int64)
    for f in range(features):
        start, last, signs = ends[f * batch], pointer(rows, np.int64)[f] - 1, np.int64(0)
        ids, copy = pointer(source + 8 * start, np.int64), pointer(target + 8 * start, np.int64)
        for i in range(ends[(f + 1) * batch] - start):
            id = copy[i] = ids[i]
            signs |= id | (last - id)
        if signs < 0:
            return f
    return -1
