"""The entries of one parameter's state in pmt's optimizers."""

from __future__ import annotations

import hashlib
from typing import Any, TypeGuard

import torch
from torch import Tensor

from pmt.errors import Error
from pmt.optim import ledger
from pmt.store.base import Table
from pmt.tensor import ManagedTensor, is_table, table_of, wrap
from pmt.tensor.tables import table_beside

State = dict[str, Any]


def is_counter(step: object) -> TypeGuard[Tensor]:
    """Whether a count of steps is a tensor that `state_dict` has handed out."""
    return type(step) is Tensor and step.dtype is torch.int64


def update_state(state: State, entries: State) -> None:
    """Like `dict.update`, but a count of steps that is a tensor stays that tensor."""
    counter = state.get("step")
    state.update(entries)
    if is_counter(counter):
        state["step"] = counter.fill_(entries["step"])


def with_counters(table: Table, state: State) -> State:
    if ledger.WAITING in state:
        return state
    counters = ledger.new_record(table)
    counters.is_counters = True
    return state | {ledger.WAITING: wrap(counters)}


def with_seed(table: Table, state: State, number: int) -> State:
    """The seed is derived and not drawn, so that the program's random numbers stay the same."""
    if table.spec.dtype.itemsize != 2:
        return state
    return {"seed": seed_from(torch.initial_seed(), number)} | state


def without_ledger(state: State) -> State:
    return {name: value for name, value in state.items() if name not in ledger.NAMES}


def usable_table(table: Table, values: object, dim: int, dtype: torch.dtype) -> Table | None:
    """The table behind a gradient or some state, if a step can use it as it is."""
    if isinstance(values, ManagedTensor) and values._spec.whole:
        own = values._table
        if own.spec.dim == dim and own.spec.dtype is dtype and own.beside(table):
            return own
    return None


def fitted_to(
    what: str, values: Tensor, table: Table, dim: int, dtype: torch.dtype, lazy: bool | None = None
) -> Tensor:
    """A gradient or some state, copied beside `table` if it is not there."""
    shape = table.spec.rows, dim
    if values.shape != shape:
        raise Error(
            f"the optimizer's {what!r} has shape {tuple(values.shape)}, but its table needs {shape}"
        )
    own = table_beside(table, values, dtype, lazy)
    return values if is_table(values) and table_of(values) is own else wrap(own)


def seed_from(*numbers: int) -> int:
    """A seed that is positive and fits in 63 bits."""
    return int.from_bytes(hashlib.blake2b(repr(numbers).encode(), digest_size=8).digest()) >> 1 | 1
