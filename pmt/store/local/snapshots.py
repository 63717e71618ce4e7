"""A local table's rows at one instant, kept by copying on write.

Before a row changes, its old value is set aside, unless the reader has passed it. The reader takes
a block from the live table, and then puts the rows that were set aside over it. It never needs the
table's lock, so a writer that holds that lock can wait for it, as it does once the rows that are
set aside have reached their cap.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from pmt import background, progress
from pmt.atomic import holding
from pmt.errors import Error
from pmt.store.base import Ids, Rule, Snapshot, Spec
from pmt.store.blocks import as_tensor, distinct, split
from pmt.store.init import ZEROS
from pmt.store.local.backward import ids_of
from pmt.store.local.capacity import moving_rows
from pmt.store.local.columns import LazyColumn
from pmt.store.local.index import OUT_OF_SPACE, Index, Watched
from pmt.store.local.memory import Ram, free_memory
from pmt_kernels import aside as kept

T = TypeVar("T")

# The cap for all of a process's snapshots together is this share of their tables' bytes, or else
# `MIN_CAP`, but never more than a quarter of the memory that was free when they were taken.
CAP_SHARE, MIN_CAP = 0.08, 64 << 20
_ENTRY_BYTES = 48  # the most that an id takes in an index

active: list[LocalSnapshot] = []
_cap = 0
_registry = threading.Lock()


class LocalSnapshot(Snapshot):
    """Make it while nothing changes the table, and then `activate` it."""

    def __init__(
        self,
        spec: Spec,
        source: Watched,
        rows: Callable[[Ids], Tensor],
        logged: np.ndarray | None = None,
        *,
        lazy: bool = False,
    ) -> None:
        """`rows` copies live rows to a contiguous tensor, and `source` reports their changes.

        `logged` has the ids that a journal knows to have changed since the base, with repeats.
        """
        self.spec, self.journaled = spec, logged is not None
        self._source, self._logged = source, logged
        self._live: Callable[[Ids], Tensor] | None = rows  # None once it is no longer needed
        self._index = source if lazy and isinstance(source, Index) else None
        self.held = self._index.count if self._index else spec.rows
        self._stride = spec.dim * spec.dtype.itemsize
        self.nbytes = (self.held if logged is None else len(logged)) * self._stride
        self._reading = threading.RLock()
        self._lock = threading.Lock()  # for all that follows
        self._aside: LazyColumn | None = None  # old rows, as bytes
        self._added: LazyColumn | None = None  # its ids had no row at the instant
        self._granted = 0  # bytes of the cap
        self._next = 0  # the reader has passed all lower ids
        self._selection: tuple[Ids, Tensor] | None = None
        self._closed = False

    def run(self, task: Callable[[Any], T]) -> T:
        return task(self)

    def written(self) -> Ids:
        return self._selected()[0]

    def removed(self) -> Tensor:
        return self._selected()[1]

    def select(self, written: Ids, removed: Tensor) -> None:
        self._selection = written, removed

    def _selected(self) -> tuple[Ids, Tensor]:
        selection = self._selection = self._selection or self._list()
        self._check_open()  # afterwards, since closing it drops what the listing relies on
        return selection

    def _list(self) -> tuple[Ids, Tensor]:
        """In a lazy table, ids may come meanwhile, but `set_aside` has noted them before."""
        none, index = as_tensor(range(0)), self._index
        ids = None if self._logged is None else torch.from_numpy(distinct(self._logged))
        if index is None:
            return range(self.spec.rows) if ids is None else ids, none
        present = holding(index.steady, lambda: index.ids() if ids is None else ids[index.has(ids)])
        with self._lock:
            added, aside = (x.index.ids() if x else none for x in (self._added, self._aside))
        held = present.numpy()
        if (strangers := _find(held, added.numpy())).max(initial=-1) >= 0:
            held = np.delete(held, strangers[strangers >= 0])
        gone = aside.numpy()[_find(held, aside.numpy()) < 0]
        gone = gone if ids is None else gone[_find(ids.numpy(), gone) >= 0]
        if len(gone):
            held = np.insert(held, np.searchsorted(held, gone), gone)
        removed = none if ids is None else ids[torch.from_numpy(_find(held, ids.numpy()) < 0)]
        return torch.from_numpy(held), removed

    def read(self, ids: Ids) -> Tensor:
        def current() -> Tensor:
            if (live := self._live) and len(ids):
                with self._source.reading:
                    return live(ids)
            return torch.empty(len(ids), self.spec.dim, dtype=self.spec.dtype, device="cpu")

        if self.in_background:
            background.use_one_core()
        rows, own = holding(self._reading, current), _array(ids)
        with self._lock:
            self._check_open()
            if self._aside:
                kept.restore(self._aside.layout.record, own, rows.data_ptr())
        progress.advance("saved", rows.nbytes)
        return rows

    def release(self, below: int) -> None:
        passed = as_tensor(between(self.written(), range(self._next, below)))
        with self._lock:
            self._next = max(below, self._next)
            if self._next >= self.spec.rows:
                self._aside, self._added, self._granted = None, None, 0
            elif self._aside and self._aside.index.count:
                self._aside.index.free(passed[self._aside.index.has(passed)])

    def close(self) -> None:
        with self._lock:
            self._closed, self._aside, self._added, self._granted = True, None, None, 0
        self._let_go()
        self._selection = self._logged = None
        with _registry:
            if self in active:
                active.remove(self)
                self._source.snapshots = tuple(s for s in self._source.snapshots if s is not self)

    def _let_go(self) -> None:
        with self._reading:  # a read may be running, in memory that is about to move
            self._live = None

    def _check_open(self) -> None:
        if self._closed:
            raise Error("this save or export has been stopped")

    def set_aside(self, ids: Ids | None, wait: bool = True) -> bool:
        """Keep the rows of some ids, which may repeat, or of all. Says whether that was done."""
        wanted = ids
        if wanted is None:
            wanted = self._index.ids() if self._index and self._live else range(self.spec.rows)
        while True:
            began = time.monotonic()
            with self._lock:
                if (missing := self._try_to_keep(wanted)) is None:
                    break
            if not wait:
                return False
            wanted = missing
            time.sleep(0.002 + 4 * (time.monotonic() - began))
        if ids is None and not self._index:
            self._let_go()
        return True

    def _try_to_keep(self, ids: Ids) -> Ids | None:
        """Give the ids that still need room, if there is too little."""
        live, index = self._live, self._index
        if self._closed or live is None or self._next >= self.spec.rows:
            return None
        if isinstance(ids, range):
            ids = between(ids, range(self._next, self.spec.rows))
            count = self._aside.index.count if self._aside else 0
            if (len(ids) - count) * (self._stride + _ENTRY_BYTES) > _cap:
                return ids
        if self._aside is None:
            self._aside = LazyColumn(Spec(self.spec.rows, self._stride, torch.uint8), ZEROS, Ram)
        new = _array(ids)
        for known in filter(None, (self._aside, self._added)):
            new = kept.unseen(known.index.address, new, self._next)
        if not len(new):
            return None
        old = ids = torch.from_numpy(new)
        added = ids[:0]
        if index and not (held := index.has(ids)).all():
            old, added = ids[held], ids[~held]
        if not self._make_room(len(old), len(added)):
            return ids
        if self._added and len(added):
            self._added.index.add(added)
        for block in map(as_tensor, split(old, self.spec.dim)):
            rows = live(block)
            kept.keep(self._aside.layout.record, block.numpy(), rows.data_ptr())
        return None

    def _make_room(self, rows: int, added: int) -> bool:
        assert self._aside
        if self._added is None and added:
            self._added = LazyColumn(Spec(self.spec.rows, 1, torch.int8), ZEROS, Ram)
        slots = max(self._aside.index.extent, self._aside.index.count + rows)
        entries = slots + added + (self._added.index.count if self._added else 0)
        needed = slots * self._stride + entries * _ENTRY_BYTES
        if needed > self._granted:
            left = _cap - sum([each._granted for each in active.copy() if each is not self])
            if needed > left:
                return False
            self._granted = min(needed + needed // 16, left)
        try:
            self._aside.index.reserve(rows)
            if self._added:
                self._added.index.reserve(added)
        except OUT_OF_SPACE:
            return False
        return True


def activate(snapshots: Sequence[LocalSnapshot], in_background: bool) -> None:
    """Have their tables report every change, until the snapshots are closed."""
    global _cap
    with _registry:
        earlier = _cap if active else 0
        for each in snapshots:
            each.in_background = in_background
            each._source.snapshots += (each,)
            active.append(each)
        cap = max(MIN_CAP, int(CAP_SHARE * sum(each.held * each._stride for each in snapshots)))
        _cap = max(earlier, min(cap, free_memory() // 4))


@contextlib.contextmanager
def before_updates(rule: Rule, work: Sequence[tuple[Any, Any]]) -> Iterator[None]:
    """Around a launch of `Update`s, each with its gradient's parts, or None for all its rows."""
    counters = []
    for update, parts in work:
        watchers = (table.watcher for table in update.changed)
        if watched := [each for each in dict.fromkeys(watchers) if each.snapshots]:
            ids = ids_of(parts) if parts else moving_rows(rule, update)
            for each in watched:
                each.before_change(ids)
            counters += [table.watcher for table in update.usage[1:]]
    with contextlib.ExitStack() as stack:
        for index in counters:  # an id that is admitted leaves that index, which moves others
            stack.enter_context(index.steady)
        yield


def between(ids: Ids, span: range) -> Ids:
    """Those of some ascending ids that lie in a span."""
    sequence: Any = ids if isinstance(ids, range) else ids.numpy()
    return ids[bisect_left(sequence, span.start) : bisect_left(sequence, span.stop)]


def _array(ids: Ids) -> np.ndarray:
    return as_tensor(ids).contiguous().numpy()


def _find(ascending: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """The position of each id, or -1."""
    if not len(ascending):
        return np.full(len(ids), -1)
    at = np.searchsorted(ascending, ids).clip(max=len(ascending) - 1)
    return np.where(ascending[at] == ids, at, -1)


def _after_fork() -> None:
    """The child has no reader, so it must not wait for one, nor for a lock that one held."""
    global _registry
    _registry = threading.Lock()
    while active:
        (snapshot := active.pop())._source.snapshots = ()
        if isinstance(snapshot._source, Index):
            snapshot._source.steady = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)
