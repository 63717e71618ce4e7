"""Running torch's own ops on a managed tensor, without a copy if its rows are in one buffer.

A dense table on `Host` or `Disk` has such a buffer, which is its tensors' real storage. Any op can
run straight on it. Its gradient and lazy optimizer state have none, but can be made dense.
"""

import contextlib
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeGuard

import torch
from torch import Tensor

from pmt import internals
from pmt.errors import Error
from pmt.internals import OpOverload, as_plain, eager, is_traced, pytree, without_overrides
from pmt.store import host
from pmt.store.base import ADD, Table, Update
from pmt.tensor.handlers import ANY_OP, aten, implements, written_arguments
from pmt.tensor.strided import TensorSpec
from pmt.tensor.tensor import ManagedTensor, become, fetch, is_large, refuse, wrap

# Their results share an argument's memory, although their schemas do not say so.
_UNDECLARED_VIEWS = {
    aten.dequantize,
    aten.unsafe_split,
    aten.unsafe_split_with_sizes,
    aten._sparse_coo_tensor_with_dims_and_tensors,
}


def has_buffer(tensor: object) -> TypeGuard[ManagedTensor]:
    return isinstance(tensor, ManagedTensor) and tensor._table.buffer is not None


def in_ram(tensor: object) -> TypeGuard[ManagedTensor]:
    """Whether something has a buffer in memory, where working in blocks would save nothing."""
    return isinstance(tensor, ManagedTensor) and tensor._table.in_ram


def is_streamed(tensor: object) -> TypeGuard[ManagedTensor]:
    """Whether something is a managed tensor that is best handled in blocks."""
    return is_large(tensor) and not tensor._table.in_ram


def can_be_plain(tensor: object) -> bool:
    """Whether any op works on something, at worst through a copy."""
    return not is_large(tensor) or tensor._table.store.addressable


def can_borrow(values: Tensor, dtype: torch.dtype) -> bool:
    """Whether something is a plain matrix that can be the buffer of a table."""
    if type(values) not in (Tensor, torch.nn.Parameter) or values.layout != torch.strided:
        return False
    aligned = values.is_contiguous() and not values.storage_offset() and not values.is_neg()
    return aligned and values.is_cpu and values.dtype is dtype


def prefers_plain(operands: Iterable[object]) -> bool:
    """Whether some operand has a buffer in memory, and dense copies of the others would fit."""
    found, size = False, 0
    for operand in operands:
        if isinstance(operand, ManagedTensor):
            table = operand._table
            if table.in_ram:
                found = True
            elif is_large(operand):
                if not (table.lazy and table.store.addressable):
                    return False
                size += _bytes(operand)
    return found and host.has_ample_memory(size)


def alias(tensor: ManagedTensor, *, writes: bool = False) -> Tensor:
    """A plain tensor over the same buffer, outside autograd."""
    spec = tensor._spec
    rows = tensor._table.expose(writes=writes)
    return rows.as_strided(spec.size, spec.stride, spec.offset)


def lent(tensor: ManagedTensor) -> Tensor:
    """An `alias` that may leave pmt's hands, and so be written at any time."""
    tensor._table.lend()
    return alias(tensor, writes=True)


def values_of(tensor: ManagedTensor, *, writes: bool = False) -> Tensor:
    """An alias if there is a buffer, and otherwise a copy."""
    table = tensor._table
    if table.buffer is not None:
        return alias(tensor, writes=writes)
    spec, summable = tensor._spec, table.sparse and table.spec.dtype.is_floating_point
    if not (spec.whole and summable and table.store.addressable):
        return fetch(tensor)
    values = torch.zeros(spec.size, dtype=table.spec.dtype, device="cpu")
    table.store.update(ADD, [Update(table.store.borrow(values), table)])
    return values


def adopt(values: Tensor, table: Table, spec: TensorSpec) -> Tensor:
    """Wrap an op's new result as a table without copying it, if it has the shape in `spec`."""
    if type(values) is not Tensor or values.layout != torch.strided or values.is_complex():
        return values
    if values.shape != spec.size or not values.is_cpu or values.is_neg():
        return values
    if values.storage_offset() or internals.has_no_memory(values):
        values = values.clone()
    if not values.is_contiguous() and not any(values.stride()):  # one value, as from a sum
        one = table.store.borrow(values.as_strided((1, 1), (1, 1)), table)
        return ManagedTensor(one, TensorSpec(spec.size, values.stride(), 0, None, whole=False))
    if spec.whole or (len(spec.size) == 2 and spec.strided(table).lead == 0):
        return wrap(table.store.borrow(values.contiguous(), table))
    if spec.strided(table).covers and values.stride() == spec.stride:
        rows = values.as_strided(table.spec[:2], (table.spec.dim, 1))
        return ManagedTensor(table.store.borrow(rows, table), TensorSpec.of(spec.strided(table)))
    return values


class _AsPlain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: ManagedTensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.like = tensor._table, tensor._spec
        return as_plain(tensor)

    @staticmethod
    @eager
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        if type(gradient) is not Tensor or gradient.requires_grad or gradient.is_sparse:
            return gradient
        return adopt(gradient.detach(), *ctx.like)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:
        return tangent


_apply_as_plain = internals.applier(_AsPlain)


