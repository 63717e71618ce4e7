"""A small `F.embedding` on a buffer in memory, which is over before a pooled lookup has started."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pmt.internals import applier, eager, graph_is_kept, read_address, without_overrides
from pmt.store.base import CPU
from pmt.tensor.bags import out_of_range, refuse_tracing
from pmt.tensor.pullbacks import first_order, in_memory
from pmt.tensor.tables import DTYPES
from pmt.tensor.tensor import ManagedTensor, wrap
from pmt_kernels import copying

_MAX_BYTES = 1 << 20  # more are worth the threads of a pooled lookup


def can_gather(weight: ManagedTensor, ids: Any) -> bool:
    """Whether `gather` can serve a lookup in a whole table that has no option but `sparse`."""
    if type(ids) is not Tensor or not ids.is_cpu or ids.dtype not in (torch.int64, torch.int32):
        return False
    if not weight._table.in_ram or ids.is_nested or ids.is_sparse or ids.is_neg():
        return False
    _, dim, dtype, _, _ = weight._table.spec
    return dtype in DTYPES and ids.numel() * dim * dtype.itemsize <= _MAX_BYTES


def gather(weight: Tensor, ids: Tensor, coo: bool) -> Tensor:
    refuse_tracing()
    with without_overrides():
        return _apply(weight, ids, coo)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: ManagedTensor, indices: Tensor, coo: bool) -> Tensor:
        table, shape = weight._table, indices.shape
        rows, dim, dtype, _, _ = table.spec
        if indices.dtype is not torch.int64 or len(shape) != 1:
            indices = indices.reshape(-1).long()
        ids = np.empty(shape.numel(), np.int64)
        out = torch.empty(*shape, dim, dtype=dtype, device=CPU)
        source = table.expose().data_ptr(), rows, dim * dtype.itemsize
        given = read_address(indices), indices.stride(0)
        if not copying.gather(*source, *given, ids, out.data_ptr()):
            raise out_of_range(ids[(ids < 0) | (ids >= rows)][0], table, rows)
        ctx.set_materialize_grads(False)
        ctx.lookup = table, ids, coo
        return out

    @staticmethod
    @eager
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None, None]:
        ctx.saved_tensors  # noqa: B018  # raises torch's error if the graph has been freed
        return None if gradient is None else first_order(_spread, ctx, gradient), None, None


_apply = applier(_Gather)


def _spread(ctx: Any, gradient: Tensor) -> Tensor:
    (table, ids, coo), gradient = ctx.lookup, in_memory(gradient)
    if gradient.dim() != 2:
        gradient = gradient.reshape(-1, table.spec.dim)
    if not graph_is_kept():
        del ctx.lookup
    return wrap(table.store.gradient_of_rows(table, torch.from_numpy(ids), gradient), coo=coo)
