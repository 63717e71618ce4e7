"""The square of a table, which an L2 term takes of every table in every step.

Op by op, it and its gradient would each pass through Python several times.
"""

from typing import Any

import torch
from torch import Tensor

from pmt.internals import applier, eager, is_traced, without_overrides
from pmt.store.host import ALWAYS_FITS
from pmt.tensor.handlers import overrides
from pmt.tensor.plain import adopt, alias, in_ram
from pmt.tensor.tensor import ManagedTensor, is_table, wrap


class _Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: ManagedTensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(weight)
        ctx.save_for_forward(weight)
        table = weight._table
        return wrap(table.store.borrow(table.expose().square(), table))

    @staticmethod
    @eager
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        (weight,) = ctx.saved_tensors  # which a hook for saved tensors may have replaced
        if gradient is None:
            return None
        if torch.is_grad_enabled() or not (in_ram(gradient) and in_ram(weight)):
            return gradient * (2 * weight)
        return adopt(alias(weight).mul(2).mul_(alias(gradient)), weight._table, weight._spec)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:
        return tangent * (2 * ctx.saved_tensors[0])


_apply = applier(_Square)


@overrides(torch.square, Tensor.square, torch.pow, Tensor.pow, Tensor.__pow__)
def square(function: Any, *args: Any, **kwargs: Any) -> Any:
    exponent = args[1] if len(args) == 2 else 2
    if kwargs or type(exponent) not in (int, float) or exponent != 2 or is_traced():
        return NotImplemented
    with without_overrides():
        weight = args[0]
        small = is_table(weight) and in_ram(weight) and weight.nbytes < ALWAYS_FITS
        return _apply(weight) if small and weight.requires_grad else NotImplemented
