"""Reductions and comparisons, in blocks.

One that stays within rows is applied to each block as it is. One across rows is a fold: prepare
each value, then sum them or take their largest or smallest.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from pmt.internals import OpOverload, eager, is_mutable, pytree, without_overrides
from pmt.store import blocks
from pmt.store.base import wide_dtype
from pmt.tensor.blockwise import background, map_blocks
from pmt.tensor.handlers import aten, implements, implements_all, named_arguments, overrides
from pmt.tensor.ops.pointwise import OpCall, read_block
from pmt.tensor.plain import call_plainly, in_ram, is_streamed, prefers_plain
from pmt.tensor.tensor import ManagedTensor, is_large, is_table, table_of

Prepare = Callable[[Tensor], Tensor]


@implements_all(lambda op: torch.Tag.reduction in op.tags and not is_mutable(op))
def reduce(op: OpOverload, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if not is_streamed(tensor):
        return NotImplemented
    strided = tensor._strided
    if not strided.numel:
        return op(strided.read(), *args, **kwargs)
    trial = op(torch.ones([min(2, n) for n in strided.size], dtype=tensor.dtype), *args, **kwargs)
    options = named_arguments(op, (tensor, *args), kwargs)
    named = [options["dim"]] if isinstance(options.get("dim"), int) else options.get("dim")
    dims = sorted(dim % tensor.dim() for dim in named or range(tensor.dim()))
    keepdim, lead = options.get("keepdim", False), strided.lead

    if lead not in dims:
        blocks.check_walk(op, strided.numel, strided.table)
        parts = [op(block, *args, **kwargs) for block in strided.read_blocks()]
        axis = lead if keepdim else lead - sum(dim < lead for dim in dims)
        return pytree.tree_map(lambda *each: torch.cat(each, axis), *parts)

    if not isinstance(trial, Tensor):
        return NotImplemented
    if options.get("dtype") not in (None, tensor.dtype) and not trial.is_floating_point():
        tensor = cast(ManagedTensor, tensor.to(trial.dtype))
    total = _across_rows(op, tensor, dims, options)
    if total is None:
        return NotImplemented
    return (total if keepdim else total.squeeze(dims)).to(trial.dtype)


def _across_rows(
    op: OpOverload, tensor: ManagedTensor, dims: list[int], options: dict[str, Any]
) -> Tensor | None:
    fold = functools.partial(_fold, op, tensor, dims)
    count = math.prod(tensor.shape[dim] for dim in dims)
    match name := op.overloadpacket.__name__:
        case "sum" | "amax" | "amin":
            return fold(name, _widen)
        case "max" | "min":
            return fold("amax" if name == "max" else "amin", _widen)
        case "any" | "all":
            return fold("amax" if name == "any" else "amin", Tensor.bool)
        case "count_nonzero":
            return fold("sum", Tensor.bool)
        case "mean":
            return fold("sum", _widen) / count
        case "linalg_vector_norm":
            order = options["ord"]
            if math.isinf(order):
                return fold("amax" if order > 0 else "amin", torch.abs)
            if order == 0:
                return fold("sum", Tensor.bool)
            return fold("sum", functools.partial(_power, order, 0)) ** (1 / order)
        case "var" | "std" if "correction" in options:
            squares = fold("sum", functools.partial(_power, 2, fold("sum", _widen) / count))
            correction = 1 if options["correction"] is None else options["correction"]
            variance = squares / max(0, count - correction)
            return variance if name == "var" else variance.sqrt()
    return None


def _widen(block: Tensor) -> Tensor:
    return block.double() if block.is_floating_point() else block.long()


def _power(order: float, centre: Tensor | float, block: Tensor) -> Tensor:
    centre = centre.to(block.device) if isinstance(centre, Tensor) else centre
    return (block.double() - centre).abs_().pow_(order)


def _fold_block(how: str, prepare: Prepare, dims: list[int], block: Tensor) -> Tensor:
    return getattr(prepare(block), how)(dims, keepdim=True)


def _fold(op: object, tensor: ManagedTensor, dims: list[int], how: str, prepare: Prepare) -> Tensor:
    strided = tensor._strided
    fold = functools.partial(_fold_block, how, prepare, dims)
    if not tensor._spec.whole:
        blocks.check_walk(op, strided.numel, strided.table)
        parts = list(map(fold, strided.read_blocks()))
    else:
        table = strided.table
        value = background(table)
        parts, visited = map_blocks(op, fold, [table], only=None if value is None else [table])
        if value is not None and (unwritten := table.spec.rows - visited):
            rest = fold(value.expand(1, table.spec.dim))
            parts.append(rest * unwritten if how == "sum" else rest)
    return getattr(torch.stack([part.to(tensor.device) for part in parts]), how)(0)


@implements(aten.equal.default, aten.allclose.default)
def compare(op: OpOverload, left: Tensor, right: Tensor, /, *args: Any) -> Any:
    if (not is_large(left) and not is_large(right)) or prefers_plain([left, right]):
        return NotImplemented
    same = OpCall(op, (left, right, *args), {})
    if left.shape != right.shape:
        return op is aten.allclose.default and bool(torch.isclose(left, right, *args).all())
    if is_table(left) and is_table(right):
        a, b = tables = [table_of(left), table_of(right)]
        alike = a.lazy and b.lazy and a.init == b.init and a.spec.dtype == b.spec.dtype
        return all(map_blocks(op, same, tables, only=tables if alike else None).results)
    strided = left._strided if is_large(left) else right._strided  # type: ignore[attr-defined]
    blocks.check_walk(op, strided.numel, strided.table)
    return all(
        same(*(read_block(tensor, strided.lead, run) for tensor in (left, right)))
        for run in strided.runs(strided.lead)
    )


@implements(aten._is_any_true.default)  # for detect_anomaly
def is_any_true(op: OpOverload, tensor: Tensor) -> Tensor:
    return tensor.any()


@overrides(F.mse_loss)  # a penalty on the distance from pretrained rows
def mse_loss(function: Any, input: Tensor, target: Tensor, **options: Any) -> Any:
    reduction = options.pop("reduction")
    if reduction not in ("mean", "sum") or any(value is not None for value in options.values()):
        return NotImplemented
    return getattr((input - target).square(), reduction)()


@eager
def _managed_like(template: Tensor, gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else torch.zeros_like(template).copy_(gradient)


@overrides(torch.sum, Tensor.sum, torch.mean, Tensor.mean)
def sum_with_managed_gradient(function: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Torch spreads a sum's gradient over a plain tensor of the table's size. Manage it instead."""
    if not (is_large(input) and input.requires_grad and torch.is_grad_enabled()):
        return NotImplemented
    if in_ram(input):
        return call_plainly(function, input, *args, **kwargs)
    with without_overrides():
        template, alias = input.detach(), input.view_as(input)
        alias.register_hook(functools.partial(_managed_like, template))
        if function.__name__ == "sum":
            return torch.sum(alias, *args, **kwargs)
        dtype = kwargs.pop("dtype", None) or input.dtype
        total = torch.sum(alias, *args, **kwargs, dtype=wide_dtype(dtype))
        return (total / (input.numel() // max(1, total.numel()))).to(dtype)
