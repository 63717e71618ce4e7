"""Norms, scaling and clamping of gradients, with one call to a store for all of its tables.

These are the ops of `clip_grad_norm_`, `clip_grad_value_` and GradScaler. Each leaves a row of
zeros as it is, so only the rows that a gradient holds are touched.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pmt import internals
from pmt.internals import OpOverload, is_traced, without_overrides
from pmt.store.base import RowOp, Store
from pmt.store.local.held_rows import distinct_ids
from pmt.store.profiling import profiled
from pmt.tensor.handlers import aten, implements, overrides
from pmt.tensor.ops.reductions import reduce
from pmt.tensor.ops.sparse import multiply
from pmt.tensor.strided import StridedView
from pmt.tensor.tensor import ManagedTensor, is_table, wrap

internals.allow_foreach(ManagedTensor)

_ROW_OPS: dict[Any, Any] = {function: op for op, function in internals.FOREACH_IN_PLACE.items()}
_MAX_FACTOR = torch.finfo(torch.float32).max  # a larger one may become inf, and turn 0 into NaN


class _Kinds(NamedTuple):
    """Some tensors by their positions in a list."""

    sparse: dict[tuple[Store, torch.dtype], dict[int, Any]]  # which a store takes together
    managed: dict[int, Tensor]
    plain: dict[int, Tensor]


def _is_sparse(tensor: Tensor) -> bool:
    if not is_table(tensor) or not tensor._table.sparse:
        return False
    rows, dim, dtype, _, _ = tensor._table.spec
    return dtype.is_floating_point and rows * dim > 0


def _sort(tensors: Sequence[Any], keeps_zeros: bool) -> _Kinds:
    kinds = _Kinds(defaultdict(dict), {}, {})
    for number, tensor in enumerate(tensors):
        if keeps_zeros and _is_sparse(tensor):
            kinds.sparse[tensor._table.store, tensor._table.spec.dtype][number] = tensor
        else:
            (kinds.managed if isinstance(tensor, ManagedTensor) else kinds.plain)[number] = tensor
    return kinds


def _norms(gradients: Any, order: float) -> Tensor:
    tables = [gradient._table for gradient in gradients]
    values = profiled("norm", tables, tables[0].store.norms, tables, order)
    return values.to(tables[0].spec.dtype)


def _change(gradients: Any, op: RowOp, value: Any) -> None:
    tables = [gradient._table for gradient in gradients]
    profiled(op, tables, tables[0].store.change_rows, tables, op, _number(value))


def _number(value: Any) -> float:
    return float(value.item() if isinstance(value, Tensor) else value)


def _keeps_zeros(op: RowOp, value: Any) -> bool:
    scalar = type(value) is Tensor and not value.dim() and value.is_floating_point()
    if not scalar and type(value) not in (int, float):
        return False
    if op == "mul":
        return 0 < _number(value) <= _MAX_FACTOR
    return _number(value) < 0 if op == "clamp_min" else _number(value) > 0


def _is_recorded(tensors: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in tensors)


@overrides(internals.foreach_norm)
def norm_each(
    function: Any, tensors: Sequence[Tensor], order: Any = 2, /, *rest: Any, **options: Any
) -> Any:
    with without_overrides():
        if rest or options or _is_recorded(tensors):
            return NotImplemented
        sparse, managed, plain = _sort(tensors, keeps_zeros=order > 0)
        norms = {n: torch.linalg.vector_norm(tensor, order) for n, tensor in managed.items()}
        if plain:
            norms.update(zip(plain, function([*plain.values()], order), strict=True))
        for own in sparse.values():
            norms.update(zip(own, _norms(own.values(), order).unbind(), strict=True))
    return tuple([norms[number] for number in range(len(tensors))])


@overrides(*_ROW_OPS)
def change_each(function: Any, tensors: Sequence[Tensor], /, *args: Any, **options: Any) -> Any:
    with without_overrides():
        if options or len(args) != 1 or not isinstance(value := args[0], int | float | Tensor):
            return NotImplemented
        if _is_recorded([*tensors, value]) or (isinstance(value, Tensor) and value.dim()):
            return NotImplemented
        op = _ROW_OPS[function]
        if op == "mul" and not isinstance(value, Tensor) and any(x.itemsize < 4 for x in tensors):
            return NotImplemented  # torch may round the number to 16 bits, which `mul_` does not
        sparse, managed, plain = _sort(tensors, _keeps_zeros(op, value))
        if plain:
            function([*plain.values()], value)
        for tensor in managed.values():
            getattr(tensor, f"{op}_")(value)
        for own in sparse.values():
            _change(own.values(), op, value)
            torch.autograd.graph.increment_version([*own.values()])
    return tensors


@overrides(Tensor.norm)
def norm_method(function: Any, tensor: Tensor, /, p: Any = "fro", **options: Any) -> Any:
    """The call in a user's loop, which this spares two more rounds of dispatch."""
    order = 2 if p == "fro" else p
    with without_overrides():
        usual = all(value is None or value is False for value in options.values())
        usual = usual and type(order) in (int, float) and order > 0 and tensor.is_cpu
        if usual and _is_sparse(tensor) and not _is_recorded([tensor]) and not is_traced():
            return torch.squeeze_copy(_norms([tensor], order))
    return NotImplemented


@implements(aten.linalg_vector_norm.default)
def norm(op: OpOverload, tensor: Tensor, /, order: Any = 2, *args: Any, **kwargs: Any) -> Any:
    if _is_sparse(tensor) and order > 0 and not any(args) and not any(kwargs.values()):
        return torch.squeeze_copy(_norms([tensor], order))
    return reduce(op, tensor, order, *args, **kwargs)


@implements(aten.mul_.Tensor)
def scale(op: OpOverload, tensor: Tensor, factor: Any) -> Any:
    if not _is_sparse(tensor) or not _keeps_zeros("mul", factor):
        return multiply(op, tensor, factor)
    _change([tensor], "mul", factor)
    return tensor


def _behind_values(tensor: Tensor) -> Tensor:
    """The sparse gradient whose `_values()` a tensor is, or else that tensor."""
    if isinstance(tensor, ManagedTensor) and (ids := tensor._spec.ids) is not None:
        table = tensor._table
        whole_rows = tensor._spec[:3] == StridedView.of(table, ids)[1:4]
        if whole_rows and table.sparse and torch.equal(ids, distinct_ids(table)):
            return wrap(table)
    return tensor


@implements(aten._amp_foreach_non_finite_check_and_unscale_.default)
def unscale(op: OpOverload, gradients: list[Tensor], found: Tensor, inverse: Tensor) -> None:
    """The check sees each row's sum, which may overflow although none of its terms does."""
    factor = inverse.reshape(())
    if keeps_zeros := _keeps_zeros("mul", factor):
        gradients = [*map(_behind_values, gradients)]
    sparse, managed, plain = _sort(gradients, keeps_zeros)
    if plain:
        op([*plain.values()], found, inverse)
    for gradient in filter(torch.numel, managed.values()):
        if not torch.linalg.vector_norm(gradient, math.inf).isfinite():
            found.fill_(1)
        gradient.mul_(factor)
    for own in sparse.values():
        if not _norms(own.values(), math.inf).isfinite().all():
            found.fill_(1)
        _change(own.values(), "mul", factor)
