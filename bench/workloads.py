"""The workloads, the libraries that run them, and how they are timed."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import pmt

LR = 0.01


@dataclass(frozen=True)
class Workload:
    tables: int = 26
    rows: int = 200_000
    dim: int = 64
    ids_per_bag: int = 20
    batch: int = 2048
    skew: float = 1.05  # Zipf's exponent; 0 is uniform
    device: str = "cpu"  # of the ids and the outputs

    def batches(self, count: int, seed: int = 0) -> list[Tensor]:
        """Fresh [tables, batch, ids per bag] ids for each step. Hot rows lie all over the table."""
        generator = torch.Generator().manual_seed(seed)
        cumulative = (torch.arange(1, self.rows + 1, dtype=torch.float64) ** -self.skew).cumsum(0)
        rows = torch.randperm(self.rows, generator=generator)
        shape = self.tables, self.batch, self.ids_per_bag
        draws = (torch.rand(shape, generator=generator, dtype=torch.float64) for _ in range(count))
        ranks = (torch.searchsorted(cumulative, draw * cumulative[-1]) for draw in draws)
        return [rows[own].to(self.device) for own in ranks]

    def offsets(self) -> Tensor:
        return torch.arange(self.tables * self.batch + 1, device=self.device) * self.ids_per_bag


WORKLOADS = {
    "one-hot": Workload(ids_per_bag=1),
    "multi-hot": Workload(),
    "cold": Workload(tables=8, rows=500_000, dim=128, skew=0),
    "small": Workload(dim=16, ids_per_bag=1, batch=256),
    "one-table": Workload(tables=1, rows=5_000_000, dim=48, ids_per_bag=30, batch=8192),
}


class Contender(NamedTuple):
    forward: Callable[[Tensor], Any]
    finish: Callable[[Any], None]  # backward, update and zero_grad
    weights: Sequence[Tensor]


def _upstream(work: Workload, dtype: torch.dtype = torch.float32) -> Tensor:
    generator = torch.Generator().manual_seed(1)
    return torch.randn(work.batch, work.tables * work.dim, generator=generator).to(
        work.device, dtype
    )


def _finisher(
    optimizer: torch.optim.Optimizer, upstream: Any, clip: bool = False
) -> Callable[[Any], None]:
    def finish(out: Any) -> None:
        torch.autograd.backward(out, upstream)
        if clip:
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return finish


def collection(
    work: Workload,
    sgd: bool = False,
    dtype: torch.dtype = torch.float32,
    storage: Any = None,
    clip: bool = False,
) -> Contender:
    """pmt, through its public API and with every check on."""
    tables = {f"t{number}": (work.rows, work.dim) for number in range(work.tables)}
    model = pmt.EmbeddingBagCollection(tables, dtype=dtype, storage=storage)
    optimizer = (pmt.optim.SGD if sgd else pmt.optim.RowWiseAdagrad)(model.parameters(), LR)
    offsets, finish = work.offsets(), _finisher(optimizer, _upstream(work, dtype), clip)
    return Contender(lambda ids: model(ids.view(-1), offsets), finish, list(model.parameters()))


def fbgemm(work: Workload, sgd: bool = False, location: str = "HOST") -> Contender:
    """FBGEMM's table-batched embedding at its fastest: fused update, and no bounds checks."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

    compute = tbe.ComputeDevice.CPU if location == "HOST" else tbe.ComputeDevice.CUDA
    model = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(work.rows, work.dim, tbe.EmbeddingLocation[location], compute)] * work.tables,
        optimizer=tbe.OptimType.EXACT_SGD if sgd else tbe.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=LR,
        bounds_check_mode=tbe.BoundsCheckMode.NONE,
        stochastic_rounding=False,
    )
    offsets, upstream = work.offsets(), _upstream(work)
    return Contender(
        lambda ids: model(ids.view(-1), offsets),
        lambda out: out.backward(upstream),
        model.split_embedding_weights(),
    )


def modules(work: Workload, sgd: bool = False, managed: bool = False) -> Contender:
    """One `nn.EmbeddingBag` for each table, spared the cost of joining their outputs."""
    torch.sparse.check_sparse_tensor_invariants.disable()
    options: Any = {"mode": "sum", "sparse": True, "include_last_offset": True}
    bags = nn.ModuleList(
        nn.EmbeddingBag(work.rows, work.dim, _weight=torch.ones(work.rows, work.dim), **options)
        for _ in range(work.tables)
    ).to(work.device)
    kinds = pmt.optim if managed else torch.optim
    parameters = (pmt.manage(bags) if managed else bags).parameters()
    optimizer = (kinds.SGD if sgd else kinds.Adagrad)(parameters, LR)
    offsets = work.offsets()[: work.batch + 1]
    return Contender(
        lambda ids: [bag(own.view(-1), offsets) for bag, own in zip(bags, ids, strict=True)],
        _finisher(optimizer, [own.contiguous() for own in _upstream(work).split(work.dim, 1)]),
        list(bags.parameters()),
    )


class Timing(NamedTuple):
    """Medians in milliseconds, and the steps' interquartile range."""

    forward: float
    step: float
    spread: float


def turns_of(work: Workload, rounds: int = 5, steps: int = 8) -> list[list[Tensor]]:
    return [work.batches(2 + steps, seed=turn) for turn in range(rounds)]


def race(
    contenders: Mapping[str, Contender],
    work: Workload,
    rounds: int = 5,
    steps: int = 8,
    turns: Sequence[Sequence[Tensor]] | None = None,
) -> dict[str, Timing]:
    """Take turns of some steps each, on the same ids. A turn's first two steps are not timed."""
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
    for batches in turns or turns_of(work, rounds, steps):
        for name, contender in contenders.items():
            samples[name] += [_time_step(contender, ids) for ids in batches][2:]
    timings = {}
    for name, pairs in samples.items():
        low, median, high = statistics.quantiles([step for _, step in pairs], n=4)
        timings[name] = Timing(
            statistics.median(forward for forward, _ in pairs), median, high - low
        )
    return timings


def show(timings: Mapping[str, Timing]) -> None:
    """Print each step's time, and its ratio to the first one's."""
    first = next(iter(timings.values()))
    for name, (forward, step, spread) in timings.items():
        figures = f"{step:7.2f} ± {spread / 2:5.2f} ms = {step / first.step:5.2f}x"
        print(f"  {name:28} step {figures}    forward {forward:6.2f} ms", flush=True)


def _time_step(contender: Contender, ids: Tensor) -> tuple[float, float]:
    start = time.perf_counter()
    out = contender.forward(ids)
    middle = time.perf_counter()
    contender.finish(out)
    del out
    if not ids.is_cpu:
        torch.accelerator.synchronize()
    return 1000 * (middle - start), 1000 * (time.perf_counter() - start)
