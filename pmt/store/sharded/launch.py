"""Reaching Ray, and starting trainers on it."""

from __future__ import annotations

import logging
import os
import socket
from collections.abc import Callable
from typing import TypeVar

from pmt.errors import Error, ShardError

T = TypeVar("T")

_CONNECT_SECONDS = 20


def connect(address: str | None = None) -> None:
    """Use the Ray that is initialised, else the one named here or in RAY_ADDRESS, else our own."""
    import ray

    from pmt.store.sharded import embedded

    address = address or os.environ.get("RAY_ADDRESS")
    if ray.util.client.ray.is_connected() or (not ray.is_initialized() and "://" in f"{address}"):
        raise Error(
            "rows cannot travel through Ray Client; run the program on a node of the cluster, "
            "for instance with `ray job submit`"
        )
    if ray.is_initialized():
        return
    if not address or address == "local":
        return embedded.start()
    try:
        host, _, port = address.rpartition(":")
        if host and port.isdigit():  # Ray itself would try a wrong address for minutes
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        ray.init(address=address, logging_level=logging.ERROR)
    except (OSError, OverflowError, ValueError) as error:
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
