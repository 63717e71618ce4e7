"""A step on two shards beside TorchRec's on two gloo ranks, behind a network, and in a long run.

    python -m bench.sharded [speed] [network] [modules] [creep]

Both libraries get the same tables, the same global batches, one linear layer on top and row-wise
Adagrad. They take turns in the same two processes.
"""

from __future__ import annotations

import functools
import itertools
import logging
import os
import statistics
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import pmt
from bench.processes import PEERS_BEST, in_fresh_process, join_two_nodes, memory, run_parts
from bench.workloads import LR, WORKLOADS, Workload

COMPARED = {name: WORKLOADS[name] for name in ("one-hot", "multi-hot", "small")}
ROUNDS, WARM_UP, STEPS = 5, 3, 15
PEER = "TorchRec"

Step = Callable[[Tensor], None]  # takes a trainer's [tables, batch, ids per bag] ids
Times = dict[str, list[float]]


class Model(nn.Module):
    def __init__(self, work: Workload, tables: nn.Module) -> None:
        super().__init__()
        self.tables, self.top = tables, nn.Linear(work.tables * work.dim, 1)

    def forward(self, *inputs: Any) -> Tensor:
        pooled = self.tables(*inputs)
        return self.top(pooled if isinstance(pooled, Tensor) else pooled.values()).square().mean()


def torchrec_step(work: Workload) -> Step:
    import torchrec
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec.optim import RowWiseAdagrad

    keys = [f"t{number}" for number in range(work.tables)]
    configs = [torchrec.EmbeddingBagConfig(work.rows, work.dim, k, feature_names=[k]) for k in keys]
    tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    _apply_optimizer_in_backward(RowWiseAdagrad, tables.parameters(), {"lr": LR})
    model = Model(work, tables)
    parallel = torchrec.distributed.DistributedModelParallel(model, device=torch.device("cpu"))
    optimizer = torch.optim.Adagrad(model.top.parameters(), LR)
    lengths = torch.full((work.tables * work.batch // 2,), work.ids_per_bag)

    def step(ids: Tensor) -> None:
        parallel(torchrec.KeyedJaggedTensor(keys, ids.view(-1), lengths=lengths)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def pmt_step(work: Workload, storage: pmt.Sharded, trainers: int) -> Step:
    shapes = {f"t{number}": (work.rows, work.dim) for number in range(work.tables)}
    model: nn.Module = Model(work, pmt.EmbeddingBagCollection(shapes, storage=storage))
    model = pmt.DistributedDataParallel(model) if trainers > 1 else model
    optimizer = pmt.optim.RowWiseAdagrad(model.parameters(), LR)
    offsets = work.offsets()[: work.tables * work.batch // trainers + 1]

    def step(ids: Tensor) -> None:
        model(ids.view(-1), offsets).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def race(steps: dict[str, Step], work: Workload, rank: int, trainers: int) -> Times:
    """Time steps from one's start to the next one's, so that work left to the shards counts too."""
    times: Times = {name: [] for name in steps}
    for turn in range(ROUNDS):
        batches = work.batches(WARM_UP + STEPS, seed=turn)
        own = [ids.chunk(trainers, 1)[rank].contiguous() for ids in batches]
        for name, step in steps.items():
            marks = [time.perf_counter()]
            for ids in own:
                step(ids)
                marks.append(time.perf_counter())
            times[name] += [1000 * (b - a) for a, b in itertools.pairwise(marks[WARM_UP:])]
    return times


def in_each_trainer(resources: dict[str, float]) -> dict[str, Times]:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    rank, trainers = (dist.get_rank(), 2) if dist.is_initialized() else (0, 1)
    times = {}
    with pmt.Sharded(2, resources=resources) as storage:
        for name, work in COMPARED.items():
            steps = {PEER: torchrec_step(work)} if trainers > 1 else {}
            for storage.by in ("auto", "row"):
                steps[f"by={storage.by!r}"] = pmt_step(work, storage, trainers)
            times[name] = race(steps, work, rank, trainers)
            del steps
    return times


def time_both(apart: bool) -> tuple[dict[str, Times], dict[str, Times]]:
    """With two trainers, and with one."""
    with ExitStack() as stack:
        if apart:
            join_two_nodes(stack)
        run = functools.partial(in_each_trainer, {"shards": 1} if apart else {})
        return pmt.launch(run, 2), run()


def speed() -> None:
    """A step beside TorchRec's: median ms (quartiles), and speed relative to TorchRec"""
    for place, apart in ("One node", False), ("Shards on another node", True):
        two, one = in_fresh_process(time_both, apart, **PEERS_BEST)
        print(f"{place:32}" + "".join(f"{name:>28}" for name in COMPARED))
        for label, times in ("two trainers", two), ("one trainer", one):
            for contender in times["small"]:
                cells = [cell(times[name][contender], two[name][PEER]) for name in COMPARED]
                print(f"  {f'{label}, {contender}':30}{''.join(cells)}", flush=True)


def cell(own: list[float], peer: list[float]) -> str:
    low, median, high = statistics.quantiles(own)
    return f"{median:.1f} ({low:.1f}-{high:.1f}) {statistics.median(peer) / median:5.2f}x".rjust(28)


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
    from bench import round_trips, sharded  # under the names by which Ray's workers can import them

    run_parts(sharded.speed, round_trips.network, round_trips.modules, sharded.creep)
