"""The checks that let every other kernel trust its input."""

from __future__ import annotations

from typing import Any

import numpy as np

from pmt_kernels.compiler import kernel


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
def first_bad_feature(ids: Any, offsets: Any, rows: Any) -> int:
    """The first feature f with an id outside [0, rows[f]), or -1."""
    batch = (len(offsets) - 1) // len(rows)
    for f in range(len(rows)):
        last, signs = rows[f] - 1, np.int64(0)
        own = ids[offsets[f * batch] : offsets[(f + 1) * batch]]
        for i in range(len(own)):
            signs |= own[i] | (last - own[i])
        if signs < 0:
            return f
    return -1
