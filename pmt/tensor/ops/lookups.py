"""Torch's embedding functions, each of which becomes a `Lookup`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pmt.errors import Error
from pmt.internals import without_overrides
from pmt.store.bags import advice_for, as_integers
from pmt.store.base import CPU
from pmt.store.lookup import Lookup, Mode
from pmt.tensor.deferring import look_up_one
from pmt.tensor.graph import fits_in_graph, look_up_in_graph
from pmt.tensor.handlers import compiles, overrides
from pmt.tensor.lookup import left_to_torch
from pmt.tensor.plain import has_buffer
from pmt.tensor.tensor import ManagedTensor, is_slice, refuse

_ROWS = tuple(Lookup._field_defaults.values())
_MODES: tuple[Mode, ...] = "sum", "mean", "max"  # by torch's numbers


def _in_torch(function: Any, weight: Tensor, *args: Any) -> Any:
    """Run torch's own lookup, on a plain copy of the weight unless that has a buffer."""
    with without_overrides():
        if isinstance(weight, ManagedTensor) and not has_buffer(weight):
            if not is_slice(weight):
                raise refuse(f"{function.__name__} through a rearranged or very large view", weight)
            weight = weight.full_tensor()
        return function(weight, *args)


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
        return _in_torch(function, weight, indices, padding_idx, scale_grad_by_freq, sparse)
    lookup = Lookup([weight], indices, padding_idx=None if padding_idx < 0 else padding_idx)
    return look_up_one(lookup, scale_grad_by_freq, sparse)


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
        return _in_torch(function, weight, indices, offsets, scale_grad_by_freq, *options)
    if padding_idx is not None:
        rows = weight.shape[0]
        if not -rows <= padding_idx < rows:
            raise Error(f"padding_idx {padding_idx} is out of range for a table of {rows} rows")
        padding_idx %= rows
    bags = [weight], indices, offsets, per_sample_weights, _MODES[mode], None, padding_idx
    lookup = Lookup(*bags, include_last_offset, allow_trailing_ids=True)
    return look_up_one(lookup, scale_grad_by_freq, sparse), None, None, None


@overrides(F.embedding)
def functional_embedding(function: Any, input: Any, weight: Any, **options: Any) -> Any:
    """The usual call goes straight to the lookup, which saves a second round of dispatch."""
    usual = options["padding_idx"] is None and options["max_norm"] is None
    usual = usual and type(input) is Tensor and input.is_cpu and not left_to_torch(weight)
    if usual and weight._table.store.device is CPU:
        lookup = tuple.__new__(Lookup, ([weight], input, *_ROWS))  # skips a call in Python
        return look_up_one(lookup, options["scale_grad_by_freq"], options["sparse"])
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


# Under `torch.compile`, these stand in for the bodies of torch's functions. A call that writes rows
# breaks the graph, and so does one that torch would refuse, which then raises as in eager mode.


@compiles(F.embedding)
def embedding_in_graph(
    function: Any,
    input: Tensor,
    weight: ManagedTensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    lookup = Lookup([weight], input, padding_idx=padding_idx)
    if max_norm is not None or not fits_in_graph(lookup):
        return NotImplemented
    return look_up_in_graph(lookup, scale_grad_by_freq, sparse)


@compiles(F.embedding_bag)
def embedding_bag_in_graph(
    function: Any,
    input: Tensor,
    weight: ManagedTensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    mode: Mode = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Any:
    refused = mode not in _MODES or (mode == "max" and (scale_grad_by_freq or sparse))
    bags = [weight], input, offsets, per_sample_weights, mode, None, padding_idx
    lookup = Lookup(*bags, include_last_offset, allow_trailing_ids=True)
    if refused or max_norm is not None or not fits_in_graph(lookup):
        return NotImplemented
    return look_up_in_graph(lookup, scale_grad_by_freq, sparse)
