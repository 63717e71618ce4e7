"""A lookup as `torch.compile` sees it: one opaque op forward, and one backward.

The ops take taps for weights, and run the eager lookup and its autograd node.
"""

import itertools
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from pmt import internals
from pmt.errors import Error
from pmt.store.lookup import Lookup, Mode
from pmt.tensor.lookup import in_one_store, look_up
from pmt.tensor.taps import Carried, Tap, deliver
from pmt.tensor.tensor import ManagedTensor, is_table

_TAGS = [torch.Tag.cudagraph_unsafe]  # a replay would skip their Python

_sites = itertools.count()


def fits_in_graph(lookup: Lookup[Any]) -> bool:
    """Whether `look_up_in_graph` can take a lookup. The compiler traces this, and guards it."""
    weights, ids, offsets, scales, mode, _, padding, _, _ = lookup
    if not _is_compiling_to_run() or not _share_a_store(weights):
        return False
    if not all(_is_plain(each) for each in (ids, offsets, scales) if each is not None):
        return False
    if padding is not None and not -_rows(weights) <= padding < _rows(weights):
        return False
    if mode == "rows":
        return True
    return ids.dim() == 2 if offsets is None else ids.dim() == offsets.dim() == 1


def look_up_in_graph(lookup: Lookup[Any], by_frequency: bool = False, coo: bool = False) -> Tensor:
    """Trace a `look_up` that has one result."""
    weights, ids, offsets, scales, mode, _, padding, include_last, allow_trailing = lookup
    if mode == "rows":
        batch = list(ids.shape)
    elif offsets is None:
        batch = [ids.shape[0]]
    else:
        batch = [max(offsets.shape[0] - int(include_last), 0) // len(weights)]
    specs = [weight._table.spec for weight in weights]
    internals.allow_tied_objects()
    differentiable = torch.is_grad_enabled()
    result, _ = torch.ops.pmt_compile.look_up(
        [weight._tap for weight in weights],
        ids,
        offsets,
        scales,
        mode,
        None if padding is None else padding % _rows(weights),
        include_last,
        allow_trailing,
        by_frequency,
        coo,
        differentiable,
        differentiable and scales is not None and scales.requires_grad,
        [*batch, sum([spec.dim for spec in specs])],
        specs[0].dtype,
        _new_site(),
    )
    return result


@internals.run_while_tracing
def _is_compiling_to_run() -> bool:
    """`torch.export` and `torch.func` use the compiler too, and must reach the eager refusal.

    Freezing would make a constant of a tap, which serves one run.
    """
    return not (torch.compiler.is_exporting() or internals.is_traced() or internals.is_freezing())


@internals.run_while_tracing
def _new_site() -> str:
    """Tells equal lookups apart. The compiler would merge them, and so lose a gradient."""
    return f"lookup {next(_sites)}"


def _share_a_store(weights: Sequence[Any]) -> bool:
    """`in_one_store` on the CPU, but without the `id`s that would tie a graph to one model."""
    for weight in weights:
        if not is_table(weight) or weight._table.store.device.type != "cpu" or weight._tap is None:
            return False
        table, first = weight._table, weights[0]._table
        if table.store is not first.store or table.spec.dtype != first.spec.dtype:
            return False
    tied = [weight for weight in weights if weight._spec.tied]
    return all(a is b or a._table is not b._table for a, b in itertools.combinations(tied, 2))


def _is_plain(value: Any) -> bool:
    is_managed = isinstance(value, ManagedTensor)
    return isinstance(value, Tensor) and not is_managed and not value.is_nested


def _rows(weights: Sequence[ManagedTensor]) -> int:
    return weights[0]._table.spec.rows


class _Saved(Carried):
    """An eager lookup's autograd node, which no backward pass reaches except through an op."""

    def __init__(self, result: Tensor, weights: Sequence[Tensor]) -> None:
        result.data = result.new_empty(0)  # it only has to keep its node alive
        self._result, self._weights = result, list({id(each): each for each in weights}.values())

    def backward(self, gradient: Tensor) -> Tensor | None:
        """Deliver the weights' gradients, and give that of the per-sample weights."""
        node: Any = self._result.grad_fn
        _, for_scales, *for_weights = node.apply(gradient)
        for weight, own in zip(self._weights, for_weights, strict=True):
            if own is not None:
                deliver(weight, own)
        return for_scales


@torch.library.custom_op("pmt_compile::look_up", mutates_args=(), tags=_TAGS)
def _forward_op(
    taps: list[Tensor],
    ids: Tensor,
    offsets: Tensor | None,
    scales: Tensor | None,
    mode: str,
    padding_idx: int | None,
    include_last_offset: bool,
    allow_trailing_ids: bool,
    by_frequency: bool,
    coo: bool,
    differentiable: bool,
    learns_scales: bool,
    shape: list[int],
    dtype: torch.dtype,
    site: str,
) -> tuple[Tensor, Tensor]:
    """Give the lookup's result, and the handle of what its backward needs."""
    owners = [Tap.of(tap) for tap in taps]
    weights = [owner.weight for owner in owners]
    if not in_one_store(weights):
        raise Error("in a compiled collection, features that share rows must share one parameter")
    if scales is not None:
        scales = scales.detach()
        if learns_scales:  # they are saved, and the compiler may reuse their memory
            scales = scales.clone().requires_grad_()
    options = cast(Mode, mode), None, padding_idx, include_last_offset, allow_trailing_ids
    with torch.set_grad_enabled(differentiable):
        [tracked] = look_up(Lookup(weights, ids, offsets, scales, *options), by_frequency, coo)
    result = tracked.data.contiguous()
    saved = _Saved(tracked, weights)
    for owner in owners:
        owner.lookups.append(saved)
    return result, saved.as_tensor()


@torch.library.custom_op("pmt_compile::backward", mutates_args=(), tags=_TAGS)
def _backward_op(saved: Tensor, gradient: Tensor, scales: Tensor | None) -> tuple[Tensor, Tensor]:
    """Give the taps' gradient, whose only use is to keep this op in the graph, and the scales'."""
    with torch.no_grad():  # the tables' gradients keep this copy, whose memory is not reused
        for_scales = _Saved.of(saved).backward(gradient.clone())
    return torch.zeros_like(saved), saved.new_empty(0) if for_scales is None else for_scales


@_forward_op.register_fake
def _forward_shapes(taps: list[Tensor], ids: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    *_, shape, dtype, _ = others
    return ids.new_empty(shape, dtype=dtype), torch.empty_like(taps[0])


@_backward_op.register_fake
def _backward_shapes(saved: Tensor, _: Tensor, scales: Tensor | None) -> tuple[Tensor, Tensor]:
    for_scales = saved.new_empty(0) if scales is None else scales.new_empty(scales.shape)
    return torch.empty_like(saved), for_scales


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    taps, _, _, scales, *_ = inputs
    learns_scales = scales is not None and scales.requires_grad
    ctx.trains = [tap.requires_grad for tap in taps]
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(output[1], scales if learns_scales else None)


def _differentiate(ctx: Any, gradient: Tensor, _: Any) -> tuple[Any, ...]:
    saved, scales = ctx.saved_tensors
    signal, for_scales = _backward_op(saved, gradient, scales)
    gradients: list[Any] = [None] * len(ctx.needs_input_grad)
    gradients[0] = [signal if trains else None for trains in ctx.trains]
    gradients[3] = None if scales is None else for_scales
    return tuple(gradients)


_forward_op.register_autograd(_differentiate, setup_context=_save)
