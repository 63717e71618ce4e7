"""Save, load and export from two shards: time against a plain write, and the memory that it adds.

    python -m bench.checkpoint [GB ...]

It needs Linux, and free memory and disk for the largest size (8 GB by default).
"""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch

import pmt
from bench.processes import memory

TABLES, DIM = 4, 128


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


def run(gigabytes: float, storage: pmt.Sharded, folder: Path) -> None:
    rows, size = rows_that_fit(gigabytes, TABLES, DIM, folder)
    model = pmt.EmbeddingBagCollection(
        {f"t{i}": (rows, DIM) for i in range(TABLES)}, storage=storage
    )
    weights = list(model.parameters())
    pids = [os.getpid(), *(shard.pid for shard in pmt.stats(weights[0]))]
    example = torch.arange(2 * TABLES) + rows - 2 * TABLES, torch.arange(2 * TABLES + 1)

    plain_write(folder / "plain", size)  # the first use of that much cache can be slower
    plain = [plain_write(folder / "plain", size)]
    results = {"save": measure(partial(pmt.save, folder / "base", model), pids)}
    results["load"] = measure(partial(pmt.load, folder / "base", model), pids)
    for weight in weights:
        weight.data[::100].zero_()
    delta = partial(pmt.save, folder / "delta", model, base=folder / "base")
    results["save a 1% delta"] = measure(delta, pids)
    shutil.rmtree(folder / "base")
    plain.append(plain_write(folder / "plain", size))
    results["export"] = measure(partial(pmt.export, model, example, folder / "export"), pids)
    torch.testing.assert_close(pmt.load_exported(folder / "export")(*example), model(*example))

    print(f"{size / 1e9:.1f} GB; a plain write and fsync took {plain[0]:.1f} and {plain[1]:.1f} s")
    for name, (seconds, added) in results.items():
        ratio = 2 * seconds / sum(plain)
        print(f"  {name:16} {seconds:5.1f} s  {ratio:5.2f}x the write  +{added / 1e6:.0f} MB")


def main() -> None:
    with pmt.Sharded(2, by="row") as storage:
        # The first is a warm-up, which imports torch's tracer and compiles the kernels.
        for gigabytes in [0.1, *(map(float, sys.argv[1:]) if sys.argv[1:] else [0.8, 8])]:
            with tempfile.TemporaryDirectory() as folder:
                run(gigabytes, storage, Path(folder))


if __name__ == "__main__":
    main()
