"""Shards as Ray actors: placing and starting them, talking to them, and noticing their loss."""

from __future__ import annotations

import contextlib
import os
import pickle
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import ray
import torch
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from torch import Tensor

from pmt.errors import Error, ShardError
from pmt.store.base import Store
from pmt.store.sharded.channels import Channel, Gloo, SharedMemory, Ticket
from pmt.store.sharded.session import Links
from pmt.store.sharded.wire import Parcel
from pmt.store.sharded.worker import Worker

# A new process must import torch before it can answer, which `timeout` need not allow for.
_START_SECONDS = 120.0


class Shard:
    """The actor. It is never restarted, and no call to it is retried."""

    def __init__(self) -> None:
        self._channels: dict[int, Channel] = {}

    def locate(self) -> tuple[str, str]:
        return ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()

    def open(self, store: bytes, threads: int) -> None:
        torch.set_num_threads(threads)
        self._worker = Worker(pickle.loads(store))

    def share_memory(self, rank: int, invitation: list[tuple[str, int]]) -> bool:
        with contextlib.suppress(OSError):
            self._channels[rank] = SharedMemory.join(invitation)
        return rank in self._channels

    def join_gloo(self, rank: int, name: str, timeout: float) -> None:
        address = ray.util.get_node_ip_address()
        self._channels[rank] = Gloo(name, 1, address, timeout, _START_SECONDS)

    def serve(self, rank: int, header: bytes, ticket: Ticket) -> tuple[bytes, Ticket]:
        channel = self._channels[rank]
        reply = self._worker.serve(header, channel.receive(ticket))
        return reply.header, channel.send(reply)

    @ray.method(concurrency_group="ping")
    def ping(self) -> None:
        """Answers from a thread of its own, so that a busy shard does not seem lost."""


class Fleet(NamedTuple):
    """Running shards, as the trainer that started them describes them to the others."""

    actors: list[Any]
    node_ids: list[str]
    addresses: list[str]


def start(num_shards: int, on: Store, resources: Mapping[str, float], timeout: float) -> Fleet:
    custom = dict(resources)
    actor = ray.remote(
        num_cpus=custom.pop("CPU", 0),  # by default, leave them all to the trainers
        num_gpus=custom.pop("GPU", 0),
        memory=custom.pop("memory", None),
        resources=custom,
        max_restarts=0,
        max_task_retries=0,
        concurrency_groups={"ping": 1},
        enable_task_events=False,
    )(Shard)
    chosen = _reserve(num_shards, resources, timeout) if resources else _spread(num_shards)
    strategies = [NodeAffinitySchedulingStrategy(node, soft=True) for node in chosen]
    actors = [actor.options(scheduling_strategy=s).remote() for s in strategies]  # type: ignore[attr-defined]
    try:
        places = _started([a.locate.remote() for a in actors], timeout)
        node_ids, addresses = map(list, zip(*places, strict=True))
        cores = {node["NodeID"]: node["Resources"].get("CPU", 1) for node in ray.nodes()}
        crowd = Counter(node_ids)
        threads = [max(1, int(resources.get("CPU") or cores[n] / crowd[n])) for n in node_ids]
        store = pickle.dumps(on)
        _started([a.open.remote(store, t) for a, t in zip(actors, threads, strict=True)], timeout)
    except BaseException:
        _kill(actors)
        raise
    return Fleet(actors, node_ids, addresses)


def _spread(num_shards: int) -> list[str]:
    """Take the nodes in turn, except those without CPUs: that is how a head is kept free."""
    alive = sorted((node for node in ray.nodes() if node["Alive"]), key=lambda node: node["NodeID"])
    nodes = [node for node in alive if node["Resources"].get("CPU")] or alive
    return [nodes[shard % len(nodes)]["NodeID"] for shard in range(num_shards)]


def _reserve(num_shards: int, resources: Mapping[str, float], timeout: float) -> list[str]:
    """Let Ray find room for all the shards, which also makes an autoscaler provide it."""
    group = ray.util.placement_group([dict(resources)] * num_shards, strategy="SPREAD")
    try:
        if not group.wait(timeout):
            free = {name: ray.available_resources().get(name, 0) for name in resources}
            raise ShardError(
                f"the Ray cluster had no room within {timeout:g} s for {num_shards} shards that "
                f"each need {dict(resources)}; all its nodes together have {free} free"
            )
        return list(ray.util.placement_group_table(group)["bundles_to_node_id"].values())
    finally:
        ray.util.remove_placement_group(group)  # it would outlive a trainer that is killed


