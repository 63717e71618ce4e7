"""Admission and eviction at their edges: the oldest step that stays, loads and pending graphs."""

import pytest
import torch

import pmt
from tests.optim.test_eviction import build, held, learn


@pytest.mark.parametrize("limit", [{"keep": 1}, {"idle": 2}], ids=str)
def test_eviction_spares_the_counters_of_the_oldest_step_that_stays(limit):
    model = build()
    optimizer = pmt.optim.SGD(model.parameters(), 0.1, admit_after=2)
    learn(model, optimizer, [1, 2], [1, 10], [2, 11], [12])
    assert pmt.evict(model, optimizer, **limit) == 1
    learn(model, optimizer, [10, 11, 12])  # only 10 has to start counting again
    assert held(model) == [2, 11, 12]


def test_state_from_an_optimizer_without_admission_leaves_admit_after_as_it_was():
    model = build()
    optimizer = pmt.optim.SGD(model.parameters(), 0.1, admit_after=2)
    optimizer.load_state_dict(torch.optim.SGD(model.parameters(), 0.1).state_dict())
    learn(model, optimizer, [1, 2], [2])
    assert held(model) == [2]


def test_a_graph_that_saved_the_old_rows_fails_after_an_eviction():
    model = pmt.EmbeddingBag(9, 4, mode="sum", storage=pmt.Host(lazy=True))
    model.weight.data[1] = 1.0
    out = model(torch.tensor([[1, 2]]), per_sample_weights=torch.ones(1, 2, requires_grad=True))
    pmt.evict(model, ids=[1])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
