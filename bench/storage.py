"""Lazy tables and tables on disk.

    python -m bench.storage [PART ...]

Files go to the temporary folder. `beyond` needs 62 GB there, and a machine with less than 36 GB of
memory; set TMPDIR to a local SSD.
"""

from __future__ import annotations

import re
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import pmt
from bench.processes import in_fresh_process, memory, reset_peak, run_parts
from bench.workloads import LR, WORKLOADS, collection, race, show
from pmt.store.host import memory_limits
from pmt.store.log.file import File

DIM, BAGS, BAG, ZIPF = 64, 2048, 20, 1.05
BEYOND, CACHED_SHARE, LAYERS = 36e9, 0.05, 0.1


def step() -> None:
    """The multi-hot step in each storage, while all rows fit in memory"""
    work = WORKLOADS["multi-hot"]
    dense, lazy = collection(work), collection(work, storage=pmt.Host(lazy=True))
    show(race({"Host()": dense, "lazy, gaining rows": lazy}, work))
    show(race({"Host()": dense, "lazy, on the same ids again": lazy}, work))
    with tempfile.TemporaryDirectory() as folder:
        show(race({"Host()": dense, "Disk": collection(work, storage=pmt.Disk(folder))}, work))
        del dense
        lazy = collection(work, storage=pmt.Host(lazy=True))
        cached = collection(work, storage=pmt.Disk(folder, lazy=True))
        show(race({"Host(lazy=True)": lazy, "lazy Disk, gaining rows": cached}, work))
        show(race({"Host(lazy=True)": lazy, "lazy Disk, on the same ids again": cached}, work))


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


class Measured(NamedTuple):
    seconds: list[float]  # of each step
    written: float  # bytes in a step

    @property
    def rate(self) -> float:
        return BAGS * BAG / statistics.mean(self.seconds)

    @property
    def worst(self) -> float:
        return max(self.seconds) / statistics.median(self.seconds)


def _zipf(rows: int) -> Iterator[torch.Tensor]:
    """Ranks by the inverse of a continuous power law, scattered over the table."""
    while True:
        uniform = torch.rand(BAGS, BAG, dtype=torch.float64)
        ranks = (1 + uniform * (rows ** (1 - ZIPF) - 1)) ** (1 / (1 - ZIPF))
        yield ranks.long() * 2_654_435_761 % rows


def _uniform(rows: int) -> Iterator[torch.Tensor]:
    while True:
        yield torch.randint(rows, (BAGS, BAG))


def _written_bytes() -> int:
    return int(re.findall(r"\nwrite_bytes: (\d+)", Path("/proc/self/io").read_text())[0])


class _Training:
    def __init__(self, rows: int, storage: pmt.Host | pmt.Disk, ages: bool = False) -> None:
        """Every row is written. `ages` writes half of them again, which fills the log."""
        self.table = pmt.EmbeddingBag(
            rows, DIM, mode="sum", _weight=pmt.table(rows, DIM, storage=storage)
        )
        self.optimizer = pmt.optim.RowWiseAdagrad(self.table.parameters(), LR)
        weight, block = self.table.weight.data, torch.randn(1 << 16, DIM)
        for start in range(0, rows, len(block)):
            weight[start : start + len(block)] = block[: rows - start]
        for start in range(0, rows if ages else 0, 2 * len(block)):
            ids = start + (torch.rand(min(2 * len(block), rows - start)) < 0.49).nonzero()[:, 0]
            weight[ids[: len(block)]] = block[: len(ids)]

    def run(self, batches: Iterator[torch.Tensor], seconds: float, layers: float = 0) -> Measured:
        """With `layers`, each step prefetches, and sleeps as long as a GPU's dense layers take."""
        times, ids, written = list[float](), next(batches), _written_bytes()
        while sum(times) < seconds:
            later, start = next(batches), time.perf_counter()
            pooled = self.table(ids)
            if layers:
                pmt.prefetch(self.table, later)
                time.sleep(layers)
            pooled.square().sum().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            times.append(time.perf_counter() - start)
            ids = later
        return Measured(times, (_written_bytes() - written) / len(times))


