"""A table as an object: assigning its data, printing it and converting it to Python."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from pmt.errors import Error
from pmt.internals import format_values, may_share_data, without_overrides_or_modes
from pmt.tensor.tables import like
from pmt.tensor.tensor import (
    ManagedTensor,
    fetch,
    is_large,
    is_table,
    overrides,
    rebind,
    refuse,
    table_of,
    wrap,
)

_EDGE = 3  # rows or columns that a repr shows at each end


@overrides(Tensor.data.__set__)  # type: ignore[attr-defined]
def assign_data(function: Any, tensor: ManagedTensor, value: Tensor) -> None:
    """Share another table's rows, or move a plain tensor's into the store."""
    if not isinstance(value, Tensor):
        raise TypeError(f".data must be a tensor, not {type(value).__name__}")
    if value is tensor:
        return
    if is_table(value):
        return rebind(tensor, table_of(value))
    if value.dim() != 2 or value.is_meta or not value.is_floating_point():
        found = f"{value.dtype} of shape {tuple(value.shape)} on {value.device}"
        raise Error(f"a managed table's .data must be a matrix of floats, not {found}")
    rows, dim = value.shape
    table = like(tensor._table, rows=rows, dim=dim, dtype=value.dtype)
    wrap(table).copy_(value.detach())
    rebind(tensor, table)


def _guard_plain_data(tensor: Tensor, source: Tensor) -> bool:
    """`plain.data = table` would leave `plain` with a null pointer, and crash at its next use.

    It reaches no hook of the subclass, only this question to the dispatcher.
    """
    if isinstance(source, ManagedTensor) and not isinstance(tensor, ManagedTensor):
        raise Error(
            "a plain tensor's .data cannot be a managed table; "
            "use plain.data.copy_(table) or table.full_tensor()"
        )
    with without_overrides_or_modes():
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
    if is_large(tensor):
        raise refuse(f"{function.__name__}()")
    result = function(fetch(tensor).requires_grad_(tensor.requires_grad), *args, **kwargs)
    if hasattr(result, "setflags"):
        result.setflags(write=False)  # it is a copy, so a write would be lost
    return result


@overrides(Tensor.share_memory_, Tensor.data_ptr, Tensor.storage, Tensor.__dlpack__)
@overrides(Tensor.apply_, Tensor.map_, Tensor.map2_, getattr(Tensor, "const_data_ptr", None))
def needs_memory(function: Any, *args: Any, **kwargs: Any) -> Any:
    raise refuse(f"{function.__name__}(), which needs the rows in one buffer,")
