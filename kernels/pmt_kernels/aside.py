"""The old rows that a snapshot keeps, as plain bytes in a lazy table of their own.

A step waits for these calls, or for the lock under which they run, so each is a single one.
"""

from typing import Any

import numpy as np

from pmt_kernels.compiler import as_helper, kernel
from pmt_kernels.index import find, insert_missing
from pmt_kernels.random import mix64
from pmt_kernels.records import TABLE, copy_bytes, record_at
from pmt_kernels.rows import prefetch

_AHEAD = 8  # rows
_insert_missing = as_helper(insert_missing)


@kernel
def unseen(index_address: int, ids: Any, lowest: int) -> Any:
    """Those `ids` [n] from `lowest` upward that an index lacks, each once."""
    own, count = np.empty(len(ids), np.int64), 0
    for id in ids:
        own[count] = id
        count += id >= lowest
    own, slots = own[:count], np.empty(count, np.int64)
    missing, mask = find(index_address, own, slots), 1
    while mask < 2 * missing:
        mask = 2 * mask + 1
    seen, count = np.zeros(mask + 1, np.int64), 0
    for i in range(len(own)):
        if slots[i] < 0:
            at = np.uint64(mix64(own[i]) & mask)
            while seen[at] != 0 and seen[at] != own[i] + 1:
                at = np.uint64((np.int64(at) + 1) & mask)
            if seen[at] == 0:
                seen[at], own[count] = own[i] + 1, own[i]
                count += 1
    return own[:count]


@kernel
def keep(table_address: int, ids: Any, rows: int) -> None:
    """Add distinct new `ids` [n], for which there is room, with the rows at an address."""
    table, slots = record_at(table_address, TABLE), np.empty(len(ids), np.int64)
    for i in range(len(ids)):
        slots[i] = -1
    _insert_missing(table.index, ids, slots)
    for i in range(len(ids)):
        prefetch(table.address + slots[min(i + _AHEAD, len(ids) - 1)] * table.stride)
        copy_bytes(table.address + slots[i] * table.stride, rows + i * table.stride, table.stride)


@kernel
def restore(table_address: int, ids: Any, rows: int) -> None:
    """Overwrite the rows of `ids` [n] at an address with those of them that were kept."""
    table, slots = record_at(table_address, TABLE), np.empty(len(ids), np.int64)
    find(table.index, ids, slots)
    for i in range(len(ids)):
        if slots[i] >= 0:
            source = table.address + slots[i] * table.stride
            copy_bytes(rows + i * table.stride, source, table.stride)
