"""A compact hash table from 48-bit ids to 40-bit locations on disk, of which 0 means none.

An id is scrambled, one to one. The top 8 bits of the result choose a partition, and the other 40
are its key there. So an entry takes 10 bytes, and a partition can grow without the others. Entries
are probed linearly, and are all zeros when empty.
"""

from typing import Any

import numpy as np

from pmt_kernels.compiler import inline, kernel
from pmt_kernels.constants import MIX_64_A, MIX_64_B
from pmt_kernels.records import pointer, record
from pmt_kernels.rows import prefetch

# `count` of the `size` entries at `address` are in use. At least one is empty.
PARTITION = record("address size count")
PARTITIONS, ENTRY_BYTES = 256, 10

_ID_MASK, _KEY_MASK = (1 << 48) - 1, (1 << 40) - 1
_A, _B = MIX_64_A & _ID_MASK, MIX_64_B & _ID_MASK
_INVERSE_A, _INVERSE_B = pow(_A, -1, 1 << 48), pow(_B, -1, 1 << 48)
_AHEAD = 16


@inline
def _mix(x: Any, first: int, second: int) -> Any:
    """With the inverses of the factors, in the other order, this undoes itself."""
    x = np.int64(np.uint64(x) * np.uint64(first)) & _ID_MASK
    return np.int64(np.uint64(x ^ x >> 24) * np.uint64(second)) & _ID_MASK


@inline
def _home(key: int, size: int) -> Any:
    return (key >> 8) * size >> 32


@inline
def _word(address: int, at: int) -> Any:
    """An entry's key, under the low 24 bits of its location, which are never all zero."""
    return pointer(address + ENTRY_BYTES * at, np.int64)[0]


@inline
def _location(address: int, at: int) -> Any:
    return pointer(address + ENTRY_BYTES * at + 2, np.int64)[0] >> 24 & _KEY_MASK


@inline
def _set(address: int, at: int, key: int, location: int) -> None:
    pointer(address + ENTRY_BYTES * at, np.int64)[0] = key | location << 40
    pointer(address + ENTRY_BYTES * at + 8, np.uint16)[0] = location >> 24


@inline
def _probe(address: int, size: int, key: int) -> Any:
    """The position of `key`, or the empty one where it would go."""
    at = _home(key, size)
    while _word(address, at) and _word(address, at) & _KEY_MASK != key:
        at = at + 1 if at + 1 < size else 0
    return at


@inline
def _seek(partitions: Any, ids: Any, i: int) -> Any:
    """The partition, key and position of `ids[i]`, while a later id's entry is fetched."""
    later = _mix(ids[min(i + _AHEAD, len(ids) - 1)], _A, _B)
    own = partitions[later >> 40]
    prefetch(own.address + ENTRY_BYTES * _home(later & _KEY_MASK, own.size))
    mixed = _mix(ids[i], _A, _B)
    own, key = partitions[mixed >> 40], mixed & _KEY_MASK
    return mixed >> 40, key, _probe(own.address, own.size, key)


@kernel
def find(partitions: Any, ids: Any, locations: Any) -> None:
    """Set `locations` [n] to those of `ids` [n]."""
    for i in range(len(ids)):
        number, _, at = _seek(partitions, ids, i)
        locations[i] = _location(partitions[number].address, at)


@kernel
def exchange(partitions: Any, ids: Any, locations: Any) -> None:
    """Give `ids` [n] the `locations` [n], which receive their earlier ones. There is room."""
    for i in range(len(ids)):
        number, key, at = _seek(partitions, ids, i)
        own, new = partitions[number], locations[i]
        locations[i] = old = _location(own.address, at)
        own.count += np.int64(new != 0) - np.int64(old != 0)
        if new:
            _set(own.address, at, key, new)
        elif old:
            _vacate(own.address, own.size, at)


@inline
def _vacate(address: int, size: int, hole: int) -> None:
    """Entries that probed past a removed one move back into it, so that no tombstone is needed."""
    at = (hole + 1) % size
    while _word(address, at):
        key = _word(address, at) & _KEY_MASK
        home = _home(key, size)
        if at - home + size * (at < home) >= at - hole + size * (at < hole):
            _set(address, hole, key, _location(address, at))
            hole = at
        at = at + 1 if at + 1 < size else 0
    pointer(address + ENTRY_BYTES * hole, np.int64)[0] = 0
    pointer(address + ENTRY_BYTES * hole + 8, np.uint16)[0] = 0


@kernel
def count_by_partition(ids: Any, counts: Any) -> None:
    """Add to `counts` [PARTITIONS] the number of `ids` [n] that belong in each."""
    for id in ids:
        counts[_mix(id, _A, _B) >> 40] += 1


@kernel
def rehash(old: int, old_size: int, new: int, new_size: int) -> None:
    """Copy the entries at one address to the empty ones at another."""
    for at in range(old_size):
        if _word(old, at):
            key = _word(old, at) & _KEY_MASK
            _set(new, _probe(new, new_size, key), key, _location(old, at))


@kernel
def list_ids(partitions: Any, ids: Any) -> None:
    """Fill `ids` [n] with distinct ones, in no order. There are at least n."""
    count = 0
    for number in range(PARTITIONS):
        own = partitions[number]
        for at in range(own.size):
            if count == len(ids):
                return
            word = _word(own.address, at)
            ids[count] = _mix(number << 40 | word & _KEY_MASK, _INVERSE_B, _INVERSE_A)
            count += word != 0
