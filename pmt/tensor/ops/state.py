"""A table as an object: assigning its data, printing it and converting it to Python."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from pmt import internals
from pmt.errors import Error
from pmt.internals import OpOverload, format_values, may_share_data
from pmt.tensor.handlers import aten, implements, overrides
from pmt.tensor.placeholder import ready
from pmt.tensor.plain import can_be_plain, can_borrow, has_buffer, in_ram, lent, values_of
from pmt.tensor.tables import like
from pmt.tensor.tensor import ManagedTensor, fetch, is_table, note_padding, rebind, refuse, wrap

_EDGE = 3  # rows or columns that a repr shows at each end


@overrides(Tensor.data.__set__)  # type: ignore[attr-defined]
def assign_data(function: Any, tensor: ManagedTensor, value: Tensor) -> None:
    """Share a table's rows, or on a dense `Host` a plain tensor's. Copy any other values."""
    if not isinstance(value, Tensor):
        raise TypeError(f".data must be a tensor, not {type(value).__name__}")
    if value is tensor:
        return
    if is_table(value):
        note_padding(tensor, *value._spec.padding)
        return rebind(tensor, value._table)
    if value.dim() != 2 or value.is_meta or not value.is_floating_point():
        found = f"{value.dtype} of shape {tuple(value.shape)} on {value.device}"
        raise Error(f"a managed table's .data must be a matrix of floats, not {found}")
    rows, dim = value.shape
    if (own := tensor._table).in_ram:
        shared = lent(value) if in_ram(value) else value.data
        if type(shared) is Tensor and shared.layout == torch.strided and shared.storage_offset():
            shared = torch.from_dlpack(shared)  # the same memory, as a storage that starts there
        if can_borrow(shared, value.dtype):
            return rebind(tensor, own.store.borrow(shared, own))
    if type(value) is torch.nn.Parameter:
        raise Error(
            f"{own.title} in {own.store!r} cannot share the memory of this parameter, so the two "
            "would not be tied; give both modules the same parameter, or use .data.copy_()"
        )
    table = like(tensor._table, rows=rows, dim=dim, dtype=value.dtype)
    wrap(table).copy_(value.detach())
    rebind(tensor, table)


@implements(aten.set_.source_Tensor)  # for parametrizations
def set_to(op: OpOverload, tensor: Tensor, source: Tensor) -> Any:
    if not isinstance(tensor, ManagedTensor):
        return op(tensor, lent(source)) if has_buffer(source) else _refuse_sharing()
    assign_data(op, tensor, source)
    return tensor


def _refuse_sharing() -> NoReturn:
    raise Error(
        "a plain tensor's .data cannot be a managed table that is lazy or sharded; "
        "use plain.data.copy_(table) or table.full_tensor()"
    )


def _guard_plain_data(tensor: Tensor, source: Tensor) -> bool:
    """`plain.data = table` would leave `plain` with a null pointer, and crash at its next use.

    That assignment calls no hook of the subclass, only this op.
    """
    ready(source)
    if isinstance(source, ManagedTensor) and not isinstance(tensor, ManagedTensor):
        if not has_buffer(source):
            _refuse_sharing()
        lent(source)
    with internals.without_overrides_or_modes():
        return bool(may_share_data.decompose(tensor, source))


_library = torch.library.Library("aten", "IMPL")
_library.impl(may_share_data, _guard_plain_data, "PythonTLSSnapshot")  # a key of subclasses alone


@overrides(Tensor.__repr__)
def describe(function: Any, tensor: ManagedTensor, **_: Any) -> str:
    """Read only the values at the edges, which are all that torch prints of a large tensor."""
    table, corners = tensor._table, tensor.detach()
    facts = [f"shape={tuple(tensor.shape)}", f"dtype={tensor.dtype}", f"storage={table.store!r}"]
    if tensor.requires_grad:
        facts.append("requires_grad=True")
    prefix, elided = "ManagedTensor(", tensor.numel() > 100
    try:
        corners = _edges(corners, 0) if elided else fetch(corners)
        values = format_values(corners, len(prefix), _EDGE, elided)
    except Error as error:  # a debugger should still be able to show a table with lost shards
        values = f"<{error}>"
    return f"{prefix}{values}, {', '.join(facts)})"


def _edges(view: Tensor, axis: int) -> Tensor:
    if axis == view.dim():
        return fetch(view)
    size = view.shape[axis]
    if size <= 2 * _EDGE + 1:
        return _edges(view, axis + 1)
    head, tail = view.narrow(axis, 0, _EDGE + 1), view.narrow(axis, size - _EDGE, _EDGE)
    return torch.cat([_edges(head, axis + 1), _edges(tail, axis + 1)], axis)


@overrides(Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__format__)
def convert(function: Any, tensor: ManagedTensor, *args: Any, **kwargs: Any) -> Any:
    if function is Tensor.__format__ and tensor.dim():
        return NotImplemented
    if not can_be_plain(tensor):
        raise refuse(f"{function.__name__}()", tensor)
    shares = function in (Tensor.numpy, Tensor.__array__)
    values = values_of(tensor, writes=shares).requires_grad_(tensor.requires_grad)
    result = function(values, *args, **kwargs)
    if shares and has_buffer(tensor):
        tensor._table.lend(result)  # which its views keep alive
    elif shares:
        result.setflags(write=False)  # it is a copy, so a write would be lost
    return result


@overrides(Tensor.data_ptr, getattr(Tensor, "const_data_ptr", None), Tensor.__dlpack__)
@overrides(Tensor.storage, Tensor.apply_, Tensor.map_, Tensor.map2_, Tensor.share_memory_)
def needs_memory(function: Any, *args: Any, **kwargs: Any) -> Any:
    def plain(tensor: Any) -> Any:
        if not isinstance(tensor, ManagedTensor):
            return tensor
        if not has_buffer(tensor):
            raise refuse(f"{function.__name__}()", tensor)
        if function is Tensor.share_memory_ and not tensor._table.in_ram:
            raise Error(f"share_memory_() would move {tensor._table.title} from Disk to memory")
        return lent(tensor).requires_grad_(tensor.requires_grad)

    if function is Tensor.share_memory_:
        table = args[0]._table
        if table.sparse and table.store.addressable:
            return args[0]  # `Module.share_memory` passes gradients too, which stay private
    result = function(first := plain(args[0]), *map(plain, args[1:]), **kwargs)
    return args[0] if result is first else result


@overrides(Tensor.untyped_storage)
def storage(function: Any, tensor: ManagedTensor) -> Any:
    if has_buffer(tensor):
        tensor._table.lend()
    return NotImplemented


@internals.before_fully_shard
def guard_against_fully_shard(parameters: Sequence[Tensor]) -> None:
    for parameter in parameters:
        if isinstance(parameter, ManagedTensor):
            raise Error(
                f"fully_shard would replace {parameter._table.title} with a plain tensor; pass the "
                "managed tables as ignored_params, or shard only the dense layers"
            )
