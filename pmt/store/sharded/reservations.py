"""Reserving memory for a step with its lookups, so that the step need not wait for the shards.

A step that may add rows must fail on no shard, or before any has changed a row. Its first phase
asks them all. Once that has passed, each later lookup has the shards make room for as many rows as
it has ids, and keep its rows in their caches. The next step skips its first phase if it has the
same form, nothing else has written its tables, and every id in its gradients comes from such a
lookup.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from pmt.errors import Error
from pmt.store.base import Rule
from pmt.store.cache.index import Pin
from pmt.store.locks import locked

# Up to a quarter of a table's rows are reserved ahead, or this much if that is more. Ids may
# repeat, so beyond that it is better to ask at the step, which counts the distinct ones.
_MAX_BYTES = 64 << 20


class Reservation:
    """The room for a table's next step."""

    def __init__(self, rule: Rule, update: Any) -> None:
        self.keys = [table.handle.key for table in update.changed]
        self.form = form_of(rule, update)


NO_ROWS: Any = object()
"""In place of a reservation, for a gradient that needs none."""


def form_of(rule: Rule, update: Any) -> tuple[Any, ...]:
    tables = [(table.handle.key, table.writes) for table in update.changed]
    return rule.name, rule.moves_held, rule.admit_after, tables


def is_reserved(rule: Rule, update: Any) -> bool:
    reservation = update.table.reservation
    if reservation is None or update.gradient.covered_by not in (reservation, NO_ROWS):
        return False
    return bool(reservation.form == form_of(rule, update))


class Reserving:
    """A trainer's side of the reservations that go with one lookup."""

    def __init__(self, tables: Sequence[Any]) -> None:
        self._made = {table: table.reservation for table in tables if table.reservation}

    def request(self, lookups: Sequence[tuple[int, Any]]) -> list[tuple[int, Any]]:
        """A call for each shard that runs some of the calls of a lookup."""
        keys: dict[int, list[int]] = {}
        for shard, (_, key, *_) in lookups if self._made else ():
            keys.setdefault(shard, []).append(key)
        growing = {own.keys[0]: own.keys for own in self._made.values()}
        return [(shard, ("reserve_ahead", own, growing)) for shard, own in keys.items()]

    def check(self, replies: Sequence[bool]) -> None:
        if not all(replies):
            self._made.clear()

    def cover(self, gradients: Mapping[Any, Any]) -> None:
        """The room is enough for one backward pass."""
        for table, gradient in gradients.items():
            gradient.covered_by = self._made.pop(table, None)


class Expected:
    """A shard's side: how many ids each table's lookups have had since its last step."""

    def __init__(self) -> None:
        self._ids = Counter[int]()
        self._pins: dict[int, list[Pin]] = {}

    def reserve(self, key: int, tables: Sequence[Any], ids: Tensor, start: int, stop: int) -> bool:
        """Make room in a weight and its state. If it cannot, the step will ask, and say why."""
        self._ids[key] += stop - start
        total, (_, dim, dtype, _, _) = self._ids[key], tables[0].spec
        for index, table in {each.column.index: each for each in tables if each.grows}.items():
            if index.is_partial or not index.fits(total):
                if total > max(index.used // 4, _MAX_BYTES // (dim * dtype.itemsize)):
                    return False
                try:
                    locked([table], table.reserve, total)
                    if index.is_partial:
                        pin = locked([table], index.pin, ids[start:stop].clone())
                        self._pins.setdefault(key, []).append(pin)
                except (Error, OSError, MemoryError):
                    return False
        return True

    def forget(self, key: int) -> None:
        self._ids.pop(key, None)
        self._pins.pop(key, None)
