"""Serving an export, against FBGEMM's inference module and against the plain eager model.

python -m bench.serving [pooling] [model] [updates]
"""

from __future__ import annotations

import json
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import pmt
from bench.processes import PEERS_BEST, in_fresh_process, run_parts
from bench.workloads import Workload

WORK = Workload(rows=100_000, batch=256)
FIELDS, VOCABULARY, DIM = 26, 5_000, 16
LAZY_ROWS = 2**40
_SPREAD = 0x9E3779B97  # is odd, so it gives each id a place of its own in a lazy table

Serve = Callable[..., Tensor]
Contenders = Mapping[str, tuple[Serve, Sequence[Any]]]


def torch_alone(path: str | Path) -> Serve:
    """The standalone program, as a server without pmt runs it."""
    arrays = [
        torch.from_file(
            f"{path}/{each['file']}",
            size=torch.Size(each["shape"]).numel(),
            dtype=getattr(torch, each["dtype"]),
        ).view(each["shape"])
        for each in json.loads(Path(path, "export.json").read_text())["arrays"]
    ]
    program = torch.export.load(f"{path}/model.pt2").module()
    return lambda *inputs: program(*inputs, *arrays)


def _hashed(ids: Tensor, lazy: bool) -> Tensor:
    return ids * _SPREAD % LAZY_ROWS if lazy else ids


def _fill(weights: Sequence[Tensor], rows: Sequence[Tensor], lazy: bool) -> None:
    with torch.no_grad():
        for weight, own in zip(weights, rows, strict=True):
            weight[_hashed(torch.arange(len(own)), lazy)] = own


def _collection(rows: Tensor, lazy: bool) -> nn.Module:
    tables = {f"t{n}": (LAZY_ROWS if lazy else WORK.rows, WORK.dim) for n in range(WORK.tables)}
    model = pmt.EmbeddingBagCollection(tables, storage=pmt.Host(lazy=lazy))
    _fill(list(model.parameters()), rows.unbind(), lazy)
    return model


