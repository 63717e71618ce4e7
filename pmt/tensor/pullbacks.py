"""What the backward passes of all lookups have in common."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from pmt.errors import Error
from pmt.internals import has_no_memory
from pmt.tensor.tensor import ManagedTensor


def first_order(backward: Callable[..., Any], ctx: Any, *inputs: Tensor) -> Any:
    """Run a backward. If its results should be differentiable, an attempt at that will raise."""
    if not torch.is_grad_enabled() or not any(tensor.requires_grad for tensor in inputs):
        return backward(ctx, *inputs)
    return _NoSecondDerivative.apply(functools.partial(backward, ctx), *inputs)


class _NoSecondDerivative(torch.autograd.Function):
    """Unlike `once_differentiable`, it is in the graph, where `autograd.grad` cannot miss it."""

    @staticmethod
    def forward(ctx: Any, backward: Callable[..., Any], *inputs: Tensor) -> Any:
        return backward(*inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise Error("a lookup in a managed table has no second derivative; pmt.unmanage the model")


def in_memory(gradient: Tensor) -> Tensor:
    """A gradient whose memory holds its values."""
    if isinstance(gradient, ManagedTensor):
        return gradient.full_tensor()
    if has_no_memory(gradient) or gradient.is_neg():
        return torch.empty_like(gradient).copy_(gradient)
    return gradient
