"""Lets torch's own optimizers update a table in one pass.

Torch calls a step's closure after the user's hooks and just before it updates anything. So the
tables are updated at the end of a closure that wraps the user's. Torch's `step` then runs on a
stand-in for the optimizer, which shares its state and lists only the parameters that remain.
Nothing of the optimizer itself is changed, so there is nothing to undo after an error.

A subclass's own `step` may do anything before and after it calls torch's, and no hook runs at that
call. So the subclass is given one more base, `_FusedStep`, which `super().step()` reaches first.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from pmt import internals
from pmt.errors import Error
from pmt.internals import eager, with_step_hooks, without_overrides, without_step_hooks
from pmt.optim.base import known_optimizers
from pmt.optim.builtin_rules import KINDS, GroupStep, Kind
from pmt.store.blocks import MAX_LAZY_WALK
from pmt.tensor import ManagedTensor, is_table
from pmt.tensor.blockwise import background
from pmt.tensor.tensor import get_grad


def _builtin_base(cls: type[Optimizer]) -> type[Optimizer] | None:
    """The optimizer in `KINDS` that a class derives from, unless it overrides what that one's
    `step` calls or reads."""
    for number, base in enumerate(cls.__mro__):
        if base in KINDS:
            added = {name for subclass in cls.__mro__[:number] for name in vars(subclass)}
            helpers = [name for name in added if name[0] == "_" != name[1] and hasattr(base, name)]
            return None if helpers or added & {"state", "param_groups", "defaults"} else base
    return None


def _is_step_of(base: type[Optimizer], step: object) -> bool:
    return without_step_hooks(step) is without_step_hooks(base.step)


def _has_tables(optimizer: Optimizer) -> bool:
    return any(isinstance(p, ManagedTensor) for g in optimizer.param_groups for p in g["params"])


class _FusedStep(Optimizer):
    """Stands between a subclass's `step` and torch's, in the method resolution order."""

    def step(self, *args: Any, **kwargs: Any) -> Any:
        step = super().step
        if is_dynamo_compiling() or not _has_tables(self):
            return step(*args, **kwargs)
        base, function = _builtin_base(type(self)), getattr(step, "__func__", None)
        if base is None or not _is_step_of(base, function):
            return step(*args, **kwargs)
        bare = without_step_hooks(function)

        def fused(*args: Any, **kwargs: Any) -> Any:
            positional, keywords = _divert(self, base, args, kwargs) or (args, kwargs)
            return bare(*positional, **keywords)

        # Torch runs the hooks again at this call if the parent class has ever had an instance.
        return (fused if bare is function else with_step_hooks(fused))(self, *args, **kwargs)


def _insert_fused_step(cls: type[Optimizer], base: type[Optimizer]) -> None:
    """Put `_FusedStep` before each parent through which a class inherits torch's own `step`."""
    for child in reversed(cls.__mro__):
        if not issubclass(child, base) or _is_step_of(base, child.step):
            continue
        for at, parent in enumerate(child.__bases__):
            is_last = issubclass(parent, base) and _is_step_of(base, parent.step)
            if is_last and not issubclass(child, _FusedStep):
                with contextlib.suppress(TypeError):  # Python finds no order, so it stays unfused
                    child.__bases__ = (*child.__bases__[:at], _FusedStep, *child.__bases__[at:])


def _before_any_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """A global hook, which runs before the optimizer's own hooks."""
    if is_dynamo_compiling():
        return
    known_optimizers.setdefault(id(optimizer), optimizer)
    cls = type(optimizer)
    rules = cls.__mro__[: cls.__mro__.index(Optimizer)]
    is_torchs = any(each.__module__.startswith("torch.optim.") for each in rules)
    if not is_torchs or not _has_tables(optimizer):
        return
    _refuse_endless_decay(optimizer, has_closure=any((*args[1:], kwargs.get("closure"))))
    if (base := _builtin_base(cls)) is None:
        return
    if _is_step_of(base, cls.step):
        internals.run_last_before_step(optimizer, _before_torchs_step)
    elif not issubclass(cls, _FusedStep):
        _insert_fused_step(cls, base)


def _refuse_endless_decay(optimizer: Optimizer, has_closure: bool) -> None:
    """The step would fail anyway, but halfway, and with an error that names only some op."""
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


def _before_torchs_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    """This hook stays registered, so it checks that the class has not been given another step."""
    base = None if is_dynamo_compiling() else _builtin_base(type(optimizer))
    if base is None or not _is_step_of(base, type(optimizer).step):
        return None
    return _divert(optimizer, base, args, kwargs)


def _divert(optimizer: Optimizer, base: type[Optimizer], args: Any, kwargs: Any) -> Any:
    """The arguments with which torch's `step` runs fused, or None if it cannot."""
    # With fused=True, GradScaler leaves the unscaling and the skipping to the optimizer.
    if getattr(optimizer, "found_inf", None) is not None:
        return None
    if len(args) + len(kwargs) > 2 or set(kwargs) - {"closure"} or args[0] is not optimizer:
        return None
    closure: Callable[[], Any] | None = args[1] if args[1:] else kwargs.get("closure")
    stand_in = object.__new__(base)
    vars(stand_in).update(vars(optimizer))

    def with_tables() -> Any:
        diverted[:] = args  # for the hooks that follow the step
        options.update(kwargs)
        loss = None if closure is None else closure()
        vars(stand_in).update(vars(optimizer), param_groups=_step_tables(optimizer, KINDS[base]))
        return loss

    diverted, options = [stand_in, with_tables], dict[str, Any]()
    return diverted, options


@eager
def _step_tables(optimizer: Optimizer, kind: Kind) -> list[dict[str, Any]]:
    """Update the tables that can be fused, and return groups of the other parameters."""
    remaining = []
    with without_overrides(), torch.no_grad():
        for group in optimizer.param_groups:
            work, rest = GroupStep(kind, group), []
            if len(set(map(id, group["params"]))) < len(group["params"]):  # which torch allows
                remaining.append(group)
                continue
            for parameter in group["params"]:
                # Another subclass may have a `grad` of its own.
                gradient = get_grad(parameter) if is_table(parameter) else parameter.grad
                if gradient is None:
                    continue
                state = optimizer.state.get(parameter, {})
                if not (is_table(parameter) and work.take(parameter, gradient, state)):
                    rest.append(parameter)
            work.finish()
            remaining += [group | {"params": rest}] * bool(rest)
    return remaining


register_optimizer_step_pre_hook(_before_any_step)
