"""A check before `fully_shard`. This is the one function of torch that pmt replaces.

FSDP has no hook, and a table cannot refuse by itself in time. FSDP asks it only for its shape and
device until it has replaced the parameters before it, and then only for slices, as any code may.
"""

import copy
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn


def before_fully_shard(check: Callable[[Sequence[Tensor]], None]) -> None:
    """Show `check` the parameters that `fully_shard` will replace, before it changes any."""

    def install(fsdp: Any) -> None:
        list_states = fsdp._get_managed_states

        @functools.wraps(list_states)
        def checked(modules: Sequence[nn.Module], *args: Any, **kwargs: Any) -> Any:
            states = list_states(modules, *args, **kwargs)
            try:
                check(states[0])
            except Exception:
                _unmark_for_fsdp(modules)
                raise
            return states

        fsdp._get_managed_states = checked

    _AfterImport("torch.distributed.fsdp._fully_shard._fsdp_init", install)


def _unmark_for_fsdp(modules: Sequence[nn.Module]) -> None:
    """`fully_shard` marks its module first of all, and takes no marked module a second time."""
    from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

    for module in modules:  # which leave out those that are sharded already
        states = vars(module).get(STATE_KEY, {})
        for function in [each for each, state in states.items() if isinstance(state, FSDPState)]:
            del states[function], vars(module)[REGISTRY_KEY][function.__name__]


class _AfterImport:
    """Runs an action on a module as soon as it is imported. Importing FSDP would take a second."""

    def __init__(self, name: str, action: Callable[[Any], None]) -> None:
        self._name, self._action = name, action
        if name in sys.modules:
            action(sys.modules[name])
        else:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec: Any = next(filter(None, (each.find_spec(name, path, target) for each in later)), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                execute(module)
                self._action(module)

            spec.loader = copy.copy(spec.loader)  # one loader may serve many modules
            spec.loader.exec_module = exec_module
        return spec
