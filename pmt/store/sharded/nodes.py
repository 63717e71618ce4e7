"""What Ray's nodes have, and which of them may run shards and trainers."""

from __future__ import annotations

import ipaddress

import ray

from pmt.store.sharded import ray_internals

launched_without_cpus = False
"""Set in the trainers of a launch that found `is_the_only_choice`."""


def cores_by_node() -> dict[str, float]:
    alive = (node for node in ray.nodes() if node["Alive"])
    return {node["NodeID"]: node["Resources"].get("CPU", 0) for node in alive}


def here() -> str:
    return ray.get_runtime_context().get_node_id()


def is_on_loopback() -> bool:
    return ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback


def is_the_only_choice() -> bool:
    """Whether work should run on this node, although Ray counts no CPU on it or on any other.

    A node without CPUs is usually a head that waits for its workers. But Ray also rounds a
    container's half CPU down to none, and no worker will join a Ray that this program has started.
    """
    if any(cores_by_node().values()):
        return False
    return launched_without_cpus or ray_internals.started_here() or ray_internals.usable_cpus() < 1
