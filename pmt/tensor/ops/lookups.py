"""Embedding lookups. Their backward hands the store one gradient row for each bag."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pmt.errors import Error
from pmt.internals import (
    active_ddp,
    applier,
    eager,
    graph_is_kept,
    reshaped,
    without_overrides,
)
from pmt.store import blocks
from pmt.store.base import CPU, Bags, Table, wide_dtype
from pmt.store.local.backward import one_per_bag
from pmt.store.transfer import moved
from pmt.tensor.bags import (
    advice_for,
    as_integers,
    check_offsets,
    check_weights,
    checked_ids,
    device_for,
    own_integers,
    refuse_tracing,
)
from pmt.tensor.gather import can_gather, gather
from pmt.tensor.plain import has_buffer
from pmt.tensor.pullbacks import first_order, in_memory
from pmt.tensor.tables import DTYPES
from pmt.tensor.tensor import (
    ManagedTensor,
    is_slice,
    is_table,
    note_padding,
    overrides,
    refuse,
    wrap,
)


class _Lookup(NamedTuple):
    tables: Sequence[Table]  # one for each feature
    bags: Bags
    device: torch.device  # of the caller's ids
    by_frequency: bool = False
    coo: bool = False


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, lookup: _Lookup, scales: Tensor | None, *weights: ManagedTensor
    ) -> Tensor:
        out, ctx.pullback = lookup.tables[0].store.pool(lookup.tables, lookup.bags, lookup.device)
        ctx.set_materialize_grads(False)
        ctx.lookup, ctx.tables = lookup, [weight._table for weight in weights]
        if ctx.needs_input_grad[1]:  # that gradient reads the rows, so they must not change first
            ctx.save_for_backward(scales, *weights)
        return out

    @staticmethod
    @eager
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors  # raises torch's error if the graph has been freed
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        return first_order(_gradients, ctx, gradient, *saved)


_apply = applier(_Pool)


def _gradients(ctx: Any, gradient: Tensor, *saved: Tensor) -> tuple[Tensor | None, ...]:
    lookup, needed = ctx.lookup, ctx.needs_input_grad[2:]
    gradient = in_memory(gradient)
    wanted = [table for table, need in zip(ctx.tables, needed, strict=True) if need]
    tables = ctx.pullback(gradient, wanted) if wanted else []
    if tables and lookup.by_frequency:
        _divide_by_frequency(tables[0], lookup.bags.ids)
    results = [wrap(table, coo=lookup.coo) for table in tables]
    for_scales = _gradient_of_scales(lookup, gradient).to(saved[0]) if saved else None
    if not graph_is_kept():
        del ctx.lookup, ctx.pullback  # as torch frees saved tensors, although the loss may be kept
    each = iter(results)
    return None, for_scales, *[next(each) if need else None for need in needed]


def _divide_by_frequency(gradient: Table, ids: Tensor) -> None:
    distinct, counts = ids.cpu().unique(return_counts=True)
    rows = gradient.read(distinct)
    gradient.write(distinct, (rows / counts[:, None].to(rows.device)).to(rows.dtype))


def _gradient_of_scales(lookup: _Lookup, gradient: Tensor) -> Tensor:
    """The product of each id's row with its bag's gradient."""
    ids, offsets = lookup.bags[:2]
    batch, wide = len(gradient), wide_dtype(gradient.dtype)
    products = [gradient.new_empty(0, dtype=wide)]
    columns = gradient.split([table.spec.dim for table in lookup.tables], 1)
    starts = lookup.bags.starts(len(columns))
    for feature, (table, own) in enumerate(zip(lookup.tables, columns, strict=True)):
        ends = offsets[feature * batch : (feature + 1) * batch + 1]
        for run in blocks.split(range(*starts[feature : feature + 2]), table.spec.dim):
            at = torch.arange(int(run[0]), int(run[-1]) + 1, device=ids.device)
            bags = torch.searchsorted(ends, at, right=True).to(own.device) - 1
            rows = table.read(ids[at]).to(own.device, wide)
            products.append((rows * own[bags]).sum(1))
    return torch.cat(products)


def fuses(weights: Sequence[Any]) -> bool:
    """Whether `pool` can serve these features in one call."""
    tables = [w._table for w in weights if isinstance(w, ManagedTensor) and w._spec.whole]
    kinds = {(table.store, table.spec.dtype) for table in tables}
    one_owner_each = len(set(tables)) == len(set(map(id, weights)))
    return len(tables) == len(weights) and len(kinds) == 1 and one_owner_each


def pool(
    features: Sequence[ManagedTensor],
    ids: Tensor,
    offsets: Tensor,
    scales: Tensor | None = None,
    mode: Any = "sum",
    *,
    end: int | None = None,
    padding: int | None = None,
    by_frequency: bool = False,
    coo: bool = False,
) -> Tensor:
    """Look up features * batch bags. The caller has refused tracing, and owns and checks `offsets`.

    If the last offset is not the number of ids, `end` gives it. Later ids are ignored,
    as are those equal to `padding`. The ids go where `offsets` are, which `device_for` says.
    """
    tables = [weight._table for weight in features]
    dtype, device = tables[0].spec.dtype, ids.device
    if dtype not in DTYPES:
        raise Error(f"a lookup needs a table of floats, not of {dtype}")
    if isinstance(scales, ManagedTensor):
        scales = scales.full_tensor()
    with without_overrides():
        ids = as_integers("ids", ids, offsets.device)
        if scales is not None:
            check_weights(scales, ids, dtype, mode)
        kept: Any = None
        if padding is not None:
            note_padding(features[0], padding)
            kept = (ids[: offsets[-1]] != padding).nonzero()[:, 0]
            offsets = torch.searchsorted(kept, offsets)
        elif end is not None and end < ids.numel():
            kept = slice(end)
        if kept is not None:
            ids = ids[kept]
            if scales is not None:
                scales = scales[kept if type(kept) is slice else moved(kept, scales.device)]
        ids = checked_ids(tables, ids, offsets, mode)
        own = None
        if scales is not None:
            own = moved(scales.detach(), ids.device).clone(memory_format=torch.contiguous_format)
        lookup = _Lookup(tables, Bags(ids, offsets, own, mode), device, by_frequency, coo)
        return _apply(lookup, scales, *dict(zip(tables, features, strict=True)).values())


def left_to_torch(weight: Tensor) -> bool:
    """Whether to leave a lookup to torch, whose own DistributedDataParallel needs its gradients."""
    if not is_table(weight):
        return True
    ddp = active_ddp()
    return ddp is not None and has_buffer(weight) and not getattr(ddp, "shares_tables", False)


def _plain(function: Any, weight: Tensor) -> Tensor:
    if not isinstance(weight, ManagedTensor) or has_buffer(weight):
        return weight
    if not is_slice(weight):
        raise refuse(f"{function.__name__} through a rearranged or very large view", weight)
    return weight.full_tensor()


@overrides(torch.embedding)
def embedding(
    function: Any,
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    if left_to_torch(weight):
        with without_overrides():
            options = padding_idx, scale_grad_by_freq, sparse
            return torch.embedding(_plain(function, weight), indices, *options)
    assert isinstance(weight, ManagedTensor)
    if padding_idx < 0 and not scale_grad_by_freq and can_gather(weight, indices):
        return gather(weight, indices, sparse)
    refuse_tracing()
    ids = indices.reshape(-1)
    padding = None if padding_idx < 0 else padding_idx
    count, device = ids.numel(), device_for([weight], ids)
    offsets = one_per_bag(count) if device == CPU else torch.arange(count + 1, device=device)
    out = pool([weight], ids, offsets, padding=padding, by_frequency=scale_grad_by_freq, coo=sparse)
    if padding is not None:  # its row is looked up like any other, but gets no gradient
        row = weight._table.read(range(padding, padding + 1))
        out = torch.where((ids == padding).to(out.device)[:, None], row.to(out.device), out)
    return reshaped(out, (*indices.shape, out.shape[1]))


@overrides(torch.embedding_bag)
def embedding_bag(
    function: Any,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Any:
    """The three results after the first serve only torch's own backward, and are `None` here."""
    if left_to_torch(weight):
        options = mode, sparse, per_sample_weights, include_last_offset, padding_idx
        with without_overrides():
            return function(
                _plain(function, weight), indices, offsets, scale_grad_by_freq, *options
            )
    assert isinstance(weight, ManagedTensor)
    refuse_tracing()
    offsets = own_integers("offsets", offsets, device_for([weight], indices))
    if not include_last_offset:
        offsets = F.pad(offsets, (0, 1), value=indices.numel() if len(offsets) else 0)
    if padding_idx is not None:
        rows = weight.shape[0]
        if not -rows <= padding_idx < rows:
            raise Error(f"padding_idx {padding_idx} is out of range for a table of {rows} rows")
        padding_idx %= rows
    end = check_offsets(offsets, indices.numel())
    bags = indices, offsets, per_sample_weights, ("sum", "mean", "max")[mode]
    out = pool(
        [weight], *bags, end=end, padding=padding_idx, by_frequency=scale_grad_by_freq, coo=sparse
    )
    return out, None, None, None


@overrides(F.embedding)
def functional_embedding(function: Any, input: Any, weight: Any, **options: Any) -> Any:
    usual = options["padding_idx"] is None and options["max_norm"] is None
    usual = usual and not options["scale_grad_by_freq"] and not left_to_torch(weight)
    if usual and can_gather(weight, input):
        return gather(weight, input, options["sparse"])
    return check_before_max_norm(function, input, weight, **options)


@overrides(F.embedding_bag)
def functional_embedding_bag(function: Any, input: Any, *args: Any, **options: Any) -> Any:
    if advice_for(input.dtype):  # torch would fail first, at making offsets of that dtype
        as_integers("ids", input)
    return check_before_max_norm(function, input, *args, **options)


def check_before_max_norm(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Torch rescales rows before it has checked the whole call, so try the call without that."""
    if kwargs.get("max_norm") is not None:
        with torch.no_grad():
            function(*args, **kwargs | {"max_norm": None})
    return NotImplemented
