"""The store that `Host`, `Disk`, `Gpu` and `Uvm` have in common."""

from __future__ import annotations

import functools
import itertools
import os
import socket
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor

from pmt.errors import Error
from pmt.store.base import CPU, Bags, Pullback, Rule, Spec, Stats, Store, Table
from pmt.store.blocks import as_tensor, split
from pmt.store.crossing import buffer_for, moved, send
from pmt.store.init import ZEROS
from pmt.store.local import compiled, reference
from pmt.store.local.backward import Backward, Part, count_ids, ids_of, snapshot
from pmt.store.local.counters import Counters
from pmt.store.local.gradient import Gradient
from pmt.store.local.memory import SMALL, Heap, Memory, Ram
from pmt.store.local.plan import Plan, gap, plan_for
from pmt.store.local.table import DenseTable, LazyTable
from pmt.store.locks import locked
from pmt_kernels.index import distinct_at_most
from pmt_kernels.rows import Format

T = TypeVar("T")

_FEW_IDS = 4096  # room for that many rows costs less than finding out how many are distinct


class LocalStore(Store):
    lazy = False
    on_disk = False
    exposes_rows = True  # whether a dense table's rows are its tensors' storage

    @property
    def addressable(self) -> bool:  # type: ignore[override]
        return self.exposes_rows and not self.lazy

    @abstractmethod
    def _allocate(self, size: int) -> Memory:
        """Provide memory for weights and optimizer state."""

    def _allocate_dense(self, spec: Spec) -> Memory:
        return self._allocate(spec.rows * spec.dim * spec.dtype.itemsize)

    def _allocate_gradient(self, size: int) -> Memory:
        if size > SMALL and self.device == CPU:
            return Ram(size)
        return Heap(functools.partial(torch.empty, dtype=torch.uint8, device=self.device), size)

    def _engine(self, format: Format | None) -> ModuleType:
        """The module that does the lookups and updates for rows of a format."""
        return compiled if format else reference

    def create(self, spec: Spec, *, lazy: bool | None = None, beside: Table | None = None) -> Table:
        table: Table
        if not (self.lazy if lazy is None else lazy):
            memory = self._allocate_dense(spec)
            with torch.inference_mode(False):
                rows = memory.first(spec.rows * spec.dim * spec.dtype.itemsize).view(spec.dtype)
                rows = rows.view(spec.rows, spec.dim)
            table = DenseTable(self, spec, rows, memory, exposed=self.exposes_rows)
        else:
            kind = Gradient if isinstance(beside, Gradient) else LazyTable
            table = kind(self, spec, self._allocate)
        table.label = beside.label if beside else None
        return table

    def borrow(self, rows: Tensor, beside: Table | None = None) -> Table:
        count, dim = rows.shape
        table = DenseTable(self, Spec(count, dim, rows.dtype), rows, None)
        table.label = beside.label if beside else None
        return table

    def pool(
        self, tables: Sequence[Any], bags: Bags, device: torch.device = CPU
    ) -> tuple[Tensor, Pullback]:
        shape = (bags.offsets.numel() - 1) // len(tables), sum([t.spec.dim for t in tables])
        if self.device == CPU != device:
            out = buffer_for(device, shape, tables[0].spec.dtype)
            pullback = self.pool_into(out, tables, bags, copies=True)
            return send(out, device), pullback
        out = torch.empty(shape, dtype=tables[0].spec.dtype, device=self.device)
        pullback = self.pool_into(out, tables, bags.to(self.device), copies=True)
        return moved(out, device), pullback

    def pool_into(
        self, out: Tensor, features: Sequence[Any], bags: Bags, *, copies: bool = False
    ) -> Pullback:
        """Like `pool`, but write to a contiguous matrix, which several stores may fill together.

        A number in place of a table leaves out a feature of that width. Unless the pullback
        `copies` the gradient that it is given, nothing may write to that any more.
        """
        tables = [table for table in features if type(table) is not int]
        plan, winners = locked(tables, self._pool, features, bags, out)

        def pullback(gradient: Tensor, wanted: Sequence[Table]) -> list[Table]:
            kept = moved(gradient, self.device)
            if copies and kept is gradient:
                kept = snapshot(gradient)
            backward, allocate = (
                Backward(bags, plan.columns, kept, winners),
                self._allocate_gradient,
            )
            results: dict[Table, Any] = {
                t: Gradient(self, t.spec, allocate, t.label) for t in wanted
            }
            for feature, table in enumerate(features):
                if table in results:
                    results[table].parts += ((backward, feature),)
            return list(results.values())

        return pullback

    def gradient_of_rows(self, table: Table, ids: Tensor, rows: Tensor) -> Table:
        return self.gradient_of(table, [(Backward.of_rows(ids, snapshot(rows)), 0)])

    def gradient_of(self, table: Table, parts: Iterable[Part]) -> Gradient:
        gradient = Gradient(self, table.spec, self._allocate_gradient, table.label)
        gradient.parts = tuple(parts)
        return gradient

    def _pool(self, features: Sequence[Any], bags: Bags, out: Tensor) -> tuple[Plan, Tensor | None]:
        plan = plan_for(
            tuple([f.column.layout if type(f) is not int else gap(f) for f in features])
        )
        read = []
        if self.on_disk:
            ends = itertools.pairwise(bags.starts(len(features)))
            for table, (start, stop) in zip(features, ends, strict=True):
                if type(table) is not int:
                    table.column.read_ahead(bags.ids[start:stop])
                    read.append(table.column)
        winners = self._engine(plan.launches[0][0]).pool(features, plan, bags, out)
        for column in read:
            column.after_read()
        return plan, winners

    def prepare(self, rule: Rule, updates: Sequence[Any]) -> Callable[[], None]:
        weights, gradients, states, _, _, ledgers = zip(*updates, strict=True)
        tables = [*weights, *gradients, *itertools.chain(*states, *ledgers)]
        # A dense table in memory has all that it needs.
        needy = updates if self.on_disk else [update for update in updates if update.grows]
        if needy:
            locked(tables, reserve, rule, needy)
        formats = {weight.column.layout.format for weight in weights}
        engines = {format: self._engine(format) for format in formats}
        compiled.prepare([format for format in formats if engines[format] is compiled])

        def update() -> None:
            reserve(rule, needy)  # finds nothing to do, unless another thread has taken the room
            self._update(rule, updates, engines)

        return functools.partial(locked, tables, update)

    def _update(self, rule: Rule, updates: Sequence[Any], engines: dict[Any, ModuleType]) -> None:
        fused: dict[ModuleType, list[Any]] = defaultdict(list)
        for update in updates:
            table, gradient = update.table, update.gradient
            engine = engines[table.column.layout.format]
            if parts := None if rule.moves_held else getattr(gradient, "parts", None):
                fused[engine].append((update, parts))
            elif parts is None:
                moving = _rows_of(gradient)
                if rule.moves_held:
                    moving = torch.cat([as_tensor(moving), update.state[0].written()]).unique()
                for ids in split(moving, table.spec.dim):
                    rows = Backward.of_rows(as_tensor(ids).contiguous(), gradient.read(ids))
                    self._apply(engine, rule, [(update, [(rows, 0)])])
        for engine, work in fused.items():
            self._apply(engine, rule, work)

    def _apply(self, engine: ModuleType, rule: Rule, work: Sequence[Any]) -> None:
        for update, parts in work if self.on_disk else ():
            ids = ids_of(parts)
            for table in update.changed:
                table.column.read_ahead(ids)
        engine.update(rule, work)

    def visit(
        self, task: Callable[..., T], tables: Sequence[Table], *, writes: Sequence[Table] = ()
    ) -> list[T]:
        return [task(*tables)]

    def stats(self, table: Any, gradient: Any) -> list[Stats]:
        held = table.count(), table.nbytes(), 0 if gradient is None else gradient.count()
        return [Stats(*held, socket.gethostname(), os.getpid())]


