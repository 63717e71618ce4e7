"""The insides of modules and optimizers."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import _WrappedHook
from torch.optim import Optimizer

from pmt.internals.tracing import COMPILED_MODULE


def parameters_of(module: nn.Module) -> dict[str, Any]:
    """A module's own parameters. Unlike `getattr`, this runs no parametrization."""
    return module._parameters


def weights_of(modules: Iterable[Any]) -> list[Tensor]:
    """Each module's `weight`. Reading that attribute takes a detour through `__getattr__`."""
    return [m._parameters["weight"] if "weight" in m._parameters else m.weight for m in modules]  # noqa: SIM401


def buffers_of(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def children_of(module: nn.Module) -> dict[str, Any]:
    """Unlike `add_module`, this takes names such as "type" and "items"."""
    return module._modules


def has_forward_hooks(module: nn.Module) -> bool:
    """Hooks can be registered and removed, but not listed."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_forward_hook(module: nn.Module, hook: Callable[..., Any]) -> bool:
    return hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values())


def remove_forward_hooks(module: nn.Module, unwanted: Sequence[Callable[..., Any]]) -> None:
    """Their handles do not survive pickling."""
    for hooks in module._forward_pre_hooks, module._forward_hooks:
        for key in [key for key, hook in hooks.items() if hook in unwanted]:
            del hooks[key]
            module._forward_hooks_always_called.pop(key, None)


def load_hooks_of(module: nn.Module) -> dict[int, Any]:
    """The hooks that run before `load_state_dict`. Their handles do not survive pickling."""
    return module._load_state_dict_pre_hooks


def override_conversions(module: nn.Module, convert: Callable[..., nn.Module]) -> None:
    """Make `to`, `cuda`, `half` and the like call `convert(module, function)` for one module.

    They have no hook. They all call `_apply`, which is what torch's RNNs override. The wrapper is
    the one for torch's own hooks: it refers to the module weakly, and follows it into a copy.
    """
    vars(module)["_apply"] = _WrappedHook(convert, module)


def overrides_conversions(module: nn.Module, convert: Callable[..., nn.Module]) -> bool:
    return is_hook(vars(module).get("_apply"), convert)


def restore_conversions(module: nn.Module) -> None:
    del vars(module)["_apply"]


def apply_conversion(module: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
    """What those methods call when nothing overrides them."""
    return type(module)._apply(module, *args, **kwargs)


def is_hook(registered: object, function: Callable[..., Any]) -> bool:
    """Whether something that a module has registered is torch's wrapper around this function."""
    return isinstance(registered, _WrappedHook) and registered.hook is function


def run_last_before_step(optimizer: Optimizer, hook: Callable[..., Any]) -> None:
    """Register a pre-hook once, and keep it behind any that have been registered since."""
    hooks: Any = optimizer._optimizer_step_pre_hooks
    hooks[hook] = hook
    hooks.move_to_end(hook)


# Torch wraps a class's `step` in this, which runs the hooks, when it makes the first instance.
with_step_hooks = Optimizer.profile_hook_step
_HOOK_RUNNER = with_step_hooks(print).__code__


def without_step_hooks(step: Any) -> Callable[..., Any]:
    """A `step` without that wrapper. Any other decorator may change what it does, and stays."""
    while getattr(step, "__code__", None) is _HOOK_RUNNER:
        step = step.__wrapped__
    return step


def bypass_wrappers(attributes: dict[str, Any]) -> None:
    """Make a module's copy, given by its `vars`, run eagerly and without collectives.

    What `torch.compile` has put there is bound to the original module.
    """
    attributes.pop("_compiled_call_impl", None)
    children = attributes["_modules"]
    if COMPILED_MODULE in children:
        attributes["forward"] = children[COMPILED_MODULE]
    elif "reducer" in attributes and "module" in children:  # DistributedDataParallel
        attributes["forward"] = children["module"]
