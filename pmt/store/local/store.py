"""The store that `Host`, `Disk`, `Gpu` and `Uvm` have in common."""

import functools
import itertools
import os
import socket
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from pmt import pauses
from pmt.store.bags import Bags
from pmt.store.base import CPU, Marks, RowOp, Rule, Snapshot, Spec, Stats, Store, Table
from pmt.store.blocks import as_tensor, split
from pmt.store.init import Init
from pmt.store.local import compiled, held_rows, reference, snapshots
from pmt.store.local.backward import Backward
from pmt.store.local.capacity import advance_clocks, moving_rows, reserve
from pmt.store.local.columns import LazyColumn, row_format
from pmt.store.local.forward import Gather, Pooled
from pmt.store.local.gradient import Gradient, Parts
from pmt.store.local.memory import SMALL, Heap, Memory, Ram
from pmt.store.local.plan import Plan, gap, plan_for
from pmt.store.local.snapshots import LocalSnapshot
from pmt.store.local.table import DenseTable, LazyTable
from pmt.store.locks import locked, watch
from pmt.store.lookup import Forward, Lookup
from pmt.store.transfer import buffer_for, moved, send
from pmt_kernels import ahead
from pmt_kernels.rows import Format


class LocalStore(Store):
    """Rows that this process can address. A subclass has to implement only `_allocate`."""

    lazy = False  # whether its weights are
    on_disk = False  # whether even a dense table's step has to be checked first
    caches_dense = False  # whether its dense tables are behind a cache too
    exposes_rows = True  # whether a dense table's rows are its tensors' storage
    journals_updates = True  # whether its backends tell a dense table's journal what they write

    @property
    def addressable(self) -> bool:  # type: ignore[override]
        return self.exposes_rows and not self.lazy

    @abstractmethod
    def _allocate(self, size: int) -> Memory:
        """Provide memory for weights and optimizer state."""

    def _allocate_dense(self, spec: Spec) -> Memory:
        return self._allocate(spec.nbytes)

    def _allocate_gradient(self, size: int) -> Memory:
        if size > SMALL and self.device == CPU:
            return Ram(size)
        return Heap(functools.partial(torch.empty, dtype=torch.uint8, device=self.device), size)

    def _new_column(self, spec: Spec, init: Init) -> LazyColumn:
        return LazyColumn(spec, init, self._allocate)

    def _new_sum(self, spec: Spec, init: Init) -> LazyColumn:
        return LazyColumn(spec, init, self._allocate_gradient)

    def backend(self, format: Format | None) -> ModuleType:
        """The module that does the lookups and updates for rows of a format."""
        return compiled if format else reference

    def create(
        self, spec: Spec, *, lazy: bool | None = None, colocate_with: Table | None = None
    ) -> Table:
        label = colocate_with.label if colocate_with else None
        if self.lazy if lazy is None else lazy:
            kind = Gradient if isinstance(colocate_with, Gradient) else LazyTable
            return kind(self, spec, self._new_column, label)
        memory = self._allocate_dense(spec)
        with torch.inference_mode(False):
            rows = memory.first(spec.nbytes).view(spec.dtype).view(spec.rows, spec.dim)
        table = DenseTable(self, spec, rows, memory, exposed=self.exposes_rows)
        table.label = label
        return table

    def borrow(self, rows: Tensor, colocate_with: Table | None = None) -> Table:
        count, dim = rows.shape
        table = DenseTable(self, Spec(count, dim, rows.dtype), rows, None)
        table.label = colocate_with.label if colocate_with else None
        return table

    def start(self, lookup: Lookup[Table]) -> Forward[Table]:
        tables = lookup.tables
        if lookup.mode == "rows" and len(tables) == 1 and Gather.serves(tables[0], lookup.ids):
            if pauses.pending:
                pauses.stopping_point()
            return Gather(lookup)
        return super().start(lookup)

    def pool(self, tables: Sequence[Any], bags: Bags, device: torch.device) -> Pooled:
        shape = (bags.offsets.numel() - 1) // len(tables), sum([t.spec.dim for t in tables])
        if self.device == CPU != device:
            out = buffer_for(device, shape, tables[0].spec.dtype)
            pooled = self.pool_into(out, tables, bags)
            pooled.output = send(out, device)
        else:
            out = torch.empty(shape, dtype=tables[0].spec.dtype, device=self.device)
            pooled = self.pool_into(out, tables, bags.to(self.device))
            pooled.output = moved(out, device)
        pooled.copies_gradient = True
        return pooled

    def pool_into(self, out: Tensor, features: Sequence[Any], bags: Bags) -> Pooled:
        """Like `pool`, but write to a contiguous matrix, which several stores may fill together.

        A number in place of a table leaves out a feature of that width. The gradient that is later
        given to `backward` is kept without a copy, so nothing may write to it any more.
        """
        tables = [table for table in features if type(table) is not int]
        plan, winners = locked(tables, self._pool, features, bags, out)
        return Pooled(self, features, bags, plan.columns, winners)

    def gradient_of(self, table: Table, parts: Parts) -> Gradient:
        return Gradient(self, table.spec, self._new_sum, table.label, parts)

    def _pool(self, features: Sequence[Any], bags: Bags, out: Tensor) -> tuple[Plan, Tensor | None]:
        layouts = [f.column.layout if type(f) is not int else gap(f) for f in features]
        plan = plan_for(tuple(layouts))
        return plan, self.backend(plan.launches[0][0]).pool(features, plan, bags, out)

    def expect_update(self, tables: Sequence[Table]) -> None:
        if self.device == CPU:
            formats = {row_format(table.spec.dtype, table.spec.dim) for table in tables}
            ahead.start(f for f in formats if f and self.backend(f) is compiled)

    def prepare(self, rule: Rule, updates: Sequence[Any]) -> Callable[[], None]:
        weights, gradients, states, _, _, usages = zip(*updates, strict=True)
        tables = [*weights, *gradients, *itertools.chain(*states, *usages)]
        # A dense table in memory has all that it needs.
        needy = updates if self.on_disk else [update for update in updates if update.grows]

        def make_room() -> Callable[[], bool]:
            reserve(rule, needy)
            return watch()

        is_disturbed = locked(tables, make_room) if needy else None
        formats = {weight.format for weight in weights}
        backends = {format: self.backend(format) for format in formats}
        compiled.prepare([format for format in formats if backends[format] is compiled])

        def update() -> None:
            if is_disturbed and is_disturbed():  # another thread may have taken the room
                reserve(rule, needy)
            self._update(rule, updates, backends)
            advance_clocks(needy)

        return functools.partial(locked, tables, update)

    def _update(self, rule: Rule, updates: Sequence[Any], backends: dict[Any, ModuleType]) -> None:
        fused: dict[ModuleType, list[Any]] = defaultdict(list)
        for update in updates:
            table, gradient = update.table, update.gradient
            backend = backends[table.format]
            if parts := None if rule.moves_held else getattr(gradient, "parts", None):
                fused[backend].append((update, parts))
            elif parts is None:
                for ids in split(moving_rows(rule, update), table.spec.dim):
                    rows = Backward.of_rows(as_tensor(ids).contiguous(), gradient.read(ids))
                    self._launch(backend, rule, [(update, [(rows, 0)])])
        for backend, work in fused.items():
            self._launch(backend, rule, work)

    def _launch(self, backend: ModuleType, rule: Rule, work: Sequence[Any]) -> None:
        if not snapshots.active:
            return backend.update(rule, work)
        with snapshots.before_updates(rule, work):
            backend.update(rule, work)

    def snapshot(
        self, tables: Sequence[Any], marks: Sequence[Marks], in_background: bool = False
    ) -> list[list[Snapshot]]:
        def take() -> list[list[Snapshot]]:
            taken = []
            for table, (new, base) in zip(tables, marks, strict=True):
                logged = None if (view := table.logged(base)) is None else view.copy()
                table.mark(new)
                source = table.watcher, table.reader(), logged
                taken.append(LocalSnapshot(table.spec, *source, lazy=table.lazy))
            snapshots.activate(taken, in_background)
            return [[each] for each in taken]

        return locked(tables, take)

    def norms(self, tables: Sequence[Table], order: float) -> Tensor:
        return held_rows.norms(self, tables, order)

    def change_rows(self, tables: Sequence[Table], op: RowOp, value: float) -> None:
        held_rows.change_rows(self, tables, op, value)

    def stats(self, table: Any, gradient: Any) -> list[Stats]:
        held = table.count(), table.nbytes(), 0 if gradient is None else gradient.count()
        cache = (table.watcher.hits, table.watcher.misses) if table.grows else ()
        return [Stats(*held, socket.gethostname(), os.getpid(), *cache)]
