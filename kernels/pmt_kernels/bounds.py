"""The checks that let every other kernel trust its input."""

from __future__ import annotations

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
def first_bad_feature(address: int, offsets: Any, rows: Any) -> int:
    """The first feature f with an id outside [0, rows[f]), or -1. The ids are at `address`."""
    batch = (len(offsets) - 1) // len(rows)
    ids = pointer(address, np.int64)
    for f in range(len(rows)):
        last, signs = rows[f] - 1, np.int64(0)
        for i in range(offsets[f * batch], offsets[(f + 1) * batch]):
            signs |= ids[i] | (last - ids[i])
        if signs < 0:
            return f
    return -1
