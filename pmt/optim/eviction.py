"""Removing ids from lazy tables, and from their optimizers' state."""

import functools
import gc
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pmt.atomic import check_consistent
from pmt.errors import Error
from pmt.internals import without_overrides
from pmt.nn.holders import note_padding_rows
from pmt.optim import usage
from pmt.optim.base import FusedOptimizer, known_optimizers
from pmt.pauses import changing
from pmt.store.bags import as_integers, out_of_range
from pmt.store.base import CPU, Table
from pmt.store.blocks import as_tensor
from pmt.tensor import ManagedTensor, is_table, table_of, wrap
from pmt.tensor.tables import MAX_ROWS, colocated_table
from pmt.tensor.tensor import fetch
from pmt_kernels.constants import COUNT_BITS
from pmt_kernels.signals import uninterrupted

COUNTERS_PER_ROW = 4  # `keep=n` leaves at most so many times n ids waiting for admission

Ages = Callable[..., tuple[Tensor, Tensor]]
"""Takes the local shards of an eviction's tables, and returns sorted ids and their last steps."""


class _Cutoff(NamedTuple):
    """Ids stay if their step is after `step`, or is that step and they are at most `id`."""

    step: int
    id: int = MAX_ROWS


def evict(
    target: Tensor | nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    ids: Tensor | Sequence[int] | None = None,
    idle: int | None = None,
    keep: int | None = None,
) -> int:
    """Remove ids from a lazy table, or from each lazy table of a module.

    An evicted id is as if it had never been seen: it has its initial value, no optimizer state
    and no count towards admission. With several trainers, every rank must call this.

    `idle` and `keep` spare padding rows, which do not count towards `keep`, and a module's frozen
    tables. A row that has never been updated counts from the step after which it was written.

    Args:
        target: A lazy table, or a module.
        optimizer: The optimizer, or several, whose state for those ids is removed too. `idle` and
            `keep` need the `pmt.optim` one that trains the table. For `ids` alone, the default is
            every optimizer in the process.
        ids: Remove these ids.
        idle: Remove the rows that the table's last `idle` steps have not updated.
        keep: Remove all but this many most recently updated rows, and all but four times as many
            admission counters. In a tie the lower id stays.

    Returns:
        The number of rows removed.

    Raises:
        TypeError: If none of `ids`, `idle` and `keep` is given.
        IndexError: If an id is out of range.
        pmt.Error: If there is no lazy table, or `idle` or `keep` lacks its optimizer.

    Example:
        >>> users = pmt.Embedding(2**40, 8, storage=pmt.Host(lazy=True))
        >>> optimizer = pmt.optim.SGD(users.parameters(), lr=0.1)
        >>> users(torch.tensor([7, 8, 9])).sum().backward()
        >>> optimizer.step()
        >>> pmt.evict(users, optimizer, keep=2)
        1
    """
    if ids is None and idle is None and keep is None:
        raise TypeError("evict needs ids=, idle= or keep=")
    idle, keep = _count("idle", idle), _count("keep", keep)
    if ids is not None:
        given = ids if isinstance(ids, Tensor) else torch.as_tensor(ids, device="cpu")
        ids = as_integers("ids", fetch(given).flatten() if given.numel() else torch.empty(0).long())
    by_age = idle is not None or keep is not None
    if optimizer is None:
        optimizers = [] if by_age else _all_optimizers()
    else:
        optimizers = [optimizer] if isinstance(optimizer, Optimizer) else list(optimizer)

    def run() -> int:
        evictions = []
        for weights in _lazy_weights(target):
            frozen = isinstance(target, nn.Module) and not any(w.requires_grad for w in weights)
            if ids is not None or not frozen:
                evictions.append(_Eviction(weights, optimizers, ids, by_age and not frozen))
        return sum(each.run(idle, keep) for each in evictions)

    with without_overrides():
        return uninterrupted(lambda: changing(target, run))


def _all_optimizers() -> list[Optimizer]:
    """Torch has no hook for one that has only been made or loaded, so this searches all objects."""
    for each in gc.get_objects():
        if Optimizer in type(each).__mro__ and "param_groups" in vars(each):
            known_optimizers.setdefault(id(each), each)
    return list(known_optimizers.values())


def _count(name: str, value: int | None) -> int | None:
    if value is not None and (isinstance(value, bool) or operator.index(value) < 0):
        raise ValueError(f"{name} must be a whole number, 0 or more, not {value!r}")
    return None if value is None else operator.index(value)


