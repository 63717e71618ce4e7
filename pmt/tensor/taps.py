"""How a compiled graph, which holds only plain tensors, reaches a table and its gradient.

Each run of a graph gets a new *tap* in place of each weight: a tensor of one number, by which the
graph's ops find the weight. Its autograd node leads to the weight. The graph's backward leaves
sparse gradients with `deliver`, and that node then hands them to autograd. So hooks, accumulation
and `autograd.grad` work as in eager mode, and a pass that does not ask for a table leaves it alone.
"""

import functools
import itertools
import operator
import weakref
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from pmt import internals
from pmt.errors import Error

_numbers = itertools.count()
_handles: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class Carried:
    """A Python object that passes through a graph as a tensor, which holds its number."""

    def as_tensor(self) -> Tensor:
        """The tensor and its aliases keep the object alive. Its copies only name it."""
        _handles[number := next(_numbers)] = self
        tensor = torch.tensor([number], dtype=torch.float64, device="cpu")
        vars(tensor.untyped_storage())["handle"] = self
        return tensor

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        handle = _handles.get(int(tensor.item()))
        if not isinstance(handle, cls):
            raise Error(
                "a compiled lookup in a frozen table has lost what it saved for backward, as "
                "happens under saved_tensors_hooks that copy tensors; run it without those hooks"
            )
        return handle


class Tap(Carried):
    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        self.lookups: list[Carried] = []  # they live as long as the autograd graph does


def new_tap(weight: Any) -> Tensor | None:
    """A weight's tap, or None under torch's own DDP, which needs gradients in torch's form."""
    if (ddp := internals.active_ddp()) is not None and not getattr(ddp, "shares_tables", False):
        return None
    # This enables gradients too, as the graph may do for itself.
    with torch.inference_mode(False), internals.without_overrides_or_modes():
        return _apply(weight)


class _Deliveries(dict[int, list[Tensor]]):
    """One backward pass's gradients that no tap has yet collected, by the `id` of their weight."""


_deliveries: weakref.WeakValueDictionary[int, _Deliveries] = weakref.WeakValueDictionary()


def deliver(weight: Tensor, gradient: Tensor) -> None:
    """Leave a gradient for the next of a weight's taps that this backward pass reaches.

    That need not be the lookup's own tap, since activation checkpointing runs a graph twice.
    """
    if (waiting := _deliveries.get(current := internals.backward_pass())) is None:
        waiting = _deliveries[current] = _Deliveries()
        internals.after_backward(waiting.clear)  # the pass owns them, even if it fails
    waiting.setdefault(id(weight), []).append(gradient)


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        ctx.tap = Tap(weight)
        ctx.set_materialize_grads(False)
        # The compiler's guards compare the addresses of all inputs but parameters. They drop each
        # tap before they make the next, and so would take two for the same tensor.
        return nn.Parameter(ctx.tap.as_tensor(), requires_grad=False)

    @staticmethod
    @internals.eager
    def backward(ctx: Any, signal: Tensor | None) -> Tensor | None:
        waiting = _deliveries.get(internals.backward_pass())
        gradients = waiting.pop(id(ctx.tap.weight), None) if waiting else None
        if not internals.graph_is_kept():
            ctx.tap.lookups.clear()
        if not gradients:
            return None
        total = functools.partial(functools.reduce, operator.add, gradients)
        if signal is not None and signal.requires_grad:
            return NoSecondDerivative.apply(total, signal)
        return total()


_apply = internals.applier(_Collect)


class NoSecondDerivative(torch.autograd.Function):
    """Unlike `once_differentiable`, it is in the graph, where `autograd.grad` cannot miss it."""

    @staticmethod
    def forward(ctx: Any, backward: Any, *inputs: Tensor) -> Any:
        return backward()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise Error("a lookup in a managed table has no second derivative; pmt.unmanage the model")