def _fbgemm(rows: Tensor, quantize: str | None) -> Serve:
    """At its fastest: int32 ids, and no bounds checks."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_inference as tbe

    kind = getattr(tbe.SparseType, (quantize or "fp32").upper())
    module = tbe.IntNBitTableBatchedEmbeddingBagsCodegen(
        [("", WORK.rows, WORK.dim, kind, tbe.EmbeddingLocation.HOST)] * WORK.tables,
        device="cpu",
        bounds_check_mode=tbe.BoundsCheckMode.NONE,
        output_dtype=tbe.SparseType.FP32,
    )
    module.initialize_weights()
    for (codes, numbers), own in zip(module.split_embedding_weights(), rows, strict=True):
        if quantize:
            bits = int(quantize[3:])
            packed = torch.ops.fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(own, bits)
            codes[:], numbers[:] = packed[:, :-4], packed[:, -4:]
        else:
            codes[:] = own.view(torch.uint8)
    serve: Serve = module
    return serve


def _milliseconds(serve: Serve, request: Sequence[Any]) -> float:
    start = time.perf_counter()
    serve(*request)
    return 1000 * (time.perf_counter() - start)


@torch.no_grad()
def _race(title: str, contenders: Contenders, atol: float) -> float:
    """Each has the same requests in its own form. They take turns, and the first is the peer.

    Returns the second one's speed relative to the peer.
    """
    expected, *others = (serve(*requests[0]) for serve, requests in contenders.values())
    for other in others:
        torch.testing.assert_close(other, expected, rtol=0, atol=atol)
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(5):
        for name, (serve, requests) in contenders.items():
            times[name] += [_milliseconds(serve, request) for request in requests][5:]
    (peer, theirs), *ours = ((name, statistics.median(own)) for name, own in times.items())
    figures = [f"{name} {own:6.3f} ms = {theirs / own:4.2f}x" for name, own in ours]
    print(f"  {title:18} {peer} {theirs:6.3f} ms   " + "   ".join(figures), flush=True)
    return theirs / ours[0][1]


def race_pooling(quantize: str | None, lazy: bool) -> float:
    rows, offsets = torch.rand(WORK.tables, WORK.rows, WORK.dim), WORK.offsets()
    batches = [ids.view(-1) for ids in WORK.batches(40)]
    requests = [(_hashed(ids, lazy), offsets) for ids in batches]
    with tempfile.TemporaryDirectory() as folder:
        report = pmt.export(_collection(rows, lazy), requests[0], folder, quantize=quantize)
        contenders: Contenders = {
            "FBGEMM": (_fbgemm(rows, quantize), [(ids.int(), offsets.int()) for ids in batches]),
            "load_exported": (pmt.load_exported(folder, warm=True), requests),
            "torch alone": (torch_alone(folder), requests),
        }
        atol = 1e-4 + WORK.ids_per_bag * report.max_error
        return _race(f"{quantize or 'float32'}{', lazy' * lazy}", contenders, atol)


def pooling() -> None:
    """26 tables of 100,000 x 64, batch 256, 20 Zipf ids in a bag"""
    for case in (None, False), ("int8", False), ("int4", False), ("int8", True):
        in_fresh_process(race_pooling, *case, **PEERS_BEST)


class Ranker(nn.Module):
    def __init__(self, table: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.tables = nn.ModuleList(table() for _ in range(FIELDS))
        self.top = nn.Sequential(nn.Linear(FIELDS * DIM, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, ids: Tensor) -> Tensor:
        rows = [table(ids[:, field]) for field, table in enumerate(self.tables)]
        return self.top(torch.cat(rows, 1)).sigmoid()


def _race_model(lazy: bool) -> None:
    plain = Ranker(lambda: nn.Embedding(VOCABULARY, DIM)).eval()
    size = LAZY_ROWS if lazy else VOCABULARY
    ours = Ranker(lambda: pmt.Embedding(size, DIM, storage=pmt.Host(lazy=lazy)))
    ours.top = plain.top
    _fill(list(ours.tables.parameters()), list(plain.tables.parameters()), lazy)
    batches = torch.randint(VOCABULARY, (200, 1, FIELDS))
    requests = [(_hashed(ids, lazy),) for ids in batches]
    with tempfile.TemporaryDirectory() as folder:
        pmt.export(ours, requests[0], folder)
        served = pmt.load_exported(folder, warm=True)
        times = [_milliseconds(served, request) for request in requests]
        contenders: Contenders = {
            "eager": (plain, [(ids,) for ids in batches]),
            "load_exported": (served, requests),
            "torch alone": (torch_alone(folder), requests),
        }
        _race("lazy" if lazy else "dense", contenders, atol=1e-5)
    later = statistics.median(times[90:110])
    print(f"  {'':18} the first request took {times[0]:.3f} ms, and the hundredth {later:.3f}")


def model() -> None:
    """A whole model at batch 1: 26 nn.Embeddings of 5,000 x 16, and two layers"""
    for lazy in False, True:
        in_fresh_process(_race_model, lazy, **PEERS_BEST)


def _write_chain(folder: Path, deltas: int) -> None:
    model = _collection(torch.rand(WORK.tables, WORK.rows, WORK.dim), lazy=True)
    example, seconds, sizes = (WORK.batches(1)[0].view(-1), WORK.offsets()), [], []
    for link in range(deltas + 1):
        base, start = folder / str(link - 1) if link else None, time.perf_counter()
        report = pmt.export(model, example, folder / str(link), quantize="int8", base=base)
        seconds.append(time.perf_counter() - start)
        sizes.append(report.bytes)
        with torch.no_grad():
            for weight in model.parameters():
                ids = _hashed(torch.randperm(WORK.rows)[: WORK.rows // 100], lazy=True)
                weight[ids] = torch.rand(len(ids), WORK.dim)
    print(
        f"  exporting: {seconds[0]:.2f} s in full; a delta takes "
        f"{statistics.median(seconds[1:]):.2f} s, and {max(sizes[1:]) / sizes[0]:.1%} of the bytes"
    )


def _follow(folder: Path, deltas: int) -> None:
    served, updates = pmt.load_exported(folder / "0", warm=True), []
    requests = [(_hashed(ids.view(-1), True), WORK.offsets()) for ids in WORK.batches(40)]

    def follow() -> None:
        for link in range(1, deltas + 1):
            updates.append(_milliseconds(served.update, [folder / str(link)]))  # type: ignore[arg-type]
            time.sleep(0.2)

    def measure(title: str, background: Callable[[], None]) -> None:
        thread, times = threading.Thread(target=background), []
        thread.start()
        while thread.is_alive():
            times += [_milliseconds(served, request) for request in requests]
        cuts = statistics.quantiles(times, n=100)
        print(f"  {title:28} median {cuts[49]:5.2f} ms, 99th percentile {cuts[98]:5.2f} ms")

    measure("before any update", lambda: time.sleep(5))
    measure("with an update every 0.2 s", follow)
    measure(f"after {deltas} updates", lambda: time.sleep(5))
    print(f"  the first update took {updates[0]:.0f} ms, and the last {updates[-1]:.0f}")


def updates() -> None:
    """The lazy int8 tables of the first part, and deltas that each change 1% of their rows"""
    with tempfile.TemporaryDirectory() as folder:
        for part in _write_chain, _follow:
            in_fresh_process(part, Path(folder), 40, **PEERS_BEST)


if __name__ == "__main__":
    run_parts(pooling, model, updates)