def measure(kind: str, rows: int, seconds: float) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        cache = None if kind == "mapped" else CACHED_SHARE * rows * DIM * 4
        storage = pmt.Host() if kind == "in RAM" else pmt.Disk(folder, kind == "lazy", cache)
        _Training(1 << 16, pmt.Disk(folder, True, 1 << 20)).run(_zipf(1 << 16), 0.1)  # loads code
        before, start = reset_peak(), time.perf_counter()
        training = _Training(rows, storage, ages=kind in ("dense", "lazy"))
        found: dict[str, Any] = {"filling": time.perf_counter() - start}
        if kind != "in RAM":
            training.run(_zipf(rows), 3 * seconds)
            found["zipf"] = training.run(_zipf(rows), seconds)
        if kind != "mapped":
            found["layers"] = training.run(_zipf(rows), seconds / 3, LAYERS)
        if kind != "in RAM":
            found["uniform"] = training.run(_uniform(rows), seconds)
        index = pmt.stats(training.table.weight)[0].bytes / rows - DIM * 4
        return found | {"peak": memory("VmHWM") - before, "index": index}


def _random_reads() -> float:
    """Reads of one sector a second, in a file of 1 GB, with as many in flight as pmt keeps."""
    with tempfile.TemporaryDirectory() as folder:
        file, block = File(Path(folder)), np.ones(1 << 20, np.uint8)
        for offset in range(0, 1 << 30, len(block)):
            file.write(offset, block)
        rounds = np.sort(np.random.randint(1 << 21, size=(41, 2000)) * 512)
        file.read(rounds[0], 512)
        start = time.perf_counter()
        for offsets in rounds[1:]:
            file.read(offsets, 512)
        return rounds[1:].size / (time.perf_counter() - start)


def _compare(size: float, seconds: float, kinds: Sequence[str]) -> None:
    rows, limit = int(size / (4 * DIM)), min(total for total, _ in memory_limits())
    if shutil.disk_usage(tempfile.gettempdir()).free < 1.7 * size:
        sys.exit(f"{tempfile.gettempdir()} has no room for {1.7 * size / 1e9:.0f} GB; set TMPDIR")
    print(f"  {size / 1e9:.0f} GB of rows, and {limit / 1e9:.0f} GB of memory")
    print(f"  the disk does {_random_reads():,.0f} random reads a second")
    in_ram = in_fresh_process(measure, "in RAM", min(rows, 1 << 23), seconds)["layers"]
    mapped = in_fresh_process(measure, "mapped", rows, seconds)
    _show("mapped", mapped)
    for kind in kinds:
        own = in_fresh_process(measure, kind, rows, seconds)
        _show(f"{kind}, with a cache of {CACHED_SHARE * size / 1e9:.2f} GB", own)
        zipf, uniform = own["zipf"], own["uniform"]
        for name, value, target in (
            ("Zipf ids, times as fast as mapped", zipf.rate / mapped["zipf"].rate, 5),
            ("uniform ids, likewise", uniform.rate / mapped["uniform"].rate, 2.5),
            ("the worst step, against the median", max(zipf.worst, uniform.worst), 3),
            ("MB written in a step, Zipf", zipf.written / 1e6, 8),
            ("with prefetch and layers, against RAM", in_ram.rate / own["layers"].rate, 1.1),
        ):
            print(f"    {name:40}{value:6.2f}   target {target}", flush=True)
        if kind == "lazy":
            print(f"    the indexes take {own['index']:.1f} bytes for a row, the cache's included")


def _show(title: str, found: dict[str, Any]) -> None:
    print(f"  {title}: filled in {found['filling']:.0f} s, peak {found['peak'] / 1e9:.2f} GB")
    for ids in "zipf", "uniform":
        own, median = found[ids], 1000 * statistics.median(found[ids].seconds)
        steps = (
            f"median {median:.0f} ms, worst {own.worst:.1f}x, {own.written / 1e6:.1f} MB written"
        )
        print(f"    {ids}: {own.rate:,.0f} ids a second; {steps}", flush=True)


def beyond() -> None:
    """Training a table of 36 GB behind a cache of 5%, against a mapped file"""
    _compare(BEYOND, 15, ["dense"])


def quick() -> None:
    """The same with 2 GB, lazy too. The mapped file then fits in memory, and so is far ahead"""
    _compare(2e9, 2, ["dense", "lazy"])


if __name__ == "__main__":
    run_parts(step, huge, quick, beyond)
