"""What the four optimizers share: the step over tables, and state that lives beside the rows."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from pmt.errors import Error
from pmt.store import blocks
from pmt.store.base import Rule, Store, Table, Update, wide_dtype
from pmt.tensor import is_table, table_of, wrap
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
            fused: dict[tuple[Store, Rule], list[tuple[Tensor, Update]]] = {}
            plain = []
            for number, (rule, parameter) in enumerate(self._parameters()):
                if (gradient := parameter.grad) is None:
                    continue
                if is_table(parameter):
                    update = self._prepare(parameter, gradient, number)
                    fused.setdefault((update.table.store, rule), []).append((parameter, update))
                else:
                    plain.append((rule, parameter, gradient))
            for (store, rule), work in fused.items():
                store.update(rule, [update for _, update in work])
                for parameter, update in work:
                    self.state[parameter]["step"] = update.step
                torch.autograd.graph.increment_version([parameter for parameter, _ in work])
            for rule, parameter, gradient in plain:
                state = self.state[parameter]
                for name in self._STATE:
                    if name not in state:
                        state[name] = torch.zeros_like(parameter)
                state["step"] = int(state.get("step", 0)) + 1
                self._step_plain(rule, parameter, gradient, state)
        return loss

    def _parameters(self) -> list[tuple[Rule, Tensor]]:
        rules = [(self._rule(group), group["params"]) for group in self.param_groups]
        return [(rule, parameter) for rule, parameters in rules for parameter in parameters]

    def _prepare(self, parameter: Tensor, gradient: Tensor, number: int) -> Update:
        table, state = table_of(parameter), self.state[parameter]
        rows, dim, dtype = table.spec[:3]
        own = _fitted("gradient", gradient, table, dim, dtype)
        if not own.sparse:
            blocks.check_walk("a step with a dense gradient", rows * dim, table, own)
        tables = tuple(self._state_table(state, name, table) for name in self._STATE)
        step, seed = state.setdefault("step", 0) + 1, 0
        if dtype.itemsize == 2:
            # Derived and not drawn, so that the program's other random numbers stay as they were.
            seed = _hash(state.setdefault("seed", _hash(torch.initial_seed(), number)), step)
        return Update(table, own, tables, step, seed)

    def _state_table(self, state: dict[str, Any], name: str, table: Table) -> Table:
        """Make a table of state, or make sure that it still suits a weight that may have moved."""
        dim, dtype = 1 if self._ROW_WISE else table.spec.dim, wide_dtype(table.spec.dtype)
        if name in state:
            own = _fitted(f"optimizer state {name!r}", state[name], table, dim, dtype)
        else:
            own = like(table, dim=dim, dtype=dtype)
        if not is_table(state.get(name)) or table_of(state[name]) is not own:
            state[name] = wrap(own)
        return own

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's, but a table's state goes beside its rows and keeps its precision."""
        saved = [number for group in state_dict["param_groups"] for number in group["params"]]
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        rest, loaded = dict(state_dict["state"]), {}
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
                for name in self._STATE:
                    self._state_table(state, name, table_of(parameter))
        super().load_state_dict(state_dict | {"state": rest})
        self.state.update(loaded)


def _fitted(what: str, values: Tensor, table: Table, dim: int, dtype: torch.dtype) -> Table:
    shape = table.spec.rows, dim
    if values.shape != shape:
        raise Error(f"the {what} has shape {tuple(values.shape)}, but its table needs {shape}")
    return table_beside(table, values, dtype)


def _hash(*numbers: int) -> int:
    """A seed that is positive and fits in 63 bits."""
    return int.from_bytes(hashlib.blake2b(repr(numbers).encode(), digest_size=8).digest()) >> 1 | 1