def _lazy_weights(target: Tensor | nn.Module) -> list[list[ManagedTensor]]:
    """For each lazy table, the tensors by which the target holds it."""
    if isinstance(target, nn.Module):
        note_padding_rows(target)
        lazy: dict[Table, list[ManagedTensor]] = {}
        for tensor in (*target.parameters(), *target.buffers()):
            if is_table(tensor) and tensor._table.lazy:
                lazy.setdefault(tensor._table, []).append(tensor)
        if not lazy:
            raise Error(f"this {type(target).__name__} has no lazy table to evict from")
        return list(lazy.values())
    if not (table := table_of(target)).lazy:
        raise Error(
            f"{table.title} is dense, so it holds every row; only a lazy table can evict any, "
            "such as one in pmt.Host(lazy=True)"
        )
    assert isinstance(target, ManagedTensor)
    return [[target]]


class _Eviction:
    """One table's eviction. The constructor does all the checks, and changes no value."""

    def __init__(
        self,
        weights: list[ManagedTensor],
        optimizers: list[Optimizer],
        ids: Tensor | None,
        by_age: bool,
    ) -> None:
        self.table = table = weights[0]._table
        self.weights, self.ids, rows = weights, ids, table.spec.rows
        if ids is not None and len(bad := ids[(ids < 0) | (ids >= rows)]):
            raise out_of_range(int(bad[0]), table, rows)
        owners = [
            (optimizer, parameter)
            for optimizer in optimizers
            for group in optimizer.param_groups
            for parameter in group["params"]
            if is_table(parameter) and parameter._table is table
        ]
        check_consistent([table, *(optimizer for optimizer, _ in owners)])
        holders = *weights, *(parameter for _, parameter in owners)
        self.padding = sorted({row for each in holders for row in each._spec.padding})
        self.records: list[Table] = []  # the ages, and any counters
        if by_age:
            fused = {pair: 0 for pair in owners if isinstance(pair[0], FusedOptimizer)}
            if len(fused) != 1:
                raise Error(
                    f"idle= and keep= need the one pmt.optim optimizer that trains {table.title}, "
                    "which counts its steps; with any other, evict by ids="
                )
            [(optimizer, parameter)] = fused
            assert isinstance(optimizer, FusedOptimizer)
            state = optimizer.fit_state(parameter)
            self.step = int(state["step"])
            self.records = [table_of(state[name]) for name in usage.NAMES if name in state]
            usage.date(self.records[0], table, self.step)
        others = [each for owner in owners for each in _state_tables(*owner)]
        self.tables = list(dict.fromkeys([table, *self.records, *others]))

    def run(self, idle: int | None, keep: int | None) -> int:
        removed, rows = 0, functools.partial(_row_ages, self.padding)
        self.table.trained = True
        torch.autograd.graph.increment_version(self.weights)
        if self.ids is not None:
            removed += self._change(_remove_ids, self.ids.unique(), self.padding)
        if idle is not None and self.records:
            cutoff = _Cutoff(max(0, self.step - idle + 1))
            self._drop_counters(cutoff)
            removed += self._change(_remove_rows, rows, cutoff)
        if keep is not None and self.records:
            if row_cutoff := self._cutoff_that_keeps(keep, rows):
                self._drop_counters(_Cutoff(row_cutoff.step))
                removed += self._change(_remove_rows, rows, row_cutoff)
            if self.records[1:]:
                self._drop_counters(self._cutoff_that_keeps(COUNTERS_PER_ROW * keep, _counter_ages))
        if self.records:
            self._change(_remove_state_without_rows, 1 + len(self.records))
        return removed

    def _change(self, task: Callable[..., int], *arguments: Any) -> int:
        bound = functools.partial(task, *arguments)
        return sum(self.table.store.visit(bound, self.tables, writes=self.tables))

    def _drop_counters(self, cutoff: _Cutoff | None) -> None:
        if cutoff is not None and self.records[1:]:
            self._change(_remove_counters, cutoff)

    def _cutoff_that_keeps(self, keep: int, ages: Ages) -> _Cutoff | None:
        """Shards tell how many ids each step has, and then list only the ids of a tie."""
        if not keep:
            return _Cutoff(self.step + 1)
        visit = functools.partial(self.table.store.visit, tables=[self.table, *self.records])
        by_shard = visit(functools.partial(_count_by_step, ages))
        steps, counts = map(torch.cat, zip(*by_shard, strict=True))
        if counts.sum() <= keep:
            return None
        steps, order = steps.sort(descending=True)
        counts = counts[order]
        step = int(steps[torch.searchsorted(counts.cumsum(0), keep)])
        wanted = keep - int(counts[steps > step].sum())
        tied = torch.cat(visit(functools.partial(_lowest_ids, ages, step, wanted)))
        return _Cutoff(step, int(tied.kthvalue(wanted).values))