def _started(refs: list[Any], timeout: float) -> list[Any]:
    patience = max(timeout, _START_SECONDS)
    ray.wait(refs, num_returns=len(refs), timeout=patience)
    results = []
    for shard, ref in enumerate(refs):
        try:
            results.append(ray.get(ref, timeout=0))
        except TimeoutError:
            raise ShardError(f"shard {shard} did not start within {patience:g} s") from None
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None  # the shard's own store refused
        except RayError as error:
            raise ShardError(f"shard {shard} could not start: {error}") from error
    return results


def _kill(actors: Sequence[Any]) -> None:
    if ray.is_initialized():
        for actor in actors:
            with contextlib.suppress(ValueError, RayError):  # it was part of an earlier Ray
                ray.kill(actor)


class RayLinks(Links):
    def __init__(self, fleet: Fleet, rank: int, timeout: float) -> None:
        self._actors, self._rank, self._timeout = fleet.actors, rank, timeout
        self.nodes, self._addresses = fleet.node_ids, fleet.addresses
        if not set(fleet.node_ids) <= {node["NodeID"] for node in ray.nodes()}:
            raise Error(
                f"trainer {rank} is not on the same Ray cluster as trainer 0; start the trainers "
                "with pmt.launch or Ray Train's TorchTrainer, or set RAY_ADDRESS for all of them"
            )
        self._channels = [self._connect(shard, node) for shard, node in enumerate(fleet.node_ids)]
        self._replies: dict[int, Any] = {}

    def describe(self, shard: int) -> str:
        return f"{super().describe(shard)} ({self._addresses[shard]})"

    def _connect(self, shard: int, node_id: str) -> Channel:
        actor = self._actors[shard]
        with self._reaching(shard):
            if node_id == ray.get_runtime_context().get_node_id() and hasattr(os, "memfd_create"):
                memory = SharedMemory.create()
                joined = actor.share_memory.remote(self._rank, memory.invitation())
                if ray.get(joined, timeout=_START_SECONDS):
                    return memory
            name = uuid.uuid4().hex
            joined = actor.join_gloo.remote(self._rank, name, self._timeout)
            gloo = Gloo(name, 0, ray.util.get_node_ip_address(), self._timeout, _START_SECONDS)
            ray.get(joined, timeout=_START_SECONDS)
            return gloo

    @contextlib.contextmanager
    def _reaching(self, shard: int) -> Iterator[None]:
        try:
            if not ray.is_initialized():  # any other call would start a Ray with its defaults
                raise ConnectionError("Ray has been shut down")
            yield
        except (RayError, RuntimeError, ValueError, ConnectionError, TimeoutError) as error:
            cause = str(error).strip().splitlines()[0].rstrip(".")
            raise ShardError(f"{self.describe(shard)} is lost: {cause}") from error

    def send(self, shard: int, parcel: Parcel) -> None:
        with self._reaching(shard):
            ticket = self._channels[shard].send(parcel)
            serve = self._actors[shard].serve
            self._replies[shard] = serve.remote(self._rank, parcel.header, ticket)

    def wait(self, shards: Sequence[int]) -> None:
        interval = min(self._timeout / 10, 0.25)
        waiting = {self._replies[shard]: shard for shard in shards}
        pings: dict[int, tuple[Any, float]] = {}
        while True:
            with self._reaching(shards[0]):
                ready, _ = ray.wait(list(waiting), num_returns=len(waiting), timeout=interval)
            if len(ready) == len(waiting):
                return
            for reply in ready:
                with self._reaching(waiting.pop(reply)):
                    ray.get(reply)  # a dead shard is reported now, however long the others take
            for shard in waiting.values():
                with self._reaching(shard):
                    if shard not in pings or ray.wait([pings[shard][0]], timeout=0)[0]:
                        pings[shard] = self._actors[shard].ping.remote(), time.monotonic()
                    elif time.monotonic() - pings[shard][1] > self._timeout - 3 * interval:
                        raise TimeoutError(f"it gave no sign of life in {self._timeout:g} s")

    def receive(self, shard: int) -> tuple[bytes, Tensor]:
        with self._reaching(shard):
            header, ticket = ray.get(self._replies.pop(shard))
            return header, self._channels[shard].receive(ticket)

    def close(self) -> None:
        if self._rank == 0:
            _kill(self._actors)
        self._actors, self._channels, self._replies = [], [], {}
