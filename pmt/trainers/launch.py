"""Starting trainers on Ray."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from pmt.store.sharded import connect

T = TypeVar("T")


def launch(function: Callable[[], T], trainers: int, *, address: str | None = None) -> T:
    """Call `function()` in that many Ray Train workers, and return the first one's result.

    Each has torch.distributed ready, and the variables that `torchrun` sets, such as RANK. The
    first runs on this node if that has a CPU to spare. A trainer's exception is raised here as it
    is, and a trainer that dies is a `ShardError`.
    """
    if not isinstance(trainers, int) or trainers < 1:
        raise ValueError(f"trainers must be a positive integer, not {trainers!r}")
    connect(address)
    from pmt.trainers import ray_train

    return ray_train.fit(function, trainers)
