"""Giving trainers their GPUs: checking that there are enough, and spreading shares over them."""

import contextlib
import math
import time
import warnings
from collections.abc import Iterator
from typing import Any

import ray

from pmt.errors import ShardError
from pmt.store.sharded import nodes, ray_internals

_UNITS = 10_000  # Ray counts a resource in these parts of one
_RESERVE_SECONDS = 10
_SETTLE_SECONDS = 3  # Ray may take so long to count the GPUs of ended actors as free


def check(trainers: int, share: float) -> None:
    """Ray Train would wait for missing GPUs for ever, and in silence."""
    present = int(ray.cluster_resources().get("GPU", 0))
    if present * int(1 / share) >= trainers:
        return
    problem = f"Ray has {present} GPUs, too few for {trainers} trainers with gpus={share:g}"
    if nodes.is_on_loopback():  # no other node can join
        raise ShardError(problem)
    warnings.warn(f"{problem}; waiting for more nodes to join", stacklevel=4)


@contextlib.contextmanager
def spread(trainers: int, needed: dict[str, float]) -> Iterator[list[Any]]:
    """Reserve so much of each idle GPU that only its even share of the trainers fits on it.

    Ray fills one GPU before it starts on the next. This yields the placement groups that hold
    the reservations. `release` them once Ray has placed the trainers.
    """
    idle = _idle_gpus(trainers, needed) if 0 < needed["GPU"] <= 0.5 else []
    left = math.ceil(trainers / len(idle)) * math.ceil(needed["GPU"] * _UNITS) if idle else _UNITS
    reserved: list[Any] = []
    fillers: list[Any] = []
    try:
        # A filler takes the rest of each GPU for now, so that the next reservation gets another.
        for node in idle if left + needed["GPU"] * _UNITS <= _UNITS else ():
            if not (_reserve(reserved, node, _UNITS - left) and _reserve(fillers, node, left)):
                release(reserved)  # another job came first, so take what Ray gives
                break
        release(fillers)
        yield reserved
    finally:
        release(reserved + fillers)


def release(groups: list[Any]) -> None:
    for group in groups:
        ray.util.remove_placement_group(group)


def _idle_gpus(trainers: int, needed: dict[str, float]) -> list[str]:
    """The node of each GPU, on the nodes that have all GPUs free and enough CPUs for trainers."""
    counts = {node["NodeID"]: int(node["Resources"].get("GPU", 0)) for node in ray.nodes()}
    deadline = time.monotonic() + _SETTLE_SECONDS
    while True:
        free = ray_internals.free_resources()
        present = {node: count for node, count in counts.items() if count and node in free}
        idle = {node: count for node, count in present.items() if free[node].get("GPU") == count}
        if idle == present or time.monotonic() > deadline:
            break
        time.sleep(0.1)
    while idle:
        each = math.ceil(trainers / sum(idle.values()))
        fit = {
            node: count
            for node, count in idle.items()
            if free[node].get("CPU", 0) >= min(trainers, each * count) * needed["CPU"]
        }
        if fit == idle:
            break
        idle = fit
    return [node for node, count in idle.items() for _ in range(count)]


def _reserve(groups: list[Any], node: str, units: int) -> bool:
    bundle, selector = {"GPU": units / _UNITS}, {"ray.io/node-id": node}
    groups.append(ray.util.placement_group([bundle], bundle_label_selector=[selector]))
    return bool(groups[-1].wait(_RESERVE_SECONDS))
