"""Rows on a local disk, behind a cache of rows or in mapped files."""

import contextlib
import functools
import itertools
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from pmt import atomic
from pmt.errors import Error
from pmt.store.bags import Bags
from pmt.store.base import Rule, Spec, Table
from pmt.store.blocks import as_tensor
from pmt.store.cache.budget import Budget
from pmt.store.cache.column import CachedColumn
from pmt.store.cache.dense import CachedDenseTable
from pmt.store.cache.index import CachedIndex, Pin
from pmt.store.cache.threads import Ahead
from pmt.store.init import Init
from pmt.store.local.backward import ids_of
from pmt.store.local.capacity import moving_rows
from pmt.store.local.mapping import Mapped, check_space
from pmt.store.local.memory import Memory
from pmt.store.local.plan import Plan
from pmt.store.local.store import LocalStore
from pmt.store.locks import locked
from pmt.store.log.directory import Direct, Hashed
from pmt.store.log.file import File
from pmt.store.log.log import Log

# Steps over whole tables go block by block once they move more than this, and than half the cache.
_MAX_PINNED = 16 << 20

_MAX_PREFETCHES = 256  # that wait for their turn
_HEAD_START = 0.01  # seconds for the present batch's lookup, before a prefetch makes room

_DEFAULT_BUDGET = Budget(None)


