"""What autograd and the sparse optimizers ask of a gradient."""

import cmath
import math
from typing import Any, TypeGuard

import torch
from torch import Tensor

from pmt.errors import Error
from pmt.internals import OpOverload, count_entries, is_mutable, raw_indices, raw_values
from pmt.store import blocks
from pmt.store.base import Rule, Table, Update
from pmt.store.host import ALWAYS_FITS, Host
from pmt.store.local.held_rows import distinct_ids
from pmt.tensor.blockwise import map_blocks
from pmt.tensor.handlers import aten, implements, overrides
from pmt.tensor.ops.pointwise import OpCall, pointwise
from pmt.tensor.plain import has_buffer
from pmt.tensor.strided import StridedView, TensorSpec
from pmt.tensor.tables import like
from pmt.tensor.tensor import ManagedTensor, fetch, is_large, is_table, refuse, respec, wrap


def accumulates(target: Table, other: Table) -> bool:
    """Whether `target.accumulate(other)` is allowed."""
    alike = target.spec == other.spec and target.spec.dtype.is_floating_point
    return alike and target.sparse and other.sparse and target.colocated(other)


@implements(aten.add.Tensor, aten.add_.Tensor)
def add(op: OpOverload, left: Tensor, right: Any, /, alpha: Any = 1) -> Any:
    """Autograd adds gradients here. Their bags stay unsummed for the optimizer's fused pass."""
    in_place = op is aten.add_.Tensor
    if is_table(left) and is_table(right) and alpha == 1 and accumulates(left._table, right._table):
        out: Any = left if in_place else left.clone()
        out._table.accumulate(right._table)
        return respec(out, coo=False) if out._spec.coo and not right._spec.coo else out
    total = _add_to_dense(left, right, alpha, in_place)
    if total is None and alpha == 1 and not in_place:
        total = _add_to_dense(right, left, 1, False)
    return add_multiple(op, left, right, alpha=alpha) if total is None else total


def _is_coo(tensor: object) -> TypeGuard[ManagedTensor]:
    """Whether plain torch would hold a table as a sparse tensor, and so skip its absent rows."""
    return is_table(tensor) and tensor.is_sparse


@implements(aten.sub.Tensor, aten.sub_.Tensor)
def add_multiple(op: OpOverload, left: Tensor, right: Any, /, alpha: Any = 1) -> Any:
    """An infinite or NaN `alpha` reaches only the rows that a sparse tensor holds."""
    if not _is_coo(right) or cmath.isfinite(alpha):
        return pointwise(op, left, right, alpha=alpha)
    return pointwise(op, left, right * alpha)


def _add_to_dense(dense: Any, sparse: Any, alpha: Any, in_place: bool) -> Tensor | None:
    """Add a gradient's rows to a matrix in one buffer, by the kernel of a step."""
    if not is_table(sparse) or not (rows := sparse._table).sparse or not math.isfinite(alpha):
        return None
    store, (count, dim, dtype, _, _) = rows.store, rows.spec
    if dtype not in (torch.float32, torch.float64):  # whose sums would be rounded once less
        return None
    if is_table(dense) and has_buffer(dense) and dense._table.colocated(rows):
        if dense._table.spec != rows.spec:
            return None
        total = dense if in_place else _copy(dense)
    elif isinstance(store, Host) and store.addressable and not in_place:
        if type(dense) is not Tensor or dense.layout != torch.strided:
            return None
        if (dense.shape, dense.dtype, dense.device) != ((count, dim), dtype, store.device):
            return None
        total = wrap(store.borrow(dense.clone(memory_format=torch.contiguous_format), rows))
    else:
        return None
    store.update(Rule("sgd", -float(alpha)), [Update(total._table, rows)])
    return total


def _copy(dense: ManagedTensor) -> Any:
    table = dense._table
    if table.in_ram and dense.nbytes < ALWAYS_FITS:
        return wrap(table.store.borrow(table.expose().clone(), table))
    return dense.clone()


