"""The README's chart: each way of using pmt against what it replaces, at a large and a small size.

    python -m bench.paths [PANEL ...]

Panels that are not named keep the figures that the chart records. `disk` takes ten minutes, and
needs what `bench.storage` says.
"""

from __future__ import annotations

import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any
from xml.etree import ElementTree

import torch

import pmt
from bench import checkpoint, drop_in, round_trips, serving, sharded, step, storage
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


def network() -> Speeds:
    times = {row.name: row.milliseconds for row in in_fresh_process(round_trips.all_rows, False)}
    cases = {"a step": "collection", "with clipping": "collection with clipping"}
    return {case: times[name][0] / times[name][-1] for case, name in cases.items()}


def disk() -> Speeds:
    rows = int(storage.BEYOND / (4 * storage.DIM))
    mapped, cached = (in_fresh_process(storage.measure, k, rows, 15) for k in ("mapped", "dense"))
    cases = {"Zipf ids": "zipf", "uniform ids": "uniform"}
    return {case: cached[ids].rate / mapped[ids].rate for case, ids in cases.items()}


def _during_a_save(lazy: bool) -> float:
    torch.set_num_threads(max(1, torch.get_num_threads() - 1))  # one core is the writer's
    with tempfile.TemporaryDirectory() as folder:
        figures = checkpoint.run(2.6, pmt.Host(lazy), lazy, Path(folder))
    return 100 / (100 + float(figures["The mean step while it writes"].removesuffix("%")))


def saving() -> Speeds:
    cases = {"dense": False, "lazy": True}
    return {name: in_fresh_process(_during_a_save, lazy) for name, lazy in cases.items()}


PATHS = {
    "pmt.manage(model)\nagainst plain torch": one_line,
    "The collection\nagainst FBGEMM": collection,
    "Two trainers\nagainst TorchRec": two_trainers,
    "Serving\nagainst FBGEMM": served,
    "Shards 5 ms away\nagainst no delay": network,
    "36 GB on disk, 5% cached\nagainst a mapped file": disk,
    "Training during a save\nagainst no save": saving,
}


def draw(results: dict[str, Speeds]) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.8), layout="constrained")
    panels = list(figure.subplots(2, 4, sharey=True).flat)
    panels.pop().remove()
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
        figure.savefig(CHART, metadata={"Date": None, "Description": json.dumps(results)})


def recorded() -> dict[str, Speeds]:
    return dict(json.loads(ElementTree.parse(CHART).findtext(".//{*}description") or "{}"))


if __name__ == "__main__":
    results = recorded()
    for title, measure in PATHS.items():
        if measure.__name__ in sys.argv[1:] or not sys.argv[1:] or title not in results:
            results[title] = {name: round(speed, 2) for name, speed in measure().items()}
    results = {title: results[title] for title in PATHS}
    for title, speeds in results.items():
        figures = ", ".join(f"{name} {speed:.2f}x" for name, speed in speeds.items())
        print(f"{' '.join(title.split())}: {figures}")
    draw(results)