def _rows_of(gradient: Table) -> Tensor | range:
    return gradient.written() if gradient.sparse else range(gradient.spec.rows)


def reserve(rule: Rule, updates: Sequence[Any]) -> None:
    """Do all that can fail, for want of room or of the right to write."""
    for update in updates:
        for each in update.changed:
            each.column.before_write()
        if lazy := _by_slot(update):
            _make_room(rule, update, *lazy)
    for update in updates:
        if len({each.column.index for each in _by_slot(update)}) > 1:
            raise Error(f"{update.table.title} shares its optimizer state with another table")


def _by_slot(update: Any) -> list[LazyTable]:
    """The lazy tables that a step finds through one index."""
    return [each for each in (update.table, *update.state, *update.ledger[:1]) if each.lazy]


def _make_room(rule: Rule, update: Any, table: LazyTable, *others: LazyTable) -> None:
    """Ready the lazy ones of a weight and its state. The kernel initialises only the weight."""
    column, index, gradient = update.table.column, table.column.index, update.gradient
    for each in others:
        if each.column.index is not index:
            each.join(table)
    growing = [table, *update.ledger[1:]]
    for counters in growing[1:]:
        if not isinstance(counters.column, Counters):
            counters.pack()
    parts = gradient.parts if isinstance(gradient, Gradient) else None
    if parts is None:
        more = gradient.count() if gradient.sparse else table.spec.rows
    else:
        more = count_ids(parts)
        for own in [each.column.index for each in growing]:
            if not own.fits(more) and more > max(own.count, _FEW_IDS):
                more = distinct_at_most(ids_of(parts).numpy())
                break
    for each in growing:
        each.reserve(more)
    if more and any(other is not column and other.init != ZEROS for other in index.columns):
        ids = as_tensor(_rows_of(gradient)) if parts is None else ids_of(parts).unique()
        table.hold(ids[reference.admissible(rule, update, ids)] if growing[1:] else ids)
