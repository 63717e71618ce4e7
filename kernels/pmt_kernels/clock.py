"""Choosing the rows that leave a cache.

`uses` has a uint32 for each slot: the tick at which it was last stamped, above three bits that
count the lookups of its row. A row with `PROTECTED` or more is never chosen while others can be.
"""

from typing import Any

from pmt_kernels.compiler import kernel

TICKS, PROTECTED, COUNT_MASK = 1 << 29, 2, 7


@kernel
def stamp(uses: Any, slots: Any, tick: int, gain: int) -> Any:
    """Stamp `slots` [n], except for -1, and add a `gain` of 0 or 1 to each one's count, once.

    Returns how many were stamped, and how many of those have become protected.
    """
    stamped = promoted = 0
    for slot in slots:
        if slot >= 0 and uses[slot] >> 3 != tick:
            count = uses[slot] & COUNT_MASK
            uses[slot] = tick << 3 | min(count + gain, COUNT_MASK)
            stamped += 1
            promoted += count < PROTECTED <= count + gain
    return stamped, promoted


@kernel
def sweep(uses: Any, slots: Any, tick: int, excess: int, below: int, chosen: Any) -> Any:
    """Walk over `slots` [n] until `chosen` [m] has the positions of m whose count is `below` that.

    It skips -1 and the slots stamped with `tick`, and stamps those that it chooses. Protected rows
    lose a count as it passes, until `excess` of them have lost their protection.
    Returns the numbers of slots passed, chosen and no longer protected.
    """
    passed = taken = demoted = 0
    while passed < len(slots) and taken < len(chosen):
        slot = slots[passed]
        if slot >= 0 and uses[slot] >> 3 != tick:
            count = uses[slot] & COUNT_MASK
            if count < below:
                uses[slot], chosen[taken] = tick << 3 | count, passed
                taken += 1
            elif demoted < excess:
                uses[slot] -= 1
                demoted += count == PROTECTED
        passed += 1
    return passed, taken, demoted
