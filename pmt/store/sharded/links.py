"""A trainer's links to running actors, and how it notices that one is lost."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayError
from torch import Tensor

from pmt.errors import ShardError
from pmt.store.sharded.actors import START_SECONDS, Fleet, kill
from pmt.store.sharded.channels import Gloo, Network, SharedMemory
from pmt.store.sharded.session import Links
from pmt.store.sharded.wire import Parcel

_pause_openmp = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)
_SOFTLY = 1


class RayLinks(Links):
    def __init__(self, fleet: Fleet, rank: int, timeout: float) -> None:
        self._actors, self.nodes, self._addresses = fleet
        self._rank, self._timeout = rank, timeout
        self._here = ray.get_runtime_context().get_node_id()
        self._channels = [self._connect(shard) for shard in range(len(self.nodes))]

    def describe(self, shard: int) -> str:
        return f"{super().describe(shard)} ({self._addresses[shard]})"

    def _connect(self, shard: int) -> SharedMemory | Network:
        actor, get = self._actors[shard], functools.partial(ray.get, timeout=START_SECONDS)
        with self._reaching(shard):
            if self.nodes[shard] == self._here and hasattr(os, "memfd_create"):
                memory = SharedMemory.offer(lambda files: get(actor.share_memory.remote(files)))
                if memory is not None:
                    return memory
            name = uuid.uuid4().hex
            joined = actor.join_gloo.remote(self._rank, name, self._timeout)
            gloo = Gloo(name, 0, self._timeout, START_SECONDS)
            get(joined)
            return Network(functools.partial(actor.serve.remote, self._rank), gloo)

    @contextlib.contextmanager
    def _reaching(self, shard: int) -> Iterator[None]:
        try:
            if not ray.is_initialized():  # any other call would start a Ray with its defaults
                raise ConnectionError("Ray has been shut down")
            yield
        except BrokenPipeError as error:
            raise ShardError(f"{self.describe(shard)} is lost: its process has ended") from error
        except (RayError, RuntimeError, ValueError, ConnectionError, TimeoutError) as error:
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            cause = "Ray cannot reach it" if isinstance(error, ActorUnavailableError) else cause
            raise ShardError(f"{self.describe(shard)} is lost: {cause}") from error

    def send(self, shard: int, parcel: Parcel) -> None:
        with self._reaching(shard):
            self._channels[shard].send(parcel)

    def wait(self, shards: Sequence[int]) -> None:
        """Wait for as long as the shards answer pings, however long their work takes."""
        if _pause_openmp and self._here in self.nodes:
            _pause_openmp(_SOFTLY)  # torch's idle threads would spin on cores that the shards need
        interval = min(self._timeout / 10, 0.25)
        pings: dict[int, tuple[Any, float]] = {}
        while shards := self._still_busy(shards, time.monotonic() + interval):
            for shard in shards:
                with self._reaching(shard):
                    if shard not in pings or ray.wait([pings[shard][0]], timeout=0)[0]:
                        if shard in pings:
                            ray.get(pings[shard][0])  # a failed ping is ready too
                        pings[shard] = self._actors[shard].ping.remote(), time.monotonic()
                    elif time.monotonic() - pings[shard][1] > self._timeout - 3 * interval:
                        raise TimeoutError(f"it gave no sign of life in {self._timeout:g} s")

    def _still_busy(self, shards: Sequence[int], deadline: float) -> list[int]:
        busy = []
        for shard in shards:
            with self._reaching(shard):
                if not self._channels[shard].arrived(max(0, deadline - time.monotonic())):
                    busy.append(shard)
        return busy

    def receive(self, shard: int) -> tuple[bytes, Tensor]:
        with self._reaching(shard):
            return self._channels[shard].receive()

    def close(self) -> None:
        if self._rank == 0:
            kill(self._actors)
        self._actors, self._channels = [], []
