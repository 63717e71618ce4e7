"""What pmt's optimizers share: the step, and state that is colocated with each table's rows."""

from __future__ import annotations

import functools
import hashlib
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import ParamsT

from pmt import atomic
from pmt.errors import Error
from pmt.internals import eager, without_overrides
from pmt.optim import steps, usage
from pmt.optim.state import State, fitted_to, is_counter, update_state, usable_table, without_blanks
from pmt.pauses import changing
from pmt.store import blocks
from pmt.store.base import Rule, Store, Table, Update, wide_dtype
from pmt.store.profiling import profiled
from pmt.tensor import ManagedTensor, is_table, table_of, wrap
from pmt.tensor.tables import like
from pmt.tensor.tensor import get_grad, set_grad

# By id, oldest first, so that an eviction finds the state that it has to remove.
known_optimizers = weakref.WeakValueDictionary[int, torch.optim.Optimizer]()


class FusedOptimizer(torch.optim.Optimizer):
    """Takes managed and plain parameters together.

    A parameter's state is its `step` and a tensor for each name in `_STATE`. A 16-bit table also
    has the `seed` of its stochastic rounding, and float32 state. A lazy one has the entries that
    `usage.py` describes.
    A plain float16 parameter has float32 state too, since `eps` and small squares underflow in it.
    """

    _STATE: ClassVar[tuple[str, ...]] = ()
    # Options of torch's counterpart, which are off when 0 or False. Ignoring one would change the
    # result, so it is refused. `foreach` and `fused` only choose a kernel.
    _UNSUPPORTED = frozenset({"maximize", "differentiable"})
    _ROW_WISE = False  # whether a table's state has one value for each row

    def __init__(self, params: ParamsT, **defaults: Any) -> None:
        for name in ("lr", "eps", "weight_decay"):
            if not defaults.get(name, 0) >= 0:
                raise ValueError(f"{name} must not be negative, but is {defaults[name]}")
        usage.check_admit_after(defaults["admit_after"])
        super().__init__(params, defaults)
        known_optimizers[id(self)] = self

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):  # torch raises for any other type
            self._checked_rule(self.defaults | param_group)
        super().add_param_group(param_group)

    def _checked_rule(self, group: dict[str, Any]) -> Rule:
        """Every step calls this, since a program may edit a group at any time."""
        if any(map(group.get, self._UNSUPPORTED)):
            self._refuse_options(group)
        rule = self._rule(group)
        if (needed := group.get("admit_after", 1)) != 1 or type(needed) is not int:
            rule = rule._replace(admit_after=usage.check_admit_after(needed))
        return rule

    def _refuse_options(self, group: dict[str, Any]) -> None:
        for name in filter(group.get, sorted(self._UNSUPPORTED)):
            cycled = name == "momentum" and "max_momentum" in group  # by OneCycleLR or CyclicLR
            advice = "pass cycle_momentum=False to the scheduler" if cycled else "remove it"
            raise Error(
                f"a parameter group has {name}={group[name]!r}, which pmt's {type(self).__name__} "
                f"does not implement; {advice}, or use torch's optimizer, which takes managed "
                "tables too"
            )

    def _rule(self, group: dict[str, Any]) -> Rule:
        """A group's options, in the form that the stores' kernels take."""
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
                    set_grad(parameter, None)

    @eager
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update all parameters, or none: all memory is reserved before any value changes."""
        loss = None
        try:
            if closure is not None:
                with torch.enable_grad():
                    loss = closure()
            with without_overrides():
                step = self._plan()
                atomic.check_consistent(step.changed)
                launches = [store.prepare(rule, updates) for store, rule, updates in step.fused]
            apply = functools.partial(changing, self, self._apply, step, launches)
            atomic.commit("an optimizer step", step.changed, apply)
        except BaseException:
            steps.end_step()
            raise
        return loss

    def _apply(self, step: _Step, launches: list[Callable[[], None]]) -> None:
        with without_overrides():
            for launch, (_, _, updates) in zip(launches, step.fused, strict=True):
                profiled("update", (update.table for update in updates), launch)
            torch.autograd.graph.increment_version(step.weights)
            for state in step.states:
                state["step"] += 1
            for parameter, entries in step.new_state.items():
                update_state(self.state[parameter], entries)
            if step.plain:
                self._step_all_plain(step.plain)

    @torch.no_grad()
    def _step_all_plain(self, work: list[tuple[Rule, Tensor, Tensor]]) -> None:
        for rule, parameter, gradient in work:
            state = self.state[parameter]
            state["step"] += 1
            if self._widens(parameter):
                wide = parameter.float()
                self._step_plain(rule, wide, gradient.float(), state)
                parameter.copy_(wide)
            else:
                self._step_plain(rule, parameter, gradient, state)

    def _widens(self, parameter: Tensor) -> bool:
        return parameter.dtype is torch.float16 and bool(self._STATE)

    def _plan(self) -> _Step:
        """Work out a step, and make the state that it lacks, without changing anything."""
        step, number = _Step(self), -1
        for group in self.param_groups:
            rule, updates = self._checked_rule(group), []
            admits = rule.admit_after != 1
            for parameter in group["params"]:
                number += 1
                if (gradient := get_grad(parameter)) is None:
                    continue
                state = self.state.get(parameter, {})
                if step.new_state:  # torch allows a parameter to be listed twice
                    state = step.new_state.get(parameter, state)
                if not isinstance(parameter, ManagedTensor) or not parameter._spec.whole:
                    step.new_state[parameter] = self._plain_state(parameter, state)
                    step.plain.append((rule, parameter, gradient))
                    continue
                table, own = parameter._table, state
                if admits:
                    _check_admission(table)
                    state = usage.with_counters(table, own)
                if state is own and (update := self._update_if_ready(table, gradient, state)):
                    step.states.append(state)
                else:
                    update, state = self._fitted_update(table, gradient, state, number)
                    step.new_state[parameter] = state
                updates.append(update)
                step.weights.append(parameter)
                step.changed += update.changed
            step.fused += [(store, rule, each) for store, each in by_store(updates)]
        return step

    def _plain_state(self, parameter: Tensor, state: State) -> State:
        state = without_blanks(state, parameter.shape, parameter)
        if self._ROW_WISE and is_table(state.get("sum")):
            raise Error("row-wise state does not fit a plain weight; make a new optimizer")
        zeros = {name: torch.zeros_like(parameter) for name in self._STATE if name not in state}
        state = state | zeros | {"step": int(state.get("step", 0))}
        if self._widens(parameter):
            state |= {name: state[name].to(parameter.device, torch.float32) for name in self._STATE}
        return state

    def _update_if_ready(self, table: Table, gradient: Any, state: State) -> Update | None:
        """A table's update, if its gradient and state can be used as they are."""
        _, dim, dtype, _, _ = table.spec
        own, step, seed = usable_table(table, gradient, dim, dtype), state.get("step"), 0
        if own is None or not (type(step) is int or is_counter(step)):
            return None
        step = int(step)
        if table.lazy and not own.sparse:
            blocks.check_walk("a step with a dense gradient", table.spec.rows * dim, table, own)
        if dtype.itemsize == 2:
            if "seed" not in state:
                return None
            dtype, seed = torch.float32, _seed_from(int(state["seed"]), step + 1)
        tables: tuple[Table, ...] = ()
        for name in self._STATE:
            each = usable_table(table, state.get(name), 1 if self._ROW_WISE else dim, dtype)
            if each is None or each.lazy != table.lazy:
                return None
            tables += (each,)
        if not table.lazy:  # ages from when it was lazy would go stale
            return None if usage.LAST_STEP in state else Update(table, own, tables, step + 1, seed)
        records: tuple[Table, ...] = ()
        for name in usage.NAMES[: 1 + (usage.WAITING in state)]:
            each = usable_table(table, state.get(name), 1, torch.int64)
            if each is None or not each.lazy:
                return None
            records += (each,)
        if records[0].init.seed != table.init.seed + 1:  # as in `usage.stamp_of`
            return None
        return Update(table, own, tables, step + 1, seed, records)

    def _fitted_update(
        self, table: Table, gradient: Tensor, state: State, number: int
    ) -> tuple[Update, State]:
        """Convert a table's gradient and state as needed. Returns the update and the new state."""
        gradient = fitted_to("gradient", gradient, table, table.spec.dim, table.spec.dtype)
        state = _with_seed(table, usage.with_ages(table, self._fitted_state(table, state)), number)
        update = self._update_if_ready(table, gradient, state)
        assert update is not None
        return update, state | {"step": update.step}

    def _fitted_state(self, table: Table, state: State) -> State:
        """A copy of the state with every entry that the rule needs, in the table's store."""
        dim, dtype = 1 if self._ROW_WISE else table.spec.dim, wide_dtype(table.spec.dtype)
        state = without_blanks(state, (table.spec.rows, dim))
        fitted: State = {
            name: fitted_to(name, state[name], table, dim, dtype, table.lazy)
            if name in state
            else wrap(like(table, dim=dim, dtype=dtype))
            for name in self._STATE
        }
        for name in usage.NAMES if table.lazy else ():
            if name in state:
                fitted[name] = usage.own_record(table, name, state[name])
        step = state.get("step", 0)
        return (
            usage.without_usage(state) | fitted | {"step": step if is_counter(step) else int(step)}
        )

    def tensor_names(self) -> tuple[str, ...]:
        """The entries of a parameter's state that are tensors."""
        return *self._STATE, *usage.NAMES

    def fit_state(self, parameter: Tensor) -> State:
        """Create or move a table's state now, as its next step would, and return it."""
        table, state = table_of(parameter), self.state[parameter]
        fitted = usage.with_ages(table, self._fitted_state(table, state))
        groups = (g for g in self.param_groups if any(p is parameter for p in g["params"]))
        if table.lazy and any(group.get("admit_after", 1) != 1 for group in groups):
            fitted = usage.with_counters(table, fitted)
        update_state(state, fitted)
        return state

    @torch.inference_mode(False)
    def state_dict(self) -> dict[str, Any]:
        """As torch's, with state also for the trainable parameters that have had no step yet.

        `torch.distributed.checkpoint` loads only into the tensors that it finds here, in place.
        So that state is made now, and its numbers become tensors that later steps update.
        """
        for number, parameter in enumerate(p for g in self.param_groups for p in g["params"]):
            if parameter.requires_grad and not self.state.get(parameter) and not is_lazy(parameter):
                if is_table(parameter):
                    state = _with_seed(table_of(parameter), self.fit_state(parameter), number)
                else:
                    state = self._plain_state(parameter, {})
                self.state[parameter].update(state)
            state = self.state.get(parameter, {})
            for name in state.keys() & {"step", "seed"}:
                dtype = torch.float64 if name == "step" else torch.int64
                state[name] = torch.as_tensor(state[name], dtype=dtype, device="cpu")
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's, but a table's state goes to the table's store and keeps its precision.

        It also takes the state of torch's optimizer with the same rule. If that uses an option
        which this one lacks, such as `momentum`, it raises `pmt.Error` and changes nothing.
        """
        kept: dict[Tensor, State] = {}
        # These hooks run next to torch's own work, so a user's hooks see all of the state.
        with (
            self.register_load_state_dict_pre_hook(lambda _, saved: self._set_aside(saved, kept)),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(kept), True),
        ):
            super().load_state_dict(state_dict)

    def checked_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Convert a state_dict for this optimizer, or raise if it cannot resume from it."""
        kind, saved, groups = type(self).__name__, state_dict["state"], []
        if len(state_dict["param_groups"]) != len(self.param_groups):
            raise ValueError("loaded state dict has a different number of parameter groups")
        for own, group in zip(self.param_groups, state_dict["param_groups"], strict=True):
            has_state = all(saved.get(number) for number in group["params"])
            groups.append(_from_saved(group, own.get("admit_after", 1), has_state))
        states = {}
        for group in groups:
            for number in filter(saved.get, group["params"]):
                state = {name: value for name, value in saved[number].items() if value is not None}
                if state and set(state) - {"seed", *usage.NAMES} != {"step", *self._STATE}:
                    self._refuse_options(group)  # the cause, if it has one
                    raise Error(
                        f"the state of parameter {number} holds {sorted(state)}, "
                        f"which is not the state of {kind}"
                    )
                states[number] = state
            try:
                self._checked_rule(group)
            except KeyError as name:
                raise Error(f"a saved group lacks {name}, so it is not one of {kind}") from None
        return state_dict | {"state": saved | states, "param_groups": groups}

    def _set_aside(self, state_dict: dict[str, Any], kept: dict[Tensor, State]) -> dict[str, Any]:
        """Move the state that torch would cast to its parameter's dtype into `kept`."""
        state_dict = self.checked_state_dict(state_dict)
        saved = [number for group in state_dict["param_groups"] for number in group["params"]]
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        rest = state_dict["state"]
        for number, parameter in zip(saved, parameters, strict=False):
            if not rest.get(number):
                continue
            for name in rest[number].keys() & {"step", "seed"}:  # no two optimizers may share one
                if rest[number][name] is not self.state.get(parameter, {}).get(name):
                    rest[number][name] = int(rest[number][name])
            if is_table(parameter):
                kept[parameter] = self._fitted_state(table_of(parameter), rest.pop(number))
            elif self._widens(parameter):
                kept[parameter] = self._plain_state(
                    parameter, usage.without_usage(rest.pop(number))
                )
            else:
                rest[number] = usage.without_usage(rest[number])
        return state_dict


