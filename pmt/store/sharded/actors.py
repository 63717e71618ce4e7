"""Shards as Ray actors: what one does, and how they are placed, started and ended."""

import contextlib
import pickle
import secrets
import socket
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ray
import torch
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from pmt.errors import ShardError
from pmt.store.base import Store
from pmt.store.sharded import channel, snapshots
from pmt.store.sharded.nodes import cores_by_node, here, is_the_only_choice, stay_below_threshold
from pmt.store.sharded.outcomes import picklable
from pmt.store.sharded.worker import Call, Failure, Worker

# A new process must import torch before it can answer, which `timeout` need not allow for.
START_SECONDS = 120.0
_SOME_CPU = 0.01  # enough to make an autoscaler add a node
_PEER_THREADS = (
    24  # well above the tables that are written at once, so that short calls get through
)
NAMESPACE = "pmt"  # one for all jobs, since under torchrun each trainer is a Ray job of its own

Resources = Mapping[str, float]
ShardInfo = tuple[str, str, str]
"""A running shard: the name by which Ray finds it, and its node's id and address."""

# Ray ends an actor with its owner's last handle, so those wait here until `find` hands them over.
_unclaimed: dict[str, Any] = {}


class Shard:
    """The actor. It is never restarted, and no call to it is retried."""

    def open(self, store: bytes, threads: int) -> str:
        torch.set_num_threads(threads)
        stay_below_threshold()
        self._worker = Worker(pickle.loads(store))
        return ray.util.get_node_ip_address()

    def listen(self, rank: int, secret: bytes, same_node: bool) -> channel.Address:
        """Serve a trainer at an address, since a Ray call would cost a millisecond and a copy."""
        listener = channel.listen(None if same_node else ray.util.get_node_ip_address())
        address = listener.getsockname()
        threading.Thread(target=self._serve, args=[rank, listener, secret], daemon=True).start()
        return address.decode() if same_node else address[:2]

    def _serve(self, rank: int, listener: socket.socket, secret: bytes) -> None:
        try:
            trainer = channel.accept(listener, secret, START_SECONDS)
        except TimeoutError:
            return
        try:
            with contextlib.suppress(OSError), contextlib.closing(trainer):
                while True:
                    if reply := self._worker.serve(trainer.receive()):
                        trainer.send(reply)
                    del reply
        finally:
            snapshots.abandon()  # first, since a step that waits for one holds the worker's lock
            self.notify(("abort", f"trainer {rank} is lost, or has closed its storage"))

    def notify(self, call: Call) -> None:
        self._worker.notify(call)

    @ray.method(concurrency_group="peers")
    def run(self, function: Callable[[], Any]) -> Any:
        """Serves a `RayPeer`, while the worker goes on."""
        try:
            return function()
        except Exception as error:
            return Failure(picklable(error), deferred=False)

    @ray.method(concurrency_group="ping")
    def ping(self) -> None:
        """Answers from a thread of its own, so that a busy shard does not seem lost."""


def start(count: int, on: Store, resources: Resources, timeout: float) -> list[ShardInfo]:
    resources = {name: amount for name, amount in resources.items() if amount}
    while True:
        nodes = _reserve(count, resources, timeout) if resources else _spread(count, timeout)
        cores = cores_by_node()
        try:
            return _start_on(nodes, cores, on, resources, timeout)
        except ShardError:
            # Ray takes a while to give up on a failed node, and offers it until then.
            if cores.keys() <= cores_by_node().keys():
                raise


def _start_on(
    nodes: list[str], cores: dict[str, float], on: Store, resources: Resources, timeout: float
) -> list[ShardInfo]:
    custom = dict(resources)
    options: Any = {
        "num_cpus": custom.pop("CPU", 0),  # by default, leave them all to the trainers
        "num_gpus": custom.pop("GPU", 0),
        "memory": custom.pop("memory", None),
        "resources": custom,
        "namespace": NAMESPACE,
        "max_restarts": 0,
        "max_task_retries": 0,
        "concurrency_groups": {"ping": 1, "peers": _PEER_THREADS},
        "enable_task_events": False,
    }
    actor, store, per_node = ray.remote(**options)(Shard), pickle.dumps(on), Counter(nodes)
    actors: list[Any] = []
    names, opening = [f"shard-{secrets.token_hex(16)}" for _ in nodes], []
    try:
        for name, node in zip(names, nodes, strict=True):
            strategy = NodeAffinitySchedulingStrategy(node, soft=False)
            actors.append(actor.options(name=name, scheduling_strategy=strategy).remote())
            threads = resources.get("CPU") or cores.get(node, 1) / per_node[node]
            opening.append(actors[-1].open.remote(store, max(1, int(threads))))
        addresses = _started(opening, timeout)
    except BaseException:
        kill(actors)
        raise
    _unclaimed.update(zip(names, actors, strict=True))
    return list(zip(names, nodes, addresses, strict=True))


def find(name: str) -> Any:
    """A shard's handle. It comes from Ray, since the trainers' own messages cannot hold one."""
    return _unclaimed.pop(name, None) or ray.get_actor(name, NAMESPACE)


def _spread(num_shards: int, timeout: float) -> list[str]:
    """Use the nodes round-robin, except those without CPUs: that is how a head is kept free."""
    cores = cores_by_node()
    if nodes := sorted(filter(cores.get, cores)):
        return [nodes[shard % len(nodes)] for shard in range(num_shards)]
    if is_the_only_choice():
        return [here()] * num_shards
    try:
        return _reserve(num_shards, {"CPU": _SOME_CPU}, timeout)
    except ShardError:
        raise ShardError(
            f"no node with CPUs joined the Ray cluster within {timeout:g} s, and shards keep off "
            "nodes without any; add a worker, or give Sharded a longer timeout"
        ) from None


def _reserve(num_shards: int, resources: Resources, timeout: float) -> list[str]:
    """Let Ray find nodes for all the shards, which also makes an autoscaler add them."""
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
    seconds = max(timeout, START_SECONDS)
    ray.wait(refs, num_returns=len(refs), timeout=seconds)
    results = []
    for shard, ref in enumerate(refs):
        try:
            results.append(ray.get(ref, timeout=0))
        except TimeoutError:
            raise ShardError(f"shard {shard} did not start within {seconds:g} s") from None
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
