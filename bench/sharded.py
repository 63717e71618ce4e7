"""A step on two shards beside TorchRec's on two gloo ranks, and memory over a long run.

    python -m bench.sharded [speed] [creep]

Both libraries get the same tables, the same global batches and row-wise Adagrad.
"""

from __future__ import annotations

import functools
import itertools
import logging
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

import pmt
from bench.processes import PEERS_BEST, in_fresh_process, in_fresh_processes, memory, run_parts
from bench.workloads import LR, WORKLOADS, Workload, collection

COMPARED = {name: WORKLOADS[name] for name in ("one-hot", "multi-hot")}
WARM_UP, STEPS = 10, 60

Times = dict[str, list[float]]


def timed(step: Callable[[Any], object], inputs: list[Any]) -> list[float]:
    marks = [time.perf_counter()]
    for item in inputs:
        step(item)
        marks.append(time.perf_counter())
    return [1000 * (marks[i + 1] - marks[i]) for i in range(WARM_UP, len(inputs))]


def time_torchrec(rank: int, rendezvous: str) -> Times:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    import torchrec
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec.optim import RowWiseAdagrad

    torch.set_num_threads(max(1, torch.get_num_threads() // 2))
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    times = {}
    for name, work in COMPARED.items():
        keys, batch = [f"t{number}" for number in range(work.tables)], work.batch // 2
        configs = [
            torchrec.EmbeddingBagConfig(work.rows, work.dim, k, feature_names=[k]) for k in keys
        ]
        tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
        _apply_optimizer_in_backward(RowWiseAdagrad, tables.parameters(), {"lr": LR})
        model = torchrec.distributed.DistributedModelParallel(tables, device=torch.device("cpu"))
        lengths = torch.full((work.tables * batch,), work.ids_per_bag)
        own = [ids.chunk(2, 1)[rank].flatten() for ids in work.batches(WARM_UP + STEPS)]
        inputs = [torchrec.KeyedJaggedTensor(keys, ids, lengths=lengths) for ids in own]
        upstream = torch.randn(batch, work.tables * work.dim)
        times[name] = timed(functools.partial(torchrec_step, model, upstream), inputs)
    dist.destroy_process_group()
    return times


def torchrec_step(model: Any, upstream: Tensor, jagged: Any) -> None:
    model(jagged).wait().values().backward(upstream)


def time_steps(storage: pmt.Sharded, work: Workload) -> list[float]:
    ours = collection(work, storage=storage)
    return timed(lambda ids: ours.finish(ours.forward(ids)), work.batches(WARM_UP + STEPS))


def time_pmt(across_nodes: bool) -> dict[str, Times]:
    with ExitStack() as stack:
        if across_nodes:
            join_three_nodes(stack)
        storage = stack.enter_context(pmt.Sharded(2))
        times: dict[str, Times] = {}
        for storage.by in ("auto", "row"):
            times[storage.by] = {name: time_steps(storage, work) for name, work in COMPARED.items()}
        return times


def join_three_nodes(stack: ExitStack) -> None:
    """One Ray node for the trainer and one for each shard, so that no memory is shared."""
    import ray
    from ray.cluster_utils import Cluster

    from pmt.store.sharded import embedded

    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="pmt-", dir="/tmp"))
    head = {"num_cpus": 0, "include_dashboard": False, "temp_dir": folder}
    with embedded.quiet(), mock.patch("ray._private.utils.write_ray_address"):
        cluster = Cluster(True, head_node_args=head)
        stack.callback(cluster.shutdown)
        for _ in range(2):
            cluster.add_node(num_cpus=max(1, torch.get_num_threads() // 2))
    ray.init(cluster.address, logging_level=logging.ERROR)
    stack.callback(ray.shutdown)


def speed() -> None:
    """A step beside TorchRec's"""
    with tempfile.TemporaryDirectory() as folder:
        ranks = [functools.partial(time_torchrec, rank, f"{folder}/store") for rank in range(2)]
        peer, _ = in_fresh_processes(*ranks, **PEERS_BEST, GLOO_SOCKET_IFNAME="lo")
    print(f"{'median ms (quartiles)':34}" + "".join(f"{name:>28}" for name in COMPARED))
    report("TorchRec, two gloo ranks", peer, peer)
    for place, across_nodes in ("one node", False), ("three nodes", True):
        for by, times in in_fresh_process(time_pmt, across_nodes, **PEERS_BEST).items():
            report(f"pmt, {place}, by={by!r}", times, peer)


def report(label: str, times: Times, peer: Times) -> None:
    cells = []
    for workload, own in times.items():
        low, median, high = statistics.quantiles(own)
        ratio = statistics.median(peer[workload]) / median
        cells.append(f"{median:.1f} ({low:.1f}-{high:.1f}) {ratio:5.2f}x".rjust(28))
    print(f"{label:34}{''.join(cells)}", flush=True)


def creep(steps: int = 2000) -> None:
    """Memory over a long run"""
    work = Workload(tables=8, rows=10_000, dim=64, ids_per_bag=4, batch=128)
    tables = {f"t{number}": (work.rows, work.dim) for number in range(work.tables)}
    inputs, offsets = itertools.cycle(work.batches(50)), work.offsets()
    with pmt.Sharded(2, by="row") as storage:
        model = pmt.EmbeddingBagCollection(tables, storage=storage)
        optimizer = pmt.optim.RowWiseAdagrad(model.parameters(), LR)
        pids = [os.getpid(), *(shard.pid for shard in pmt.stats(next(model.parameters())))]
        print(f"resident MiB of the trainer and the shards, after 200 steps and {steps} more")
        for set_to_none in (True, False):
            sizes = []
            for count in (200, steps):
                for ids in itertools.islice(inputs, count):
                    model(ids.view(-1), offsets).square().mean().backward()
                    optimizer.step()
                    optimizer.zero_grad(set_to_none)
                sizes.append([memory(pid=pid) / 2**20 for pid in pids])
            changes = ", ".join(f"{a:.1f} -> {b:.1f}" for a, b in zip(*sizes, strict=True))
            print(f"zero_grad({set_to_none=}): {changes}", flush=True)


if __name__ == "__main__":
    run_parts(speed, creep)