class _Step:
    """What one step will do."""

    def __init__(self, optimizer: FusedOptimizer) -> None:
        self.fused: list[tuple[Store, Rule, list[Update]]] = []
        self.plain: list[tuple[Rule, Tensor, Tensor]] = []
        self.weights: list[Tensor] = []
        self.changed: list[object] = [optimizer]  # and the tables that it changes
        self.states: list[State] = []  # in which only the count of steps changes
        self.new_state: dict[Tensor, State] = {}


def _check_admission(table: Table) -> None:
    if not table.lazy:
        raise Error(
            f"admit_after concerns lazy tables, but {table.title} is dense and has every row; "
            "make it lazy, or put it in a parameter group with admit_after=1"
        )
    if table.has_max_norm:
        table.has_max_norm = False  # until its next such lookup
        raise Error(
            f"{table.title} has both admit_after and max_norm, whose lookups write rows and so "
            "would admit ids at once; leave out one of the two"
        )


def by_store(updates: list[Update]) -> list[tuple[Store, list[Update]]]:
    """Group updates into one call for each store. Those that share rows get separate calls."""
    calls: dict[Store, dict[object, Update]] = defaultdict(dict)
    later = []
    for update in updates:
        table = update.table
        rows = table if table.buffer is None else table.buffer.data_ptr()  # which tables can share
        if calls[table.store].setdefault(rows, update) is not update:
            later.append(update)
    first = [(store, list(own.values())) for store, own in calls.items()]
    return first + by_store(later) if later else first


def _with_seed(table: Table, state: State, number: int) -> State:
    """The seed is derived and not drawn, so that the program's random numbers stay the same."""
    if table.spec.dtype.itemsize != 2:
        return state
    return {"seed": _seed_from(torch.initial_seed(), number)} | state


def _seed_from(*numbers: int) -> int:
    """A seed that is positive and fits in 63 bits."""
    return int.from_bytes(hashlib.blake2b(repr(numbers).encode(), digest_size=8).digest()) >> 1 | 1


def _from_saved(group: dict[str, Any], admit_after: int, has_state: bool) -> dict[str, Any]:
    """A saved group, which may be from one of torch's optimizers, with every option pmt's need."""
    own = {"weight_decay": 0, "admit_after": admit_after, **group}  # SparseAdam has no decay
    if "amsgrad" in own:  # before torch 2.6, a state did not tell Adam's decay from AdamW's
        own.setdefault("decoupled_weight_decay", False)
    if has_state and "admit_after" not in group:  # torch's sums have started from that value
        own.pop("initial_accumulator_value", None)
    return own
