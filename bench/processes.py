"""Running a measurement in a process of its own, and reading what a process holds."""

from __future__ import annotations

import logging
import multiprocessing
import os
import re
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

T = TypeVar("T")

# Freed memory is kept for the next step, and torch's large tensors get huge pages as pmt's do.
PEERS_BEST = {
    "MALLOC_MMAP_THRESHOLD_": str(1 << 30),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 32),
    "THP_MEM_ALLOC_ENABLE": "1",
}


def in_fresh_processes(*calls: Callable[[], T], **environment: str) -> list[T]:
    """Run the calls at the same time."""
    context = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, environment), ProcessPoolExecutor(len(calls), context) as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]]


def in_fresh_process(function: Callable[..., T], *args: Any, **environment: str) -> T:
    return in_fresh_processes(partial(function, *args), **environment)[0]


def memory(fields: str = "RssAnon|RssShmem", pid: int | str = "self") -> int:
    """Bytes in a process's status. By default, those resident but for cached pages of files."""
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * sum(map(int, re.findall(rf"(?:{fields}):\s+(\d+)", status)))


def reset_peak() -> int:
    """Let `memory("VmHWM")` start again from the present size, and return that."""
    Path("/proc/self/clear_refs").write_text("5")
    return memory("VmHWM")


def run_parts(*parts: Callable[[], None]) -> None:
    """Run the functions that the command line names, or else all of them."""
    by_name = {part.__name__: part for part in parts}
    if unknown := set(sys.argv[1:]) - set(by_name):
        sys.exit(f"there is no part {unknown.pop()!r}; choose from {', '.join(by_name)}")
    for name in sys.argv[1:] or by_name:
        print(f"\n{by_name[name].__doc__}", flush=True)
        by_name[name]()


def join_two_nodes(stack: ExitStack) -> None:
    """One Ray node for the trainers and one for the shards, so that no memory is shared."""
    import ray
    import torch
    from ray.cluster_utils import Cluster

    from pmt.store.sharded import embedded

    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="pmt-", dir="/tmp"))
    head = {"num_cpus": torch.get_num_threads(), "temp_dir": folder}
    with embedded.quiet_options() as options, mock.patch("ray._private.utils.write_ray_address"):
        cluster = Cluster(True, head_node_args=head | options)
        stack.callback(cluster.shutdown)
        cluster.add_node(num_cpus=0, resources={"shards": 2})
        ray.init(cluster.address, logging_level=logging.ERROR)
    stack.callback(ray.shutdown)
