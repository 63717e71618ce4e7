"""A step with the ids and outputs on a GPU, and the rows there, in unified memory or on the host.

python -m bench.gpu [WORKLOAD ...]
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Mapping

import torch

import pmt
from bench import workloads
from bench.workloads import WORKLOADS, Contender, Workload
from pmt.interop.fbgemm import import_fbgemm
from pmt.store.base import Store

PLAIN = "nn.EmbeddingBag"
PEERS = {"pmt.Gpu": "FBGEMM, on the GPU", "pmt.Uvm": "FBGEMM, managed"}


def _fbgemm(work: Workload) -> dict[str, Contender]:
    try:
        import_fbgemm()
    except (ImportError, OSError):
        return {}
    if not hasattr(torch.ops.fbgemm, "cuda_mem_advise"):  # it is the CPU build
        return {}
    locations = zip(PEERS.values(), ("DEVICE", "MANAGED"), strict=True)
    return {name: workloads.fbgemm(work, location=location) for name, location in locations}


def measure(work: Workload, stores: Mapping[str, Store], rounds: int = 3, steps: int = 8) -> None:
    """All of pmt's stores start from the same rows, and must end with the same."""
    ours = {}
    for name, store in stores.items():
        torch.manual_seed(0)
        ours[name] = workloads.collection(work, storage=store)
    contenders = {PLAIN: workloads.modules(work), **_fbgemm(work), **ours}
    timings = workloads.race(contenders, work, rounds, steps)
    first, *others = (each.weights[-1].detach().full_tensor().cpu() for each in ours.values())  # type: ignore[attr-defined]
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=1e-4)
    for name, (_, step, spread) in timings.items():
        peers = [peer for peer in (PLAIN, PEERS.get(name)) if peer in timings and name in ours]
        ratios = [f"{timings[peer].step / step:5.2f}x {peer}" for peer in peers if peer]
        print(f"  {name:20} {step:7.2f} ± {spread / 2:5.2f} ms   " + "   ".join(ratios), flush=True)


def main() -> None:
    try:
        stores = {"pmt.Gpu": pmt.Gpu(), "pmt.Uvm": pmt.Uvm(), "pmt.Host": pmt.Host()}
    except pmt.Error as error:
        sys.exit(f"nothing was measured: {error}")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for name in sys.argv[1:] or WORKLOADS:
        work = dataclasses.replace(WORKLOADS[name], device="cuda")
        print(f"\n{name}: {work}", flush=True)
        torch.cuda.empty_cache()
        # Six sets of rows and one of Adagrad's sums. Managed memory counts too, as it may move.
        if 7 * work.tables * work.rows * work.dim * 4 > torch.cuda.mem_get_info()[0]:
            print("  skipped: the GPU has too little memory free")
        else:
            measure(work, stores)


if __name__ == "__main__":
    main()
