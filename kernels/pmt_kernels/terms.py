"""What each id of a batch adds to its row's gradient: gathering those terms, and summing them."""

from typing import Any

import numpy as np

from pmt_kernels.compiler import helper, inline
from pmt_kernels.constants import GOLDEN_64
from pmt_kernels.grouping import PADDING
from pmt_kernels.pool import weight_of
from pmt_kernels.records import MEAN, packer, pointer, record, record_at
from pmt_kernels.rows import item_bytes, lanes, prefetch_tile, row_at, widened, zeros
from pmt_kernels.rules import AHEAD, at
from pmt_kernels.tiles import where

# The gradient of a lookup's output: [batch, width], with rows `stride` bytes apart. `columns`
# points to the column at which each feature starts. Every value is to be divided by `divisor`.
# The other fields are those of its pool.LOOKUP.
BACKWARD = record("ids offsets weights batch mode columns gradient stride winners width divisor")
pack_backward = packer(BACKWARD)

# What one feature of a lookup adds to its table's gradient. `backward` points to a BACKWARD record.
PART = record("backward feature")
pack_part = packer(PART)

# An id adds `scale` times a packed row; with `winners`, only in the columns that hold `position`.
TERM = record("packed winners position", "scale")

_TERM_BYTES = TERM.itemsize
_BAGS_AHEAD = 8
_TERMS_AHEAD = 6  # packed rows, which come from a cache
_SPREAD = np.uint64(GOLDEN_64)


@inline
def _belongs(id: int, share: int, shares: int) -> Any:
    """Sixteen neighbours go to the same share, as their state may be in one cache line."""
    spread = np.uint64(id >> 4) * _SPREAD >> np.uint64(32)
    return np.uint64(spread * np.uint64(shares) >> np.uint64(32) == np.uint64(share))


@inline
def _offsets(part: Any) -> Any:
    """A part's batch + 1 offsets."""
    lookup = record_at(part.backward, BACKWARD)
    return pointer(lookup.offsets + 8 * lookup.batch * part.feature, np.int64)


@inline
def _column(part: Any) -> Any:
    return pointer(record_at(part.backward, BACKWARD).columns, np.int64)[part.feature]


@inline
def count_ids(parts: Any) -> Any:
    count = 0
    for p in range(len(parts)):
        offsets = _offsets(parts[p])
        count += offsets[record_at(parts[p].backward, BACKWARD).batch] - offsets[0]
    return count


@helper
def gather(format: Any, width: int, parts: Any, share: int, shares: int) -> Any:
    """Collect one of `shares` disjoint sets of the ids in `parts` [PART], which is not empty.

    Returns the ids [n], a tag for each [n], the terms, the address of the gradient rows that they
    need, widened and packed together so that they stay in cache, and the memory behind it. If any
    id has a weight or a position of its own, a tag is the number of a term. Otherwise there are no
    terms, and a tag is the number of a packed row.
    """
    wide = widened(format)
    stride = width * item_bytes(wide)
    id_count, bag_count, detailed = count_ids(parts), 0, False
    for p in range(len(parts)):
        lookup = record_at(parts[p].backward, BACKWARD)
        bag_count += lookup.batch
        detailed |= lookup.weights != 0 or lookup.winners != 0
    ids, tags = np.empty(id_count, np.int64), np.empty(id_count + PADDING, np.uint32)
    terms = np.empty(id_count if detailed else 0, TERM)
    # The gradient of a lookup in one table is often packed as it is.
    lookup = record_at(parts[0].backward, BACKWARD)
    ready = len(parts) == 1 and lookup.stride == stride and lookup.mode != MEAN
    ready &= item_bytes(format) == item_bytes(wide) and _column(parts[0]) == 0
    ready &= lookup.divisor == 1
    memory = np.empty(0 if ready else min(id_count, bag_count) * stride + 64, np.uint8)
    packed = lookup.gradient if ready else np.int64(memory.ctypes.data) + 63 & -64

    n, row = np.uint64(0), 0
    for p in range(len(parts)):
        lookup = record_at(parts[p].backward, BACKWARD)
        offsets, first = _offsets(parts[p]), _column(parts[p])
        gradients = lookup.gradient + first * item_bytes(format)
        source, weights, spacing = pointer(lookup.ids, np.int64), lookup.weights, lookup.stride
        for bag in range(lookup.batch):
            start, stop, before = offsets[bag], offsets[bag + 1], n
            address = packed + row * stride
            if detailed:
                winners = (bag * lookup.width + first) * item_bytes(wide)
                for i in range(start, stop):
                    ids[n], tags[n], term = source[i], n, terms[n]
                    term.packed, term.position = address, i - start
                    term.winners = lookup.winners + winners if lookup.winners else 0
                    term.scale = weight_of(format, weights, i) if weights else 1.0
                    n += _belongs(source[i], share, shares)
            else:
                for i in range(start, stop):
                    ids[n], tags[n] = source[i], row
                    n += _belongs(source[i], share, shares) if shares > 1 else np.uint64(1)
            if ready:
                row += 1
            elif n > before:
                scale = 1 / (lookup.divisor * (stop - start if lookup.mode == MEAN else 1))
                gradient = gradients + bag * spacing
                for column in range(0, width, lanes(format)):
                    prefetch_tile(row_at(format, gradient + _BAGS_AHEAD * spacing, width), column)
                    tile = row_at(format, gradient, width)[column]
                    row_at(wide, address, width)[column] = tile * scale
                row += 1
    return ids[:n], tags[:n], terms, packed, memory


@helper
def sum_packed(
    format: Any,
    width: int,
    count: int,
    sums: Any,
    starts: Any,
    tags: Any,
    packed: int,
    rows: Any,
    slots: Any,
) -> None:
    """Sum the packed rows of `count` ids into the column `sums`, while later ids' `rows` arrive."""
    wide, stride = widened(format), sums[1]
    for k in range(count):
        start = np.int64(starts[k])
        stop = np.int64(starts[k + 1])
        later = at(rows, slots[k + AHEAD])
        for column in range(0, width, lanes(format)):
            prefetch_tile(row_at(format, later, width), column)
            total = zeros(format)
            for i in range(start, stop):
                prefetch_tile(row_at(wide, packed + tags[i + _TERMS_AHEAD] * stride, width), column)
                total += row_at(wide, packed + tags[i] * stride, width)[column]
            row_at(wide, at(sums, k), width)[column] = total


@helper
def sum_terms(
    format: Any,
    width: int,
    count: int,
    sums: Any,
    starts: Any,
    tags: Any,
    terms: int,
    rows: Any,
    slots: Any,
) -> None:
    """The same, where tags are the numbers of TERM records."""
    wide = widened(format)
    for k in range(count):
        for column in range(0, width, lanes(format)):
            prefetch_tile(row_at(format, at(rows, slots[k + AHEAD]), width), column)
            total = zeros(format)
            for i in range(starts[k], starts[k + 1]):
                term = record_at(terms + tags[i] * _TERM_BYTES, TERM)
                tile = row_at(wide, term.packed, width)[column] * term.scale
                if term.winners:
                    won = row_at(wide, term.winners, width)[column] == term.position
                    tile = where(won, tile, 0.0)
                total += tile
            row_at(wide, at(sums, k), width)[column] = total
