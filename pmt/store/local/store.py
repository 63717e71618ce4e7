"""The store that `Host`, `Disk` and `Uvm` have in common."""

from __future__ import annotations

import os
import socket
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeVar

from torch import Tensor

from pmt.store.base import ADD, Bags, Pullback, Rule, Spec, Stats, Store, Table, Update
from pmt.store.blocks import as_tensor, split
from pmt.store.local import compiled, reference
from pmt.store.local.memory import Memory, Ram
from pmt.store.local.part import Part
from pmt.store.local.table import LOCK, DenseTable, LazyTable, LocalTable
from pmt.store.snapshot import snapshot

T = TypeVar("T")


class LocalStore(Store):
    lazy = False
    on_disk = False

    @abstractmethod
    def _allocate(self, size: int) -> Memory:
        """Provide memory for weights and optimizer state."""

    def _allocate_dense(self, spec: Spec) -> Memory:
        return self._allocate(spec.rows * spec.dim * spec.dtype.itemsize)

    def _allocate_gradient(self, size: int) -> Memory:
        return Ram(size)

    def _engine(self, table: LocalTable) -> ModuleType:
        """The module whose `pool` and `update` serve a table."""
        return compiled if table.format else reference

    def create(self, spec: Spec, *, lazy: bool | None = None, beside: Table | None = None) -> Table:
        if self.lazy if lazy is None else lazy:
            return LazyTable(self, spec, self._allocate)
        return DenseTable(self, spec, self._allocate_dense(spec))

    def pool(self, tables: Sequence[Any], bags: Bags) -> tuple[Tensor, Pullback]:
        batch = (bags.offsets.shape[0] - 1) // len(tables)
        starts = bags.offsets.numpy()[::batch].tolist() if batch else [0] * (len(tables) + 1)
        with LOCK:
            for feature, table in enumerate(tables):
                table.settle()
                if self.on_disk:
                    table.read_ahead(bags.ids[starts[feature] : starts[feature + 1]])
            out, winners = self._engine(tables[0]).pool(tables, bags)

        def pullback(gradient: Tensor, wanted: Sequence[Table]) -> list[Table]:
            gradient, column = snapshot(gradient.to(self.device)), 0
            results = {t: LazyTable(self, t.spec, self._allocate_gradient) for t in wanted}
            for feature, table in enumerate(tables):
                if table in results:
                    size = starts[feature + 1] - starts[feature]
                    part = Part(bags, batch, feature, size, gradient, column, winners[feature])
                    results[table].pending += (part,)
                column += table.spec.dim
            return list(results.values())

        return out, pullback

    def update(self, rule: Rule, updates: Sequence[Any]) -> None:
        with LOCK:
            fused, summed = [], []
            for update in updates:
                update.table.settle()
                gradient = update.gradient
                if gradient.sparse and not gradient.count:
                    fused.append((update, gradient.pending))
                else:
                    ids = gradient.written() if gradient.sparse else range(gradient.spec.rows)
                    for table in (update.table, *update.state):
                        table.reserve(len(ids))  # a full disk must stop the step before it starts
                    summed.append((update, ids))
            self._apply(rule, fused)
            for update, ids in summed:
                for block in split(ids, update.table.spec.dim):
                    part = Part.of_rows(as_tensor(block), update.gradient.read(block))
                    self._apply(rule, [(update, [part])])

    def add_parts(self, table: LocalTable, parts: Sequence[Part]) -> None:
        self._apply(ADD, [(Update(table, table), parts)])

    def _apply(self, rule: Rule, work: Sequence[tuple[Any, Sequence[Part]]]) -> None:
        by_engine: dict[ModuleType, list[Any]] = defaultdict(list)
        for job in work:
            update, parts = job
            for table in (update.table, *update.state):
                if table.lazy:
                    table.reserve(sum([part.size for part in parts]))
                for part in parts if self.on_disk else ():
                    table.read_ahead(part.ids)
            if parts:
                by_engine[self._engine(update.table)].append(job)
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
