"""Compiles for an H100 all that the backend would launch. Triton must not be interpreting."""

import collections
import itertools
import json

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

import pmt
from pmt.store.bags import Bags
from pmt.store.base import ADD, Rule, Spec, Update, wide_dtype
from tests.helpers import pool
from tests.kernels.test_against_reference import STATE


class NoGpu:
    """As much of a driver as compiling needs."""

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


class GpuOnCpu(pmt.Gpu):
    def _open(self, device):
        return device


def main():
    driver.set_active(NoGpu())
    found, run = collections.defaultdict(list), JITFunction.run

    def only_compile(kernel, *args, warmup, **options):
        code = run(kernel, *args, warmup=True, **options)
        types = {kind for kind in code.src.signature.values() if isinstance(kind, str)}
        assert code.asm["cubin"] and types <= {"i64", "constexpr"}, types
        ptx = code.asm["ptx"]
        facts = {"vectors": "ld.global.v" in ptx, "atomics": "atom." in ptx or "red.global" in ptx}
        found[kernel.__name__].append({"dim": options.get("DIM"), **facts})

    JITFunction.run = only_compile
    store, modes = GpuOnCpu("cpu"), itertools.cycle(["sum", "weighted", "mean", "max", "sum"])
    dtypes = torch.float32, torch.float16, torch.bfloat16, torch.float64
    for dtype, (name, dim) in itertools.product(
        dtypes, zip(STATE, [1, 64, 48, 1001, 5], strict=True)
    ):
        table, mode, ids = store.create(Spec(3, dim, dtype)), next(modes), torch.zeros(40).long()
        weights = torch.ones(40, dtype=dtype) if mode == "weighted" else None
        bags = Bags(ids, torch.arange(41), weights, mode.replace("weighted", "sum"))
        out, backward = pool(store, [table], bags)
        state = [store.create(Spec(3, width or dim, wide_dtype(dtype))) for width in STATE[name]]
        store.update(Rule(name, 0.1), [Update(table, backward(out, [table])[0], tuple(state))])
        store.update(Rule(name, 0.1), [Update(table, store.create(table.spec), tuple(state))])
    huge = store.create(Spec(2**48, 64, torch.bfloat16), lazy=True)
    out, backward = pool(store, [huge], Bags(ids, torch.arange(41)))
    store.update(ADD, [Update(huge, backward(out, [huge])[0])])
    print(json.dumps(found))


if __name__ == "__main__":
    main()
