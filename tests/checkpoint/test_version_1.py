"""Checkpoints that were written once must open for ever. Never regenerate the fixture."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import pmt
from pmt.tensor import table_of
from tests.helpers import assert_same

FIXTURE = Path(__file__).parent / "version_1"
LAZY_IDS = [0, 1, 2**39, 2**40 - 1]


def build(storage=None):
    model = nn.ModuleDict(
        {
            "dense": pmt.Embedding(5, 2, storage=storage),
            "lazy": pmt.Embedding(2**40, 2, storage=pmt.Host(lazy=True)),
            "top": nn.Linear(2, 1),
        }
    )
    return model, pmt.optim.RowWiseAdagrad(model.parameters(), lr=0.1)


def numbers(model, optimizer):
    found = {}
    for name, p in model.named_parameters():
        ids = torch.tensor(LAZY_IDS) if name == "lazy.weight" else torch.arange(len(p))
        state = optimizer.state[p]
        found[name] = [p[ids].tolist(), state["sum"][ids].tolist(), state["step"]]
    return found


@pytest.mark.parametrize("name", ["base", "delta"])
def test_a_version_1_checkpoint_still_loads(name):
    model, optimizer = build()
    extra = pmt.load(FIXTURE / name, model, optimizer)
    assert_same(extra, {"pair": (1, float("inf")), 7: torch.arange(2)})
    expected = json.loads((FIXTURE / "expected.json").read_text())[name]
    assert_same(numbers(model, optimizer), expected, rtol=0, atol=1e-6)


def test_it_can_be_the_base_of_a_delta_that_evicts(tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    saved, loaded = build(), build()
    pmt.load(tmp_path / "delta", *saved)
    weight = saved[0]["lazy"].weight
    held = table_of(weight).written()
    assert pmt.evict(weight, saved[1], idle=1) == 0  # it has no last steps, so none counts as idle
    assert pmt.evict(weight, saved[1], ids=held[:1]) == 1
    pmt.save(tmp_path / "new", *saved, base=tmp_path / "delta")
    pmt.load(tmp_path / "new", *loaded)
    assert_same(numbers(*loaded), numbers(*saved), rtol=0, atol=0)
    assert_same(table_of(loaded[0]["lazy"].weight).written(), held[1:])