def _state_tables(optimizer: Optimizer, parameter: ManagedTensor) -> list[Table]:
    """The tables in an optimizer's state for a weight, moved to its store if need be."""
    weight, state, found = parameter._table, optimizer.state.get(parameter, {}), []
    # Also if there is none yet, since another trainer's `state_dict` may have made it.
    if isinstance(optimizer, FusedOptimizer) and (state or parameter.requires_grad):
        state = optimizer.fit_state(parameter)
    for name, value in state.items():
        if isinstance(value, Tensor) and value.dim() == 2 and len(value) == weight.spec.rows:
            if not is_table(value) or not value._table.lazy:
                raise Error(
                    f"the optimizer's {name!r} for {weight.title} is not a lazy table, "
                    "so no id can be evicted from that"
                )
            if not value._table.colocated(weight):
                state[name] = wrap(colocated_table(weight, value), coo=value._spec.coo)
            found.append(table_of(state[name]))
    return found


# The rest runs where the rows are, on the tables' local shards. Ids there are local too.


def _is_among(shard: Table, ids: Tensor, global_ids: list[int]) -> Tensor:
    return torch.isin(shard.spec.global_ids(ids), ids.new_tensor(global_ids))


def _row_ages(padding: list[int], weight: Table, ages: Table, *_: Table) -> tuple[Tensor, Tensor]:
    ids = as_tensor(weight.written())
    ids = ids[~_is_among(weight, ids, padding)]
    return ids, ages.read(ids)[:, 0].cpu()


def _counter_ages(weight: Table, ages: Table, counters: Table, *_: Table) -> tuple[Tensor, Tensor]:
    ids = as_tensor(counters.written())
    return ids, counters.read(ids)[:, 0].cpu() >> COUNT_BITS


def _count_by_step(ages: Ages, *shards: Table) -> tuple[Tensor, Tensor]:
    return ages(*shards)[1].unique(return_counts=True)


def _lowest_ids(ages: Ages, step: int, count: int, *shards: Table) -> Tensor:
    ids, steps = ages(*shards)
    return shards[0].spec.global_ids(ids[steps == step][:count])


def _past_cutoff(ages: Ages, cutoff: _Cutoff, *shards: Table) -> Tensor:
    ids, steps = ages(*shards)
    loses_tie = (steps == cutoff.step) & (shards[0].spec.global_ids(ids) > cutoff.id)
    return ids[(steps < cutoff.step) | loses_tie]


def _remove_counters(cutoff: _Cutoff, *shards: Table) -> int:
    return shards[2].remove(_past_cutoff(_counter_ages, cutoff, *shards))


def _remove_rows(ages: Ages, cutoff: _Cutoff, *shards: Table) -> int:
    return _remove(_past_cutoff(ages, cutoff, *shards), *shards)


def _remove_state_without_rows(first: int, *shards: Any) -> int:
    """Resetting a table leaves state for rows that it no longer holds, and that have no age."""
    weight, apart = shards[0], [x for x in shards[first:] if x.watcher is not shards[0].watcher]
    for state in apart:
        ids = state.written()
        state.remove(ids[~torch.isin(ids, weight.written())])
    return 0


def _remove_ids(global_ids: Tensor, padding: list[int], weight: Table, *state: Table) -> int:
    """A padding row starts as zeros, which is not what the table's initialiser would give it."""
    _, ids = weight.spec.local_ids(global_ids)
    pads = _is_among(weight, ids, padding)
    for row in ids[pads].split(1) if pads.any() else ():
        if _remove(row, weight, *state):
            weight.write(row, torch.zeros(1, weight.spec.dim, dtype=weight.spec.dtype, device=CPU))
    return _remove(ids[~pads], weight, *state)


def _remove(ids: Tensor, weight: Table, *state: Table) -> int:
    removed = weight.remove(ids)
    for table in state:
        table.remove(ids)
    return removed
