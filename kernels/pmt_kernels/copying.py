"""The fast path for a few rows, which checks and copies in one call."""

import numpy as np

from pmt_kernels.compiler import kernel
from pmt_kernels.records import copy_bytes, pointer


@kernel
def gather(
    table: int, rows: int, size: int, source: int, step: int, copy: int, n: int, out: int
) -> bool:
    """Copy `n` ids, `step` int64s apart at `source`, to `copy`, and those rows of a table to `out`.

    A row has `size` bytes. If an id is out of range, no row is copied and the result is False.
    """
    ids, signs = pointer(copy, np.int64), np.int64(0)
    for i in range(n):
        ids[i] = pointer(source, np.int64)[i * step]
        signs |= ids[i] | (rows - 1 - ids[i])
    if signs < 0:
        return False
    for i in range(n):
        copy_bytes(out + i * size, table + ids[i] * size, size)
    return True
