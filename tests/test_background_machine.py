"""Random programs give the same files whether their saves and exports block or overlap training."""

import json
import os
import time

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from torch import nn

import pmt
from pmt.checkpoint import transfer
from pmt.exporter import assembly
from pmt.store import blocks
from pmt.store.local import snapshots
from tests.checkpoint.models import assert_same, snapshot
from tests.helpers import TINY_CACHE
from tests.ray_fixtures import in_process

ROWS, EXAMPLES = 40, int(os.environ.get("PMT_EXAMPLES", 0))
STORAGES = {
    "host": lambda path: pmt.Host(),
    "lazy": lambda path: pmt.Host(lazy=True),
    "disk": lambda path: pmt.Disk(path),
    "lazy disk": lambda path: pmt.Disk(path, lazy=True, cache=TINY_CACHE),
    "cached disk": lambda path: pmt.Disk(path, cache=TINY_CACHE),
    "shards": lambda path: in_process(3),
    "lazy shards": lambda path: in_process(2, pmt.Host(lazy=True)),
}
OPTIMIZERS = {
    "row-wise": lambda p, lazy: pmt.optim.RowWiseAdagrad(p, 0.1, admit_after=1 + lazy),
    "lazy Adam": lambda p, lazy: pmt.optim.LazyAdam(p, 0.1),
    "momentum": lambda p, lazy: torch.optim.SGD(p, 0.01, momentum=0.9),
    "Adam": lambda p, lazy: torch.optim.Adam(p, 0.1),
    "RMSprop": lambda p, lazy: torch.optim.RMSprop(p, 0.01),
}
CHANGES = ["step"] * 5 + ["evict", "write", "scale", "reset", "numpy", "load"]
SAVES = ["save", "save", "save a delta"]
EXPORTS = ["export", "export a delta"]


class Model(nn.Module):
    def __init__(self, storage):
        super().__init__()
        self.bags = pmt.EmbeddingBag(ROWS, 4, padding_idx=0, storage=storage)
        self.rows, self.top = pmt.Embedding(ROWS, 4, storage=storage), nn.Linear(4, 1)

    def forward(self, ids):
        return self.top(self.bags(ids) * self.rows(ids[:, 0]))


def run(folder, storage, optimizer, program, quantize, wait):
    """Give the model's last state, and what each save and export has stored."""
    torch.manual_seed(0)
    model, lazy = Model(STORAGES[storage](folder / "rows")), "lazy" in storage
    own, weight = OPTIMIZERS[optimizer](model.parameters(), lazy), model.bags.weight.data
    written, latest, futures = [], {}, []
    for number, action in enumerate(["step", "step", *program]):
        ids, kind = torch.randint(ROWS, (4, 3)), action.split()[0]
        if action == "step":
            own.zero_grad()
            model(ids).square().mean().backward()
            own.step()
        elif action == "evict" and lazy:
            by_age = type(own).__module__.startswith("pmt") and number % 2
            pmt.evict(model, own, **({"keep": 5} if by_age else {"ids": ids}))
        elif action == "write":
            weight[ids.unique()] = float(number)
        elif action == "scale":
            weight.mul_(0.5)
        elif action == "reset":
            weight.normal_()
        elif action == "numpy" and storage in ("host", "disk"):
            weight.numpy()[number] = 1.0
        elif action == "load" and "save" in latest:
            pmt.load(latest["save"], model, own)
        elif kind in ("save", "export"):
            path, base = folder / str(number), latest.get(kind) if "delta" in action else None
            options = {"extra": {"number": number}, "base": base, "wait": wait}
            if kind == "save":
                futures.append(pmt.save(path, model, own, **options))
            else:
                futures.append(pmt.export(model, (ids,), path, quantize=quantize, **options))
            written.append(latest.__setitem__(kind, path) or path)
    for future in () if wait else futures:
        future.result()
    return snapshot(model, own), [contents(path) for path in written]


def contents(path):
    manifest = json.loads(next(path.glob("[ce]*.json")).read_text())
    files = {name.rpartition("/")[2]: digest for name, digest in manifest["files"].items()}
    files.pop("model.pt2", None), files.pop("weights.pt", None)  # archives have random ids
    if weights := next(path.glob("weights.pt"), None):
        files["weights"] = [each.tolist() for each in torch.load(weights)]
        files["tables"] = manifest["tables"]
    return files, manifest.get("optimizers"), manifest["extra"]


def check(tmp_path_factory, cap, *arguments):
    def slowly(self, ids, read=snapshots.LocalSnapshot.read):
        time.sleep(0.0005 * self.in_background)
        return read(self, ids)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "BLOCK_ELEMENTS", 32)
        patch.setattr(transfer, "CHUNK_ROWS", 25)
        patch.setattr(assembly, "PIECES_IN_STRIPE", 1)
        patch.setattr(snapshots, "MIN_CAP", cap)
        patch.setattr(snapshots.LocalSnapshot, "read", slowly)
        blocking, overlapping = (
            run(tmp_path_factory.mktemp("run"), *arguments, wait) for wait in (True, False)
        )
    assert_same(overlapping[0], blocking[0])
    assert overlapping[1] == blocking[1]
    assert not snapshots.active


def programs(writes, count):
    """Each write is followed by some changes, and often by the next write before it has ended."""
    changes = st.lists(st.sampled_from(CHANGES), min_size=1, max_size=5)
    rounds = st.lists(st.tuples(st.sampled_from(writes), changes), min_size=2, max_size=count)
    return rounds.map(lambda own: [x for write, changes in own for x in (write, *changes)])


def examples(count):
    return settings(
        max_examples=EXAMPLES or count,
        derandomize=not EXAMPLES,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )


SETUP = st.sampled_from([10**6, 1500]), st.sampled_from([*STORAGES]), st.sampled_from([*OPTIMIZERS])


@examples(8)
@given(*SETUP, programs(SAVES, 4))
def test_saves(tmp_path_factory, cap, storage, optimizer, program):
    check(tmp_path_factory, cap, storage, optimizer, program, None)


@pytest.mark.slow
@examples(10)
@given(*SETUP, programs(SAVES[1:] + EXPORTS * 2, 4), st.sampled_from([None, "int8"]))
def test_saves_and_exports(tmp_path_factory, cap, storage, optimizer, program, quantize):
    check(tmp_path_factory, cap, storage, optimizer, program, quantize)
