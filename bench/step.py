"""A training step in pmt, FBGEMM and plain torch.

python -m bench.step [WORKLOAD ...]
"""

from __future__ import annotations

import sys

import torch

import pmt
from bench.floor import floor
from bench.processes import PEERS_BEST, in_fresh_process
from bench.workloads import WORKLOADS, Timing, Workload, collection, fbgemm, modules, race, turns_of


def compare(work: Workload, sgd: bool) -> tuple[dict[str, Timing], float]:
    """Race the three and the floor. Also give how far apart pmt's and FBGEMM's weights end."""
    ours, theirs = collection(work, sgd), fbgemm(work, sgd)
    pairs = list(zip(ours.weights, theirs.weights, strict=True))
    with torch.no_grad():
        for weight, peer in pairs:
            peer.copy_(weight)
    turns = turns_of(work)
    least = floor(work, [ids for turn in turns for ids in turn])
    libraries = {"nn.EmbeddingBag": modules(work, sgd), "FBGEMM": theirs, "pmt": ours}
    timings = race(libraries | {"floor": least}, work, turns=turns)
    with torch.no_grad():
        gap = max(float(((w - peer).abs() / (1 + peer.abs())).max()) for w, peer in pairs)
    if not gap < 1e-4:
        raise pmt.Error(f"pmt's and FBGEMM's weights differ by {gap:.1e}")
    return timings, gap


def report(name: str, sgd: bool) -> None:
    timings, gap = in_fresh_process(compare, WORKLOADS[name], sgd, **PEERS_BEST)
    print(f"\n{name}, {'SGD' if sgd else 'Adagrad'}; weights agree within {gap:.0e}")
    least, ours = timings.pop("floor"), timings["pmt"]
    print(f"  {'the floor':16} step {least.step:7.2f} ms{'':44}forward {least.forward:6.2f} ms")
    for library, own in timings.items():
        print(
            f"  {library:16} step {own.step:7.2f} ± {own.spread / 2:5.2f} ms"
            f" = {own.step / ours.step:5.2f}x pmt's, {own.step / least.step:5.1f}x the floor"
            f"   forward {own.forward:6.2f} ms = {own.forward / ours.forward:5.2f}x pmt's",
            flush=True,
        )


def main() -> None:
    print(f"{torch.get_num_threads()} threads. Medians, and half the range between the quartiles.")
    for name in sys.argv[1:] or WORKLOADS:
        report(name, False)
        report(name, True)


if __name__ == "__main__":
    main()
