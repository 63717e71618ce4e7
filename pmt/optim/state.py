"""The entries of one parameter's state in pmt's optimizers."""

from collections.abc import Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor

from pmt.errors import Error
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
