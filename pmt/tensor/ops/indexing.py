"""Reading and writing rows by number: fetch the distinct rows, run the op on them, write back."""

import operator
from collections.abc import Callable
from numbers import Integral
from typing import Any, TypeGuard

import torch
from torch import Tensor

from pmt.errors import Error
from pmt.internals import OpOverload, is_mutable, pytree, root_of, without_overrides
from pmt.store.bags import advice_for, out_of_range
from pmt.tensor.handlers import aten, implements, overrides
from pmt.tensor.ops.views import Slice
from pmt.tensor.plain import can_be_plain, in_ram
from pmt.tensor.tensor import ManagedTensor, fetch, is_large, is_table

_MAX_DENSE_GRADIENT = 1 << 24  # values


def _by_rows(tensor: Tensor) -> TypeGuard[ManagedTensor]:
    """Rows go this way even where there is a buffer, so that a bad id is named."""
    if not is_large(tensor) or not tensor.dim():
        return False
    return tensor._strided.runs_over_rows or not can_be_plain(tensor)


def _numbers(tensor: ManagedTensor, index: Tensor, wraps: bool = True) -> Tensor:
    """Check an index into the first axis, and turn a mask or negative numbers into row numbers."""
    rows = tensor.shape[0]
    index = fetch(index).cpu()
    if index.dtype in (torch.bool, torch.uint8):
        if index.shape != (rows,):
            raise IndexError(f"a mask of shape {tuple(index.shape)} does not fit {rows} rows")
        return index.nonzero()[:, 0]
    if index.dtype not in (torch.int32, torch.int64):
        advice = advice_for(index.dtype)
        raise IndexError(f"an index must be int32, int64 or bool, not {index.dtype}{advice}")
    index = index.long()
    bad = (index >= rows) | (index < (-rows if wraps else 0))
    if bad.any():
        raise out_of_range(int(index[bad][0]), tensor._table, rows)
    return torch.where(index < 0, index + rows, index)


def _on_rows(op: OpOverload, tensor: ManagedTensor, ids: Tensor, arguments: Any) -> Tensor:
    """Run `op(rows, *arguments(positions))`, where `rows[positions]` stands for `tensor[ids]`."""
    distinct, positions = ids.unique(return_inverse=True)
    strided = tensor._strided.take(distinct)
    rows = strided.read()
    args, kwargs = arguments(positions.to(rows.device))
    result: Tensor = op(rows, *pytree.tree_map_only(ManagedTensor, fetch, args), **kwargs)
    if not is_mutable(op):
        return result
    strided.write(rows)
    return tensor


@implements(aten.index.Tensor, aten.index_put_.default, aten._index_put_impl_.default)
def index(op: OpOverload, tensor: Tensor, indices: list[Any], /, *args: Any) -> Any:
    first, *rest = indices
    if not _by_rows(tensor) or first is None:
        return NotImplemented
    if first.dtype == torch.bool and first.dim() > 1:  # w[w > 1] = 1
        if in_ram(tensor) or not args or args[0].dim() or any(args[1:2]):
            return NotImplemented
        return tensor.masked_fill_(first, args[0])
    return _on_rows(op, tensor, _numbers(tensor, first), lambda at: (([at, *rest], *args), {}))


@implements(aten.index_select.default, aten.index_add_.default, aten.index_copy_.default)
@implements(aten.index_fill_.int_Scalar, aten.index_fill_.int_Tensor)
def along(op: OpOverload, tensor: Tensor, dim: int, ids: Tensor, /, *args: Any, **kw: Any) -> Any:
    if not _by_rows(tensor) or dim not in (0, -tensor.dim()):
        return NotImplemented
    ids = _numbers(tensor, ids, wraps=op.overloadpacket is aten.index_fill_)
    return _on_rows(op, tensor, ids, lambda at: ((0, at, *args), kw))


@implements(aten.embedding_renorm_.default)  # for max_norm
def renorm(op: OpOverload, tensor: Tensor, ids: Tensor, /, *args: Any) -> Any:
    """Only the rows that shrink are written, so a lazy table does not come to hold the others."""
    if not _by_rows(tensor):
        return NotImplemented
    ids = _numbers(tensor, ids, wraps=False).unique()
    before = tensor._strided.take(ids).read()
    after = op(before.clone(), torch.arange(len(ids), device=before.device), *args)
    changed = (after != before).any(1)
    tensor._table.has_max_norm = True
    tensor._strided.take(ids[changed.cpu()]).write(after[changed])
    return tensor


def _needs_gradient(tensor: object) -> bool:
    return is_large(tensor) and tensor.requires_grad and torch.is_grad_enabled()


@overrides(Tensor.__getitem__)
def getitem(function: Any, tensor: ManagedTensor, key: Any) -> Any:
    if not _needs_gradient(tensor):
        return NotImplemented
    first, *rest = (key or [...]) if isinstance(key, tuple) else [key]
    if all(map(_gives_view, (first, *rest))):
        key = _fixed(key)
        return _slice(tensor, lambda base: base[key])
    # Torch takes a list of lists for a tuple of indices.
    nested = isinstance(key, list) and not all(isinstance(item, Integral) for item in key)
    if not is_table(tensor) or _gives_view(first) or nested:
        return NotImplemented
    index = torch.as_tensor(first)
    if index.dtype == torch.bool and index.dim() != 1:
        return NotImplemented
    if not index.numel() and not isinstance(first, Tensor):  # an empty list has no dtype
        index = index.long()
    ids = _numbers(tensor, index).to(tensor.device)
    if not rest:
        return torch.embedding(tensor, ids)
    distinct, positions = ids.unique(return_inverse=True)
    return torch.embedding(tensor, distinct)[positions, *rest]


def _slice(tensor: Any, select: Callable[[Tensor], Tensor]) -> Any:
    """Torch forbids writing to a custom function's view, which only a leaf can do without."""
    with without_overrides():
        if root_of(tensor).is_leaf or (tensor.numel() > _MAX_DENSE_GRADIENT and not in_ram(tensor)):
            return Slice.apply(tensor, select)
    return NotImplemented


def _gives_view(item: object) -> bool:
    if getattr(item, "ndim", None) == 0:
        return getattr(item, "dtype", None) != torch.bool
    return item is None or item is ... or type(item) in (int, slice)


def _fixed(arguments: Any) -> Any:
    """With numbers for tensors, which the caller may have changed by the time of the backward."""

    def fix(item: Any) -> Any:
        if isinstance(item, slice):
            return slice(*map(fix, (item.start, item.stop, item.step)))
        return operator.index(item) if hasattr(item, "ndim") else item

    return pytree.tree_map(fix, arguments)


@overrides(torch.select, Tensor.select, torch.narrow, Tensor.narrow)
@overrides(torch.diagonal, Tensor.diagonal)
def select(function: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not _needs_gradient(input):
        return NotImplemented
    args, kwargs = _fixed((args, kwargs))
    return _slice(input, lambda base: function(base, *args, **kwargs))


@overrides(torch.index_select, Tensor.index_select)
def index_select(function: Any, input: Tensor, dim: int, index: Tensor, **kwargs: Any) -> Any:
    if not (is_table(input) and dim in (0, -2) and input.is_floating_point()) or kwargs:
        return NotImplemented
    if index.dim() > 1:
        raise Error(f"index_select takes a vector of ids, not shape {tuple(index.shape)}")
    return torch.embedding(input, index.reshape(-1))
