"""The store that `Host`, `Disk` and `Uvm` have in common."""

from __future__ import annotations

import os
import socket
from abc import abstractmethod
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from pmt.store.base import Bags, Pullback, Rule, Spec, Stats, Store, Table, Update
from pmt.store.blocks import as_tensor, split
from pmt.store.local import compiled, reference
from pmt.store.local.memory import Memory, Ram
from pmt.store.local.part import Part
from pmt.store.local.table import LOCK, DenseTable, LazyTable, LocalTable, row_format

T = TypeVar("T")

_ADD = Rule("sgd", lr=-1.0)


class LocalStore(Store):
    lazy = False

    @abstractmethod
    def _allocate(self, size: int) -> Memory:
        """Provide memory for weights and optimizer state."""

    def _allocate_dense(self, spec: Spec) -> Memory:
        return self._allocate(spec.rows * spec.dim * spec.dtype.itemsize)

    def _allocate_gradient(self, size: int) -> Memory:
        return Ram(size)

    def _engine(self, table: Table) -> ModuleType:
        """The module whose `pool` and `update` serve a table."""
        return compiled if row_format(table.spec.dtype, table.spec.dim) else reference

    def create(self, spec: Spec, *, lazy: bool | None = None, beside: Table | None = None) -> Table:
        if self.lazy if lazy is None else lazy:
            return LazyTable(self, spec, self._allocate)
        return DenseTable(self, spec, self._allocate_dense(spec))

    def pool(self, tables: Sequence[Table], bags: Bags) -> tuple[Tensor, Pullback]:
        local = cast(Sequence[LocalTable], tables)
        with LOCK:
            for feature, table in enumerate(local):
                if isinstance(table, LazyTable):
                    table.settle()
                if table.memory is not None and table.memory.on_disk:
                    batch = (len(bags.offsets) - 1) // len(local)
                    start, stop = bags.offsets[[feature * batch, (feature + 1) * batch]].tolist()
                    table.read_ahead(bags.ids[start:stop])
            narrowest = min(local, key=lambda table: table.spec.dim)
            out, winners = self._engine(narrowest).pool(local, bags)

        def pullback(gradient: Tensor, wanted: Sequence[Table]) -> list[Table]:
            # Each feature gets a contiguous copy, which then stays in cache during its update.
            dims = [table.spec.dim for table in tables]
            columns = torch.split_with_sizes_copy(gradient.to(self.device), dims, 1)
            parts: dict[Table, tuple[Part, ...]] = dict.fromkeys(wanted, ())
            for feature, table in enumerate(tables):
                if table in parts:
                    parts[table] += (Part(bags, feature, columns[feature], winners[feature]),)
            return [LazyTable(self, t.spec, self._allocate_gradient, parts[t]) for t in wanted]

        return out, pullback

    def update(self, rule: Rule, updates: Sequence[Update]) -> None:
        with LOCK:
            fused, summed = [], []
            for update in updates:
                if isinstance(update.table, LazyTable):
                    update.table.settle()
                gradient = update.gradient
                if isinstance(gradient, LazyTable) and gradient.sparse and not gradient.count:
                    fused.append((update, gradient.pending))
                else:
                    ids = gradient.written() if gradient.sparse else range(gradient.spec.rows)
                    for table in cast(Sequence[LocalTable], (update.table, *update.state)):
                        table.reserve(
                            len(ids)
                        )  # so that a full disk stops the step before it starts
                    summed.append((update, ids))
            self._apply(rule, fused)
            for update, ids in summed:
                for block in split(ids, update.table.spec.dim):
                    part = Part.of_rows(as_tensor(block), update.gradient.read(block))
                    self._apply(rule, [(update, [part])])

    def add_parts(self, table: LazyTable, parts: Sequence[Part]) -> None:
        self._apply(_ADD, [(Update(table, table), parts)])

    def _apply(self, rule: Rule, work: Sequence[tuple[Update, Sequence[Part]]]) -> None:
        by_engine: dict[ModuleType, list[Any]] = {}
        for update, parts in work:
            for table in cast(Sequence[LocalTable], (update.table, *update.state)):
                if table.lazy:
                    table.reserve(sum(part.size for part in parts))
                if table.memory is not None and table.memory.on_disk:
                    for part in parts:
                        table.read_ahead(part.ids)
            if parts:
                by_engine.setdefault(self._engine(update.table), []).append((update, parts))
        for engine, share in by_engine.items():
            engine.update(rule, share)

    def visit(
        self, task: Callable[..., T], tables: Sequence[Table], *, writes: Sequence[Table] = ()
    ) -> list[T]:
        return [task(*tables)]

    def stats(self, table: Table, gradient: Table | None) -> list[Stats]:
        assert isinstance(table, LocalTable)
        with LOCK:
            held = _held(table), table.nbytes(), 0 if gradient is None else _held(gradient)
        return [Stats(*held, socket.gethostname(), os.getpid())]


def _held(table: Table) -> int:
    if not isinstance(table, LazyTable):
        return table.spec.rows
    return len(table.peek()) if table.pending else table.count
