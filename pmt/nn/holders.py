"""Hooks for the modules that hold a table, so that `model.to(device)` moves no rows.

Torch reports each parameter and buffer that any module registers. That is how pmt finds those
modules, and the weights that are tied by an assignment.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_hooks
from torch.nn.utils.parametrize import ParametrizationList

from pmt import internals
from pmt.store.base import Table
from pmt.tensor.devices import keeping_rows
from pmt.tensor.tensor import ManagedTensor, note_padding, respec

# The `id` of each table's last registered parameter, and its module. A weak reference to the
# parameter itself would stop `swap_tensors`.
_last_held = weakref.WeakKeyDictionary[Table, tuple[int, weakref.ref[nn.Module]]]()


def watch(model: nn.Module) -> None:
    """Find the tables that got into a model, or left it, without being registered."""
    for module in model.modules():
        for name, buffer in internals.buffers_of(module).items():
            _on_tensor(module, name, buffer)
        for name, parameter in internals.parameters_of(module).items():
            _on_parameter(module, name, parameter)


def note_padding_rows(model: nn.Module) -> None:
    """Tell the tables of each `padding_idx`, which may have been set since its module was made."""
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            note_padding(internals.parameters_of(module).get("weight"), module.padding_idx)


def _on_tensor(module: nn.Module, name: str, tensor: Tensor | None) -> None:
    if isinstance(tensor, ManagedTensor):
        internals.override_conversions(module, _convert)
    elif internals.overrides_conversions(module, _convert):
        own = internals.parameters_of(module) | internals.buffers_of(module) | {name: tensor}
        if not any(isinstance(each, ManagedTensor) for each in own.values()):
            internals.restore_conversions(module)


def _on_parameter(module: nn.Module, name: str, parameter: Tensor | None) -> None:
    """A parameter is tied if a second module gets it while the first one lives."""
    _on_tensor(module, name, parameter)
    if name == "weight" and isinstance(module, nn.Embedding | nn.EmbeddingBag):
        note_padding(parameter, getattr(module, "padding_idx", None))  # a bag sets it later
    # A parametrization only keeps the parameter for its module, and may give it back.
    if isinstance(parameter, ManagedTensor) and not isinstance(module, ParametrizationList):
        spec, last = parameter._spec, _last_held.get(parameter._table)
        moves = last is not None and last[0] == id(parameter) and last[1]() in (None, module)
        is_new = not moves and internals.parameters_of(module).get(name) is not parameter
        respec(parameter, registered=True, tied=spec.tied or (spec.registered and is_new))
        _last_held[parameter._table] = id(parameter), weakref.ref(module)


def _convert(module: nn.Module, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
    """Pickled models name this function, so it may not move."""
    if getattr(fn, "__module__", "").startswith("torch."):  # a user's own may want a real copy
        fn = functools.partial(keeping_rows, fn)
    return internals.apply_conversion(module, fn, *args, **kwargs)


torch_hooks.register_module_buffer_registration_hook(_on_tensor)
torch_hooks.register_module_parameter_registration_hook(_on_parameter)
