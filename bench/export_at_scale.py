"""Train a model of 200 features on two Ray shards, then export it and check the export.

    python -m bench.export_at_scale [GB]

It needs Linux, and free memory and disk for the rows (8.2 GB by default).
"""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import pmt
from bench.checkpoint import measure, plain_write, rows_that_fit
from bench.export import bags

FEATURES, DIM, DENSE, BATCH = 200, 64, 13, 256
STEPS, REQUESTS = 50, 20


class Model(nn.Module):
    def __init__(self, rows: int, storage: pmt.Sharded) -> None:
        super().__init__()
        tables = {f"t{i}": (rows, DIM) for i in range(FEATURES)}
        self.tables = pmt.EmbeddingBagCollection(tables, storage=storage)
        for weight in self.tables.parameters():
            nn.init.normal_(weight, std=0.05)
        self.top = nn.Sequential(nn.Linear(DENSE + FEATURES * DIM, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, dense: Tensor, ids: Tensor, offsets: Tensor) -> Tensor:
        return self.top(torch.cat([dense, self.tables(ids, offsets)], 1)).sigmoid()


def request(rows: int) -> tuple[Tensor, ...]:
    return torch.randn(BATCH, DENSE), *bags(FEATURES * BATCH, rows)


def trained(rows: int, storage: pmt.Sharded) -> Model:
    model = Model(rows, storage)
    optimizer = pmt.optim.RowWiseAdagrad(model.parameters(), lr=0.002)
    for _ in range(STEPS):
        dense, *sparse = request(rows)
        F.binary_cross_entropy(model(dense, *sparse), (dense[:, :1] > 0).float()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def run(gigabytes: float, storage: pmt.Sharded, folder: Path) -> None:
    rows, size = rows_that_fit(gigabytes, FEATURES, DIM, folder)
    model = trained(rows, storage)
    pids = {os.getpid(), *(shard.pid for table in pmt.stats(model).values() for shard in table)}
    example, *requests = (request(rows) for _ in range(1 + REQUESTS))
    plain = plain_write(folder / "plain", size)
    print(f"{size / 1e9:.2g} GB in {FEATURES} tables; a plain write and fsync took {plain:.1f} s")

    def show(name: str, call: Any) -> None:
        reports: list[pmt.exporter.Report] = []
        seconds, added = measure(lambda: reports.append(call()), list(pids))
        difference = reports[0].max_difference
        found = "" if difference is None else f"  {reports[0].requests} requests, {difference:.1e}"
        print(
            f"  {name:28} {seconds:5.1f} s  {seconds / plain:5.2f}x  +{added / 1e6:.0f} MB{found}"
        )

    print("  time, against the write, added memory, requests compared and largest difference")
    for quantize in None, "int8":
        path, name = folder / "export", quantize or "float32"
        export = partial(pmt.export, model, example, path, quantize=quantize)
        show(f"{name}: export, unchecked", partial(export, check=False))
        shutil.rmtree(path)
        show(f"{name}: export", export)
        show(f"{name}: check_export", partial(pmt.check_export, model, path, requests))
        shutil.rmtree(path)


def main() -> None:
    torch.manual_seed(0)
    with pmt.Sharded(2) as storage:
        # The first is a warm-up, which imports torch's tracer and compiles the kernels.
        for gigabytes in 0.05, float(sys.argv[1]) if sys.argv[1:] else 8.2:
            with tempfile.TemporaryDirectory() as folder:
                run(gigabytes, storage, Path(folder))


if __name__ == "__main__":
    main()
