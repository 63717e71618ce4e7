"""New tensors shaped like a table, and filling a table with constant or random values."""

from typing import Any

import torch
from torch import Tensor

from pmt.errors import Error
from pmt.internals import PARAMETER_MARK, OpOverload
from pmt.store import host
from pmt.store.init import Init
from pmt.tensor.blockwise import constant
from pmt.tensor.handlers import aten, implements, named_arguments
from pmt.tensor.ops.pointwise import pointwise
from pmt.tensor.plain import has_buffer, in_ram
from pmt.tensor.tables import blank
from pmt.tensor.tensor import ManagedTensor, fetch, is_large, respec, table_of


@implements(aten.empty_like.default, aten.rand_like.default, aten.randn_like.default)
@implements(aten.zeros_like.default, aten.ones_like.default, aten.full_like.default)
def filled_like(op: OpOverload, model: ManagedTensor, /, *value: Any, **options: Any) -> Any:
    if str(options.get("device")) == "meta":
        return op(model._strided.meta(), *value, **options)
    dtype, layout = options.get("dtype") or model.dtype, options.get("memory_format")
    if not is_large(model) or (dtype.is_complex and has_buffer(model)):
        return NotImplemented
    match op.overloadpacket:
        case aten.empty_like:
            return blank(model, dtype, layout=layout)
        case aten.rand_like:
            return blank(model, dtype, layout=layout).uniform_()
        case aten.randn_like:
            return blank(model, dtype, layout=layout).normal_()
    # Where memory is short, the state of torch's optimizers holds only the rows that were trained.
    dense = in_ram(model) and host.has_ample_memory(model.numel() * dtype.itemsize)
    out = blank(model, dtype, not dense, layout)
    if dense and PARAMETER_MARK in vars(model) and isinstance(out, ManagedTensor):
        respec(out, saves_plain=True)  # so that an optimizer's state_dict opens without pmt
    return out if op is aten.zeros_like.default else out.fill_(value[0] if value else 1)


@implements(aten.new_empty.default, aten.new_empty_strided.default)
@implements(aten.new_zeros.default, aten.new_ones.default, aten.new_full.default)
def new(op: OpOverload, model: ManagedTensor, /, *args: Any, **options: Any) -> Tensor:
    """The result is plain, except when autograd allocates its copy of a gradient."""
    if op is aten.new_empty_strided.default and is_large(model) and model.shape == tuple(args[0]):
        out = blank(model, options.get("dtype"))
        return respec(out, coo=model._spec.coo) if isinstance(out, ManagedTensor) else out
    return op(torch.empty(0, dtype=model.dtype, device=model.device), *args, **options)


@implements(aten.zero_.default, aten.fill_.Scalar, aten.fill_.Tensor)
def fill(op: OpOverload, tensor: ManagedTensor, /, *value: Any) -> Any:
    if not (isinstance(tensor, ManagedTensor) and tensor._strided.covers) or in_ram(tensor):
        return pointwise(op, tensor, *value)
    value = tuple(fetch(v).cpu() if isinstance(v, Tensor) else v for v in value)
    rounded = op(torch.empty((), dtype=tensor.dtype, device="cpu"), *value)
    tensor._table.fill(constant(rounded.item()))
    return tensor


@implements(aten.normal_.default, aten.uniform_.default)
def randomise(op: OpOverload, tensor: ManagedTensor, /, *args: Any, **kwargs: Any) -> Any:
    if not tensor._spec.whole:
        return pointwise(op, tensor, *args, **kwargs)
    op(torch.empty(0, dtype=tensor.dtype, device="cpu"), *args)  # checks the arguments
    _, first, second, generator = named_arguments(op, (tensor, *args), kwargs).values()
    device = "cpu" if generator is None else generator.device
    seed = int(torch.randint(2**63 - 1, (), generator=generator, device=device))
    if op is aten.normal_.default:
        table_of(tensor).fill(Init("normal", float(first), float(second), seed))
    else:
        table_of(tensor).fill(Init("uniform", float(first), float(second - first), seed))
    return tensor


@implements(aten.eye.m_out)  # for nn.init.eye_
def eye(op: OpOverload, rows: int, columns: int, *, out: ManagedTensor) -> Tensor:
    if out.shape != (rows, columns):
        raise Error(f"{op} cannot resize a managed table")
    out.zero_().diagonal().fill_(1)
    return out
