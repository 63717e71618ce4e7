"""The optimizers that are in use, so that an eviction finds the state that it has to remove."""

from __future__ import annotations

import gc
import weakref

from torch.optim import Optimizer

_known: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()


def remember(optimizer: Optimizer) -> None:
    if id(optimizer) not in _known:
        _known[id(optimizer)] = optimizer


def known_optimizers() -> list[Optimizer]:
    """Every optimizer in this process. Those that have taken a step come oldest first.

    Torch has no hook for one that has only been made or loaded, so this searches all objects.
    """
    for each in gc.get_objects():
        if Optimizer in type(each).__mro__ and "param_groups" in vars(each):
            remember(each)
    return list(_known.values())
