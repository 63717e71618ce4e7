"""What the four optimizers share: the step over tables, and state that lives beside the rows."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from pmt.errors import Error
from pmt.store import blocks
from pmt.store.base import Rule, Store, Table, Update, wide_dtype
from pmt.tensor import ManagedTensor, is_table, table_of, wrap
from pmt.tensor.eager import eager, without_overrides
from pmt.tensor.tables import like, table_beside


class FusedOptimizer(torch.optim.Optimizer):
    """Takes managed and plain parameters together.

    A parameter's state is its `step` and a tensor for each name in `_STATE`. A 16-bit table also
    has the `seed` of its stochastic rounding, and float32 state.
    """

    _STATE: ClassVar[tuple[str, ...]] = ()
    _ROW_WISE = False

    def __init__(self, params: ParamsT, **defaults: Any) -> None:
        for name in ("lr", "eps", "weight_decay"):
            if not defaults.get(name, 0) >= 0:
                raise ValueError(f"{name} must not be negative, but is {defaults[name]}")
        super().__init__(params, defaults)

    def _rule(self, group: dict[str, Any]) -> Rule:
        raise NotImplementedError

    def _step_plain(self, rule: Rule, parameter: Tensor, gradient: Tensor, state: Any) -> None:
        """Update a plain parameter. `state["step"]` is the number of this step."""
        raise NotImplementedError

    def zero_grad(self, set_to_none: bool = True) -> None:
        with without_overrides():
            super().zero_grad(set_to_none)

    @eager
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad(), without_overrides():
            fused: dict[tuple[Store, Rule, int], list[Any]] = defaultdict(list)
            turns: dict[Table, int] = {}  # parameters that share rows must update them in turn
            plain = []
            for number, (rule, parameter) in enumerate(self._parameters()):
                if (gradient := parameter.grad) is None:
                    continue
                state = self.state[parameter]
                if is_table(parameter):
                    update = self._prepare(parameter, gradient, state, number)
                    turn = turns[update.table] = turns.get(update.table, 0) + 1
                    fused[update.table.store, rule, turn].append((parameter, state, update))
                elif self._ROW_WISE and is_table(state.get("sum")):
                    raise Error("row-wise state does not fit a plain weight; make a new optimizer")
                else:
                    plain.append((rule, parameter, gradient, state))
            for (store, rule, _), work in fused.items():
                parameters, states, updates = zip(*work, strict=True)
                store.update(rule, updates)
                torch.autograd.graph.increment_version(parameters)
                for state in states:
                    state["step"] += 1
            for rule, parameter, gradient, state in plain:
                for name in self._STATE:
                    if name not in state:
                        state[name] = torch.zeros_like(parameter)
                state["step"] = int(state.get("step", 0)) + 1
                self._step_plain(rule, parameter, gradient, state)
        return loss

    def _parameters(self) -> list[tuple[Rule, Tensor]]:
        rules = [(self._rule(group), group["params"]) for group in self.param_groups]
        return [(rule, parameter) for rule, parameters in rules for parameter in parameters]

    def _prepare(
        self, parameter: ManagedTensor, gradient: Tensor, state: Any, number: int
    ) -> Update:
        table = parameter._window.table
        rows, dim, dtype = table.spec[:3]
        own = _fitted("gradient", gradient, table, dim, dtype)
        if not own.sparse:
            blocks.check_walk("a step with a dense gradient", rows * dim, table, own)
        tables = self._state_tables(state, table)
        step, seed = state.setdefault("step", 0) + 1, 0
        if dtype.itemsize == 2:
            if "seed" not in state:  # derived, so that the program's random numbers stay the same
                state["seed"] = _hash(torch.initial_seed(), number)
            seed = _hash(state["seed"], step)
        return Update(table, own, tables, step, seed)

    def _state_tables(self, state: dict[str, Any], table: Table) -> tuple[Table, ...]:
        """Make a table's state, or make sure that it still suits a weight that may have moved."""
        tables: tuple[Table, ...] = ()
        for name in self._STATE:
            dim, dtype = 1 if self._ROW_WISE else table.spec.dim, wide_dtype(table.spec.dtype)
            if name not in state:
                state[name] = wrap(like(table, dim=dim, dtype=dtype))
            own = _fitted(name, state[name], table, dim, dtype)
            if not is_table(state[name]) or state[name]._window.table is not own:
                state[name] = wrap(own)
            tables += (own,)
        return tables

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's, but a table's state goes beside its rows and keeps its precision."""
        saved = [number for group in state_dict["param_groups"] for number in group["params"]]
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        rest = dict(state_dict["state"])
        loaded: dict[Tensor, Any] = {}
        for number, parameter in zip(saved, parameters, strict=False):
            if not rest.get(number):
                continue
            if set(rest[number]) - {"seed"} != {"step", *self._STATE}:
                raise Error(
                    f"the state of parameter {number} holds {sorted(rest[number])}, "
                    f"which is not the state of {type(self).__name__}"
                )
            if is_table(parameter):
                loaded[parameter] = state = dict(rest.pop(number))
                state["step"] = int(state["step"])
                self._state_tables(state, table_of(parameter))
        super().load_state_dict(state_dict | {"state": rest})
        self.state.update(loaded)


def _fitted(what: str, values: Tensor, table: Table, dim: int, dtype: torch.dtype) -> Table:
    """The table behind a gradient or some state, copied beside `table` if it is not there."""
    if is_table(values):
        own = values._window.table
        if own.spec.dim == dim and own.spec.dtype == dtype and own.beside(table):
            return own
    shape = table.spec.rows, dim
    if values.shape != shape:
        raise Error(
            f"the optimizer's {what!r} has shape {tuple(values.shape)}, but its table needs {shape}"
        )
    return table_beside(table, values, dtype)


def _hash(*numbers: int) -> int:
    """A seed that is positive and fits in 63 bits."""
    return int.from_bytes(hashlib.blake2b(repr(numbers).encode(), digest_size=8).digest()) >> 1 | 1
