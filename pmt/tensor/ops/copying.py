"""Copies and conversions. A copy of a lazy table is lazy, and that of a gradient is as cheap."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from pmt.internals import OpOverload
from pmt.store import blocks, host
from pmt.store.base import Table
from pmt.store.init import ZEROS
from pmt.tensor.ops.pointwise import pointwise, single_value
from pmt.tensor.ops.sparse import accumulates
from pmt.tensor.plain import adopt, has_buffer, in_ram, is_streamed, run_plainly
from pmt.tensor.tables import blank
from pmt.tensor.tensor import ManagedTensor, implements, is_large, is_table, respec

aten = torch.ops.aten


@implements(aten.copy_.default)
def copy(op: OpOverload, target: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    if (
        not is_large(target)
        or not target._window.covers
        or (in_ram(target) and not is_streamed(source))
    ):
        return pointwise(op, target, source)
    if (value := single_value(source)) is not None:
        source.expand(target.shape)  # checks that it fits
        return target.fill_(value.reshape(()))
    if is_large(source) and source._window[1:] == target._window[1:]:
        to, of = target._table, source._table
        if to is of or (to.spec[:2] == of.spec[:2] and _copy_table(to, of)):
            return target
    spec, result = target._spec, pointwise(op, target, source)
    target._spec = spec  # a copy does not change whether its target is sparse
    return result


def _copy_table(target: Table, source: Table) -> bool:
    """Copy a table, unless converting its dtype would part unwritten rows from their `init`."""
    if accumulates(target, source):
        target.fill(ZEROS)
        target.accumulate(source)
        return True
    narrows = source.spec.dtype == torch.float32 and target.spec.dtype in _HALVES
    exact = source.spec.dtype == target.spec.dtype or not source.lazy or source.sparse
    if not exact and not (narrows and source.init.distribution != "constant"):
        return False
    blocks.copy(target, source)
    return True


_HALVES = (torch.float16, torch.bfloat16)


@implements(aten.clone.default, aten._to_copy.default)
def clone(op: OpOverload, tensor: ManagedTensor, /, **options: Any) -> Any:
    """Rows stay in their store whatever device is asked for. `model.cuda()` copies no weight."""
    device, dtype = options.get("device"), options.get("dtype") or tensor.dtype
    if str(device) == "meta":
        return op(tensor._window.meta(), **options)
    if not is_large(tensor) or (dtype.is_complex and has_buffer(tensor)):
        return NotImplemented
    in_module_to = isinstance(tensor, torch.nn.Parameter) and not torch.is_grad_enabled()
    if in_module_to and device and device.type != tensor.device.type and dtype == tensor.dtype:
        return ManagedTensor(tensor._table, tensor._spec)
    # Torch's allocator has pages at hand, where a new table's would first have to be faulted in.
    if in_ram(tensor) and tensor.nbytes < host.ALWAYS_FITS and str(device or "cpu") == "cpu":
        out = adopt(run_plainly(op, tensor, **options), tensor._table, tensor._spec)
    else:
        out = blank(tensor, dtype, layout=options.get("memory_format")).copy_(tensor)
    if is_table(out):
        respec(out, coo=tensor._spec.coo, saves_plain=tensor._spec.saves_plain)
    return out
