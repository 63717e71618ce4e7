"""Telling all ranks how a write has ended that the first one runs in the background.

It goes through torch.distributed's key-value store, since the process groups belong to training.
"""

import contextlib
import threading
import time
from concurrent import futures
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from pmt import background
from pmt.errors import ShardError
from pmt.internals import default_store
from pmt.store.sharded.group import messages
from pmt.store.sharded.group.barrier import TIMEOUT

_POLL_SECONDS = 0.05
_PULSE_SECONDS = 1
_HEARING_SECONDS = 5  # for which the first rank stays, since the store may end with it


def shared(name: str, title: str, future: Future[Any] | None) -> Future[Any]:
    """Every rank's future for a write with a random name. The first rank brings its own."""
    store = dist.PrefixStore(f"pmt/write/{name}", default_store())
    if future is None:
        return background.start(title, partial(_hear, store))
    arguments = store, future, dist.get_world_size() - 1
    threading.Thread(target=_tell, args=arguments, name="pmt-outcome", daemon=False).start()
    return future


def _tell(store: dist.Store, future: Future[Any], others: int) -> None:
    with contextlib.suppress(RuntimeError):  # the store has gone, and the others notice that too
        while not futures.wait([future], _PULSE_SECONDS).done:
            store.add("pulse", 1)
        error = Future.exception(future)  # which does not count as the user's asking for it
        store.set("outcome", messages.encode(error).numpy().tobytes())  # type: ignore[arg-type]
        deadline = time.monotonic() + _HEARING_SECONDS
        while store.add("heard", 0) < others and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)


def _hear(store: dist.Store) -> None:
    lost = "trainer 0 was lost while it was writing, so its write may not have been committed"
    pulse, deadline = 0, time.monotonic() + TIMEOUT
    try:
        while not (has_ended := store.check(["outcome"])):
            if time.monotonic() > deadline:
                if pulse == (pulse := store.add("pulse", 0)):
                    break
                deadline = time.monotonic() + TIMEOUT
            time.sleep(_POLL_SECONDS)
        outcome = bytearray(store.get("outcome")) if has_ended else None
    except RuntimeError as error:
        raise ShardError(lost) from error
    if outcome is None:
        raise ShardError(lost)
    with contextlib.suppress(RuntimeError):
        store.add("heard", 1)
    if failure := messages.decode(torch.frombuffer(outcome, dtype=torch.uint8)):
        raise failure
