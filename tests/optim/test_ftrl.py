"""FTRL follows the paper's algorithm, written out here one number at a time."""

import math

import pytest
import torch
from torch import nn

import pmt
from tests.helpers import dense

ROWS, DIM = 12, 5
SETTINGS = {"lr": 0.3, "beta": 0.7, "l1": 0.4, "l2": 0.2}


class Paper:
    def __init__(self, weights, lr, beta, l1, l2):
        self.weights, self.state, self.settings = weights.clone(), {}, (lr, beta, l1, l2)

    def learn(self, id, gradient):
        lr, beta, l1, l2 = self.settings
        for column, g in enumerate(gradient.tolist()):
            w = self.weights[id, column].item()
            start = -w * (beta / lr + l2) - l1 * ((w > 0) - (w < 0))
            z, n = self.state.get((id, column), (start, 0))
            z, n = z + g - (math.sqrt(n + g * g) - math.sqrt(n)) / lr * w, n + g * g
            shrunk = 0 if abs(z) <= l1 else math.copysign(l1, z) - z
            self.weights[id, column] = shrunk / ((beta + math.sqrt(n)) / lr + l2)
            self.state[id, column] = z, n


def step(table, optimizer, ids, gradient):
    optimizer.zero_grad()
    table(torch.tensor(ids)).backward(gradient)
    optimizer.step()


def follow(table, steps=12):
    paper = Paper(dense(table.weight.detach()), **SETTINGS)
    optimizer = pmt.optim.FTRL(table.parameters(), **SETTINGS)
    for _ in range(steps):
        ids, gradient = torch.randperm(ROWS - 2)[:4].tolist(), torch.randn(4, DIM).double()
        step(table, optimizer, ids, gradient)
        for id, own in zip(ids, gradient, strict=True):
            paper.learn(id, own)
    torch.testing.assert_close(dense(table.weight.detach()), paper.weights)
    assert torch.equal(dense(table.weight.detach()) == 0, paper.weights == 0)
    return paper, optimizer


@pytest.mark.parametrize("std", [0, 0.1])
def test_a_table_follows_the_paper(storage, std):
    table = pmt.Embedding(ROWS, DIM, dtype=torch.float64, storage=storage)
    nn.init.normal_(table.weight, std=std)
    assert (follow(table)[0].weights[: ROWS - 2] == 0).any()


@pytest.mark.parametrize("sparse", [False, True])
def test_a_plain_parameter_follows_the_paper(sparse):
    follow(nn.Embedding(ROWS, DIM, sparse=sparse).double())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("beta", [0, 1])
def test_a_pretrained_row_keeps_its_value(storage, beta, dtype):
    rows = torch.randn(ROWS, DIM).to(dtype)
    table = pmt.Embedding.from_pretrained(rows, freeze=False, storage=storage)
    optimizer = pmt.optim.FTRL(table.parameters(), 0.1, beta, l1=2.0 * beta)
    step(table, optimizer, [1, 2], torch.zeros(2, DIM, dtype=dtype))
    torch.testing.assert_close(dense(table.weight.detach()), rows)


def test_an_evicted_row_starts_again_and_a_checkpoint_goes_on(tmp_path):
    table = pmt.Embedding(ROWS, DIM, dtype=torch.float64, storage=pmt.Host(lazy=True))
    initial = dense(table.weight.detach())
    paper, optimizer = follow(table)
    assert pmt.evict(table, optimizer, ids=[3]) == 1
    pmt.save(tmp_path, table, optimizer)
    pmt.load(tmp_path, table, optimizer := pmt.optim.FTRL(table.parameters(), lr=9))
    paper.weights[3] = initial[3]
    paper.state = {key: value for key, value in paper.state.items() if key[0] != 3}
    step(table, optimizer, [3, 4], gradient := torch.randn(2, DIM).double())
    paper.learn(3, gradient[0])
    paper.learn(4, gradient[1])
    torch.testing.assert_close(dense(table.weight.detach()), paper.weights)


def test_an_id_waits_for_admission():
    table = pmt.Embedding(2**40, DIM, storage=pmt.Host(lazy=True))
    optimizer = pmt.optim.FTRL(table.parameters(), 0.1, admit_after=2)
    for ids in [5, 6], [5, 7]:
        step(table, optimizer, ids, torch.ones(2, DIM))
    assert pmt.held_ids(table.weight).tolist() == [5]


def test_a_nan_is_not_taken_for_a_small_weight(storage):
    table = pmt.Embedding(ROWS, DIM, storage=storage)
    optimizer = pmt.optim.FTRL(table.parameters(), 0.1, l1=1.0)
    step(table, optimizer, [0], torch.full((1, DIM), math.nan))
    assert table.weight[0].isnan().all()


@pytest.mark.parametrize("bad", [{"lr": 0}, {"beta": -1}, {"l1": math.nan}, {"l2": math.inf}])
def test_bad_settings_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        pmt.optim.FTRL(nn.Linear(1, 1).parameters(), **{"lr": 0.1} | bad)
