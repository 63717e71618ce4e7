"""Reaching Ray, and starting trainers on it."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from typing import TypeVar

from pmt.errors import ShardError

T = TypeVar("T")


def connect(address: str | None = None) -> None:
    """Use the Ray that is initialised, else the one named here or in RAY_ADDRESS, else our own."""
    import ray

    from pmt.store.sharded import embedded

    address = address or os.environ.get("RAY_ADDRESS")
    if ray.is_initialized():
        return
    if address in (None, "", "local"):
        return embedded.start()
    try:
        ray.init(address=address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        raise ShardError(f"cannot reach a Ray cluster at {address!r}: {error}") from error


def launch(function: Callable[[], T], trainers: int, *, address: str | None = None) -> T:
    """Call `function()` in that many Ray Train workers, and return the first one's result.

    torch.distributed is ready in each. A trainer's exception is raised here as it is, and a
    trainer that dies is a `ShardError`.
    """
    if not isinstance(trainers, int) or trainers < 1:
        raise ValueError(f"trainers must be a positive integer, not {trainers!r}")
    connect(address)
    from pmt.store.sharded import ray_train

    return ray_train.fit(function, trainers)