def call_plainly(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call one of torch's functions on buffers in memory, at its own speed and with its own
    rounding. The gradients that it makes come back managed."""
    if is_traced():
        return NotImplemented

    def plain(value: Any) -> Any:
        if not in_ram(value):
            return value
        value._table.expose()
        return _apply_as_plain(value)

    with without_overrides():
        return function(*map(plain, args), **kwargs)


def run_on_small(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """A short cut for a pointwise op that makes a new tensor from small buffers in memory."""
    plain, model = list(args), None
    for number, value in enumerate(args):
        if isinstance(value, ManagedTensor):
            table, spec = value._table, value._spec
            if not table.in_ram or spec.sliced or _bytes(value) >= host.ALWAYS_FITS:
                return NotImplemented
            plain[number] = table.expose() if spec.whole else alias(value)
            model = value if model is None or spec.whole else model
    if model is None or (kwargs and any(isinstance(value, Tensor) for value in kwargs.values())):
        return NotImplemented
    return adopt(op(*plain, **kwargs), model._table, model._spec)


@implements(ANY_OP)
def run_plainly(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """Run any op on buffers, and on copies that are written back if they change."""
    managed: dict[int, ManagedTensor] = {}
    _replace((args, kwargs), lambda tensor: managed.setdefault(id(tensor), tensor))
    in_place = op.is_view or torch.Tag.inplace_view in op.tags
    # State that was unpickled is in a lazy store of its own, but no larger than its weight.
    largest = max([_bytes(tensor) for tensor in managed.values() if has_buffer(tensor)], default=-1)
    for tensor in managed.values():
        copies = can_be_plain(tensor) or (tensor._table.lazy and _bytes(tensor) <= largest)
        if not (has_buffer(tensor) if in_place else copies):
            raise refuse(op.overloadpacket.__name__, tensor)
    written = {id(tensor) for tensor in written_arguments(op, args, kwargs)}
    _check_capacity(op, args, kwargs, list(filter(is_large, managed.values())))
    if in_place or op.overloadpacket in _UNDECLARED_VIEWS:
        for tensor in filter(has_buffer, managed.values()):
            tensor._table.lend()  # the result is a plain view
    writes = in_place or op.namespace == "c10d"  # whose schemas do not say what they write
    plain = {key: values_of(x, writes=writes or key in written) for key, x in managed.items()}
    if not written:  # some ops keep what their backward needs only if asked to
        for key, values in plain.items():
            values.requires_grad_(managed[key].requires_grad)
    args, kwargs = _replace((args, kwargs), lambda tensor: plain[id(tensor)])
    result = op(*args, **kwargs)
    originals = {id(plain[key]): managed[key] for key in written & managed.keys()}
    for key in written & managed.keys():
        _write_back(op, managed[key], plain[key])
    if isinstance(result, tuple):
        return tuple(originals.get(id(each), each) for each in result)
    return originals.get(id(result), result)


def _replace(value: Any, function: Callable[[ManagedTensor], Any]) -> Any:
    """Map the managed tensors in an op's arguments, at a tenth of the cost of a pytree."""
    if isinstance(value, ManagedTensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([_replace(item, function) for item in value])
    if type(value) is dict:
        return {key: _replace(item, function) for key, item in value.items()}
    return value


def _write_back(op: OpOverload, tensor: ManagedTensor, values: Tensor) -> None:
    """Apply to a managed tensor what an op did to its plain alias or copy."""
    spec, table = tensor._spec, tensor._table
    if table.buffer is None:
        if values.shape != spec.size:
            raise Error(f"{op.overloadpacket.__name__} cannot resize {table.title}")
        tensor._strided.write_blocks(values)
    elif values.untyped_storage().data_ptr() != table.buffer.untyped_storage().data_ptr():
        raise Error(f"{table.title} cannot take another storage; assign a tensor to its .data")
    elif (values.shape, values.stride(), values.storage_offset()) != spec[:3]:
        strided = tensor._strided.shaped_like(values)
        become(tensor, table, TensorSpec.of(strided, sliced=spec.sliced))


def _bytes(tensor: ManagedTensor) -> int:
    return math.prod(tensor._spec.size) * tensor._table.spec.dtype.itemsize


def _check_capacity(op: OpOverload, args: Any, kwargs: Any, large: list[ManagedTensor]) -> None:
    """Refuse an op whose copies and results would not fit, before the system kills the process."""
    if (size := sum(map(_bytes, large))) < host.ALWAYS_FITS or op.is_view:
        return
    if internals.is_mutable(op) or torch.Tag.reduction in op.tags:
        size = 0
    else:
        with contextlib.suppress(RuntimeError):  # the size of its result depends on the values
            size = _result_bytes(op, args, kwargs)
    size += sum(_bytes(tensor) for tensor in large if not has_buffer(tensor))
    host.check_capacity(f"{op.overloadpacket.__name__} on {large[0]._table.title}", size)


def _result_bytes(op: OpOverload, args: Any, kwargs: Any) -> int:
    def meta(tensor: Tensor) -> Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    args, kwargs = pytree.tree_map_only(Tensor, meta, (args, kwargs))
    if "device" in kwargs:
        kwargs["device"] = torch.device("meta")
    results = pytree.tree_leaves(op(*args, **kwargs))
    return sum(result.nbytes for result in results if isinstance(result, Tensor))
