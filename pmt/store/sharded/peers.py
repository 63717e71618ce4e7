"""Running functions in a shard's process through Ray, from any trainer's or shard's threads."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError

from pmt.errors import Error, ShardError
from pmt.store.sharded.actors import NAMESPACE
from pmt.store.sharded.nodes import reason_in
from pmt.store.sharded.session import LOST
from pmt.store.sharded.traffic import Traffic, size_of
from pmt.store.sharded.worker import Failure

T = TypeVar("T")

_PING_SECONDS = 1


class RayPeer:
    """A `Peer`. A trainer's keeps its shard alive, and counts the arrays that it gets back."""

    def __init__(
        self,
        name: str,
        title: str,
        timeout: float,
        actor: Any,
        traffic: Traffic | None = None,
        lose: Callable[[str], None] = lambda cause: None,
    ) -> None:
        self._name, self._title, self._timeout = name, title, timeout
        self._actor, self._traffic, self._lose = actor, traffic or Traffic(), lose
        self._loss: str | None = None  # kept, so that each table does not wait for it again

    def __reduce__(self) -> Any:
        return RayPeer, (self._name, self._title, self._timeout, None)

    def __call__(self, function: Callable[[], T]) -> T:
        if self._loss is None:
            try:
                reply = self._call(function)
            except RayTaskError as error:
                raise Error(f"{self._title} cannot take a call: {error.cause!r}") from error
            except TimeoutError:
                self._loss = f"it gave no sign of life in {self._timeout:g} s"
            except (RayError, RuntimeError, ValueError, OSError) as error:
                self._loss = reason_in(error)
        if self._loss is not None:
            # Should the shard come back, its open snapshots would stop training at their cap.
            self._lose(cause := f"{self._title} is lost: {self._loss.rstrip('.')}")
            raise ShardError(f"{cause}. {LOST}")
        if isinstance(reply, Failure):
            reply.error.add_note(f"That process is {self._title}.")
            raise reply.error
        self._traffic.bytes_received += size_of(reply)
        return reply

    def _call(self, function: Callable[[], Any]) -> Any:
        if not ray.is_initialized():  # any Ray call would now start a new, default Ray
            raise ConnectionError("Ray has been shut down")
        actor = self._actor or _named(self._name)
        reply = actor.run.remote(function)
        while not ray.wait([reply], timeout=_PING_SECONDS)[0]:
            ray.get(actor.ping.remote(), timeout=self._timeout)
        return ray.get(reply)


@functools.lru_cache(maxsize=4096)
def _named(name: str) -> Any:
    return ray.get_actor(name, NAMESPACE)
