"""The optimizers that are in use, so that an eviction finds the state that it has to remove."""

from __future__ import annotations

import weakref

from torch.optim import Optimizer

_known: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()


def remember(optimizer: Optimizer) -> None:
    if id(optimizer) not in _known:
        _known[id(optimizer)] = optimizer


def known_optimizers() -> list[Optimizer]:
    """pmt's own, and all others that have taken a step, oldest first."""
    return list(_known.values())
