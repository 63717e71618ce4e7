"""A log of the ids that were written to or removed from a table, for deltas.

A mark is a named position in the log, which starts at the first mark. Its size is bounded by the
table's, so an old mark is forgotten once the changes since then are as many as the table's rows.
"""

from collections.abc import Hashable

import numpy as np
from torch import Tensor

from pmt_kernels import journal
from pmt_kernels.signals import uninterrupted

_MIN_CAPACITY = 1 << 16
_MAX_MARKS = 4096


class Journal:
    """Callers hold the lock of its table."""

    def __init__(self, capacity: int, slots: int) -> None:
        """`capacity` is the number of ids that the table can take, of which `slots` have one."""
        self._record = np.zeros(1, journal.JOURNAL)
        self.address, self._length = self._record.ctypes.data, self._record["length"]
        self._log, self._stamps = np.empty(0, np.int64), np.zeros(0, np.int32)
        self._marks: dict[Hashable, int] = {}  # positions in the log, oldest first
        self.fit(capacity, slots)

    def fit(self, capacity: int, slots: int) -> None:
        """Follow the table's size. The log's pages take memory only once they are written."""
        size, log, stamps = 2 * capacity + _MIN_CAPACITY, self._log, self._stamps
        log = np.empty(size, np.int64) if size > len(log) else log
        stamps = np.zeros(slots, np.int32) if slots != len(stamps) else stamps

        def move() -> None:
            if log is not self._log:
                self._restart_if_overflowed()
                log[: self._length.item()] = self._log[: self._length.item()]
            if stamps is not self._stamps:
                stamps[: len(self._stamps)] = self._stamps[:slots]
            self._log, self._stamps, record = log, stamps, self._record
            record["log"], record["stamps"] = log.ctypes.data, stamps.ctypes.data
            record["capacity"] = len(log)

        uninterrupted(move)

    def _restart_if_overflowed(self) -> None:
        if self._length.item() > len(self._log):
            self._marks.clear()
            self._length[0] = 0

    def note(self, ids: Tensor, slots: Tensor) -> None:
        """Log ids before their rows change. A slot of -1 is one that the id does not have."""
        journal.note(self.address, ids.contiguous().numpy(), slots.contiguous().numpy())

    def vacate(self, slots: Tensor) -> None:
        """Have the next id in each of some slots logged too."""
        self._stamps[slots.numpy()] = 0

    def mark(self, name: Hashable) -> None:
        def mark() -> None:
            self._restart_if_overflowed()
            self._marks.pop(name, None)
            if 2 * self._length.item() > len(self._log) or len(self._marks) >= _MAX_MARKS:
                self._forget_old_marks()
            self._record["epoch"] += 1
            self._marks[name] = self._length.item()

        uninterrupted(mark)

    def _forget_old_marks(self) -> None:
        end, recent = self._length.item(), list(self._marks.items())[-_MAX_MARKS // 2 :]
        kept = {name: at for name, at in recent if 3 * (end - at) <= len(self._log)}
        start = min(kept.values(), default=end)
        self._log[: end - start] = self._log[start:end]
        self._marks = {name: at - start for name, at in kept.items()}
        self._length[0] = end - start

    def since(self, name: Hashable) -> np.ndarray | None:
        """A view of the ids that were logged since a mark, with repeats, unless it is forgotten."""
        if name not in self._marks or self._length.item() > len(self._log):
            return None
        return self._log[self._marks[name] : self._length.item()]
