"""`pmt.topk` against a matrix product and `torch.topk`.

python -m bench.retrieval [PART ...]
"""

from __future__ import annotations

import statistics
import tempfile
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

import pmt
from bench.processes import PEERS_BEST, in_fresh_process, memory, reset_peak, run_parts

ROWS, DIM, QUERIES, K = 1_000_000, 64, 256, 100


def _plain(w: Tensor, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    return (queries @ w.T).topk(k)


def _seconds(call: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def _race(rows: int, count: int, lazy: bool) -> None:
    torch.manual_seed(0)
    plain, queries = torch.randn(rows, DIM), torch.randn(count, DIM)
    w = pmt.from_tensor(plain, pmt.Host(lazy=lazy))
    torch.testing.assert_close(pmt.topk(w, queries, K).scores, _plain(plain, queries, K)[0])
    rounds = [
        (_seconds(pmt.topk, w, queries, K), _seconds(_plain, plain, queries, K))
        for _ in range(5 if rows * count > 10**8 else 31)
    ]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"  {'lazy' if lazy else 'dense':5} {rows:9,} rows, {count:3} queries: "
        f"{1000 * ours:6.1f} ms against {1000 * theirs:6.1f}, {ours / theirs:.2f}x the time"
    )


def speed() -> None:
    """The best 100 rows of width 64 in a Host table, against (queries @ w.T).topk(k)"""
    for rows, count in (ROWS, QUERIES), (ROWS, 16), (ROWS, 1), (ROWS // 10, QUERIES):
        in_fresh_process(_race, rows, count, False, **PEERS_BEST)
    in_fresh_process(_race, ROWS, QUERIES, True, **PEERS_BEST)


class _Search(nn.Module):
    def __init__(self, w: Tensor) -> None:
        super().__init__()
        self.w = nn.Parameter(w)

    def forward(self, queries: Tensor) -> tuple[Tensor, Tensor]:
        return pmt.topk(self.w, queries, K)


def _race_served(lazy: bool, quantize: str | None) -> None:
    torch.manual_seed(0)
    plain = torch.randn(ROWS, DIM)
    model = _Search(pmt.from_tensor(plain, pmt.Host(lazy=lazy)))
    with tempfile.TemporaryDirectory() as folder:
        pmt.export(model, (torch.randn(2, DIM),), folder, quantize=quantize)
        serve = pmt.load_exported(folder)
        for queries in torch.randn(16, DIM), torch.randn(1, DIM):
            expected = _plain(plain, queries, K)[0]
            torch.testing.assert_close(serve(queries)[0], expected, rtol=0.02, atol=0)
            rounds = [
                (_seconds(serve, queries), _seconds(_plain, plain, queries, K)) for _ in range(15)
            ]
            ours, theirs = map(statistics.median, zip(*rounds, strict=True))
            print(
                f"  {'lazy' if lazy else 'dense':5} {quantize or 'float32':7} {len(queries):3} "
                f"queries: {1000 * ours:6.1f} ms against {1000 * theirs:6.1f}, "
                f"{ours / theirs:.2f}x the time"
            )


def served() -> None:
    """The same search in an export of 1,000,000 rows"""
    for case in (False, None), (True, None), (True, "int8"):
        in_fresh_process(_race_served, *case, **PEERS_BEST)


def _added_peak(rows: int, managed: bool) -> int:
    search = pmt.topk if managed else _plain
    w, queries = (
        pmt.table(rows, DIM) if managed else torch.empty(rows, DIM),
        torch.randn(QUERIES, DIM),
    )
    w.normal_()
    search(pmt.from_tensor(w[:1000]) if managed else w[:1000], queries, K)  # loads the code
    before = reset_peak()
    search(w, queries, K)
    return memory("VmHWM") - before


def peak() -> None:
    """The memory that a search with 256 queries adds"""
    for rows in ROWS // 2, 2 * ROWS:
        ours, theirs = (in_fresh_process(_added_peak, rows, each) >> 20 for each in (True, False))
        print(f"  {rows:9,} rows: {ours:,} MiB against {theirs:,} MiB")


if __name__ == "__main__":
    run_parts(speed, served, peak)
