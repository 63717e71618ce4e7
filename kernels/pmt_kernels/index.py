"""The hash index of a lazy table, which maps an id to the slot that holds its row.

Its entries are (id + 1, slot) pairs of int64, probed linearly, so that zeroed memory is an empty
index. The hash mixes every bit of the id: strided and clustered ids spread like random ones.
"""

from typing import Any

import numpy as np

from pmt_kernels.compiler import inline, kernel
from pmt_kernels.random import mix64
from pmt_kernels.records import advance, occupy, pointer, record, record_at
from pmt_kernels.rows import prefetch

# `count` of the `mask + 1` entries are in use. The first `top - count` slots in the stack at
# `vacant` have been freed. They are reused first, and then the slots from `top` upward. An
# index of counters has no slots, and `vacant` is 0. `journal` points to a JOURNAL record, or is 0.
INDEX = record("count entries mask top vacant journal lock")

_AHEAD = 128  # ids, of which most are repeats and in the cache already
_COUNT = INDEX.fields["count"][1]  # type: ignore[index]


@inline
def probe(entries: Any, mask: int, id: int) -> Any:
    """The position of `id`, or the empty one where it would go."""
    at = mix64(id) & mask
    while entries[2 * at] != id + 1 and entries[2 * at] != 0:
        at = (at + 1) & mask
    return at


@kernel
def find(index_address: int, ids: Any, slots: Any) -> Any:
    """Set `slots` [n] to the slots of `ids` [n], -1 for an unwritten row, and count those."""
    index = record_at(index_address, INDEX)
    address, mask = index.entries, index.mask
    entries = pointer(address, np.int64)
    for i in range(len(ids)):  # on its own, this loop is vectorised
        slots[i] = mix64(ids[i]) & mask
    # Each round tries one position for the ids that are left, and so has no branch to mispredict.
    # Until an id is settled, its entry in `slots` is that position.
    left, count, last = np.empty(len(ids), np.uint64), np.uint64(0), len(ids) - 1
    for i in range(min(_AHEAD, len(ids))):
        prefetch(address + 16 * slots[i])
    for i in range(len(ids)):
        prefetch(address + 16 * slots[np.uint64(min(i + _AHEAD, last))])
        at = slots[i]
        differs = np.int64(entries[2 * at] != ids[i] + 1)
        prefetch(address + 16 * (at + 2 * differs))
        slots[i], left[count] = entries[2 * at + 1] * (1 - differs) + at * differs, i
        count += np.uint64(differs)
    missing = np.int64(0)
    while count:
        tried, count = count, np.uint64(0)
        for k in range(tried):
            own = left[k]
            at = slots[own]
            key = entries[2 * at]
            found, empty = np.int64(key == ids[own] + 1), np.int64(key == 0)
            goes_on = 1 - found - empty
            prefetch(address + 16 * (at + 2 * goes_on))
            slots[own] = (entries[2 * at + 1] & -found) | ((at + 1) & mask & -goes_on) | -empty
            left[count] = own
            count += np.uint64(goes_on)
            missing += empty
    return missing


@kernel
def insert_missing(index_address: int, ids: Any, slots: Any) -> Any:
    """Complete the `slots` that `find` gave for distinct `ids`, and return the new ones' positions.

    The caller has made room. Threads may find and insert at the same time, as long as no two of
    them handle the same id.
    """
    index = record_at(index_address, INDEX)
    address, mask, top = index.entries, index.mask, index.top
    new, count = np.empty(len(ids), np.int64), 0
    for i in range(len(ids)):
        new[count] = i
        count += slots[i] < 0
    first = advance(index_address + _COUNT, count)
    for k in range(count):
        prefetch(address + 16 * (mix64(ids[new[min(k + _AHEAD, count - 1)]]) & mask))
        id, slot = ids[new[k]], first + k
        if slot < top:
            slot = pointer(index.vacant, np.int64)[top - 1 - slot]
        at = mix64(id) & mask
        while not occupy(address + 16 * at, id + 1):
            at = (at + 1) & mask
        pointer(address, np.int64)[2 * at + 1] = slots[new[k]] = slot
    return new[:count]


@kernel
def remove(index_address: int, ids: Any) -> None:
    """Free the slots of those `ids` [n] that have one. The stack of vacant slots has room."""
    index = record_at(index_address, INDEX)
    entries, mask = pointer(index.entries, np.int64), index.mask
    index.top = max(index.top, index.count)
    for id in ids:
        hole = probe(entries, mask, id)
        if entries[2 * hole] == 0:
            continue
        if index.vacant:
            pointer(index.vacant, np.int64)[index.top - index.count] = entries[2 * hole + 1]
        index.count -= 1
        vacate(entries, mask, hole)


@inline
def vacate(entries: Any, mask: int, hole: int) -> None:
    """Entries that probed past a removed one move back into it, so that no tombstone is needed."""
    at = (hole + 1) & mask
    while entries[2 * at] != 0:
        if (at - mix64(entries[2 * at] - 1)) & mask >= (at - hole) & mask:
            entries[2 * hole], entries[2 * hole + 1] = entries[2 * at], entries[2 * at + 1]
            hole = at
        at = (at + 1) & mask
    entries[2 * hole] = 0


@kernel
def assign(index_address: int, ids: Any, values: Any) -> None:
    """In an index without slots, which has room, set the `values` [n] of `ids` [n]."""
    index = record_at(index_address, INDEX)
    entries, mask = pointer(index.entries, np.int64), index.mask
    for i in range(len(ids)):
        at = probe(entries, mask, ids[i])
        index.count += entries[2 * at] == 0
        entries[2 * at], entries[2 * at + 1] = ids[i] + 1, values[i]


@kernel
def rehash(old: Any, new: Any) -> None:
    """Enter the pairs of `old` [m, 2] into the empty index `new` [a power of two, 2]."""
    entries, mask = pointer(new.ctypes.data, np.int64), len(new) - 1
    for i in range(len(old)):
        if old[i, 0] != 0:
            at = probe(entries, mask, old[i, 0] - 1)
            new[at, 0], new[at, 1] = old[i, 0], old[i, 1]


@kernel
def distinct_at_most(ids: Any) -> Any:
    """An upper bound on the number of distinct `ids` [n], which is seldom above twice that number.

    Each id is remembered until another one hashes to its place.
    """
    mask = 1
    while mask < len(ids):
        mask = 2 * mask + 1
    seen, count = np.zeros(mask + 1, np.int64), 0
    for id in ids:
        at = np.uint64(mix64(id) & mask)
        count += seen[at] != id + 1
        seen[at] = id + 1
    return count
