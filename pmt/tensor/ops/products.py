"""Matrix products with a table, as in retrieval and tied output layers, in blocks of its rows."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pmt.internals import OpOverload, eager, without_overrides
from pmt.store import blocks
from pmt.store.base import wide_dtype
from pmt.tensor.handlers import aten, implements, overrides
from pmt.tensor.plain import call_plainly, in_ram, is_streamed
from pmt.tensor.tensor import ManagedTensor, is_large


def multiplies_table(operands: Sequence[Tensor]) -> bool:
    """Whether a matrix product has a table that can be read, or sent to a device, in blocks."""
    strided = all(x.layout == torch.strided for x in operands)
    return strided and any(is_large(x) and x.dim() == 2 for x in operands)


def _is_read_in_blocks(operand: Tensor, *operands: Tensor) -> bool:
    """It is if it has no buffer in memory, or if the other operands are on a GPU."""
    apart = in_ram(operand) and is_large(operand) and not all(x.is_cpu for x in operands)
    return apart or is_streamed(operand)


def _in_blocks(*operands: Tensor) -> bool:
    streams = any(_is_read_in_blocks(x, *operands) for x in operands)
    return streams and all(x.layout == torch.strided for x in operands)


@implements(aten.mm.default)
def mm(op: OpOverload, left: Tensor, right: Tensor) -> Any:
    if not _in_blocks(left, right):
        return NotImplemented
    op(*(torch.empty(x.shape, dtype=x.dtype, device="meta") for x in (left, right)))
    if _is_read_in_blocks(right, left):
        return _by_blocks(left, right)
    return _by_blocks(right.t(), left.t()).t().contiguous()


def _by_blocks(left: Tensor, right: Any) -> Tensor:
    strided = right._strided
    blocks.check_walk("a matrix product", strided.numel, strided.table)
    device = right.device if is_large(left) else left.device
    shape = left.shape[0], right.shape[1]
    if strided.lead == 1:
        out = torch.empty(shape, dtype=left.dtype, device=device)
        for run in strided.runs(1):
            out[:, run.start : run.stop] = left @ strided.narrow(1, run).read().to(device)
        return out
    out = torch.zeros(shape, dtype=wide_dtype(left.dtype), device=device)
    for run in strided.runs(0):
        rows = strided.narrow(0, run).read().to(out)
        out += left[:, run.start : run.stop].to(out.dtype) @ rows
    return out.to(left.dtype)


@implements(aten.mv.default)
def mv(op: OpOverload, matrix: Tensor, vector: Tensor) -> Any:
    return torch.mm(matrix, vector[:, None])[:, 0] if _in_blocks(matrix, vector) else NotImplemented


@implements(aten.addmm.default)
def addmm(
    op: OpOverload, bias: Tensor, left: Tensor, right: Tensor, beta: Any = 1, alpha: Any = 1
) -> Any:
    # With a large bias, the product would be a plain tensor of a table's size.
    if is_large(bias) or not _in_blocks(bias, left, right):
        return NotImplemented
    product = torch.mm(left, right).mul_(alpha)
    return product.add_(bias, alpha=beta) if beta else product


@implements(aten.bmm.default)  # for einsum
def bmm(op: OpOverload, left: Tensor, right: Tensor) -> Any:
    if len(left) != len(right) or not len(left) or not _in_blocks(left, right):
        return NotImplemented
    return torch.stack([torch.mm(a, b) for a, b in zip(left, right, strict=True)])


class _Product(torch.autograd.Function):
    """`mm`, where a table's gradient is a table, written in blocks."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        needs_left, needs_right = ctx.needs_input_grad
        ctx.save_for_backward(left if needs_right else None, right if needs_left else None)
        ctx.templates = [x.detach() if is_large(x) else None for x in (left, right)]
        with without_overrides():
            return torch.mm(left, right)

    @staticmethod
    @eager
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        if gradient is None:
            return None, None
        left, right = ctx.saved_tensors
        return (
            None if right is None else _product_like(ctx.templates[0], gradient, right.t()),
            None if left is None else _product_like(ctx.templates[1], left.t(), gradient),
        )


def _product_like(template: ManagedTensor | None, left: Tensor, right: Tensor) -> Tensor:
    if template is None:
        return left @ right
    out, axis = torch.empty_like(template), template._strided.lead
    for run in template._strided.runs(axis):
        part = slice(run.start, run.stop)
        product = left @ right[:, part] if axis else left[part] @ right
        with without_overrides():
            out.narrow(axis, run.start, len(run)).copy_(product)
    return out


@overrides(torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm, torch.mv, Tensor.mv)
def matmul(function: Any, *args: Any, **kwargs: Any) -> Any:
    names = "input", {"mm": "mat2", "mv": "vec"}.get(function.__name__, "other")
    if kwargs.keys() != set(names[len(args) :]):
        return NotImplemented
    args += tuple(kwargs[name] for name in names[len(args) :])
    if len(args) != 2 or not all(isinstance(x, Tensor) and x.dim() for x in args):
        return NotImplemented
    left, right = args
    if not multiplies_table(args):
        return NotImplemented
    if not _in_blocks(*args):
        return call_plainly(function, *args)
    name, dims = function.__name__, (left.dim(), right.dim())
    if dims != {"mm": (2, 2), "mv": (2, 1)}.get(name, dims):
        return NotImplemented
    if name == "mv":  # which autocast leaves alone on the CPU
        with torch.autocast("cpu", enabled=False):
            return _Product.apply(left, right[:, None]).squeeze(-1)
    if right.dim() == 1:
        return (left @ right[:, None]).squeeze(-1)
    if right.dim() > 2:
        return (right.mT @ left.t()).mT
    device = (right if is_large(left) else left).device.type
    if torch.is_autocast_enabled(device) and torch.float64 not in (left.dtype, right.dtype):
        left, right = (x.to(torch.get_autocast_dtype(device)) for x in args)
    out = _Product.apply(left.reshape(left.shape[:-1].numel(), left.shape[-1]), right)
    return out.view(*left.shape[:-1], right.shape[1])


@overrides(F.linear)
def linear(function: Any, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    crosses = is_large(input) and input.device != weight.device
    if not crosses and (not is_large(weight) or weight.dim() != 2):
        return NotImplemented
    if in_ram(weight) and input.is_cpu:
        return call_plainly(function, input, weight, bias)
    scores = input @ weight.t()
    return scores if bias is None else scores + bias.to(scores.dtype)
