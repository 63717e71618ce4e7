"""How the time to export grows with a model's features, and what the default check adds to it.

python -m bench.export
"""

from __future__ import annotations

import gc
import statistics
import tempfile
import time
from typing import Any

import torch
from torch import Tensor, nn

import pmt

DIM, LAZY_ROWS = 16, 2**40
ROUNDS = 5


class DLRM(nn.Module):
    """Its 26 lazy tables are one collection, or else a module each."""

    def __init__(self, collection: bool) -> None:
        super().__init__()
        lazy, shape = pmt.Host(lazy=True), (LAZY_ROWS, DIM)
        self.tables: Any = (
            pmt.EmbeddingBagCollection({f"t{i}": shape for i in range(26)}, storage=lazy)
            if collection
            else nn.ModuleList(
                pmt.EmbeddingBag(*shape, include_last_offset=True, storage=lazy) for _ in range(26)
            )
        )
        for weight in self.tables.parameters():
            nn.init.normal_(weight, std=0.1)
        self.bottom, self.top = nn.Linear(13, DIM), nn.Linear(27 * 27, 1)

    def forward(self, dense: Tensor, sparse: Any) -> Tensor:
        if isinstance(self.tables, nn.ModuleList):
            pooled = [table(*its) for table, its in zip(self.tables, sparse, strict=True)]
        else:
            pooled = [self.tables(*sparse)]
        vectors = torch.cat([self.bottom(dense), *pooled], 1).unflatten(1, (27, DIM))
        return self.top((vectors @ vectors.mT).flatten(1)).sigmoid()


def bags(count: int, rows: int) -> tuple[Tensor, Tensor]:
    offsets = torch.cat([torch.tensor([0]), torch.randint(4, (count,)).cumsum(0)])
    return torch.randint(rows, (int(offsets[-1]),)), offsets


def report(name: str, model: nn.Module, example: tuple[Any, ...], other: tuple[Any, ...]) -> float:
    """The two kinds of export take turns, and each has its median."""
    times: dict[bool, list[float]] = {False: [], True: []}
    with tempfile.TemporaryDirectory() as folder:
        for check in [False, True] * ROUNDS:
            gc.collect()  # or a full collection falls on every second export
            start = time.perf_counter()
            checked = pmt.export(model, example, folder, check=check)
            times[check].append(time.perf_counter() - start)
        error = pmt.check_export(model, folder, [other]).max_difference
    bare, seconds = map(statistics.median, times.values())
    print(
        f"{name:40} {seconds:5.2f} s, of which {checked.requests} requests take "
        f"{seconds - bare:.2f} s ({seconds / bare - 1:+.0%}); off by {error:.0e}"
    )
    return seconds


def main() -> None:
    torch.manual_seed(0)
    dense, seconds = (torch.randn(4, 13), torch.randn(64, 13)), {}
    inputs: Any = [(x, bags(26 * len(x), LAZY_ROWS)) for x in dense]
    report("DLRM, 26 lazy tables", DLRM(collection=True), *inputs)
    inputs = [(x, [bags(len(x), LAZY_ROWS) for _ in range(26)]) for x in dense]
    report("the same with a module for each table", DLRM(collection=False), *inputs)
    for features in (26, 500):
        model = pmt.EmbeddingBagCollection({f"t{i}": (1000, DIM) for i in range(features)})
        inputs = [bags(features * batch, 1000) for batch in (4, 64)]
        seconds[features] = report(f"a collection of {features} features", model, *inputs)
    print(f"500 features take {seconds[500] / seconds[26]:.1f}x the time of 26")


if __name__ == "__main__":
    main()
