"""Hooks for the modules that hold a table, so that `model.to(device)` moves no rows.

Torch reports each parameter and buffer that any module registers. That is how pmt finds those
modules, and the weights that are tied by an assignment.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)

from pmt import internals
from pmt.tensor.devices import keeping_rows
from pmt.tensor.tensor import ManagedTensor, respec


def watch(model: nn.Module) -> None:
    """Find the tables that got into a model without being registered, as by `manage`."""
    for module in model.modules():
        for name, buffer in internals.buffers_of(module).items():
            _on_buffer(module, name, buffer)
        for name, parameter in internals.parameters_of(module).items():
            _on_parameter(module, name, parameter)


def unwatch(module: nn.Module) -> None:
    if not any(isinstance(each, ManagedTensor) for each in module.buffers(recurse=False)):
        internals.restore_conversions(module, _convert)


def _on_buffer(module: nn.Module, name: str, buffer: Tensor | None) -> None:
    if isinstance(buffer, ManagedTensor):
        internals.override_conversions(module, _convert)


def _on_parameter(module: nn.Module, name: str, parameter: Tensor | None) -> None:
    if isinstance(parameter, ManagedTensor):
        internals.override_conversions(module, _convert)
        is_new = internals.parameters_of(module).get(name) is not parameter
        spec = parameter._spec
        respec(parameter, registered=True, tied=spec.tied or (spec.registered and is_new))


def _convert(module: nn.Module, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
    """Pickled models name this function, so it may not move."""
    if getattr(fn, "__module__", "").startswith("torch."):  # a user's own may want a real copy
        fn = functools.partial(keeping_rows, fn)
    return internals.apply_conversion(module, fn, *args, **kwargs)


register_module_buffer_registration_hook(_on_buffer)
register_module_parameter_registration_hook(_on_parameter)
