"""Counting the steps in which an id has come, until it is given a row.

The counters are an index without slots. Where an entry would have its slot, it has the last step
whose gradient held the id, above `COUNT_BITS` bits for the number of such steps.
"""

from typing import Any

import numpy as np

from pmt_kernels.compiler import as_helper, helper
from pmt_kernels.constants import COUNT_BITS
from pmt_kernels.index import INDEX, find, probe, vacate
from pmt_kernels.journal import note
from pmt_kernels.random import mix64
from pmt_kernels.records import advance, occupy, pointer, record_at
from pmt_kernels.rows import prefetch

_AHEAD = 16
_WAITS = -2
_LOCK = INDEX.fields["lock"][1]  # type: ignore[index]

_note = as_helper(note)


@helper
def admit(
    index: int, counters: int, needed: int, step: int, ids: Any, tags: Any, starts: Any
) -> Any:
    """Count the `ids` that `index` lacks, and drop those that have not come `needed` times yet.

    The last three arguments are what `group` gave. The ids that remain move to their front, and
    the result is their number. The counters have room.
    """
    slots = np.empty(len(ids), np.int64)
    new, count = np.empty(find(index, ids, slots) + 1, np.int64), 0
    for i in range(len(ids)):
        new[count] = i
        count += slots[i] < 0
    if not count:
        return len(ids)
    while not occupy(counters + _LOCK, 1):  # a removal moves entries of other threads' ids
        pass
    _count(counters, needed, step, ids, new[:count], slots)
    advance(counters + _LOCK, -1)

    kept, end = 0, np.uint32(0)
    for i in range(len(ids)):
        start, stop = starts[i], starts[i + 1]
        if slots[i] != _WAITS:
            ids[kept], starts[kept] = ids[i], end
            for tag in range(start, stop):
                tags[end] = tags[tag]
                end = np.uint32(end + 1)
            kept += 1
    starts[kept] = end
    return kept


@helper
def _count(counters: int, needed: int, step: int, ids: Any, new: Any, slots: Any) -> None:
    """`new` has the positions in `ids` to count. The slots of those that must wait are marked."""
    record = record_at(counters, INDEX)
    address, mask = record.entries, record.mask
    entries, own = pointer(address, np.int64), np.empty(len(new), np.int64)
    for k in range(len(new)):
        prefetch(address + 16 * (mix64(ids[new[min(k + _AHEAD, len(new) - 1)]]) & mask))
        own[k] = id = ids[new[k]]
        at = probe(entries, mask, id)
        known = entries[2 * at] != 0
        seen = (entries[2 * at + 1] & ((1 << COUNT_BITS) - 1)) + 1 if known else 1
        if seen < needed:
            entries[2 * at], entries[2 * at + 1] = id + 1, step << COUNT_BITS | seen
            record.count += not known
            slots[new[k]] = _WAITS
        elif known:
            vacate(entries, mask, at)
            record.count -= 1
        new[k] = -1  # from here on, the slot that a counter does not have
    if record.journal:
        _note(record.journal, own, new)
