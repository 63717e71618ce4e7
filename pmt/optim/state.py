"""The entries of one parameter's state in pmt's optimizers."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor

from pmt.errors import Error
from pmt.optim import usage
from pmt.store.base import Table
from pmt.tensor import ManagedTensor, is_table, table_of, wrap
from pmt.tensor.tables import colocated_table

State = dict[str, Any]


def is_counter(step: object) -> TypeGuard[Tensor]:
    """Whether a count of steps is a tensor that `state_dict` has handed out."""
    return type(step) is Tensor and step.dtype is torch.float64


def update_state(state: State, entries: State) -> None:
    """Replace a parameter's state in place. A count of steps that is a tensor stays that tensor."""
    counter = state.get("step")
    for name in state.keys() - entries.keys():
        del state[name]
    state.update(entries)
    if is_counter(counter):
        state["step"] = counter.fill_(entries["step"])


def without_blanks(state: State, shape: Sequence[int], like: Tensor | None = None) -> State:
    """Drop the zeros that `state_dict` has made, if their parameter has changed its form since."""

    def is_outdated(value: Any) -> bool:
        if not isinstance(value, Tensor) or not value.is_floating_point() or not value.dim():
            return False
        alike = like is None or (value.dtype, value.device) == (like.dtype, like.device)
        return not (alike and value.shape == shape) and not value.any()

    return state if state.get("step") else {k: v for k, v in state.items() if not is_outdated(v)}


def own_record(table: Table, name: str, values: Tensor) -> Tensor:
    """Ages or counters, colocated with `table`. They are copied if another table uses them."""
    record = fitted_to(name, values, table, 1, torch.int64, True)
    if (owner := table_of(record).owner) and owner() not in (None, table):
        record = record.clone()
    table_of(record).owner = weakref.ref(table)
    table_of(record).is_counters = name == usage.WAITING
    return record


def with_ages(table: Table, state: State) -> State:
    """A lazy table's state, without ages from before the table was initialised again."""
    if not table.lazy:
        return state
    ages, stamp = state.get(usage.LAST_STEP), usage.stamp_of(table)
    if ages is None or table_of(ages).init.seed not in (0, stamp.seed):
        ages = own_record(table, usage.LAST_STEP, wrap(usage.new_record(table)))
    if table_of(ages).init != stamp:
        table_of(ages).fill(stamp, keep_written=True)
    return state | {usage.LAST_STEP: ages}


def with_counters(table: Table, state: State) -> State:
    if usage.WAITING in state:
        return state
    counters = own_record(table, usage.WAITING, wrap(usage.new_record(table)))
    return state | {usage.WAITING: counters}


def with_seed(table: Table, state: State, number: int) -> State:
    """The seed is derived and not drawn, so that the program's random numbers stay the same."""
    if table.spec.dtype.itemsize != 2:
        return state
    return {"seed": seed_from(torch.initial_seed(), number)} | state


def without_usage(state: State) -> State:
    return {name: value for name, value in state.items() if name not in usage.NAMES}


def usable_table(table: Table, values: object, dim: int, dtype: torch.dtype) -> Table | None:
    """The table behind a gradient or some state, if a step can use it as it is."""
    if isinstance(values, ManagedTensor) and values._spec.whole:
        own = values._table
        if own.spec.dim == dim and own.spec.dtype is dtype and own.colocated(table):
            return own
    return None


def fitted_to(
    what: str, values: Tensor, table: Table, dim: int, dtype: torch.dtype, lazy: bool | None = None
) -> Tensor:
    """A gradient or some state, copied unless it is colocated with `table` already."""
    shape = table.spec.rows, dim
    if values.shape != shape:
        raise Error(
            f"the optimizer's {what!r} has shape {tuple(values.shape)}, but its table needs {shape}"
        )
    own = colocated_table(table, values, dtype, lazy)
    return values if is_table(values) and table_of(values) is own else wrap(own)


def seed_from(*numbers: int) -> int:
    """A seed that is positive and fits in 63 bits."""
    return int.from_bytes(hashlib.blake2b(repr(numbers).encode(), digest_size=8).digest()) >> 1 | 1
