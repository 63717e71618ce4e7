"""Ray's memory monitor, which kills processes on a full node, and Ray's account of a death."""

from __future__ import annotations

import os
import sys

from pmt.store import host
from pmt.store.local import limit
from pmt.store.sharded import ray_internals

_MIN_HEADROOM = 64 << 20  # bytes, for messages, gradients and other short-lived memory
_MAX_REASON = 600  # characters


def stay_below_threshold() -> None:
    """Make this process's tables refuse to grow before the monitor would kill it."""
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
    limit.impose(limit.MemoryLimit(free_bytes, reason))


def reason_in(error: BaseException) -> str:
    """Why a process died, from Ray's error, without the lines that only identify it."""
    lines = [line for line in str(error).strip().splitlines() if not line.startswith("\t")]
    text = " ".join(" ".join(lines).split())
    return text.rstrip(".") if len(text) <= _MAX_REASON else f"{text[:_MAX_REASON]} [...]"
