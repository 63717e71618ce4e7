"""Checkpoints that were written once must open for ever. Never regenerate the fixture.

It was saved from two shards. The base follows steps on the ids [0, 1, 2], [0, 1, 2**39] and [1, 5].
The delta follows a step on [5, 7], and the eviction of 0 and 2.
"""

import json
from pathlib import Path

import pytest
import torch

import pmt
from tests.helpers import assert_same
from tests.ray_fixtures import in_process

FIXTURE = Path(__file__).parent / "version_2"
IDS = torch.tensor([0, 1, 2, 5, 7, 2**39])


def build(storage):
    model = pmt.Embedding(2**40, 2, storage=storage)
    return model, pmt.optim.RowWiseAdagrad(model.parameters(), lr=0.1, admit_after=2)


def numbers(model, optimizer):
    state = optimizer.state[model.weight]
    tables = {"weight": model.weight, **{k: state[k] for k in ("sum", "last_step", "waiting")}}
    return {name: table[IDS].tolist() for name, table in tables.items()}


@pytest.mark.parametrize(
    ("name", "last_steps"), [("base", [2, 3, 0, 0, 0, 0]), ("delta", [0, 3, 0, 4, 0, 0])]
)
@pytest.mark.parametrize("shards", [0, 2, 3])
def test_a_version_2_checkpoint_still_loads(name, last_steps, shards):
    storage = pmt.Host(lazy=True)
    model, optimizer = build(in_process(shards, storage) if shards else storage)
    pmt.load(FIXTURE / name, model, optimizer)
    found = numbers(model, optimizer)
    assert found["last_step"] == [[step] for step in last_steps]
    assert_same(found, json.loads((FIXTURE / "expected.json").read_text())[name], rtol=0, atol=1e-6)
