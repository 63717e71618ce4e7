"""The hash index of a lazy table, which maps an id to the slot that holds its row.

It is an array of (id + 1, slot) pairs of int64, probed linearly, so that zeroed memory is an empty
index. The hash mixes every bit of the id: strided and clustered ids spread like random ones.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from pmt_kernels.compiler import inline, kernel
from pmt_kernels.random import mix64
from pmt_kernels.records import TABLE, advance, occupy, pointer, record_at
from pmt_kernels.rows import prefetch

_AHEAD = 128  # ids, of which most are repeats and in the cache already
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
    for i in range(len(ids)):  # on its own, this loop is vectorised
        slots[i] = mix64(ids[i]) & mask
    # Most ids are at their first position. Setting the others aside takes no branch to mispredict.
    others, count, last = np.empty(len(ids), np.uint64), np.uint64(0), len(ids) - 1
    for i in range(len(ids)):
        prefetch(index + 16 * slots[np.uint64(min(i + _AHEAD, last))])
        at = slots[i]
        slots[i], others[count] = entries[2 * at + 1], i
        count += np.uint64(entries[2 * at] != ids[i] + 1)
    missing = 0
    for other in others[:count]:
        at = _probe(entries, mask, ids[other])
        absent = entries[2 * at] != ids[other] + 1
        slots[other] = entries[2 * at + 1] | -np.int64(absent)
        missing += absent
    return missing


@kernel
def insert_missing(table_address: int, ids: Any, slots: Any) -> Any:
    """Complete the `slots` that `find` gave for distinct `ids`, and return the new ones' positions.

    The caller has made room. Threads may find and insert at the same time, as long as no two of
    them handle the same id.
    """
    table = record_at(table_address, TABLE)
    index, mask = table.index, table.mask
    new, count = np.empty(len(ids), np.int64), 0
    for i in range(len(ids)):
        new[count] = i
        count += slots[i] < 0
    first = advance(table_address + _COUNT, count)
    for k in range(count):
        prefetch(index + 16 * (mix64(ids[new[min(k + _AHEAD, count - 1)]]) & mask))
        id = ids[new[k]]
        at = mix64(id) & mask
        while not occupy(index + 16 * at, id + 1):
            at = (at + 1) & mask
        pointer(index, np.int64)[2 * at + 1] = slots[new[k]] = first + k
    return new[:count]


@kernel
def rehash(old: Any, new: Any) -> None:
    """Enter the pairs of `old` [m, 2] into the empty index `new` [a power of two, 2]."""
    entries, mask = pointer(new.ctypes.data, np.int64), len(new) - 1
    for i in range(len(old)):
        if old[i, 0] != 0:
            at = _probe(entries, mask, old[i, 0] - 1)
            new[at, 0], new[at, 1] = old[i, 0], old[i, 1]
