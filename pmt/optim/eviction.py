"""Removing ids from lazy tables, and from their optimizers' state."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pmt.atomic import check_whole, uninterrupted
from pmt.errors import Error
from pmt.internals import without_overrides
from pmt.optim import ledger
from pmt.optim.base import FusedOptimizer
from pmt.optim.registry import known_optimizers
from pmt.store.base import Table
from pmt.store.blocks import as_tensor
from pmt.tensor import ManagedTensor, is_table, table_of
from pmt.tensor.bags import as_integers, out_of_range
from pmt_kernels.constants import COUNT_BITS


class _Cut(NamedTuple):
    """Rows stay if they were last updated after `step`, or in it and with an id up to `id`."""

    step: int
    id: int


def evict(
    target: Tensor | nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    ids: Tensor | Sequence[int] | None = None,
    idle: int | None = None,
    keep: int | None = None,
) -> int:
    """Remove ids from a lazy table, or from each one of a module, and give the rows removed.

    `ids` removes those ids. `idle=n` removes the ids that were in the gradient of none of the
    table's last n steps. `keep=n` removes all but the n most recently updated rows; in a tie the
    lower id stays. The last two need the `pmt.optim` optimizer that trains the table.

    An evicted id is as if it had never been seen: it has its initial value, no optimizer state
    and no count towards admission. With several trainers, every rank calls this.
    """
    if ids is None and idle is None and keep is None:
        raise TypeError("evict needs ids=, idle= or keep=")
    idle, keep = _count("idle", idle), _count("keep", keep)
    if ids is not None:
        given = ids if isinstance(ids, Tensor) else torch.as_tensor(ids, device="cpu")
        ids = as_integers("ids", given.reshape(-1) if given.numel() else given.new_empty(0).long())
    by_age = idle is not None or keep is not None
    if optimizer is None:
        optimizers = [] if by_age else known_optimizers()
    else:
        optimizers = [optimizer] if isinstance(optimizer, Optimizer) else list(optimizer)
    weights = _lazy_weights(target)
    with without_overrides():
        jobs = [_Job(weight, optimizers, ids, by_age) for weight in weights]

        def remove() -> int:
            torch.autograd.graph.increment_version(weights)
            return sum(job.run(idle, keep) for job in jobs)

        return uninterrupted(remove)


def _count(name: str, value: int | None) -> int | None:
    if value is not None and (isinstance(value, bool) or operator.index(value) < 0):
        raise ValueError(f"{name} must be a whole number, 0 or more, not {value!r}")
    return None if value is None else operator.index(value)


def _lazy_weights(target: Tensor | nn.Module) -> list[ManagedTensor]:
    if isinstance(target, nn.Module):
        tensors = *target.parameters(), *target.buffers()
        lazy = {t._table: t for t in tensors if is_table(t) and t._table.lazy}
        if not lazy:
            raise Error(f"this {type(target).__name__} has no lazy table to evict from")
        return list(lazy.values())
    if not (table := table_of(target)).lazy:
        raise Error(
            f"{table.title} is dense, so it holds every row; only a lazy table can evict any, "
            "such as one in pmt.Host(lazy=True)"
        )
    assert isinstance(target, ManagedTensor)
    return [target]


class _Job:
    """One table's eviction. Making it checks all that could be refused, and changes no value."""

    def __init__(
        self, weight: ManagedTensor, optimizers: list[Optimizer], ids: Tensor | None, by_age: bool
    ) -> None:
        self.table = table = weight._table
        self.ids, rows = ids, table.spec.rows
        if ids is not None and len(bad := ids[(ids < 0) | (ids >= rows)]):
            raise out_of_range(int(bad[0]), table, rows)
        owners = [
            (optimizer, parameter)
            for optimizer in optimizers
            for group in optimizer.param_groups
            for parameter in group["params"]
            if is_table(parameter) and parameter._table is table
        ]
        check_whole([table, *(optimizer for optimizer, _ in owners)])
        self.records: list[Table] = []
        if by_age:
            fused = {pair: 0 for pair in owners if isinstance(pair[0], FusedOptimizer)}
            if len(fused) != 1:
                raise Error(
                    f"idle= and keep= need the one pmt.optim optimizer that trains {table.title}, "
                    "which counts its steps; with any other, evict by ids="
                )
            [(optimizer, parameter)] = fused
            assert isinstance(optimizer, FusedOptimizer)
            state = optimizer.state_with_ledger(parameter)
            self.step = state["step"]
            self.records = [table_of(state[name]) for name in ledger.NAMES if name in state]
        others = [each for o, p in owners for each in _by_row(table, o.state.get(p, {}))]
        self.tables = list(dict.fromkeys([table, *self.records, *others]))

    def run(self, idle: int | None, keep: int | None) -> int:
        removed = 0
        self.table.trained = True
        if self.ids is not None:
            removed += self._remove(functools.partial(_remove_ids, self.ids.unique()))
        if idle is not None:
            removed += self._remove_before(_Cut(max(0, self.step - idle) + 1, self.table.spec.rows))
        if keep is not None and (cut := self._cut_that_keeps(keep)):
            removed += self._remove_before(cut)
        return removed

    def _remove(self, task: Any) -> int:
        return sum(self.table.store.visit(task, self.tables, writes=self.tables))

    def _remove_before(self, cut: _Cut) -> int:
        return self._remove(functools.partial(_remove_before, cut, len(self.records) > 1))

    def _cut_that_keeps(self, keep: int) -> _Cut | None:
        """Shards tell how many rows each step has, and then list only the ids of a tie."""
        if not keep:
            return _Cut(self.step + 1, -1)
        visit = functools.partial(self.table.store.visit, tables=[self.table, self.records[0]])
        steps, counts = map(torch.cat, zip(*visit(_rows_by_step), strict=True))
        if counts.sum() <= keep:
            return None
        steps, order = steps.sort(descending=True)
        counts = counts[order]
        step = int(steps[torch.searchsorted(counts.cumsum(0), keep)])
        room = keep - int(counts[steps > step].sum())
        tied = torch.cat(visit(functools.partial(_lowest_ids, step, room)))
        return _Cut(step, int(tied.kthvalue(room).values))


