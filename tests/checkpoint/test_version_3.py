"""Checkpoints that were written once must open for ever. Never regenerate the fixture.

It was saved from three shards. The base follows a step on the ids [0, 1, 2, 6, 11, 2**39]. The
delta follows a step on [5, 7], and the eviction of 6 and 11. The dense table gets those ids % 8.
"""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import pmt
from tests.helpers import assert_same
from tests.ray_fixtures import in_process

FIXTURE = Path(__file__).parent / "version_3"
IDS = {"lazy": torch.tensor([0, 1, 2, 5, 6, 7, 11, 2**39]), "dense": torch.arange(8)}


def build(lazy, dense):
    tables = {"lazy": (2**40, lazy), "dense": (8, dense)}
    model = nn.ModuleDict({k: pmt.Embedding(n, 2, storage=s) for k, (n, s) in tables.items()})
    return model, pmt.optim.RowWiseAdagrad(model.parameters(), lr=0.1)


def numbers(model, optimizer):
    weights = {name: module.weight for name, module in model.items()}
    return {
        name: [each[IDS[name]].tolist() for each in (weight, optimizer.state[weight]["sum"])]
        for name, weight in weights.items()
    }


@pytest.mark.parametrize("shards", [0, 2, 3])
@pytest.mark.parametrize("name", ["base", "delta"])
def test_a_version_3_checkpoint_still_loads(name, shards):
    stores = pmt.Host(lazy=True), pmt.Host()
    model, optimizer = build(*(in_process(shards, on) if shards else on for on in stores))
    pmt.load(FIXTURE / name, model, optimizer)
    expected = json.loads((FIXTURE / "expected.json").read_text())[name]
    assert_same(numbers(model, optimizer), expected, rtol=0, atol=1e-6)
