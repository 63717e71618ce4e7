"""What autograd, GradScaler and the sparse optimizers ask of a gradient."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from pmt.internals import OpOverload, count_entries, raw_indices, raw_values
from pmt.store import blocks
from pmt.store.base import Table
from pmt.tensor.ops.pointwise import pointwise
from pmt.tensor.spec import TensorSpec
from pmt.tensor.tensor import (
    ManagedTensor,
    implements,
    is_large,
    is_table,
    overrides,
    refuse,
    respec,
    table_of,
)
from pmt.tensor.window import Window

aten = torch.ops.aten


def accumulates(target: Table, other: Table) -> bool:
    """Whether `target.accumulate(other)` is allowed."""
    alike = target.spec == other.spec and target.spec.dtype.is_floating_point
    return alike and target.sparse and other.sparse and target.beside(other)


@implements(aten.add.Tensor, aten.add_.Tensor)
def add(op: OpOverload, left: Tensor, right: Any, /, alpha: Any = 1) -> Any:
    """Autograd adds gradients here. Their bags stay unsummed for the optimizer's fused pass."""
    both = is_table(left) and is_table(right)
    if not (both and alpha == 1 and accumulates(table_of(left), table_of(right))):
        return pointwise(op, left, right, alpha=alpha)
    out: Any = left if op is aten.add_.Tensor else left.clone()
    table_of(out).accumulate(table_of(right))
    return respec(out, coo=False) if out._spec.coo and not right._spec.coo else out


@implements(aten._amp_foreach_non_finite_check_and_unscale_.default)
def unscale(op: OpOverload, gradients: list[Tensor], found: Tensor, inverse: Tensor) -> None:
    """The check sees each row's sum, which may overflow although none of its terms does."""
    for gradient in gradients:
        if not isinstance(gradient, ManagedTensor):
            op([gradient], found, inverse)
        elif gradient.numel():
            if not torch.linalg.vector_norm(gradient, torch.inf).isfinite():
                found.fill_(1)
            gradient.mul_(inverse.reshape(()))


def _held(function: Any, gradient: Tensor) -> Tensor:
    if not is_table(gradient) or not table_of(gradient).sparse:
        raise refuse(f"{function.__name__}() of something other than a row-sparse gradient")
    return blocks.as_tensor(table_of(gradient).written())


def _coo(ids: Tensor, rows: Tensor, shape: torch.Size) -> Tensor:
    indices = ids[None].to(rows.device)
    return torch.sparse_coo_tensor(indices, rows, shape, is_coalesced=True, check_invariants=False)


@overrides(Tensor.coalesce)
def coalesce(function: Any, gradient: Tensor) -> Tensor:
    ids = _held(function, gradient)
    return _coo(ids, table_of(gradient).read(ids), gradient.shape)


@overrides(Tensor.indices, raw_indices)
def indices(function: Any, gradient: Tensor) -> Tensor:
    return _held(function, gradient)[None].to(gradient.device)


@overrides(Tensor.values, raw_values)
def values(function: Any, gradient: Tensor) -> Tensor:
    """A view, since GradScaler unscales a sparse gradient by writing to its values."""
    window = Window.of(table_of(gradient), _held(function, gradient))
    return ManagedTensor(window.table, TensorSpec.of(window, sliced=True))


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
        raise refuse("a mask that does not pick whole rows")
    ids = mask.indices()[0]
    return _coo(ids, state[ids], state.shape)