def _by_row(weight: Table, state: dict[str, Any]) -> list[Table]:
    """The tables in an optimizer's state for a weight."""
    found = []
    for name, value in state.items():
        if isinstance(value, Tensor) and value.dim() == 2 and len(value) == weight.spec.rows:
            if not is_table(value) or not value._table.lazy or not value._table.beside(weight):
                raise Error(
                    f"the optimizer's {name!r} for {weight.title} is not a lazy table beside it, "
                    "so no id can be evicted from that"
                )
            found.append(value._table)
    return found


# The rest runs where the rows are, on pieces of the tables. Ids there are the piece's own.


def _outer(piece: Table, ids: Tensor) -> Tensor:
    return ids * piece.spec.step + piece.spec.first


def _last_steps(weight: Table, record: Table) -> tuple[Tensor, Tensor]:
    ids = as_tensor(weight.written())
    return ids, record.read(ids)[:, 0].cpu()


def _rows_by_step(weight: Table, record: Table) -> tuple[Tensor, Tensor]:
    steps, counts = _last_steps(weight, record)[1].unique(return_counts=True)
    return steps, counts


def _lowest_ids(step: int, count: int, weight: Table, record: Table) -> Tensor:
    ids, steps = _last_steps(weight, record)
    return _outer(weight, ids[steps == step][:count])


def _remove_ids(outer: Tensor, weight: Table, *state: Table) -> int:
    offsets, step = outer - weight.spec.first, weight.spec.step
    return _remove(offsets[offsets % step == 0] // step, weight, *state)


def _remove_before(cut: _Cut, has_counters: bool, weight: Table, *state: Table) -> int:
    ids, steps = _last_steps(weight, state[0])
    tied = (steps == cut.step) & (_outer(weight, ids) > cut.id)
    if has_counters:
        waiting = as_tensor(state[1].written())
        state[1].remove(waiting[state[1].read(waiting)[:, 0].cpu() >> COUNT_BITS < cut.step])
    return _remove(ids[(steps < cut.step) | tied], weight, *state)


def _remove(ids: Tensor, weight: Table, *state: Table) -> int:
    removed = weight.remove(ids)
    for table in state:
        table.remove(ids)
    return removed
