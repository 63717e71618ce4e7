"""What Ray's nodes have, and which of them may run shards and trainers."""

from __future__ import annotations

import ipaddress

import ray
from ray._private import state, utils, worker

stands_alone = False
"""Set in the trainers of a launch that found `is_the_only_choice`."""


def cores_by_node() -> dict[str, float]:
    alive = (node for node in ray.nodes() if node["Alive"])
    return {node["NodeID"]: node["Resources"].get("CPU", 0) for node in alive}


def free_resources() -> dict[str, dict[str, float]]:
    return state.available_resources_per_node()


def here() -> str:
    return ray.get_runtime_context().get_node_id()


def is_on_loopback() -> bool:
    return ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback


def is_the_only_choice() -> bool:
    """Whether work should run on this node, although Ray counts no CPU on it or on any other.

    Ray rounds a container's half CPU down to none. That is no head which waits for its workers,
    and nor is a Ray that this program has started for itself.
    """
    if any(cores_by_node().values()):
        return False
    own = worker.global_worker.node.is_head()
    return stands_alone or own or utils.get_num_cpus(override_docker_cpu_warning=True) < 1
