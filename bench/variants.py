"""The step with other modules, dtypes, widths and threads, in a whole model and a new process.

python -m bench.variants [PART ...]
"""

from __future__ import annotations

import time
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import pmt
from bench.processes import PEERS_BEST, in_fresh_process, memory, reset_peak, run_parts
from bench.workloads import (
    LR,
    WORKLOADS,
    Contender,
    Workload,
    collection,
    fbgemm,
    modules,
    race,
    show,
)

MULTI_HOT = WORKLOADS["multi-hot"]


def _managed() -> None:
    work = MULTI_HOT
    show(race({"after manage": modules(work, managed=True), "before": modules(work)}, work))


def managed() -> None:
    """26 nn.EmbeddingBag modules, multi-hot"""
    in_fresh_process(_managed, **PEERS_BEST)


def half() -> None:
    """16-bit rows, with stochastic rounding"""
    dtypes = torch.float32, torch.float16, torch.bfloat16
    for name in ("one-hot", "multi-hot", "cold"):
        work = WORKLOADS[name]
        show(race({f"{name}, {dtype}": collection(work, dtype=dtype) for dtype in dtypes}, work))


def _width(dim: int) -> None:
    work = replace(MULTI_HOT, dim=dim, tables=4 if dim > 100 else 26, rows=100_000)
    peer = modules(work) if dim % 4 else fbgemm(work)  # FBGEMM takes only multiples of 4
    name = "nn.EmbeddingBag" if dim % 4 else "FBGEMM"
    show(race({f"width {dim}, pmt": collection(work), name: peer}, work))


def widths() -> None:
    """Odd and wide rows, multi-hot"""
    for dim in (1, 7, 100, 1024):
        in_fresh_process(_width, dim, **PEERS_BEST)


def _on_threads(contender: Contender, count: int) -> Contender:
    def forward(ids: Tensor) -> Tensor:
        torch.set_num_threads(count)
        return contender.forward(ids)

    return contender._replace(forward=forward)


def threads() -> None:
    """One big table, on all threads and on one"""
    cores, work = torch.get_num_threads(), Workload(tables=1, rows=5_000_000, batch=26 * 2048)
    ours = collection(work)
    show(race({f"{count} thread(s)": _on_threads(ours, count) for count in (cores, 1)}, work))
    torch.set_num_threads(cores)


def _dlrm(work: Workload, tables: Contender | None, fused: bool = False) -> Contender:
    """Dense layers around some tables, or around constant rows if there are none."""
    vectors = work.tables + 1
    bottom = nn.Sequential(nn.Linear(13, 256), nn.ReLU(), nn.Linear(256, work.dim))
    top = nn.Sequential(nn.Linear(vectors**2, 256), nn.ReLU(), nn.Linear(256, 1))
    rows = [] if tables is None or fused else tables.weights
    optimizer = pmt.optim.RowWiseAdagrad([*bottom.parameters(), *top.parameters(), *rows], LR)
    dense, labels = torch.randn(work.batch, 13), torch.rand(work.batch, 1).round()
    constant = torch.randn(work.batch, work.tables * work.dim, requires_grad=True)

    def forward(ids: Tensor) -> Tensor:
        pooled = constant if tables is None else tables.forward(ids)
        x = torch.cat([bottom(dense), pooled], 1).unflatten(1, (vectors, work.dim))
        return F.binary_cross_entropy_with_logits(top((x @ x.mT).flatten(1).tanh()), labels)

    def finish(loss: Tensor) -> None:
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        constant.grad = None

    return Contender(forward, finish, [])


def _whole_model() -> None:
    work, ours = MULTI_HOT, collection(MULTI_HOT)
    contenders = {
        "on pmt": _dlrm(work, ours),
        "its tables alone": ours,
        "its layers alone": _dlrm(work, None),
        "on FBGEMM": _dlrm(work, fbgemm(work), fused=True),
    }
    show(race(contenders, work))


def dlrm() -> None:
    """A whole DLRM, multi-hot. If threads fought, it would take longer than its two parts."""
    in_fresh_process(_whole_model, **PEERS_BEST)


def _first_step() -> float:
    ours, [ids] = collection(MULTI_HOT), MULTI_HOT.batches(1)
    start = time.perf_counter()
    ours.finish(ours.forward(ids))
    return time.perf_counter() - start


def first() -> None:
    """The first step of a new process, with the kernels in the cache"""
    seconds = [in_fresh_process(_first_step) for _ in range(2)][-1]
    print(f"  {seconds:.2f} s")


def _step_cost(work: Workload) -> tuple[float, int]:
    ours, [ids] = collection(work), work.batches(1)
    milliseconds = race({"": ours}, work, rounds=1)[""].step
    before = reset_peak()
    ours.finish(ours.forward(ids))
    return milliseconds, memory("VmHWM") - before


def scaling() -> None:
    """Time and peak memory of a step as its ids grow"""
    for ids_per_bag, batch in (20, 2048), (200, 2048), (20, 20480):
        work = replace(MULTI_HOT, ids_per_bag=ids_per_bag, batch=batch)
        # With this, memory goes back to the system when it is freed, so each step's peak shows.
        milliseconds, added = in_fresh_process(_step_cost, work, MALLOC_MMAP_THRESHOLD_="65536")
        ids = work.tables * batch * ids_per_bag
        print(f"  {ids:10,} ids, batch {batch:5}: {milliseconds:4.0f} ms, {added / 1e6:3.0f} MB")


if __name__ == "__main__":
    run_parts(managed, half, widths, threads, dlrm, first, scaling)
