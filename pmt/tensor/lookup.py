"""A lookup as autograd sees it. Modules, collections and indexing all call `look_up`."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pmt import internals
from pmt.errors import Error
from pmt.internals import is_profiling, is_traced, without_overrides
from pmt.store import blocks
from pmt.store.bags import Bags, checked_bags
from pmt.store.base import Table, wide_dtype
from pmt.store.lookup import Forward, Lookup
from pmt.store.profiling import profiled
from pmt.tensor.plain import has_buffer
from pmt.tensor.tables import DTYPES
from pmt.tensor.taps import NoSecondDerivative
from pmt.tensor.tensor import ManagedTensor, fetch, is_table, note_padding, wrap

_Rows = Callable[[], list[Tensor]]  # gives the rows of each feature's ids
_Start = Callable[[Lookup[Table]], Forward[Table]]
_Call = tuple[Lookup[Table], list[Table], bool, bool, _Start]  # the list has the distinct tables


def look_up(
    lookup: Lookup[Any], by_frequency: bool = False, coo: bool = False, start: _Start | None = None
) -> Any:
    """Run a lookup in weights that are `in_one_store`, and give the tuple of its results.

    The options are torch's `scale_grad_by_freq`, which takes one feature, and `sparse`.
    `start` takes the place of the store's.
    """
    if is_traced():
        refuse_tracing()
    weights, ids, offsets, scales, _, _, padding, _, _ = lookup
    if len(weights) == 1:
        owners = tables = [weights[0]._table]
    else:
        tables = [weight._table for weight in weights]
        by_table = dict(zip(tables, weights, strict=True))
        owners, weights = list(by_table), list(by_table.values())
    if (dtype := tables[0].spec.dtype) not in DTYPES:
        raise Error(f"a lookup needs a table of floats, not of {dtype}")
    for weight in () if padding is None else weights:
        note_padding(weight, padding)
    if type(scales) is ManagedTensor:
        scales = scales.full_tensor()
    with without_overrides():
        if not tables[0].expects_update and torch.is_grad_enabled():
            tables[0].expects_update = not tables[0].store.remote
            tables[0].store.expect_update([w._table for w in weights if w.requires_grad])
        if type(ids) is not Tensor or type(offsets) is ManagedTensor:
            ids, offsets = fetch(ids), fetch(offsets)  # type: ignore[arg-type]
        lookup = tuple.__new__(Lookup, (tables, ids, offsets, scales) + lookup[4:])  # noqa: RUF005
        call = lookup, owners, by_frequency, coo, start or tables[0].store.start
        if is_profiling():
            return profiled("lookup", tables, _apply, call, scales, *weights)
        return _apply(call, scales, *weights)


def in_one_store(weights: Sequence[Any]) -> bool:
    """Whether some weights are whole tables of one store and dtype, each under one tensor."""
    first, owners = getattr(weights[0], "_table", None), dict[Table, Tensor]()
    for weight in weights:
        if not isinstance(weight, ManagedTensor) or not weight._spec.whole or first is None:
            return False
        table = weight._table
        alike = table.store is first.store and table.spec.dtype is first.spec.dtype
        if not alike or owners.setdefault(table, weight) is not weight:
            return False
    return True


def left_to_torch(weight: Tensor) -> bool:
    """Whether torch must do a lookup: in a view, or for its own DDP, which needs its gradients."""
    if not is_table(weight):
        return True
    ddp = internals.active_ddp()
    return ddp is not None and has_buffer(weight) and not getattr(ddp, "shares_tables", False)


def refuse_tracing() -> None:
    """Tracers see only torch's ops, so they would record a lookup as its empty output buffer."""
    if is_traced():
        raise Error(
            "a lookup in a managed table cannot run under torch.jit.trace, torch.export, make_fx "
            "or torch.func; use pmt.export, or pmt.unmanage the model"
        )


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, scales: Tensor | None, *weights: ManagedTensor) -> Any:
        lookup, tables, by_frequency, coo, start = call
        forward = start(lookup)
        counted = checked_bags(lookup).ids if by_frequency else None
        scaled = None
        if scales is not None and ctx.needs_input_grad[1]:
            ctx.save_for_backward(scales, *weights)  # its gradient reads the rows as they are now
            bags = checked_bags(lookup._replace(padding_idx=None))
            scaled = lookup.tables, bags, lookup.padding_idx, _fetching(lookup.tables, bags)
        ctx.state = forward, tables, coo, counted, scaled
        ctx.set_materialize_grads(False)
        return tuple(forward.wait())

    @staticmethod
    @internals.eager
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors  # raises torch's error if the graph has been freed
        if torch.is_grad_enabled():
            inputs = [each for each in (*gradients, *saved) if each is not None]
            if any(each.requires_grad for each in inputs):
                return NoSecondDerivative.apply(lambda: _backward(ctx, gradients, saved), *inputs)
        return _backward(ctx, gradients, saved)


