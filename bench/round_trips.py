"""Ordinary programs on two shards: behind a slow network, and modules beside the collection.

They have 26 tables of 100,000 x 16, split by row, and a global batch of 256.
"""

import functools
import itertools
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple, cast
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn

import pmt
from bench.processes import in_fresh_process, join_two_nodes
from bench.slow_link import SlowLink
from pmt.store.sharded import channel

TABLES, ROWS, DIM, BATCH = 26, 100_000, 16, 256
ROUND_TRIPS, WARM_UP, STEPS = (0, 1, 5), 5, 40

Step = Callable[[], None]


class Collection(nn.Module):
    def __init__(self, storage: pmt.Sharded) -> None:
        super().__init__()
        shapes = {f"t{number}": (ROWS, DIM) for number in range(TABLES)}
        self.tables = pmt.EmbeddingBagCollection(shapes, storage=storage)
        self.top = nn.Linear(TABLES * DIM, 1)

    def forward(self, ids: Tensor) -> Any:
        return self.top(self.tables(ids.flatten(), torch.arange(ids.numel() + 1)))


class Modules(nn.Module):
    def __init__(self, storage: pmt.Sharded) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(ROWS, DIM, device="meta") for _ in range(TABLES))
        self.top = nn.Linear(TABLES * DIM, 1)
        pmt.manage(self, storage)

    def forward(self, ids: Tensor) -> Any:
        return self.top(torch.cat([t(own) for t, own in zip(self.tables, ids, strict=True)], 1))


def step_of(model: nn.Module, make: Any = pmt.optim.RowWiseAdagrad, clip: bool = False) -> Step:
    trainers = dist.get_world_size() if dist.is_initialized() else 1
    model = pmt.DistributedDataParallel(model) if trainers > 1 else model
    optimizer = make(model.parameters(), lr=0.01)
    batches = itertools.cycle(torch.randint(ROWS, (100, TABLES, BATCH // trainers)))

    def step() -> None:
        model(next(batches)).square().mean().backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        optimizer.zero_grad()

    return step


def median_ms(step: Step, count: int = STEPS) -> float:
    """From one step's start to the next one's, so that work left to the shards counts too."""
    marks = []
    for _ in range(WARM_UP + count):
        step()
        marks.append(time.perf_counter())
    return 1000 * statistics.median(b - a for a, b in itertools.pairwise(marks[WARM_UP:]))


class Row(NamedTuple):
    name: str
    waits: float
    milliseconds: list[float]  # at each of `ROUND_TRIPS`

    def __str__(self) -> str:
        return f"{self.name:40}{self.waits:6.1f}" + "".join(f"{x:8.1f}" for x in self.milliseconds)


def rows(set_round_trip: Callable[[float], None], **options: Any) -> list[Row]:
    """A line for each program, with one trainer or with all of torch.distributed's."""

    def row(name: str, storage: pmt.Sharded, step: Step) -> Row:
        median_ms(step, 2)
        before, times = storage.traffic(), []
        for milliseconds in ROUND_TRIPS:
            set_round_trip(milliseconds / 1000)
            times.append(median_ms(step))
        set_round_trip(0)
        waits = (storage.traffic() - before).waits / (len(ROUND_TRIPS) * (WARM_UP + STEPS))
        return Row(name, waits, times)

    name, lines = "two trainers" if dist.is_initialized() else "collection", []
    with pmt.Sharded(2, by="row", **options) as storage:
        lines.append(row(name, storage, step_of(Collection(storage))))
        lines.append(row(f"{name} with clipping", storage, step_of(Collection(storage), clip=True)))
        if dist.is_initialized():
            return lines
        step = step_of(Modules(storage), torch.optim.Adagrad)
        lines.append(row("26 modules and torch's Adagrad", storage, step))
    with pmt.Sharded(2, pmt.Host(lazy=True), "row", **options) as storage:
        return [*lines, row("collection, lazy", storage, step_of(Collection(storage)))]


def rows_behind_a_relay() -> list[Row]:
    link, connect = SlowLink(), channel.connect
    with mock.patch.object(channel, "connect", lambda to, *rest: connect(link.to(to), *rest)):
        return rows(link.set_round_trip, resources={"shards": 1})


def all_rows(trainers: bool = True) -> list[Row]:
    with ExitStack() as stack:
        join_two_nodes(stack)
        return [*rows_behind_a_relay(), *(pmt.launch(rows_behind_a_relay, 2) if trainers else ())]


def network() -> None:
    """Waits for the shards in a step, and its median ms at each round trip between the nodes"""
    print(f"{'':40}{'waits':>6}" + "".join(f"{each:5} ms" for each in ROUND_TRIPS))
    print(*in_fresh_process(all_rows), sep="\n")


def modules() -> None:
    """26 modules after `manage` beside the collection, on one node: median ms, and their ratio"""
    with pmt.Sharded(2) as storage:
        for by, make in itertools.product(
            ("auto", "row"), (torch.optim.Adagrad, pmt.optim.RowWiseAdagrad)
        ):
            storage.by = cast(Any, by)
            steps = [step_of(kind(storage), make) for kind in (Modules, Collection)]
            turns = [list(map(functools.partial(median_ms, count=20), steps)) for _ in range(7)]
            ours, peers = map(statistics.median, zip(*turns, strict=True))
            print(
                f"by={storage.by!r:7}{make.__name__:16}{ours:6.1f}{peers:6.1f}{ours / peers:6.2f}x"
            )
