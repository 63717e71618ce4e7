"""The log of the ids whose rows a table has written or removed."""

from typing import Any

import numpy as np

from pmt_kernels.compiler import kernel
from pmt_kernels.records import advance, pointer, record, record_at

# `log` has room for `capacity` ids. `length` goes on counting past that, which shows that some
# were lost. `stamps` has an int32 for each slot: the `epoch` in which its id was last logged.
JOURNAL = record("length log capacity stamps epoch")


@kernel
def note(journal_address: int, ids: Any, slots: Any) -> None:
    """Log `ids` [n], each once in an epoch unless its entry in `slots` is -1.

    Threads may do this at the same time, as long as no two of them handle the same slot.
    """
    journal = record_at(journal_address, JOURNAL)
    if journal.length > journal.capacity:
        return
    stamps, epoch = pointer(journal.stamps, np.int32), journal.epoch
    fresh, count = np.empty(len(ids), np.int64), 0
    for i in range(len(ids)):
        fresh[count] = ids[i]
        if slots[i] < 0:
            count += 1
        else:
            count += stamps[slots[i]] != epoch
            stamps[slots[i]] = epoch
    first = advance(journal_address, count)
    if first + count <= journal.capacity:
        for i in range(count):
            pointer(journal.log, np.int64)[first + i] = fresh[i]
