"""Shards as Ray actors: what one does, and how they are placed, started and ended."""

from __future__ import annotations

import contextlib
import pickle
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import ray
import torch
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from torch import Tensor

from pmt.errors import ShardError
from pmt.store.base import Store
from pmt.store.sharded.channels import Gloo, SharedMemory, Ticket
from pmt.store.sharded.wire import Parcel
from pmt.store.sharded.worker import Worker

# A new process must import torch before it can answer, which `timeout` need not allow for.
START_SECONDS = 120.0


class Shard:
    """The actor. It is never restarted, and no call to it is retried."""

    def __init__(self) -> None:
        self._gloo: dict[int, Gloo] = {}
        self._turn = threading.Lock()

    def open(self, store: bytes, threads: int) -> str:
        torch.set_num_threads(threads)
        self._worker = Worker(pickle.loads(store))
        return ray.util.get_node_ip_address()

    def share_memory(self, invitation: list[tuple[str, int]]) -> bool:
        """Serve a trainer on this node from now on, without the millisecond of a Ray call."""
        try:
            channel = SharedMemory.join(invitation)
        except OSError:
            return False
        threading.Thread(target=self._attend, args=[channel], daemon=True).start()
        return True

    def _attend(self, channel: SharedMemory) -> None:
        with contextlib.suppress(ConnectionError), contextlib.closing(channel):
            while True:
                channel.send(self._work(*channel.receive()))

    def join_gloo(self, rank: int, name: str, timeout: float) -> None:
        self._gloo[rank] = Gloo(name, 1, timeout, START_SECONDS)

    def serve(self, rank: int, header: bytes, ticket: Ticket) -> tuple[bytes, Ticket]:
        reply = self._work(header, self._gloo[rank].receive(ticket))
        return reply.header, self._gloo[rank].send(reply)

    def _work(self, header: bytes, buffer: Tensor) -> Parcel:
        with self._turn:
            return self._worker.serve(header, buffer)

    @ray.method(concurrency_group="ping")
    def ping(self) -> None:
        """Answers from a thread of its own, so that a busy shard does not seem lost."""


class Fleet(NamedTuple):
    """Running shards, as the trainer that started them describes them to the others."""

    actors: list[Any]
    node_ids: list[str]
    addresses: list[str]


def start(num_shards: int, on: Store, resources: Mapping[str, float], timeout: float) -> Fleet:
    while True:
        nodes = _reserve(num_shards, resources, timeout) if resources else _spread(num_shards)
        cores = cores_by_node()
        try:
            return _start_on(nodes, cores, on, resources, timeout)
        except ShardError:
            # Ray takes a while to give up on a failed node, and offers it until then.
            if cores.keys() <= cores_by_node().keys():
                raise


def _start_on(
    nodes: list[str],
    cores: dict[str, float],
    on: Store,
    resources: Mapping[str, float],
    timeout: float,
) -> Fleet:
    custom = dict(resources)
    options: Any = {
        "num_cpus": custom.pop("CPU", 0),  # by default, leave them all to the trainers
        "num_gpus": custom.pop("GPU", 0),
        "memory": custom.pop("memory", None),
        "resources": custom,
        "max_restarts": 0,
        "max_task_retries": 0,
        "concurrency_groups": {"ping": 1},
        "enable_task_events": False,
    }
    actor, store, crowd = ray.remote(**options)(Shard), pickle.dumps(on), Counter(nodes)
    actors: list[Any] = []
    opening = []
    try:
        for node in nodes:
            place = NodeAffinitySchedulingStrategy(node, soft=False)
            actors.append(actor.options(scheduling_strategy=place).remote())
            threads = resources.get("CPU") or cores.get(node, 1) / crowd[node]
            opening.append(actors[-1].open.remote(store, max(1, int(threads))))
        return Fleet(actors, nodes, _started(opening, timeout))
    except BaseException:
        kill(actors)
        raise


def cores_by_node() -> dict[str, float]:
    alive = (node for node in ray.nodes() if node["Alive"])
    return {node["NodeID"]: node["Resources"].get("CPU", 0) for node in alive}


def _spread(num_shards: int) -> list[str]:
    """Take the nodes in turn, except those without CPUs: that is how a head is kept free."""
    cores = cores_by_node()
    nodes = sorted(filter(cores.get, cores)) or sorted(cores)
    return [nodes[shard % len(nodes)] for shard in range(num_shards)]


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
    patience = max(timeout, START_SECONDS)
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


def kill(actors: Sequence[Any]) -> None:
    if ray.is_initialized():
        for actor in actors:
            with contextlib.suppress(ValueError, RayError):  # it was part of an earlier Ray
                ray.kill(actor)
