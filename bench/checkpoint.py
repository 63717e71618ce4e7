"""Saving and exporting while training goes on, on `Host` and on two shards, dense and lazy.

    python -m bench.checkpoint [GB]

It needs Linux, and free memory and disk for twice the rows: 2.6 GB by default. `0.3` is quick.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import pmt
from bench.processes import memory
from bench.workloads import Workload
from pmt.exporter import exporting

TABLES, DIM, IDS_PER_BAG = 4, 64, 5
DENSE_SECONDS = 0.010


def measure(action: Callable[[], object], pids: Sequence[int] = ()) -> tuple[float, int]:
    """An action's seconds, and the most memory that it adds to any of the processes."""
    os.sync()
    before, added, done = {pid: memory(pid=pid) for pid in pids}, [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.01):
            added.extend(memory(pid=pid) - start for pid, start in before.items())

    watcher, start = threading.Thread(target=watch), time.perf_counter()
    watcher.start()
    try:
        action()
    finally:
        done.set()
        watcher.join()
    return time.perf_counter() - start, max(added)


def plain_write(path: Path, size: int) -> float:
    block = memoryview(os.urandom(1 << 22))

    def write() -> None:
        with path.open("wb") as file:
            for start in range(0, size, len(block)):
                file.write(block[: size - start])
            file.flush()
            os.fsync(file.fileno())

    seconds, _ = measure(write)
    path.unlink()
    return seconds


def rows_that_fit(gigabytes: float, tables: int, dim: int, folder: Path) -> tuple[int, int]:
    """The rows of each float32 table, and the bytes of all. Exits if the folder has no room."""
    rows = int(gigabytes * 1e9 / (tables * dim * 4))
    size = tables * rows * dim * 4
    if shutil.disk_usage(folder).free < 1.2 * size:
        sys.exit(f"{folder} has no room for {gigabytes} GB; set TMPDIR")
    return rows, size


def seconds(action: Callable[[], Any]) -> tuple[float, Any]:
    start, result = time.perf_counter(), action()
    return time.perf_counter() - start, result


def without_tracing(action: Callable[[], Any]) -> tuple[float, Any]:
    """The seconds of an export in this thread, apart from its tracing and its check."""
    tracing, thread = [0.0], threading.get_ident()

    class Timed:
        def __enter__(self) -> None:
            self.start = time.perf_counter()

        def __exit__(self, *_: object) -> None:
            tracing.append((time.perf_counter() - self.start) * (threading.get_ident() == thread))

    with mock.patch.object(exporting, "_tracing", Timed()):
        total, result = seconds(action)
    return total - sum(tracing), result


def dense_layers() -> Callable[[], object]:
    """Products that take `DENSE_SECONDS`."""
    product = partial(torch.mm, torch.randn(512, 512), torch.randn(512, 512))
    count = round(DENSE_SECONDS / min(seconds(product)[0] for _ in range(20)))
    return lambda: [product() for _ in range(max(1, count))]


def run(gigabytes: float, storage: Any, lazy: bool, folder: Path) -> dict[str, str]:
    rows, size = rows_that_fit(gigabytes, TABLES, DIM, folder)
    work = Workload(TABLES, rows, DIM, IDS_PER_BAG)
    shapes = {f"t{number}": (rows, DIM) for number in range(TABLES)}
    model = pmt.EmbeddingBagCollection(shapes, storage=storage)
    weights, optimizer = (
        list(model.parameters()),
        pmt.optim.RowWiseAdagrad(model.parameters(), 0.01),
    )
    block = torch.randn(1 << 16, DIM)
    for weight, start in itertools.product(weights, range(0, rows * lazy, len(block))):
        weight.data[start : start + len(block)] = block[: rows - start]
    batches, offsets, layers = itertools.cycle(work.batches(600)), work.offsets(), dense_layers()
    upstream = torch.randn(work.batch, TABLES * DIM)
    pids = list({os.getpid(), *(shard.pid for shard in pmt.stats(weights[0]))})
    example = torch.arange(2 * TABLES), torch.arange(2 * TABLES + 1)
    save = partial(pmt.save, model=model, optimizer=optimizer)
    export: Any = partial(pmt.export, model, example)

    def step() -> None:
        pooled = model(next(batches).view(-1), offsets)
        layers()
        pooled.backward(upstream)
        optimizer.step()
        optimizer.zero_grad()

    def used() -> int:
        return sum(memory(pid=pid) for pid in pids)

    @contextlib.contextmanager
    def fresh(name: str) -> Iterator[Path]:
        yield folder / name
        shutil.rmtree(folder / name)

    usual = statistics.mean([seconds(step)[0] for _ in range(50)][10:])
    with fresh("background") as path:
        before, peak, steps = used(), 0, []
        pause, future = seconds(partial(save, path, wait=False))
        while not future.done():
            steps.append(seconds(step)[0])
            peak = max(peak, used() - before)
        future.result()
    with fresh("base") as base, fresh("delta") as path:
        full, _ = seconds(partial(save, base))
        for weight in weights:
            weight.data[torch.arange(0, rows, 100)] = 0.0
        pmt.stats(model)  # which waits for the shards
        delta, _ = seconds(partial(save, path, base=base))
    sharded = isinstance(storage, pmt.Sharded)
    with fresh("export") as path:
        traffic = storage.traffic() if sharded else None
        blocking, _ = without_tracing(partial(export, path))
        through = (storage.traffic() - traffic).bytes_received if sharded else 0
    with fresh("export") as path:
        export_pause, exported = without_tracing(partial(export, path, wait=False))
        exported.result()
    return {
        "A blocking save": f"{full:.2f} s",
        "The pause for save(wait=False)": f"{pause / full:.1%}",
        "A blocking export, without tracing": f"{blocking:.2f} s",
        "The pause for export(wait=False)": f"{export_pause / blocking:.1%}",
        "A step": f"{1000 * usual:.1f} ms",
        "The mean step while it writes": f"{statistics.mean(steps) / usual - 1:+.0%}",
        "The time for which it writes": f"{sum(steps):.2f} s",
        "Memory that it adds, of the rows": f"{peak / size:.1%}",
        "An export's bytes through the trainer": f"{through / size:.2%}" if sharded else "",
        "A delta of 1%, against a full save": f"{delta / full:.1%}",
    }


def main() -> None:
    gigabytes, columns = float(sys.argv[1]) if sys.argv[1:] else 2.6, {}
    torch.set_num_threads(max(1, torch.get_num_threads() - 1))  # one core is the writer's
    for sharded, lazy in itertools.product([False, True], repeat=2):
        with contextlib.ExitStack() as stack:
            storage: Any = pmt.Host(lazy)
            if sharded:
                storage = stack.enter_context(pmt.Sharded(2, storage, by="row"))
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            name = f"{'Shards' if sharded else 'Host'}, {'lazy' if lazy else 'dense'}"
            columns[name] = run(gigabytes, storage, lazy, folder)
            print(name, *columns[name].values(), sep=" | ", file=sys.stderr, flush=True)
    print(f"{f'{gigabytes} GB of rows':40}", *(f"{name:>14}" for name in columns))
    for line in next(iter(columns.values())):
        print(f"{line:40}", *(f"{column[line]:>14}" for column in columns.values()))


if __name__ == "__main__":
    main()
