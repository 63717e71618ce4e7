"""Ray's nodes: what they have, which may run shards and trainers, and why processes die there."""

import ipaddress
import os
import sys

import ray

from pmt.store import host
from pmt.store.local.memory import impose_limit
from pmt.store.sharded import ray_internals

_MIN_HEADROOM = 64 << 20  # bytes, for messages, gradients and other short-lived memory
_MAX_REASON = 600  # characters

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


def stay_below_threshold() -> None:
    """Make this process's tables refuse to grow before Ray's memory monitor would kill it."""
    config = ray_internals.system_config()

    def setting(name: str, default: float) -> float:
        return float(config.get(name, os.environ.get(f"RAY_{name}", default)))

    if sys.platform != "linux" or not setting("memory_monitor_refresh_ms", 250):
        return
    total = ray_internals.get_system_memory()
    threshold = int(total * setting("memory_usage_threshold", 0.95))
    if (min_free := int(setting("min_memory_free_bytes", -1))) >= 0:
        threshold = max(threshold, total - min_free)
    allowed = threshold - max(_MIN_HEADROOM, threshold // 100)

    def free_bytes() -> int:
        # Ray watches the container if that has a limit, and else the machine.
        size, free = min(host.memory_limits(), key=lambda each: abs(each[0] - total))
        return allowed - (size - free)

    reason = (
        f"Ray would kill the shard, at {threshold / total:.0%} of its node's memory "
        "(RAY_memory_usage_threshold); add nodes, or give Sharded on=pmt.Disk(path)"
    )
    impose_limit(free_bytes, reason)


def reason_in(error: BaseException) -> str:
    """Why a process died, from Ray's error, without the lines that only identify it."""
    lines = [line for line in str(error).strip().splitlines() if not line.startswith("\t")]
    text = " ".join(" ".join(lines).split())
    return text.rstrip(".") if len(text) <= _MAX_REASON else f"{text[:_MAX_REASON]} [...]"
