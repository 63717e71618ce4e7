"""A training step in pmt, FBGEMM and plain torch, and the chart that the README shows.

    python -m bench.step [WORKLOAD ...]

Only a run of all the workloads redraws the chart.
"""

from __future__ import annotations

import sys
import time
from pathlib import Path

import torch

import pmt
from bench.processes import PEERS_BEST, in_fresh_process
from bench.workloads import WORKLOADS, Timing, Workload, collection, fbgemm, modules, race

CHART = Path(__file__).parents[1] / "docs" / "step.svg"
COLOURS = {"nn.EmbeddingBag": "#b8bcc4", "FBGEMM": "#6b7280", "pmt": "#e4572e"}


def bandwidth() -> float:
    """Bytes per second of a read that streams through memory on all threads, at its best."""
    data, best = torch.ones(1 << 28), float("inf")
    for _ in range(10):
        start = time.perf_counter()
        data.sum()
        best = min(best, time.perf_counter() - start)
    return data.nbytes / best


def floor_bytes(work: Workload) -> int:
    """What any forward must read from memory: its ids, and each distinct row once."""
    [ids] = work.batches(1)
    return ids.nbytes + sum(len(own.unique()) for own in ids) * work.dim * 4


def compare(work: Workload, sgd: bool) -> tuple[dict[str, Timing], float]:
    """Race the three. Also give how far apart pmt's and FBGEMM's weights are after all steps."""
    ours, theirs = collection(work, sgd), fbgemm(work, sgd)
    pairs = list(zip(ours.weights, theirs.weights, strict=True))
    with torch.no_grad():
        for weight, peer in pairs:
            peer.copy_(weight)
    timings = race({"nn.EmbeddingBag": modules(work, sgd), "FBGEMM": theirs, "pmt": ours}, work)
    with torch.no_grad():
        gap = max(float(((w - peer).abs() / (1 + peer.abs())).max()) for w, peer in pairs)
    if not gap < 1e-4:
        raise pmt.Error(f"pmt's and FBGEMM's weights differ by {gap:.1e}")
    return timings, gap


def report(name: str, sgd: bool, floor: float) -> dict[str, Timing]:
    timings, gap = in_fresh_process(compare, WORKLOADS[name], sgd, **PEERS_BEST)
    print(f"\n{name}, {'SGD' if sgd else 'Adagrad'}; weights agree within {gap:.0e}")
    for library, own in timings.items():
        print(
            f"  {library:16} step {own.step:7.2f} ± {own.spread / 2:5.2f} ms"
            f" = {own.step / timings['pmt'].step:5.2f}x pmt's"
            f"    forward {own.forward:6.2f} ms = {own.forward / floor:5.2f}x the floor",
            flush=True,
        )
    return timings


def draw(results: dict[str, dict[str, Timing]]) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 2), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True)
    for axes, (name, timings) in zip(panels, results.items(), strict=True):
        steps = [timings[library].step for library in COLOURS]
        bars = axes.barh(list(COLOURS), steps, color=list(COLOURS.values()))
        axes.bar_label(bars, [f"{step:.3g}" for step in steps], padding=3)
        axes.set(title=name, xticks=[], xlim=(0, 1.25 * max(steps)))
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("milliseconds for a training step with Adagrad; less is better", size="medium")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "pmt"}):
        figure.savefig(CHART, metadata={"Date": None})


def main() -> None:
    speed, results = in_fresh_process(bandwidth, **PEERS_BEST), {}
    print(f"{torch.get_num_threads()} threads; memory streams at {speed / 1e9:.1f} GB/s")
    print("Medians, and half the range between the quartiles.")
    for name in sys.argv[1:] or WORKLOADS:
        floor = 1000 * floor_bytes(WORKLOADS[name]) / speed
        results[name] = report(name, False, floor)
        report(name, True, floor)
    if not sys.argv[1:]:
        draw(results)


if __name__ == "__main__":
    main()
