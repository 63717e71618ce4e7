"""A hash index over an array of distinct keys that never changes, such as an export's.

The keys stay where they are, in a file that processes share. The index has only their positions.
"""

from typing import Any

import numpy as np

from pmt_kernels.compiler import helper, inline, kernel
from pmt_kernels.random import mix64
from pmt_kernels.records import keep_alive, packer, pointer, record, record_at
from pmt_kernels.rows import prefetch

# `entries` points to `size` uint32, probed linearly. Each is 0, or 1 + a position in the int64
# array at `keys`, which is not empty.
KEYS = record("keys entries size")
pack_keys = packer(KEYS)
MAX_SIZE = 1 << 32

_AHEAD = 96


@inline
def _home(key: int, size: int) -> Any:
    half = np.uint64(32)
    return np.int64((np.uint64(mix64(key)) >> half) * np.uint64(size) >> half)


@inline
def _row(matrix: Any, number: int) -> Any:
    return pointer(matrix[number].ctypes.data, np.int64)


@kernel
def enter(index_address: int, count: int) -> None:
    """Fill an index of zeros, which is larger than its `count` keys."""
    index = record_at(index_address, KEYS)
    keys, entries = pointer(index.keys, np.int64), pointer(index.entries, np.uint32)
    size = index.size
    for i in range(count):
        prefetch(index.entries + 4 * _home(keys[min(i + _AHEAD, count - 1)], size))
        at = _home(keys[i], size)
        while entries[at]:
            at = at + 1 if at + 1 < size else 0
        entries[at] = i + 1


@helper
def search(index_address: int, wanted: Any, count: int, positions: Any) -> None:
    """Set the position of each `wanted` key, or -1. Both are pointers to `count` int64.

    All keys take their first probe, then those that need it their second, and so on. So each loop
    has one cache miss for a key, which it can prefetch, and no branch that depends on it.
    """
    index = record_at(index_address, KEYS)
    keys_address, entries_address, size = index.keys, index.entries, index.size
    keys, entries = pointer(keys_address, np.int64), pointer(entries_address, np.uint32)
    scratch = np.zeros((3, count + _AHEAD), np.int64)
    which, probes, found = _row(scratch, 0), _row(scratch, 1), _row(scratch, 2)
    for i in range(count):
        which[i], probes[i] = i, _home(wanted[i], size)
    while count:
        for i in range(count):
            prefetch(entries_address + 4 * probes[i + _AHEAD])
            found[i] = np.int64(entries[probes[i]]) - 1
        more = 0
        for i in range(count):
            prefetch(keys_address + 8 * found[i + _AHEAD])
            place, position, following = which[i], found[i], probes[i] + 1
            positions[place] = position
            which[more], probes[more] = place, following if following < size else 0
            more += (position >= 0) & (keys[max(position, 0)] != wanted[place])
        count = more
    keep_alive(scratch)
