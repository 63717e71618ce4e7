"""What stays the same from one lookup of some tables to the next."""

from __future__ import annotations

import functools
import itertools
from array import array

from pmt.store.local.columns import Layout
from pmt_kernels.rows import Format


class Plan:
    """The kernel records of a lookup, which has one layout for each feature.

    A layout without a record stands for a feature that is left out.
    """

    def __init__(self, layouts: tuple[Layout, ...]) -> None:
        *columns, self.width = itertools.accumulate((dim for *_, dim in layouts), initial=0)
        self.columns = array("q", columns)  # where each feature starts in the output
        self._features: dict[Format | None, array[int]] = {}
        for number, (record, format, _) in enumerate(layouts):
            if record:
                own = self._features.setdefault(format, array("q"))
                own.extend((record, number, self.columns[number]))  # a FEATURE record
        # For each kernel launch: its format, and the address and number of its features.
        self.launches = [
            (format, own.buffer_info()[0], len(own) // 3) for format, own in self._features.items()
        ]


@functools.cache
def gap(dim: int) -> Layout:
    return Layout(0, None, dim)


# A plan depends on nothing but its layouts, so it cannot go stale and keeps no table alive.
plan_for = functools.lru_cache(maxsize=4096)(Plan)
