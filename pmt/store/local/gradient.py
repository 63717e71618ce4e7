"""A sparse gradient, which keeps one row for each bag for as long as it can."""

import collections
import threading
import weakref

from torch import Tensor

from pmt.store.base import Spec, Store, Table
from pmt.store.init import ZEROS, Init
from pmt.store.local.backward import Part, ids_of
from pmt.store.local.columns import LazyColumn, NewColumn
from pmt.store.local.table import LazyTable
from pmt.store.locks import locked, locking

Parts = tuple[Part, ...]

_MAX_PARTS = 256  # a gradient that is never cleared must not grow for ever


class _Recent(threading.local):
    """A thread's last gradients from small lookups in single tables, as separate modules make."""

    wanted = False  # until the thread reads one gradient's norm, listing them would be a waste

    def __init__(self) -> None:
        self.gradients = collections.deque[weakref.ref[Table]](maxlen=256)


recent = _Recent()


class Gradient(LazyTable):
    """Either `parts`, which a step applies in one pass, or their sum, which is a lazy table.

    Asking for its column sums it, so no reader has to know which. The sum is made on the side, and
    a failure leaves the parts as they were.

    Clipping needs the sum, but no index. So it coalesces the parts into one that has a row for each
    id, changes those `rows` in place, and leaves the step its fused pass.
    """

    parts: Parts | None  # None once they have been summed
    rows: Tensor | None = None  # of the only part, if that is coalesced and no other table has it
    _sum: LazyColumn | None = None

    def __init__(
        self, store: Store, spec: Spec, new_column: NewColumn, label: str | None, parts: Parts = ()
    ) -> None:
        self.store, self.spec, self.label = store, spec, label
        self._new_column, self.parts = new_column, parts

    @property
    def column(self) -> LazyColumn:
        if self.parts is not None:
            total = LazyTable(self.store, self.spec, self._new_column, self.label)
            if self.parts:
                total.accumulate(self)
            self.column = total.column
        assert self._sum is not None
        return self._sum

    @column.setter
    def column(self, column: LazyColumn) -> None:
        self._sum = column
        self.rows = self.parts = None

    @property
    def init(self) -> Init:  # type: ignore[override]
        return self._sum.init if self._sum and self.parts is None else ZEROS

    @property
    def sparse(self) -> bool:
        return self.parts is not None or self.init == ZEROS

    def shared(self) -> object:
        return self.store.budget or (self._sum.index if self._sum else self)

    @locking
    def count(self) -> int:
        if (parts := self.parts) is None:
            return super().count()
        return len(ids_of(parts).unique()) if parts else 0

    @locking
    def nbytes(self) -> int:
        return super().nbytes() if self.parts is None else 0

    @locking
    def fill(self, init: Init, *, keep_written: bool = False) -> None:
        if keep_written:
            self.column.set_init(init)
        elif repr(init) == repr(ZEROS):  # -0.0 is not 0.0
            self.rows, self.parts, self._sum = None, (), None
        else:
            self.column = self._new_column(self.spec, init)

    def held_rows(self, writes: bool) -> Tensor | None:
        """The rows that it holds, in no order, if they are in memory. The caller has the lock."""
        if self.rows is not None:
            return self.rows
        column = self.column
        if column.memory is None or column.index.is_partial or len(column.index.columns) > 1:
            return None
        if writes:
            column.index.before_change(None)
            column.index.forget_marks()
        return column.matrix(column.index.extent)

    def share_parts(self) -> Parts | None:
        """Its parts, for another table to keep. From now on they will not be changed in place."""
        self.rows = None
        return self.parts

    def accumulate(self, other: Table) -> None:
        assert isinstance(other, LazyTable)
        locked((self, other), self._accumulate, other)

    def _accumulate(self, other: LazyTable) -> None:
        ours = self.share_parts()
        theirs = other.share_parts() if isinstance(other, Gradient) else None
        if ours is None or theirs is None or len(ours) + len(theirs) > _MAX_PARTS:
            super().accumulate(other)
        else:
            self.parts = ours + theirs