@implements(aten.mul.Tensor, aten.mul.Scalar, aten.mul_.Scalar)
@implements(aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode)
@implements(aten.div_.Tensor, aten.div_.Scalar, aten.div_.Tensor_mode, aten.div_.Scalar_mode)
def multiply(op: OpOverload, left: Any, right: Any, /, **options: Any) -> Any:
    """The rows that a sparse tensor lacks stay zero, also times NaN or divided by zero."""
    if op is aten.mul.Tensor and _is_coo(right) and not _is_coo(left):
        left, right = right, left
    if not _is_coo(left):
        return pointwise(op, left, right, **options)
    by_rows = isinstance(right, Tensor) and right.dim() > 0
    if by_rows and (op.overloadpacket in (aten.div, aten.div_) or not _broadcasts(right, left)):
        return pointwise(op, left, right, **options)
    table, factor = left._table, right if by_rows else fetch(right)
    trial = left.new_empty(1, 1), right.new_empty(1, 1).to(left.device) if by_rows else factor
    dtype = op(*trial, **options).dtype
    out = table if is_mutable(op) else like(table, dtype=dtype)
    if by_rows:
        _multiply_rows(out, table, factor)
    else:
        call = OpCall(op, (left, factor), options)
        call.bind([None, factor] if isinstance(factor, Tensor) else [None])
        map_blocks(op, call, [table], target=out, only=[table])
    return left if out is table else wrap(out, coo=True)


def _broadcasts(factor: Tensor, to: Tensor) -> bool:
    fits = torch.broadcast_shapes(factor.shape, to.shape) == to.shape
    return fits and factor.layout == torch.strided


def _multiply_rows(out: Table, table: Table, factor: Tensor) -> None:
    held = blocks.as_tensor(factor._table.written()) if _is_coo(factor) else None
    if isinstance(factor, ManagedTensor) and factor.shape != table.spec[:2]:
        factor = fetch(factor)
    elif isinstance(factor, ManagedTensor) and not factor._spec.whole:
        factor = factor.contiguous().clone()
    for ids in map(blocks.as_tensor, blocks.split(table.written(), table.spec.dim)):
        rows = table.read(ids)
        product = rows * factor.expand(table.spec[:2])[ids].to(rows.device)
        if held is not None:
            product[~torch.isin(ids, held)] = 0
        out.write(ids, product.to(out.spec.dtype))


def _sparse_table(function: Any, gradient: Tensor) -> Table:
    if not is_table(gradient) or not gradient._table.sparse:
        raise Error(f"{function.__name__}() needs a sparse gradient, and not some other table")
    return gradient._table


def _held(function: Any, gradient: Tensor) -> Tensor:
    return blocks.as_tensor(_sparse_table(function, gradient).written())


def _coo(ids: Tensor, rows: Tensor, shape: torch.Size) -> Tensor:
    indices = ids[None].to(rows.device)
    return torch.sparse_coo_tensor(indices, rows, shape, is_coalesced=True, check_invariants=False)


@overrides(Tensor.coalesce)
def coalesce(function: Any, gradient: ManagedTensor) -> Tensor:
    ids = _held(function, gradient)
    return _coo(ids, gradient._table.read(ids), gradient.shape)


@overrides(Tensor.indices, raw_indices)
def indices(function: Any, gradient: Tensor) -> Tensor:
    return _held(function, gradient)[None].to(gradient.device)


@overrides(Tensor.values, raw_values)
def values(function: Any, gradient: ManagedTensor) -> Tensor:
    """A view, since GradScaler unscales a sparse gradient by writing to its values."""
    strided = StridedView.of(table := _sparse_table(function, gradient), distinct_ids(table))
    return ManagedTensor(strided.table, TensorSpec.of(strided, sliced=True))


@overrides(count_entries)
def count(function: Any, gradient: Tensor) -> int:
    return len(_held(function, gradient))


@overrides(Tensor.is_coalesced)
def is_coalesced(function: Any, gradient: Tensor) -> bool:
    return True


@overrides(Tensor.to_dense)
def to_dense(function: Any, gradient: ManagedTensor, *args: Any, **kwargs: Any) -> Any:
    return gradient.full_tensor() if gradient.is_sparse else NotImplemented


@overrides(Tensor.sparse_mask)
def sparse_mask(function: Any, state: Tensor, mask: Tensor) -> Any:
    mask = mask.coalesce()
    if not is_large(state):
        return state.sparse_mask(mask) if not isinstance(state, ManagedTensor) else NotImplemented
    if mask.sparse_dim() != 1 or mask.shape != state.shape:
        if has_buffer(state):
            return NotImplemented
        raise refuse("a mask that does not pick whole rows", state)
    ids = mask.indices()[0]
    return _coo(ids, state[ids], state.shape)
