"""A hash index over an array of distinct keys that never changes, such as an export's.

The keys stay where they are, in a file that processes share. The index has only their positions.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from pmt_kernels.compiler import helper, inline, kernel
from pmt_kernels.random import mix64
from pmt_kernels.records import pointer, record, record_at
from pmt_kernels.rows import prefetch

# `entries` points to `size` uint32, probed linearly. Each is 0, or 1 + a position in the int64
# array at `keys`, which is not empty.
KEYS = record("keys entries size")
MAX_SIZE = 1 << 32

_AHEAD = 32


@inline
def _home(key: int, size: int) -> Any:
    half = np.uint64(32)
    return np.int64((np.uint64(mix64(key)) >> half) * np.uint64(size) >> half)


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

    Each pass has one cache miss for a key, and no branch that depends on it.
    """
    index = record_at(index_address, KEYS)
    keys_address, entries_address, size = index.keys, index.entries, index.size
    keys, entries = pointer(keys_address, np.int64), pointer(entries_address, np.uint32)
    for i in range(count):
        positions[i] = _home(wanted[i], size)
    for i in range(count):
        prefetch(entries_address + 4 * positions[min(i + _AHEAD, count - 1)])
        positions[i] = np.int64(entries[positions[i]]) - 1
    displaced, more = np.empty(count, np.int64), np.uint64(0)
    for i in range(count):
        prefetch(keys_address + 8 * positions[min(i + _AHEAD, count - 1)])
        displaced[more] = i
        more += np.uint64((positions[i] >= 0) & (keys[max(positions[i], 0)] != wanted[i]))
    for i in displaced[:more]:
        at, position = _home(wanted[i], size), positions[i]
        while position >= 0 and keys[position] != wanted[i]:
            at = at + 1 if at + 1 < size else 0
            position = np.int64(entries[at]) - 1
        positions[i] = position
