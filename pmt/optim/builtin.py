"""Lets torch's own optimizers update a table in one pass.

Torch calls a step's closure after the user's hooks and just before it updates anything. So the
tables are updated at the end of a closure that wraps the user's. Torch's `step` then runs on a
stand-in for the optimizer, which shares its state and lists only the parameters that remain.
Nothing of the optimizer itself is changed, so there is nothing to undo after an error.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from pmt.errors import Error
from pmt.internals import eager, run_last_before_step, without_overrides
from pmt.optim.builtin_rules import KINDS, Kind, Pass
from pmt.optim.registry import remember
from pmt.store.blocks import MAX_LAZY_WALK
from pmt.tensor import ManagedTensor, is_table
from pmt.tensor.blockwise import background


def _kind_of(optimizer: type[Optimizer]) -> Kind | None:
    """A subclass counts only if it leaves the step, and all that the step calls, as it is."""
    for number, each in enumerate(optimizer.__mro__):
        if each in KINDS:
            added = {name for subclass in optimizer.__mro__[:number] for name in vars(subclass)}
            helpers = [name for name in added if name[0] == "_" != name[1] and hasattr(each, name)]
            same = inspect.unwrap(optimizer.step) is inspect.unwrap(each.step)
            return KINDS[each] if same and not helpers else None
    return None


def _notice(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """Runs before every step of every optimizer, and before its own hooks."""
    if torch.compiler.is_compiling():
        return
    remember(optimizer)
    if not _is_torchs(type(optimizer)):
        return
    if any(isinstance(p, ManagedTensor) for g in optimizer.param_groups for p in g["params"]):
        _refuse_endless_decay(optimizer, has_closure=any((*args[1:], kwargs.get("closure"))))
        if _kind_of(type(optimizer)) is not None:
            run_last_before_step(optimizer, _divert)


def _is_torchs(optimizer: type[Optimizer]) -> bool:
    rules = optimizer.__mro__[: optimizer.__mro__.index(Optimizer)]
    return any(each.__module__.startswith("torch.optim.") for each in rules)


def _refuse_endless_decay(optimizer: Optimizer, has_closure: bool) -> None:
    """Torch would fail at the table too, but in terms of some op, and halfway through the step."""
    for group in optimizer.param_groups:
        for weight in filter(is_table, group["params"] if group.get("weight_decay") else ()):
            table = weight._table
            if table.spec.rows * table.spec.dim <= MAX_LAZY_WALK or background(table) is not None:
                continue
            if table.lazy and (weight.grad is not None or (has_closure and weight.requires_grad)):
                raise Error(
                    f"{type(optimizer).__name__}'s weight decay (weight_decay="
                    f"{group['weight_decay']}) would move all {table.spec.rows:,} rows of "
                    f"{table.title}, which is lazy; give the table weight_decay=0, or use "
                    "pmt.optim.LazyAdam or another of pmt.optim, which decay only a batch's rows"
                )


def _divert(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    # With fused=True, GradScaler leaves the unscaling and the skipping to the optimizer.
    if torch.compiler.is_compiling() or getattr(optimizer, "found_inf", None) is not None:
        return None
    if len(args) + len(kwargs) > 2 or set(kwargs) - {"closure"} or args[0] is not optimizer:
        return None
    closure: Callable[[], Any] | None = args[1] if args[1:] else kwargs.get("closure")
    stand_in = object.__new__(type(optimizer))
    vars(stand_in).update(vars(optimizer))

    def with_tables() -> Any:
        diverted[:] = args  # for the hooks that follow the step
        options.update(kwargs)
        loss = None if closure is None else closure()
        vars(stand_in).update(vars(optimizer), param_groups=_step_tables(optimizer))
        return loss

    diverted, options = [stand_in, with_tables], dict[str, Any]()
    return diverted, options


@eager
def _step_tables(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Update the tables that can be fused, and give groups of the other parameters."""
    kind, remaining = _kind_of(type(optimizer)), []
    assert kind is not None
    with without_overrides(), torch.no_grad():
        for group in optimizer.param_groups:
            work, rest = Pass(kind, group), []
            if len(set(map(id, group["params"]))) < len(group["params"]):  # which torch allows
                remaining.append(group)
                continue
            for parameter in group["params"]:
                if (gradient := parameter.grad) is None:
                    continue
                state = optimizer.state.get(parameter, {})
                if not (is_table(parameter) and work.take(parameter, gradient, state)):
                    rest.append(parameter)
            work.finish()
            remaining += [group | {"params": rest}] * bool(rest)
    return remaining


register_optimizer_step_pre_hook(_notice)
