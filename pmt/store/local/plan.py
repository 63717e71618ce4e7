"""What stays the same from one lookup of some tables to the next."""

import functools
import itertools
from array import array

from pmt.store.local.columns import Layout
from pmt_kernels.pool import pack_feature
from pmt_kernels.records import Packed
from pmt_kernels.rows import Format


class Plan:
    """The kernel records of a lookup, which has one layout for each feature.

    A layout without a record stands for a feature that is left out.
    """

    def __init__(self, layouts: tuple[Layout, ...]) -> None:
        *columns, self.width = itertools.accumulate((dim for *_, dim in layouts), initial=0)
        self.columns = array("q", columns)  # where each feature starts in the output
        features: dict[Format | None, list[bytes]] = {}
        for number, (record, format, _) in enumerate(layouts):
            if record:
                feature = pack_feature(table=record, number=number, column=columns[number])
                features.setdefault(format, []).append(feature)
        # For each kernel launch: its format, its features and their number.
        self.launches = [(f, Packed(b"".join(own)), len(own)) for f, own in features.items()]


@functools.cache
def gap(dim: int) -> Layout:
    return Layout(0, None, dim)


# A plan depends on nothing but its layouts, so it cannot go stale and keeps no table alive.
plan_for = functools.lru_cache(maxsize=4096)(Plan)
