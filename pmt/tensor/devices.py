"""Calls that mix a table with tensors on another device, as under a model on a GPU.

Rows stay in their store, so such a call first copies some of its operands. That happens above
autograd, which then takes each gradient back to the device of its tensor.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pmt.internals import fused_steps, pytree, unscale_gradients, wait_for_accelerators
from pmt.tensor import autocast
from pmt.tensor.handlers import ACROSS_DEVICES, overrides
from pmt.tensor.ops.products import multiplies_table
from pmt.tensor.tensor import ManagedTensor, is_large, is_table, respec

# In torch too, these take tensors on two devices, or read only the metadata of one.
_ANY_DEVICE = {
    *("copy_", "to", "type_as", "new_tensor", "set_", "__set__", "is_set_to", "is_same_size"),
    *("view_as", "expand_as", "reshape_as", "result_type", "_has_compatible_shallow_copy_type"),
}
# These pair up the tensors of some lists, and each pair may have a device of its own.
_OVER_LISTS = ("_foreach_", "_amp_", "_fused_")

_IN_PLACE_OPERATORS = {"__setitem__"} | {
    f"__i{name}__"
    for name in "add sub mul div truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
}
_PICKING = {"__getitem__", "index_select", "narrow", "select"}
_LOOKUPS = {torch.embedding, torch.embedding_bag}
_PRODUCTS = {
    *(torch.matmul, Tensor.matmul, Tensor.__matmul__, F.linear),
    *(torch.mm, Tensor.mm, torch.mv, Tensor.mv),
}


@overrides(ACROSS_DEVICES)
def call_on_one_device(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Give the result that torch would if the tables were on the other operands' accelerator."""
    if len(args) == 1 and not kwargs and isinstance(args[0], Tensor):  # such as `.shape`
        return NotImplemented
    name = getattr(function, "__name__", "").partition(".")[0]
    if name in _ANY_DEVICE or name.startswith(_OVER_LISTS):
        return NotImplemented
    if function in _LOOKUPS and is_table(args[0] if args else kwargs["weight"]):
        return NotImplemented
    tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    if len(tensors) < 2 or any(x.is_meta for x in tensors):
        return NotImplemented
    large = list(filter(is_large, tensors))
    # A plain tensor on the CPU is a scalar, an index, or a mistake for which torch will raise.
    small = [x for x in tensors if not is_large(x) and (type(x) is ManagedTensor or not x.is_cpu)]
    device = next((x.device for x in (*small, *large) if not x.is_cpu), None)
    if device is None:
        return NotImplemented

    target = _target(name, tensors, kwargs)
    if large and target is None and (dtype := autocast.dtype_for(name, [*small, *large], device)):
        cast = {id(x): _cast(x, dtype, device) for x in (*small, *large) if autocast.is_eligible(x)}
        with torch.autocast(device.type, enabled=False):
            return _call_with(cast, function, args, kwargs)
    if isinstance(target, ManagedTensor):
        where, moving = target.device, small
    elif target is not None:
        where, moving = target.device, [x for x in tensors if isinstance(x, ManagedTensor)]
    elif function in _PRODUCTS and multiplies_table(tensors):
        where, moving = device, small
    elif sum(x.numel() for x in large) <= sum(x.numel() for x in small):
        where, moving = device, [*small, *large]
    else:  # tables on two devices can be combined in blocks, but autograd cannot follow that
        tracked = torch.is_grad_enabled() and any(x.requires_grad for x in large)
        where, moving = large[0].device, [*small, *large] if tracked else small
    moved = {id(x): _moved(x, where) for x in moving if x.device != where}
    if not moved:
        return NotImplemented
    if torch.is_autocast_enabled("cpu"):  # which does not reach a call on the device
        with torch.autocast("cpu", enabled=False):
            result = _call_with(moved, function, args, kwargs)
    else:
        result = _call_with(moved, function, args, kwargs)
    if target is not None and name not in _PICKING:
        return result
    return pytree.tree_map_only(
        Tensor, lambda x: x if isinstance(x, ManagedTensor) else x.to(device), result
    )


def _call_with(copies: dict[int, Tensor], function: Any, args: Any, kwargs: Any) -> Any:
    """Call a function with copies in place of some tensors, which are given by their `id`."""
    args, kwargs = pytree.tree_map_only(Tensor, lambda x: copies.get(id(x), x), (args, kwargs))
    return function(*args, **kwargs)


def _cast(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A table's copy stays in its store. That of a slice may be plain, and then has to move."""
    copy = tensor.to(dtype)
    return copy.to(device) if copy.is_cpu and not isinstance(copy, ManagedTensor) else copy


def _target(name: str, tensors: Sequence[Tensor], kwargs: dict[str, Any]) -> Tensor | None:
    """The tensor that a call writes to or picks from, for which a copy cannot stand in."""
    if kwargs.get("out") is not None:
        return pytree.tree_leaves(kwargs["out"])[0]
    in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
    return tensors[0] if in_place or name in _PICKING else None


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.full_tensor(device) if isinstance(tensor, ManagedTensor) else tensor.to(device)


_keeps_rows = ContextVar("keeps_rows", default=False)


def keeping_rows(conversion: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Apply a conversion such as `Module.to`'s, in which a table only notes its new device."""
    token = _keeps_rows.set(True)
    try:
        return conversion(tensor)
    finally:
        _keeps_rows.reset(token)


@overrides(Tensor.to, Tensor.cpu, Tensor.cuda, Tensor.xpu)
def convert(function: Any, tensor: ManagedTensor, *args: Any, **kwargs: Any) -> Any:
    in_module = _keeps_rows.get()
    if not in_module and (tensor.is_cpu or not (tensor.requires_grad and torch.is_grad_enabled())):
        return NotImplemented
    device = (in_module and tensor._spec.model_device) or tensor.device
    after = function(torch.empty(0, dtype=tensor.dtype, device=device), *args, **kwargs)
    if not in_module:  # the gradient of a table on the CPU would stay there
        return tensor.full_tensor(after.device).to(after.dtype) if after.is_cpu else NotImplemented
    if after.is_meta:
        return NotImplemented
    respec(tensor, model_device=after.device)
    return tensor if after.dtype == tensor.dtype else tensor.type(after.dtype)


@overrides(unscale_gradients, *fused_steps)
def wait_for_grad_scaler(function: Any, *args: Any, **kwargs: Any) -> Any:
    """GradScaler sends its scale and its overflow flag to the CPU, and does not wait for them."""
    scalers = args[1:] if function is unscale_gradients else [kwargs.get("found_inf")]
    if any(each is not None and each.is_cpu for each in scalers):
        wait_for_accelerators()
    return NotImplemented
