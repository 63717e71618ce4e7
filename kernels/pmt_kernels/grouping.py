"""Bringing the occurrences of each id together, in the order in which they came."""

from typing import Any

import numpy as np

from pmt_kernels.compiler import helper
from pmt_kernels.random import mix64
from pmt_kernels.rows import prefetch

MIN_SORTED = 2048  # ids; fewer would not pay for a sort's histograms
_MAX_DIGIT = 11  # bits
PADDING = 16  # entries past the end of the tags, which prefetching may read


@helper
def group(ids: Any, tags: Any) -> Any:
    """Group `tags` [n] by `ids` [n], keeping their order within an id. Both are overwritten.

    Returns the distinct ids [d], the grouped tags, and where each id's tags start [d + 1].
    """
    any_id, any_tag = 0, np.uint32(0)
    for i in range(len(ids)):
        any_id |= ids[i]
        any_tag |= tags[i]
    id_bits, tag_bits = _bits(any_id), _bits(np.int64(any_tag))
    # Sorted ids meet a table's pages in order, but a sort is quick only if its keys are small.
    if len(ids) >= MIN_SORTED and id_bits + tag_bits <= 32:
        return _by_sorting(ids, tags, id_bits, tag_bits)
    return _by_hashing(ids, tags)


@helper
def _bits(value: int) -> Any:
    bits = 1
    while value >> bits:
        bits += 1
    return bits


@helper
def _by_sorting(ids: Any, tags: Any, id_bits: int, tag_bits: int) -> Any:
    """A radix sort of 32-bit keys, each of which holds an id above its tag."""
    n, passes = len(ids), (id_bits + _MAX_DIGIT - 1) // _MAX_DIGIT
    digit = (id_bits + passes - 1) // passes
    mask = np.uint64((1 << digit) - 1)
    keys, spare, places = tags, np.empty(n + PADDING, np.uint32), np.empty(1 << digit, np.uint32)
    for i in range(n):
        keys[i] |= ids[i] << tag_bits
    for shift in range(tag_bits, tag_bits + id_bits, digit):
        for value in range(len(places)):
            places[value] = 0
        for i in range(n):
            places[keys[i] >> np.uint64(shift) & mask] += 1
        total = 0
        for value in range(len(places)):
            places[value], total = total, total + places[value]
        for i in range(n):
            key = keys[i]
            bucket = key >> np.uint64(shift) & mask
            place = places[bucket]
            spare[place], places[bucket] = key, place + 1
        keys, spare = spare, keys

    starts = np.empty(n + 1, np.uint32)
    count, previous = np.uint64(0), np.int64(-1)
    for i in range(n):  # without a branch, which skewed ids would keep mispredicting
        id = np.int64(keys[i]) >> tag_bits
        ids[count], starts[count], keys[i] = id, i, keys[i] & ((1 << tag_bits) - 1)
        count += np.uint64(id != previous)
        previous = id
    starts[count] = n
    return ids[:count], keys[:n], starts


@helper
def _by_hashing(ids: Any, tags: Any) -> Any:
    """Number the ids by their first occurrence, and then place each tag by its id's number."""
    n = len(ids)
    mask = np.uint64((1 << _bits(n + n // 2)) - 1)
    seen = np.empty(np.int64(mask) + PADDING, np.uint32)  # one more than an id's number, or 0
    numbers, starts = np.empty(n + PADDING, np.uint32), np.empty(n + 2, np.uint32)
    for i in range(len(seen)):
        seen[i] = 0
    for i in range(n):
        numbers[i], starts[i + 2] = np.uint64(mix64(ids[i])) & mask, 0
    count = np.uint32(0)
    for i in range(n):
        prefetch(seen.ctypes.data + np.uint64(4) * numbers[i + PADDING])
        id, at = ids[i], np.uint64(numbers[i])
        ids[count] = id  # so that a new id finds itself, and only a collision takes a branch
        while True:
            number = np.uint32(seen[at] - 1) if seen[at] else count
            if ids[number] == id:
                break
            at = (at + np.uint64(1)) & mask
        seen[at], numbers[i] = number + 1, number
        count = np.uint32(count + (number == count))
    for i in range(n):
        starts[numbers[i] + np.uint64(2)] += 1
    starts[0] = starts[1] = 0
    for i in range(count):
        starts[i + 2] += starts[i + 1]
    grouped = seen[:n]
    for i in range(n):
        at = numbers[i] + np.uint64(1)
        grouped[starts[at]] = tags[i]
        starts[at] += 1
    return ids[:count], grouped, starts