_apply = internals.applier(_LookUp)


def _backward(ctx: Any, given: Sequence[Any], saved: Sequence[Tensor]) -> tuple[Any, ...]:
    if given[0] is None and all(each is None for each in given):
        return (None,) * len(ctx.needs_input_grad)
    forward, tables, coo, counted, scaled = ctx.state
    gradients, wanted = [*map(_in_memory, given)], tables
    if (scaled or len(tables) > 1) and False in (needed := ctx.needs_input_grad[2:]):
        wanted = list(itertools.compress(tables, needed))
    if not wanted:
        results = {}
    elif is_profiling():
        results = profiled("backward", wanted, forward.backward, gradients, wanted)
    else:
        results = forward.backward(gradients, wanted)
    if counted is not None and results:
        results[tables[0]].divide_rows(*counted.cpu().unique(return_counts=True))
    for_scales = _gradient_of_scales(saved[0], gradients[0], *scaled) if scaled else None
    if not internals.graph_is_kept():
        del ctx.state  # as torch frees saved tensors, although the loss may be kept
    if len(tables) == len(results) == 1:  # as for a module, which is worth skipping the loop
        return None, for_scales, wrap(results[tables[0]], coo)
    for_weights = [wrap(results[t], coo) if t in results else None for t in tables]
    return None, for_scales, *for_weights


def _in_memory(gradient: Any) -> Any:
    """A gradient whose memory holds its values, as the kernels need."""
    if type(gradient) is ManagedTensor:
        return gradient.full_tensor()
    if gradient is not None and (internals.has_no_memory(gradient) or gradient.is_neg()):
        return torch.empty_like(gradient).copy_(gradient)
    return gradient


def _fetching(tables: Sequence[Table], bags: Bags) -> _Rows | None:
    """From a remote store, the rows come with the lookup, so that backward need not wait."""
    if not tables[0].store.remote:
        return None
    lengths = [end - start for start, end in itertools.pairwise(bags.starts(len(tables)))]
    return functools.cache(tables[0].store.start(Lookup(tables, bags.ids, lengths=lengths)).wait)


def _gradient_of_scales(
    scales: Tensor,
    gradient: Tensor,
    tables: Sequence[Table],
    bags: Bags,
    padding: int | None,
    fetched: _Rows | None,
) -> Tensor:
    """The dot product of each id's row with its bag's gradient, or 0 for an id that was skipped."""
    batch, wide = len(gradient), wide_dtype(gradient.dtype)
    products = [gradient.new_empty(0, dtype=wide)]
    columns = gradient.split([table.spec.dim for table in tables], 1)
    starts = bags.starts(len(columns))
    for feature, (table, own) in enumerate(zip(tables, columns, strict=True)):
        ends = bags.offsets[feature * batch : (feature + 1) * batch + 1]
        for run in blocks.split(range(*starts[feature : feature + 2]), table.spec.dim):
            at = torch.arange(int(run[0]), int(run[-1]) + 1, device=bags.ids.device)
            numbers = torch.searchsorted(ends, at, right=True).to(own.device) - 1
            rows = fetched()[feature][at - starts[feature]] if fetched else table.read(bags.ids[at])
            products.append((rows.to(own.device, wide) * own[numbers]).sum(1))
    result = torch.cat(products)
    if padding is not None:
        result.masked_fill_((bags.ids == padding).to(result.device), 0)
    return F.pad(result, (0, scales.numel() - len(result))).view(scales.shape).to(scales)
