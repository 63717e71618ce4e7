"""`torch.profiler` shows what pmt does, and to which tables."""

import pytest
import torch
from torch import nn

import pmt
from pmt.store import profiling


def step(model, optimizer):
    model(torch.tensor([1, 2])).sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize("kind", [pmt.optim.Adagrad, torch.optim.SGD, torch.optim.Adam])
def test_each_stage_is_a_range_that_names_its_table(storage, kind):
    model = nn.Sequential()
    model.user = nn.Embedding(9, 4)
    optimizer = kind(pmt.manage(model, storage).parameters(), lr=0.1)
    step(model, optimizer)
    with torch.profiler.profile() as profile:
        step(model, optimizer)
    names = {event.name for event in profile.events()}
    assert {f"pmt::{stage} user" for stage in ("lookup", "backward", "norm", "update")} <= names


def test_a_range_names_the_first_few_tables_of_a_collection():
    model = pmt.EmbeddingBagCollection(dict.fromkeys("abcdef", (9, 4)))
    with torch.profiler.profile() as profile:
        model(torch.arange(6), torch.arange(7))
    assert "pmt::lookup a, b, c, d and 2 more" in {event.name for event in profile.events()}


def test_no_range_is_opened_without_a_profiler(monkeypatch):
    monkeypatch.setattr(profiling, "record_function", pytest.fail)
    model = pmt.Embedding(9, 4)
    step(model, pmt.optim.SGD(model.parameters(), lr=0.1))
