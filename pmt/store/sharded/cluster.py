"""Connecting to Ray."""

import logging
import os
import socket

from pmt.errors import Error, ShardError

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
