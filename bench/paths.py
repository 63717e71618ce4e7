"""The README's chart: each way of using pmt against what it replaces, at a large and a small size.

python -m bench.paths
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from bench import drop_in, serving, sharded, step
from bench.processes import PEERS_BEST, in_fresh_process
from bench.workloads import WORKLOADS

CHART = Path(__file__).parents[1] / "docs" / "paths.svg"

Speeds = dict[str, float]  # the peer's time over pmt's, for each case


def run(function: Callable[..., Any], *args: Any) -> Any:
    return in_fresh_process(function, *args, **PEERS_BEST)


def one_line() -> Speeds:
    cases = {"batch 4,096": drop_in.LARGE, "batch 256": drop_in.SMALL}
    times = {k: run(drop_in.compare, drop_in.Case(w, "AdamW", None)) for k, w in cases.items()}
    return {name: plain / managed for name, (plain, managed, _) in times.items()}


_SIZES = {"batch 2,048": "multi-hot", "batch 256": "small"}


def collection() -> Speeds:
    times = {name: run(step.compare, WORKLOADS[work], False)[0] for name, work in _SIZES.items()}
    return {name: own["FBGEMM"].step / own["pmt"].step for name, own in times.items()}


def two_trainers() -> Speeds:
    times, _ = run(sharded.time_both, False)
    return {
        name: median(times[work][sharded.PEER]) / median(times[work]["by='auto'"])
        for name, work in _SIZES.items()
    }


def served() -> Speeds:
    return {
        "int8": run(serving.race_pooling, "int8", False),
        "int8, lazy": run(serving.race_pooling, "int8", True),
    }


PATHS = {
    "pmt.manage(model)\nagainst plain torch": one_line,
    "The collection\nagainst FBGEMM": collection,
    "Two trainers\nagainst TorchRec": two_trainers,
    "Serving\nagainst FBGEMM": served,
}


def draw(results: dict[str, Speeds]) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 2.6), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True)
    for axes, (title, speeds) in zip(panels, results.items(), strict=True):
        colours = ["#e4572e" if speed >= 1 else "#b8bcc4" for speed in speeds.values()]
        bars = axes.bar(list(speeds), list(speeds.values()), width=0.6, color=colours)
        axes.bar_label(bars, fmt="%.1fx", padding=2, bbox={"color": "white", "pad": 0.5})
        axes.axhline(1, color="#6b7280", linestyle="--", linewidth=1, zorder=0)
        axes.set_title(title, size="medium")
        axes.set_yticks([])
        axes.margins(y=0.15)
        axes.tick_params(bottom=False)
        axes.spines[["top", "right", "left"]].set_visible(False)
    figure.supxlabel("Speed on two CPU cores. The dashed line is the peer's.", size="medium")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "pmt"}):
        figure.savefig(CHART, metadata={"Date": None})


if __name__ == "__main__":
    results = {title: measure() for title, measure in PATHS.items()}
    for title, speeds in results.items():
        figures = ", ".join(f"{name} {speed:.2f}x" for name, speed in speeds.items())
        print(f"{' '.join(title.split())}: {figures}")
    draw(results)
