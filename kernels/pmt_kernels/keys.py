"""A hash index over an array of distinct keys that never changes, such as an export's.

A bucket is one cache line, which has both its keys and their positions. So most searches, whether
they succeed or not, cost one cache miss.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from pmt_kernels.compiler import helper, inline, kernel
from pmt_kernels.random import mix64
from pmt_kernels.records import keep_alive, packer, pointer, record, record_at
from pmt_kernels.rows import prefetch
from pmt_kernels.tiles import splat

# `size` aligned buckets, probed linearly. Each has five int64 slots, which are 0 or a key with its
# bits inverted, and then their five positions as uint32. One more uint32 follows, in which each key
# that found the bucket full has set the bit that its hash chooses.
KEYS = record("buckets size")
pack_keys = packer(KEYS)
MAX_KEYS = 1 << 31
BUCKET_BYTES = 64

_SLOTS = 5
_AHEAD = 64


def buckets_for(keys: int) -> int:
    """Two thirds of the slots are used, which makes 19.2 bytes for each key."""
    return keys * 3 // (2 * _SLOTS) + 1


@inline
def _home(key: int, buckets: int, size: int) -> Any:
    """A key's first probe. A probe is the address of a bucket, plus the number of the key's bit."""
    mixed, half = mix64(key), np.uint64(32)
    number = np.int64((np.uint64(mixed) >> half) * np.uint64(size) >> half)
    return buckets + number * BUCKET_BYTES + (mixed & 31)


@inline
def _following(probe: int, buckets: int, size: int) -> Any:
    probe += BUCKET_BYTES
    return probe if probe < buckets + size * BUCKET_BYTES else probe - size * BUCKET_BYTES


@inline
def _words(probe: int) -> Any:
    return pointer((probe & -BUCKET_BYTES) + 8 * _SLOTS, np.uint32)


@intrinsic
def _slot(typing: Any, probe: Any, value: Any) -> Any:
    """The first slot of a bucket that has a value, or else `_SLOTS`. It takes no branch."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word, lanes = ir.IntType(64), BUCKET_BYTES // 8
        address = builder.and_(args[0], word(-BUCKET_BYTES))
        line = builder.inttoptr(address, ir.VectorType(word, lanes).as_pointer())
        slots = builder.load(line, align=BUCKET_BYTES)
        equal = builder.icmp_signed("==", slots, splat(builder, args[1], lanes))
        bits = builder.zext(builder.bitcast(equal, ir.IntType(lanes)), word)
        return builder.cttz(builder.or_(bits, word(1 << _SLOTS)), ir.IntType(1)(1))

    return types.int64(types.int64, types.int64), emit


@kernel
def enter(index_address: int, keys_address: int, count: int) -> None:
    """Fill an index of zeros with `count` int64 keys, none of them negative."""
    index, keys = record_at(index_address, KEYS), pointer(keys_address, np.int64)
    buckets, size = index.buckets, index.size
    for i in range(count):
        prefetch(_home(keys[min(i + _AHEAD, count - 1)], buckets, size))
        probe = _home(keys[i], buckets, size)
        slot = _slot(probe, 0)
        while slot == _SLOTS:
            _words(probe)[_SLOTS] |= 1 << (probe & 31)
            probe = _following(probe, buckets, size)
            slot = _slot(probe, 0)
        pointer(probe & -BUCKET_BYTES, np.int64)[slot], _words(probe)[slot] = ~keys[i], i


@inline
def _look(probe: int, key: int) -> Any:
    """A key's position or -1, and 1 if it may be in the next bucket or else 0."""
    slot = _slot(probe, ~key)
    word, absent = np.int64(_words(probe)[slot]), (_SLOTS - 1 - slot) >> 63
    return word | absent, (word & absent) >> (probe & 31) & 1


@helper
def search(index_address: int, wanted: Any, count: int, positions: Any) -> None:
    """Set the position of each `wanted` key, or -1. Both are pointers to `count` int64.

    All keys take their first probe, then those that need it their second, and so on. So each loop
    has one cache miss for a key, which it can prefetch, and no branch that depends on it.
    """
    index = record_at(index_address, KEYS)
    buckets, size = index.buckets, index.size
    scratch = np.empty(2 * count + _AHEAD, np.int64)
    which = pointer(scratch.ctypes.data, np.int64)
    probes = pointer(scratch.ctypes.data + 8 * count, np.int64)
    scratch[2 * count :] = buckets
    for i in range(count):
        probes[i] = _home(wanted[i], buckets, size)
    for i in range(min(count, _AHEAD)):
        prefetch(probes[i])
    more = 0
    for i in range(count):
        prefetch(probes[i + _AHEAD])
        positions[i], goes_on = _look(probes[i], wanted[i])
        which[more] = i
        more += goes_on
    while more:  # it ends at a bucket that is not full, if not before
        count, more = more, 0
        for i in range(count):
            probes[which[i]] = _following(probes[which[i]], buckets, size)
            prefetch(probes[which[i]])
        for i in range(count):
            place = which[i]
            positions[place], goes_on = _look(probes[place], wanted[place])
            which[more] = place
            more += goes_on
    keep_alive(scratch)
