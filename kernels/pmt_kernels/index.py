"""The hash index of a lazy table, which maps an id to the slot that holds its row.

It is an array of (id + 1, slot) pairs of int64, probed linearly, so that zeroed memory is an empty
index. The hash mixes every bit of the id: strided and clustered ids spread like random ones.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from pmt_kernels.compiler import inline, kernel
from pmt_kernels.random import mix64
from pmt_kernels.records import TABLE, draw, occupy, pointer, record_at
from pmt_kernels.rows import prefetch

_AHEAD = 24
_COUNT = TABLE.fields["count"][1]  # type: ignore[index]


@inline
def _probe(entries: Any, mask: int, id: int) -> Any:
    """The position of `id`, or the empty one where it would go."""
    at = mix64(id) & mask
    while entries[2 * at] != id + 1 and entries[2 * at] != 0:
        at = (at + 1) & mask
    return at


@kernel
def find(table_address: int, ids: Any, slots: Any) -> Any:
    """Set `slots` [n] to the slots of `ids` [n], -1 for an unwritten row, and count those."""
    table = record_at(table_address, TABLE)
    index, mask = table.index, table.mask
    entries = pointer(index, np.int64)
    missing = 0
    for i in range(len(ids)):
        if i + _AHEAD < len(ids):
            prefetch(index + 16 * (mix64(ids[i + _AHEAD]) & mask))
        at = _probe(entries, mask, ids[i])
        absent = entries[2 * at] != ids[i] + 1
        slots[i] = -1 if absent else entries[2 * at + 1]
        missing += absent
    return missing


@kernel
def insert(table_address: int, id: int) -> Any:
    """Give the next free slot to an id that has none. The caller has made room.

    Threads may find and insert at the same time, as long as no two of them handle the same id.
    """
    table = record_at(table_address, TABLE)
    at = mix64(id) & table.mask
    while not occupy(table.index + 16 * at, id + 1):
        at = (at + 1) & table.mask
    slot = draw(table_address + _COUNT)
    pointer(table.index, np.int64)[2 * at + 1] = slot
    return slot


@kernel
def insert_missing(table_address: int, ids: Any, slots: Any) -> None:
    """Complete the `slots` that `find` gave for distinct `ids`."""
    for i in range(len(ids)):
        if slots[i] < 0:
            slots[i] = insert(table_address, ids[i])


@kernel
def rehash(old: Any, new: Any) -> None:
    """Enter the pairs of `old` [m, 2] into the empty index `new` [a power of two, 2]."""
    entries = pointer(new.ctypes.data, np.int64)
    for i in range(len(old)):
        if old[i, 0] != 0:
            at = _probe(entries, len(new) - 1, old[i, 0] - 1)
            new[at, 0], new[at, 1] = old[i, 0], old[i, 1]
