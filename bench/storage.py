"""Lazy tables and tables on disk.

    python -m bench.storage [PART ...]

Files go to the temporary folder; set TMPDIR to a disk with room for 1.25 times the memory.
"""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
import time

import torch

import pmt
from bench.processes import in_fresh_process, memory, reset_peak, run_parts
from bench.workloads import LR, WORKLOADS, collection, race, show
from pmt.store.host import memory_limits


def step() -> None:
    """The multi-hot step in each storage, with the files in the system's cache"""
    work = WORKLOADS["multi-hot"]
    dense, lazy = collection(work), collection(work, storage=pmt.Host(lazy=True))
    show(race({"Host()": dense, "lazy, gaining rows": lazy}, work))
    show(race({"Host()": dense, "lazy, on the same ids again": lazy}, work))
    with tempfile.TemporaryDirectory() as folder:
        disk = collection(work, storage=pmt.Disk(folder))
        show(race({"Host()": dense, "Disk": disk}, work))
        out = disk.forward(work.batches(1)[0])
        os.sync()
        start = time.perf_counter()
        disk.finish(out)
        print(f"  the update after a write-back: {1000 * (time.perf_counter() - start):.0f} ms")


def _train(table: pmt.EmbeddingBag, batches: list[torch.Tensor]) -> None:
    optimizer = pmt.optim.RowWiseAdagrad(table.parameters(), LR)
    for ids in batches:
        table(ids).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def _huge() -> None:
    batches = list(torch.randint(2**40, (100, 500, 20)))
    _train(pmt.EmbeddingBag(2**40, 64, storage=pmt.Host(lazy=True)), batches[:1])  # loads the code
    before, start = reset_peak(), time.perf_counter()
    table = pmt.EmbeddingBag(2**40, 64, storage=pmt.Host(lazy=True))
    print(f"  built in {1000 * (time.perf_counter() - start):.1f} ms")
    _train(table, batches)
    rows, peak = pmt.stats(table.weight)[0].rows, memory("VmHWM") - before
    ratio = peak / (rows * (64 + 1) * 4)
    print(f"  {rows:,} rows trained; the peak grew by {peak / 1e6:.0f} MB, {ratio:.2f}x theirs")


def huge() -> None:
    """A lazy table of 2**40 x 64, trained on a million ids"""
    in_fresh_process(_huge)


def beyond() -> None:
    """A dense table on disk, larger than the memory that this process may use; uniform ids"""
    limit, dim = min(total for total, _ in memory_limits()), 128
    rows = int(1.25 * limit / (4 * dim))
    with tempfile.TemporaryDirectory() as folder:
        if shutil.disk_usage(folder).free < 1.3 * limit:
            sys.exit(f"{folder} has no room for {1.3 * limit / 1e9:.0f} GB; set TMPDIR")
        start = time.perf_counter()
        table = pmt.EmbeddingBag(rows, dim, storage=pmt.Disk(folder))
        print(f"  {rows * dim * 4 / 1e9:.1f} GB beside {limit / 1e9:.1f} GB of memory", end="")
        print(f", initialised in {time.perf_counter() - start:.0f} s", flush=True)
        ids, start = torch.randint(rows, (40, 2048, 20)), time.perf_counter()
        _train(table, list(ids))
        print(f"  {ids.numel() / (time.perf_counter() - start):,.0f} rows trained per second")


if __name__ == "__main__":
    run_parts(step, huge, beyond)