class Disk(LocalStore):
    """Keeps rows and optimizer state in working files under `path`, and those in use in RAM.

    The files have no names, so they cannot clash with others, and the system removes them when the
    program ends, however it ends. Use `pmt.save` to keep a model.

    Args:
        path: A local folder, which is made if it is missing.
        lazy: Whether a row takes space only once it is written, as for `pmt.Host`.
        cache: The bytes of RAM for all its tables' rows and state, on each shard. Without it, lazy
            tables share up to a quarter of the machine's or container's memory. A dense table is
            then a mapped file, which takes every torch operation but is slow beyond memory.

    Raises:
        ValueError: If `cache` is not a positive number.
        pmt.Error: If `path` is a URL. Its tables raise it if the disk is full or fails.

    Example:
        >>> items = pmt.Embedding(1000, 8, storage=pmt.Disk("rows", cache=2**30))
    """

    on_disk = prefetches = True

    def __init__(
        self, path: str | os.PathLike[str], lazy: bool = False, cache: float | None = None
    ) -> None:
        if re.match(r"[a-zA-Z][\w+.-]+:/", os.fspath(path)):
            raise Error("pmt.Disk takes a local folder, not a URL; pmt.save can write to one")
        is_number = isinstance(cache, numbers.Real) and not isinstance(cache, bool)
        if cache is not None and not (is_number and 1 <= cache < math.inf):
            raise ValueError(f"cache must be a positive number of bytes, not {cache!r}")
        self.path, self.lazy = Path(path).absolute(), lazy
        self.cache = None if cache is None else int(cache)
        self.budget = _DEFAULT_BUDGET if cache is None else Budget(self.cache)
        self._prefetches = list[Ahead]()
        self.caches_dense, self.exposes_rows = cache is not None, cache is None

    def __repr__(self) -> str:
        options = ", lazy=True" * self.lazy + f", cache={self.cache}" * self.caches_dense
        return f"Disk({str(self.path)!r}{options})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self.path), self.lazy, self.cache)

    def _allocate(self, size: int) -> Memory:
        return Mapped(self.path, size)

    def _new_column(self, spec: Spec, init: Init, dense: bool = False) -> CachedColumn:
        log = Log(File.of(self.path), Direct(spec.rows) if dense else Hashed())
        return CachedColumn(spec, init, CachedIndex(spec.rows, self.budget, log))

    def create(
        self, spec: Spec, *, lazy: bool | None = None, colocate_with: Table | None = None
    ) -> Table:
        if not self.caches_dense or (self.lazy if lazy is None else lazy):
            return super().create(spec, lazy=lazy, colocate_with=colocate_with)
        check_space(File.of(self.path).folder, spec.nbytes)
        label = colocate_with.label if colocate_with else None
        return CachedDenseTable(self, spec, functools.partial(self._new_column, dense=True), label)

    def prefetch(self, tables: Sequence[Any], ids: Sequence[Tensor]) -> None:
        self._prefetches = [each for each in self._prefetches if not each.wait(0)]
        if len(self._prefetches) < _MAX_PREFETCHES and any(map(_may_be_cold, tables)):
            task = functools.partial(_prefetch, tables, [own.clone() for own in ids])
            self._prefetches.append(Ahead(task, locks=True))

    def _pool(self, features: Sequence[Any], bags: Bags, out: Tensor) -> tuple[Plan, Tensor | None]:
        ends = itertools.pairwise(bags.starts(len(features)))
        each = zip(features, ends, strict=True)
        wanted = _by_home(
            (table, bags.ids[a:b]) for table, (a, b) in each if type(table) is not int
        )
        if any(_cache_of(table) for table, _ in wanted):  # or else the budget is not locked
            self.budget.rebalance()
        for table, ids in wanted:
            if index := _cache_of(table):
                with _naming("look up rows in", table):
                    index.load_for_lookup(ids)
            else:
                table.column.read_ahead(ids)
        result = super()._pool(features, bags, out)
        for table, _ in wanted:
            table.column.after_read()
        return result

    def prepare(self, rule: Rule, updates: Sequence[Any]) -> Callable[[], None]:
        launch = super().prepare(rule, updates)
        changed = [table for update in updates for table in update.changed]
        tables, pins = [*changed, *(update.gradient for update in updates)], list[Pin]()
        is_pinned = locked(tables, self._pin, rule, updates, pins)

        def commit() -> None:
            pins.clear()
            launch() if is_pinned else atomic.commit("a step over a whole table", changed, launch)

        return functools.partial(locked, tables, commit)

    def _pin(self, rule: Rule, updates: Sequence[Any], pins: list[Pin]) -> bool:
        """Load all that the updates need, so that they cannot fail. Says whether that fitted."""
        taken, fitted = 0, True
        for update in updates:
            if not (indexes := dict.fromkeys(filter(None, map(_cache_of, update.changed)))):
                continue
            parts = None if rule.moves_held else getattr(update.gradient, "parts", None)
            if parts is None:
                ids = moving_rows(rule, update)
                size = len(ids) * sum([index.slot_bytes for index in indexes])
                if taken + size > max(_MAX_PINNED, self.budget.limit() // 2):
                    fitted = False
                    continue
                taken += size
            else:
                ids = ids_of(parts) if parts else range(0)
            with _naming("update", update.table):
                pins += [index.pin(as_tensor(ids)) for index in indexes]
        return fitted

    def _launch(self, backend: ModuleType, rule: Rule, work: Sequence[Any]) -> None:
        for update, parts in work:
            ids = ids_of(parts)
            for table in {_cache_of(each) or each: each for each in update.changed}.values():
                if index := _cache_of(table):
                    with _naming("update", table):
                        index.load_for_update(ids)
                    index.outdate(ids)
                else:
                    table.column.read_ahead(ids)
        super()._launch(backend, rule, work)


def _may_be_cold(table: Any) -> bool:
    return not table.grows or bool((index := _cache_of(table)) and index.log.count)


def _prefetch(tables: Sequence[Any], ids: Sequence[Tensor]) -> None:
    stages = []
    for table, own in locked(tables, _by_home, zip(tables, ids, strict=True)):
        if index := _cache_of(table):
            stages.append(index.prefetch(own))
        else:
            table.column.read_ahead(own)
    for patience in _HEAD_START, None, 0:
        readings = [locked(tables, next, each, None) for each in stages]
        for reading in filter(None, readings):
            if not reading.wait(patience):
                break


def _cache_of(table: Any) -> CachedIndex | None:
    index = table.column.index
    return index if type(index) is CachedIndex else None


def _by_home(features: Iterable[tuple[Any, Tensor]]) -> list[tuple[Any, Tensor]]:
    """Join the ids of each cache, since loading some of them could evict the others."""
    homes: dict[object, tuple[Any, list[Tensor]]] = {}
    for table, ids in features:
        homes.setdefault(_cache_of(table) or table, (table, []))[1].append(ids)
    return [(table, ids[0] if len(ids) == 1 else torch.cat(ids)) for table, ids in homes.values()]


@contextlib.contextmanager
def _naming(action: str, table: Table) -> Iterator[None]:
    try:
        yield
    except (Error, OSError, MemoryError) as error:
        raise Error(f"cannot {action} {table.title}: {error}") from error


os.register_at_fork(after_in_child=_DEFAULT_BUDGET.members.clear)
