"""Views and aliases. They share the table, so a write through any of them shows in all."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pmt.internals import PARAMETER_MARK, OpOverload, eager, is_mutable, pytree, without_overrides
from pmt.store import blocks
from pmt.tensor.handlers import aten, implements, implements_all
from pmt.tensor.strided import TensorSpec
from pmt.tensor.tables import blank
from pmt.tensor.tensor import ManagedTensor

_SLICING = {aten.slice, aten.select, aten.split, aten.split_with_sizes, aten.unbind}


def _alias(base: ManagedTensor, spec: TensorSpec) -> ManagedTensor:
    # A view of a normal tensor shares its version counter, which an inference tensor cannot have.
    if torch.is_inference_mode_enabled() == base.is_inference():
        return ManagedTensor(base._table, spec)
    with torch.inference_mode(base.is_inference()):
        return ManagedTensor(base._table, spec)


@implements(aten.detach.default, aten.alias.default)
def detach(op: OpOverload, tensor: ManagedTensor) -> ManagedTensor:
    spec = tensor._spec
    if PARAMETER_MARK in tensor.__dict__:
        spec = spec._replace(saves_plain=True, tied=False)
    return _alias(tensor, spec)


@implements(aten.detach_.default)
def detach_in_place(op: OpOverload, tensor: ManagedTensor) -> ManagedTensor:
    return tensor  # autograd has done the work, unless inference_mode left none to do


@implements(aten._unsafe_view.default)
@implements_all(lambda op: op.is_view and not is_mutable(op))
def view(op: OpOverload, base: ManagedTensor, /, *args: Any, **kwargs: Any) -> Any:
    if op.overloadpacket is aten.unbind:
        blocks.check_walk(op, base.numel(), base._table)
    views = op(base._strided.meta(), *args, **kwargs)
    if any(v.dtype != base.dtype or v.is_neg() for v in pytree.tree_leaves(views)):
        return NotImplemented

    def managed(meta: Tensor) -> ManagedTensor:
        picks = op.overloadpacket in _SLICING or meta.numel() < base.numel()
        strided = base._strided.shaped_like(meta)
        return _alias(base, TensorSpec.of(strided, sliced=base._spec.sliced or picks))

    return pytree.tree_map(managed, views)


class Slice(torch.autograd.Function):
    """A view whose gradient is a table that holds just the rows in view."""

    @staticmethod
    def forward(ctx: Any, base: Tensor, select: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.template, ctx.select = base.detach(), select
        with without_overrides():
            return select(base)

    @staticmethod
    @eager
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        if gradient is None:
            return None, None
        with without_overrides():
            total = blank(ctx.template, None, lazy=True)
            ctx.select(total).copy_(gradient)
        return total, None
