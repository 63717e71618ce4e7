"""A table as an object: assigning its data, copying, pickling and printing it."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor

from pmt.errors import Error
from pmt.store import blocks
from pmt.store.base import Spec
from pmt.store.host import Host
from pmt.store.init import Init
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
    table = like(tensor._window.table, rows=rows, dim=dim, dtype=value.dtype)
    wrap(table).copy_(value.detach())
    rebind(tensor, table)


_may_share = torch.ops.aten._has_compatible_shallow_copy_type.default


def _guard_plain_data(tensor: Tensor, source: Tensor) -> bool:
    """`plain.data = table` would leave `plain` with a null pointer, and crash at its next use.

    It reaches no hook of the subclass, only this question to the dispatcher.
    """
    if isinstance(source, ManagedTensor) and not isinstance(tensor, ManagedTensor):
        raise Error(
            "a plain tensor's .data cannot be a managed table; "
            "use plain.data.copy_(table) or table.full_tensor()"
        )
    with torch._C.DisableTorchFunction():
        return bool(_may_share.decompose(tensor, source))


_library = torch.library.Library("aten", "IMPL")
_library.impl(_may_share, _guard_plain_data, "PythonTLSSnapshot")  # a key of subclasses alone


def _attributes(tensor: ManagedTensor) -> dict[str, Any]:
    return {k: v for k, v in vars(tensor).items() if k not in ("_window", "_whole", "_sliced")}


@overrides(Tensor.__deepcopy__)
def deepcopy(function: Any, tensor: ManagedTensor, memo: dict[Any, Any]) -> Tensor:
    if not tensor.is_leaf:
        raise Error("only a leaf of the autograd graph can be deep-copied; detach it first")
    if not tensor._whole:
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)
    table = table_of(tensor)
    if table not in memo:  # so that aliases, such as the ties in a state_dict, stay aliases
        memo[table] = table_of(tensor.detach().clone())
    result = wrap(memo[table]).requires_grad_(tensor.requires_grad)
    vars(result).update(copy.deepcopy(_attributes(tensor), memo))
    if not isinstance(tensor, torch.nn.Parameter):  # whose copies leave the gradient behind
        result.grad = copy.deepcopy(tensor.grad, memo)
    return result


@overrides(Tensor.__reduce_ex__)
def reduce(function: Any, tensor: ManagedTensor, protocol: int) -> Any:
    """Pickle the rows that a table holds. It comes back on `Host`, wherever it was.

    A dense table in a `state_dict` is saved as a plain tensor, so that file opens without pmt.
    """
    table, parameter = tensor._window.table, isinstance(tensor, torch.nn.Parameter)
    if not tensor._whole or (tensor._saves_plain and not parameter and not table.lazy):
        plain = tensor.full_tensor().detach().requires_grad_(tensor.requires_grad)
        return plain.__reduce_ex__(protocol)
    ids = blocks.as_tensor(table.written()) if table.lazy else None
    rows = tensor.full_tensor().detach() if ids is None else table.read(ids)
    state = tensor.requires_grad, _attributes(tensor)
    return _unpickle, (table.spec.rows, tuple(table.init), ids, rows.cpu(), *state)


def _unpickle(
    count: int,
    init: tuple[Any, ...],
    ids: Tensor | None,
    rows: Tensor,
    requires_grad: bool,
    attributes: dict[str, Any],
) -> ManagedTensor:
    """Users' files name this function and hold its arguments, so neither may change."""
    table = Host(lazy=ids is not None).create(Spec(count, rows.shape[1], rows.dtype))
    tensor = wrap(table)
    if ids is None:
        tensor.copy_(rows)
    else:
        table.fill(Init(*init))
        tensor[ids.cpu()] = rows.cpu()
    vars(tensor).update(attributes)
    tensor.requires_grad_(requires_grad)
    return tensor


torch.serialization.add_safe_globals([_unpickle])


@overrides(Tensor.__repr__)
def describe(function: Any, tensor: ManagedTensor, **_: Any) -> str:
    """Read only the values at the edges, which are all that torch prints of a large tensor."""
    table, corners = tensor._window.table, tensor.detach()
    facts = [f"shape={tuple(tensor.shape)}", f"dtype={tensor.dtype}", f"storage={table.store!r}"]
    if tensor.requires_grad:
        facts.append("requires_grad=True")
    prefix = "ManagedTensor("
    with torch._tensor_str.printoptions(
        threshold=0 if tensor.numel() > 100 else None, edgeitems=_EDGE
    ):
        try:
            corners = _edges(corners, 0) if tensor.numel() > 100 else fetch(corners)
            values = torch._tensor_str._tensor_str(corners, len(prefix))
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
    if hasattr(result, "setflags") and function is Tensor.numpy:
        result.setflags(write=False)  # it is a copy, so a write would be lost
    return result


@overrides(Tensor.share_memory_, Tensor.data_ptr, Tensor.storage, Tensor.__dlpack__)
@overrides(Tensor.apply_, Tensor.map_)
def needs_memory(function: Any, *args: Any, **kwargs: Any) -> Any:
    raise refuse(f"{function.__name__}(), which needs the rows in one buffer,")
