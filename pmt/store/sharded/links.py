"""A trainer's links to running actors, and how it notices that one is lost."""

import contextlib
import ctypes
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ray
import torch
from ray.exceptions import ActorDiedError, ActorUnavailableError, OutOfMemoryError, RayError

from pmt.errors import ShardError
from pmt.store.sharded import arena, channel
from pmt.store.sharded.actors import START_SECONDS, ShardInfo, find, kill
from pmt.store.sharded.channel import Channel
from pmt.store.sharded.nodes import here, reason_in
from pmt.store.sharded.peers import RayPeer
from pmt.store.sharded.session import Links
from pmt.store.sharded.traffic import Traffic
from pmt.store.sharded.wire import Message, Shared, Unpacker
from pmt.store.sharded.worker import Call

_pause_openmp = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)
_OMP_PAUSE_SOFT = 1
_DEATH_NOTICE_SECONDS = 5

_Ready = Callable[[Channel, float], bool]  # waits up to so many seconds for something


class RayLinks(Links):
    def __init__(self, shards: Sequence[ShardInfo], rank: int, timeout: float) -> None:
        names, self.nodes, self._addresses = zip(*shards, strict=True)
        self._rank, self._timeout, self._names = rank, timeout, names
        self._actors: list[Any] = []
        for shard, name in enumerate(names):
            with self._as_lost_shard(shard):
                self._actors.append(find(name))
        self._here = here()
        self._arena = arena.Arena() if arena.AVAILABLE and self._here in self.nodes else None
        self._channels = [self._connect(shard) for shard in range(len(self.nodes))]
        self.same_node = [each.shares_memory for each in self._channels]

    def describe(self, shard: int) -> str:
        return f"{super().describe(shard)} ({self._addresses[shard]})"

    def _connect(self, shard: int) -> Channel:
        def connect(same_node: bool) -> Channel:
            secret = secrets.token_bytes(32)
            listening = self._actors[shard].listen.remote(self._rank, secret, same_node)
            address = ray.get(listening, timeout=START_SECONDS)
            return channel.connect(address, secret, self._arena, self._timeout)

        with self._as_lost_shard(shard):
            if self._arena is not None and self.nodes[shard] == self._here:
                with contextlib.suppress(ConnectionRefusedError):  # same node, other container
                    return connect(same_node=True)
            return connect(same_node=False)

    @contextlib.contextmanager
    def _as_lost_shard(self, shard: int) -> Iterator[None]:
        try:
            if not ray.is_initialized():  # any Ray call would now start a new, default Ray
                raise ConnectionError("Ray has been shut down")
            yield
        except ShardError:
            raise
        except (RayError, RuntimeError, ValueError, OSError) as error:
            death = self._death(shard) if isinstance(error, ConnectionError) else None
            cause = self._cause(death or error)
            raise ShardError(f"{self.describe(shard)} is lost: {cause}") from death or error

    def _death(self, shard: int) -> RayError | None:
        """Ray's account of why a shard's socket has closed. It comes a moment after the closing."""
        deadline = time.monotonic() + min(self._timeout / 2, _DEATH_NOTICE_SECONDS)
        while ray.is_initialized() and shard < len(self._actors):
            if (left := deadline - time.monotonic()) <= 0:
                break
            try:
                ray.get(self._actors[shard].ping.remote(), timeout=left)
            except (ActorUnavailableError, TimeoutError):
                pass
            except RayError as error:
                return error
            except (RuntimeError, ValueError):  # it was part of an earlier Ray
                break
            time.sleep(0.05)
        return None

    def _cause(self, error: Exception) -> str:
        if isinstance(error, BrokenPipeError | ConnectionResetError):
            return channel.ENDED
        if isinstance(error, TimeoutError):
            return f"it gave no sign of life in {self._timeout:g} s"
        if isinstance(error, ActorUnavailableError):
            return "Ray cannot reach it"
        if isinstance(error, ActorDiedError | OutOfMemoryError):
            return f"{channel.ENDED}. Ray says: {reason_in(error)}"
        return str(error).strip().partition("\n")[0].rstrip(".")

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Shared:
        assert self._arena is not None
        return self._arena.empty(shape, dtype)

    def send(self, shard: int, message: Message) -> None:
        with self._as_lost_shard(shard):
            self._channels[shard].send(message, lambda: self._until(Channel.has_room, [shard]))

    def wait(self, shards: Sequence[int]) -> None:
        if _pause_openmp and self._here in self.nodes:
            _pause_openmp(_OMP_PAUSE_SOFT)  # torch's idle threads would spin on the shards' cores
        self._until(Channel.arrived, shards)

    def _until(self, ready: _Ready, shards: Sequence[int]) -> None:
        """Wait for as long as the shards answer pings, however long their work takes."""
        interval = min(self._timeout / 10, 0.25)
        pings: dict[int, tuple[Any, float]] = {}
        while shards := self._still_busy(ready, shards, time.monotonic() + interval):
            for shard in shards:
                with self._as_lost_shard(shard):
                    if shard not in pings or ray.wait([pings[shard][0]], timeout=0)[0]:
                        if shard in pings:
                            ray.get(pings[shard][0])  # raises if the ping failed
                        pings[shard] = self._actors[shard].ping.remote(), time.monotonic()
                    elif time.monotonic() - pings[shard][1] > self._timeout - 3 * interval:
                        raise TimeoutError

    def _still_busy(self, ready: _Ready, shards: Sequence[int], deadline: float) -> list[int]:
        busy = []
        for shard in shards:
            with self._as_lost_shard(shard):
                if not ready(self._channels[shard], max(0, deadline - time.monotonic())):
                    busy.append(shard)
        return busy

    def receive(self, shard: int) -> Unpacker:
        with self._as_lost_shard(shard):
            return self._channels[shard].receive()

    def notify(self, call: Call) -> None:
        for shard, actor in enumerate(self._actors):
            with contextlib.suppress(ShardError), self._as_lost_shard(shard):
                actor.notify.remote(call)

    def peer(self, shard: int, traffic: Traffic, lose: Callable[[str], None]) -> RayPeer:
        name, title = self._names[shard], self.describe(shard)
        return RayPeer(name, title, self._timeout, self._actors[shard], traffic, lose)

    def close(self) -> None:
        for each in self._channels:
            each.close()
        if self._rank == 0:
            kill(self._actors)
        self._actors, self._channels = [], []
