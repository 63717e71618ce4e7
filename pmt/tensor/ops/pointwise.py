"""Every pointwise op, through one mechanism: apply it to blocks of its operands."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pmt.errors import Error
from pmt.internals import OpOverload, is_mutable, names_of, run_fallback, schema
from pmt.store import blocks, host
from pmt.store.base import Table
from pmt.tensor import plain
from pmt.tensor.blockwise import background, constant, map_blocks
from pmt.tensor.handlers import aten, implements_all, written_arguments
from pmt.tensor.strided import StridedView, reach
from pmt.tensor.tables import blank, colocated_table, like
from pmt.tensor.tensor import ManagedTensor, fetch, is_large, is_table, respec, table_of, wrap

_UNTAGGED = {"copy", "fill", "zero", "floor_divide", "__ior_", "__iand_", "__ixor_"}

# In their first argument these are x -> a * x + b, so one that keeps 0 and 1 keeps every value.
_AFFINE = {aten.add_, aten.sub_, aten.mul_, aten.addcmul_, aten.addcdiv_}


def _is_pointwise(op: OpOverload) -> bool:
    """Torch tags only some overloads of an op, and often not the in-place one."""
    name = op.overloadpacket.__name__.removesuffix("_")
    if op.namespace != "aten" or len(schema(op).returns) != 1 or torch.Tag.reduction in op.tags:
        return False
    packet = getattr(aten, name, op.overloadpacket)
    siblings = (getattr(packet, overload) for overload in packet.overloads())
    return name in _UNTAGGED or any(torch.Tag.pointwise in other.tags for other in (op, *siblings))


class OpCall:
    """An op with its arguments, which pickles for the shards. Its large operands are left as holes,
    which each block fills."""

    def __init__(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._op, self._count = names_of(op), len(args)
        values: dict[Any, Any] = dict(enumerate(args)) | kwargs
        self._holes = [key for key, value in values.items() if isinstance(value, Tensor)]
        self._values = values | dict.fromkeys(self._holes)

    def bind(self, operands: Sequence[Tensor | None]) -> None:
        """Fill the holes for all blocks. Each `None` stays a hole."""
        self._values |= zip(self._holes, operands, strict=True)
        self._holes = [key for key in self._holes if self._values[key] is None]

    def __call__(self, *operands: Tensor) -> Tensor:
        """Runs on the first operand's device, which on a shard may not be the caller's."""
        values = self._values | dict(zip(self._holes, operands, strict=True))
        for key, value in values.items() if operands else ():
            if isinstance(value, Tensor) and value.dim():
                values[key] = value.to(operands[0].device)
        args = [values.pop(position) for position in range(self._count)]
        return getattr(getattr(aten, self._op[0]), self._op[1])(*args, **values)


@implements_all(_is_pointwise)
def pointwise(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    result = NotImplemented if is_mutable(op) else plain.run_on_small(op, args, kwargs)
    if result is not NotImplemented:
        return result
    operands = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    model = next(filter(is_large, operands), None)
    if model is None:
        return NotImplemented
    target = next(iter(written_arguments(op, args, kwargs)), None)
    if plain.prefers_plain(operands) and (target is None or not plain.is_streamed(target)):
        result = plain.run_plainly(op, *args, **kwargs)
        alike = [x for x in operands if is_large(x) and x._spec.size == result.shape]
        is_new = alike and target is None
        return plain.adopt(result, alike[0]._table, alike[0]._spec) if is_new else result
    call = OpCall(op, args, kwargs)
    shape = torch.broadcast_shapes(*(operand.shape for operand in operands))
    if target is not None and target.shape != shape:
        raise Error(f"{op} cannot write a result of shape {tuple(shape)} to {tuple(target.shape)}")
    # A trial without values finds the result's dtype, and any bad argument before a row changes.
    trial = (torch.empty(0, dtype=x.dtype, device=x.device) if x.dim() else x for x in operands)
    dtype = call(*map(fetch, trial)).dtype
    if dtype.is_complex and all(map(plain.can_be_plain, operands)):
        return NotImplemented

    operands = [x if x is target else _independent(x, target, model) for x in operands]
    if model._spec.whole and model.shape == shape and (target is None or is_table(target)):
        tables = [table_of(x) if is_table(x) and x.shape == shape else None for x in operands]
        scalars = [None if t else single_value(x) for t, x in zip(tables, operands, strict=True)]
        if all(t or s is not None for t, s in zip(tables, scalars, strict=True)):
            call.bind(scalars)
            out = _over_tables(op, call, [table for table in tables if table], target, dtype)
            return respec(out, coo=all(x._spec.coo for x in operands if is_table(x)))
    if target is None:
        blocks.check_walk(op, shape.numel(), model._table)
        sized = next((x for x in operands if is_large(x) and x.shape == shape), None)
        if sized is None:
            host.check_capacity(f"a result of shape {tuple(shape)}", shape.numel() * dtype.itemsize)
            target = torch.empty(shape, dtype=dtype, device=model.device)
        else:
            target = blank(sized, dtype)
    _over_blocks(op, call, operands, target, model)
    return target


def _independent(operand: Tensor, target: Tensor | None, model: ManagedTensor) -> Tensor:
    """The operand in a form that can be read in blocks while the target is being written."""
    if operand.layout == torch.sparse_coo:
        if not model._spec.whole or operand.shape != model.shape:
            return operand.to_dense()
        operand = wrap(colocated_table(table_of(model), operand), coo=True)
    elif isinstance(operand, ManagedTensor) and not is_large(operand):
        return fetch(operand)
    elif isinstance(operand, ManagedTensor) and isinstance(target, ManagedTensor):
        own, written = operand._strided, target._strided
        if own.table is written.table and (own[:4] != written[:4] or own.ids is not written.ids):
            return operand.clone()
    return operand


def single_value(operand: Tensor) -> Tensor | None:
    """A plain operand that is one value, perhaps expanded, without the expansion."""
    if isinstance(operand, ManagedTensor) or operand.layout != torch.strided or not operand.numel():
        return None
    if reach(operand.shape, operand.stride()):
        return None
    return operand.detach().as_strided([1] * operand.dim(), [1] * operand.dim()).clone()


def _over_tables(
    op: OpOverload, call: OpCall, inputs: list[Table], target: Tensor | None, dtype: torch.dtype
) -> ManagedTensor:
    """Apply an op to whole tables, on their shards, and to as few rows as gives the same result."""
    backgrounds = [background(table) for table in inputs]
    uniform = all(value is not None for value in backgrounds)
    if target is None:
        dense = next((table for table in inputs if not table.lazy), inputs[0])
        if not uniform:
            blocks.check_walk(op, dense.spec.rows * dense.spec.dim, dense)
        target = wrap(like(dense, dtype=dtype))
    assert isinstance(target, ManagedTensor)
    out = table_of(target)
    if op.overloadpacket in _AFFINE and _keeps_values(call, out, backgrounds[1:]):
        if inputs[1:]:
            map_blocks(op, call, inputs, target=out, only=inputs[1:])
    elif uniform:
        value = call(*backgrounds).item()  # type: ignore[arg-type]
        map_blocks(op, call, inputs, target=out, only=inputs)
        if repr(init := constant(value)) != repr(out.init):  # -0.0 is not 0.0
            out.fill(init, keep_written=True)
    else:
        map_blocks(op, call, inputs, target=out)
    return target


def _keeps_values(call: OpCall, target: Table, others: list[Tensor | None]) -> bool:
    """Whether an affine op leaves a row as it is where its other operands are unwritten."""
    known = [value for value in others if value is not None]
    # In fewer bits, a factor that moves other values may leave 1 as it is.
    probe = torch.tensor([[0, 1]], dtype=torch.float64, device=target.store.device)
    return len(known) == len(others) and torch.equal(call(probe.clone(), *known), probe)


def _over_blocks(
    op: OpOverload, call: OpCall, operands: list[Tensor], target: Tensor, model: ManagedTensor
) -> None:
    """Apply an op to views of any geometry and to plain tensors, passing blocks through here."""
    shape = target.shape
    if not shape.numel():
        return
    sources = [_expanded(operand, shape) for operand in operands]
    out = _expanded(target, shape)
    guide = out if isinstance(out, StridedView) else _expanded(model, shape)
    assert isinstance(guide, StridedView)
    tables = [x.table for x in (*sources, out) if isinstance(x, StridedView)]
    blocks.check_walk(op, shape.numel(), *tables)
    axis = guide.lead
    for run in guide.runs(axis):
        read = functools.partial(read_block, axis=axis, run=run)
        if op is aten.copy_.default:  # which need not read what it overwrites
            result = read(sources[1]).to(target.dtype).expand(guide.narrow(axis, run).size)
        else:
            result = call(*map(read, sources))
        if isinstance(out, StridedView):
            out.narrow(axis, run).write(result)
        else:
            read(out).copy_(result)


def _expanded(operand: Tensor, shape: torch.Size) -> StridedView | Tensor:
    if isinstance(operand, ManagedTensor):
        return operand._strided.shaped_like(operand._strided.meta().expand(shape))
    # A 0-d tensor stays one, or it would count for more in type promotion.
    return operand.expand(shape) if operand.dim() else operand


def read_block(source: StridedView | Tensor, axis: int, run: range) -> Tensor:
    source = source._strided if isinstance(source, ManagedTensor) else source
    if isinstance(source, StridedView):
        return source.narrow(axis, run).read()
    return source.narrow(axis, run.start, len(run)) if source.dim() else source


@implements_all(lambda op: op.overloadpacket.__name__.startswith("_foreach_"))
def foreach(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """Torch's fallback kernel loops over the lists, and each op in that loop comes back here."""
    result = run_fallback(op, *args, **kwargs)
    torch.autograd.graph.increment_version(written_arguments(op, args, kwargs))  # as they would
    return result
