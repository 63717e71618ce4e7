"""What the four optimizers share: the step over tables, and state that lives beside the rows."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from pmt import atomic
from pmt.errors import Error
from pmt.internals import eager, without_overrides
from pmt.store import blocks
from pmt.store.base import Rule, Store, Table, Update, wide_dtype
from pmt.tensor import ManagedTensor, is_table, table_of, wrap
from pmt.tensor.tables import like, table_beside

State = dict[str, Any]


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

    def _step_plain(self, rule: Rule, parameter: Tensor, gradient: Tensor, state: State) -> None:
        """Update a plain parameter. `state["step"]` is the number of this step."""
        raise NotImplementedError

    def zero_grad(self, set_to_none: bool = True) -> None:
        with without_overrides():
            if not set_to_none:
                return super().zero_grad(False)
            for group in self.param_groups:  # in a quarter of the time that torch's takes
                for parameter in group["params"]:
                    parameter.grad = None

    @eager
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update all parameters, or none: what can fail for want of room comes first."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad(), without_overrides():
            step = self._plan()
            atomic.check_whole(step.things)
            launches = [store.prepare(rule, own) for (store, rule, _), own in step.fused.items()]

            def apply() -> None:
                for launch in launches:
                    launch()
                torch.autograd.graph.increment_version(step.weights)
                for parameter, state, changes in step.changes:
                    (state or self.state[parameter]).update(changes)
                for rule, parameter, gradient in step.plain:
                    self._step_plain(rule, parameter, gradient, self.state[parameter])

            atomic.commit("an optimizer step", step.things, apply)
        return loss

    def _plan(self) -> _Step:
        """Work out a step, and make the state that it lacks, without changing anything."""
        step, number = _Step(self), -1
        turns: dict[Table, int] = {}  # parameters that share rows must update them in turn
        for group in self.param_groups:
            rule = self._rule(group)
            for parameter in group["params"]:
                number += 1
                if (gradient := parameter.grad) is None:
                    continue
                state = self.state.get(parameter, {})
                changes: State = {"step": int(state.get("step", 0)) + 1}
                step.changes.append((parameter, state, changes))
                if isinstance(parameter, ManagedTensor) and parameter._spec.whole:
                    update = self._update(parameter._table, gradient, state, changes, number)
                    table = update.table
                    turn = turns[table] = turns.get(table, 0) + 1
                    step.fused[table.store, rule, turn].append(update)
                    step.weights.append(parameter)
                    step.things += (table, *update.state)
                elif self._ROW_WISE and is_table(state.get("sum")):
                    raise Error("row-wise state does not fit a plain weight; make a new optimizer")
                else:
                    missing = [name for name in self._STATE if name not in state]
                    changes |= {name: torch.zeros_like(parameter) for name in missing}
                    step.plain.append((rule, parameter, gradient))
        return step

    def _update(
        self, table: Table, gradient: Tensor, state: State, changes: State, number: int
    ) -> Update:
        rows, dim, dtype, _, _ = table.spec
        own = _beside(table, gradient, dim, dtype) or _moved(
            "gradient", gradient, table, dim, dtype
        )
        if table.lazy and not own.sparse:
            blocks.check_walk("a step with a dense gradient", rows * dim, table, own)
        seed = 0
        if dtype.itemsize == 2:
            # Derived, so that the program's random numbers stay the same.
            changes["seed"] = state.get("seed") or _hash(torch.initial_seed(), number)
            seed = _hash(changes["seed"], changes["step"])
        tables = self._state_tables(state, changes, table) if self._STATE else ()
        return Update(table, own, tables, changes["step"], seed)

    def _state_tables(self, state: State, changes: State, table: Table) -> tuple[Table, ...]:
        """A table's state. What is missing, or no longer suits the weight, is made in `changes`."""
        dim, dtype = 1 if self._ROW_WISE else table.spec.dim, wide_dtype(table.spec.dtype)
        tables: tuple[Table, ...] = ()
        for name in self._STATE:
            own = _beside(table, state.get(name), dim, dtype)
            if own is None or own.lazy != table.lazy:
                if name in state:
                    own = _moved(name, state[name], table, dim, dtype, table.lazy)
                else:
                    own = like(table, dim=dim, dtype=dtype)
                changes[name] = wrap(own)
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
                self._state_tables(state, state, table_of(parameter))
        super().load_state_dict(state_dict | {"state": rest})
        self.state.update(loaded)


class _Step:
    """What one step will do."""

    def __init__(self, optimizer: FusedOptimizer) -> None:
        self.fused: dict[tuple[Store, Rule, int], list[Update]] = defaultdict(list)
        self.weights: list[Tensor] = []
        self.things: list[object] = [optimizer]  # and the tables that it changes
        self.plain: list[tuple[Rule, Tensor, Tensor]] = []
        self.changes: list[tuple[Tensor, State, State]] = []  # each state, and its new entries


def _beside(table: Table, values: object, dim: int, dtype: torch.dtype) -> Table | None:
    """The table behind a gradient or some state, if a step can use it as it is."""
    if isinstance(values, ManagedTensor) and values._spec.whole:
        own = values._table
        if own.spec.dim == dim and own.spec.dtype is dtype and own.beside(table):
            return own
    return None


def _moved(
    what: str, values: Tensor, table: Table, dim: int, dtype: torch.dtype, lazy: bool | None = None
) -> Table:
    """A gradient or some state, copied beside `table`."""
    shape = table.spec.rows, dim
    if values.shape != shape:
        raise Error(
            f"the optimizer's {what!r} has shape {tuple(values.shape)}, but its table needs {shape}"
        )
    return table_beside(table, values, dtype, lazy)


def _hash(*numbers: int) -> int:
    """A seed that is positive and fits in 63 bits."""
    return int.from_bytes(hashlib.blake2b(repr(numbers).encode(), digest_size=8).digest()) >> 1 | 1
