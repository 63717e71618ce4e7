"""The fast path for a few rows, which checks and copies in one call."""

from typing import Any

import numpy as np

from pmt_kernels.compiler import kernel
from pmt_kernels.records import copy_bytes, pointer


@kernel
def gather(table: int, rows: int, size: int, source: int, step: int, ids: Any, out: int) -> bool:
    """Fill `ids` [n] with every `step`th int64 at `source`, and `out` with those rows of a table.

    A row has `size` bytes. If an id is out of range, no row is copied and the result is False.
    """
    signs = np.int64(0)
    for i in range(len(ids)):
        ids[i] = pointer(source, np.int64)[i * step]
        signs |= ids[i] | (rows - 1 - ids[i])
    if signs < 0:
        return False
    for i in range(len(ids)):
        copy_bytes(out + i * size, table + ids[i] * size, size)
    return True
