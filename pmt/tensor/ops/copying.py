"""Copies and conversions. A copy of a lazy table is lazy, and a copy of a gradient is sparse."""

from typing import Any

import torch
from torch import Tensor

from pmt.internals import OpOverload
from pmt.store import blocks, host
from pmt.store.base import Table
from pmt.store.init import ZEROS
from pmt.tensor.handlers import aten, implements
from pmt.tensor.ops.pointwise import pointwise, single_value
from pmt.tensor.ops.sparse import accumulates
from pmt.tensor.plain import adopt, has_buffer, in_ram, is_streamed, run_plainly
from pmt.tensor.tables import blank
from pmt.tensor.tensor import ManagedTensor, is_large, is_table, respec, wrap


@implements(aten.copy_.default)
def copy(op: OpOverload, target: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    """It always blocks, since the values may pass through a buffer on their way to the rows."""
    if _copy_held_rows(target, source):
        return target
    in_memory = in_ram(target) and not is_streamed(source)
    if in_memory or not is_large(target) or not target._strided.covers:
        result = pointwise(op, target, source)
        return run_plainly(op, target, source) if result is NotImplemented else result
    if (value := single_value(source)) is not None:
        source.expand(target.shape)  # checks that it fits
        return target.fill_(value.reshape(()))
    if is_large(source) and source._strided[1:] == target._strided[1:]:
        to, of = target._table, source._table
        if to is of or (to.spec[:2] == of.spec[:2] and _copy_table(to, of)):
            return target
    spec, result = target._spec, pointwise(op, target, source)
    target._spec = spec  # a copy does not change whether its target is sparse
    return result


def _copy_table(target: Table, source: Table) -> bool:
    """Copy a table, unless converting its dtype would change what unwritten rows read as."""
    if accumulates(target, source):
        target.fill(ZEROS)
        target.accumulate(source)
        return True
    to, of = target.spec.dtype, source.spec.dtype
    narrows = of == torch.float32 and to in (torch.float16, torch.bfloat16)
    exact = to == of or not source.lazy or source.sparse
    if not exact and not (narrows and source.init.distribution != "constant"):
        return False
    blocks.copy(target, source)
    return True


def _copy_held_rows(target: Tensor, source: Tensor) -> bool:
    """Copy between ranges of two lazy tables, if their unwritten rows can stay unwritten."""
    if not (isinstance(target, ManagedTensor) and isinstance(source, ManagedTensor)):
        return False
    to, of = target._table, source._table
    if not (to.lazy and of.lazy) or to is of or (target._spec.whole and source._spec.whole):
        return False
    there, here = target._strided.rows, source._strided.rows
    if there is None or here is None or len(there) != len(here) or to.spec[1:3] != of.spec[1:3]:
        return False
    if there != here and of.init.distribution != "constant":  # random values depend on the id
        return False
    if target._spec.whole:
        to.fill(of.init)
    elif repr(to.init) != repr(of.init):  # -0.0 is not 0.0
        return False
    # A row that only the target holds is overwritten with its initial values.
    held = torch.cat([_held_positions(to, there), _held_positions(of, here)]).unique()
    for at in map(blocks.as_tensor, blocks.split(held, to.spec.dim)):
        to.write(there.start + at * there.step, of.read(here.start + at * here.step))
    return True


def _held_positions(table: Table, rows: range) -> Tensor:
    distances = blocks.as_tensor(table.written()) - rows.start
    within = (distances >= 0) & (distances < len(rows) * rows.step) & (distances % rows.step == 0)
    return distances[within] // rows.step


@implements(aten.clone.default, aten._to_copy.default)
def clone(op: OpOverload, tensor: ManagedTensor, /, **options: Any) -> Any:
    """A copy for a GPU stays in the table's store. One from a GPU to the CPU goes to `Host`."""
    device: Any = options.get("device")
    dtype = options.get("dtype") or tensor.dtype
    if str(device) == "meta":
        return op(tensor._strided.meta(), **options)
    if not is_large(tensor) or (dtype.is_complex and has_buffer(tensor)):
        return NotImplemented
    leaves = device is not None and device.type != tensor.device.type
    moves_weight = isinstance(tensor, torch.nn.Parameter) and not torch.is_grad_enabled()
    if leaves and device.type == "cpu":
        if not tensor._spec.whole:
            return tensor.full_tensor(device).to(dtype)
        store = host.DEFAULT_LAZY if tensor._table.lazy else host.DEFAULT
        out = wrap(store.create(tensor._table.spec._replace(dtype=dtype))).copy_(tensor)
    elif leaves and moves_weight and dtype == tensor.dtype:  # `w.data = w.to(device)`
        return ManagedTensor(tensor._table, tensor._spec)
    # Torch's allocator has pages at hand, where a new table's would first have to be faulted in.
    elif in_ram(tensor) and tensor.nbytes < host.ALWAYS_FITS and str(device or "cpu") == "cpu":
        out = adopt(run_plainly(op, tensor, **options), tensor._table, tensor._spec)
    else:
        out = blank(tensor, dtype, layout=options.get("memory_format")).copy_(tensor)
    if is_table(out):
        spec = tensor._spec
        respec(out, coo=spec.coo, saves_plain=spec.saves_plain, padding=spec.padding)
    return out
