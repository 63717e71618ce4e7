"""A small model, and the means to train and compare it."""

import torch
from torch import nn

import pmt
from tests.ray_fixtures import in_process

ROWS = {"user": 50, "item": 31}

STORAGES = {
    "host": pmt.Host,
    "lazy": lambda: pmt.Host(lazy=True),
    "3 by row": lambda: in_process(3),
    "2 by table": lambda: in_process(2, by="table"),
    "2 lazy by row": lambda: in_process(2, pmt.Host(lazy=True)),
}


class Model(nn.Module):
    def __init__(self, storage=None, rows=ROWS, dtype=torch.float32):
        super().__init__()
        options = {"dtype": dtype, "storage": storage}
        self.user = pmt.Embedding(rows["user"], 4, sparse=True, **options)
        self.item = pmt.EmbeddingBag(rows["item"], 4, sparse=True, **options)
        self.top = nn.Sequential(nn.Linear(8, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))

    def forward(self, users, items):
        return self.top(torch.cat([self.user(users), self.item(items)], 1).float())


def row_wise(model):
    return pmt.optim.RowWiseAdagrad(model.parameters(), lr=0.1)


def train(model, optimizer, steps):
    """Each step's batch depends only on its number."""
    optimizers = optimizer if isinstance(optimizer, list) else [optimizer]
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        users = torch.randint(ROWS["user"], (4,), generator=generator)
        items = torch.randint(ROWS["item"], (4, 2), generator=generator)
        model.zero_grad()
        (model(users, items) - torch.randn(4, 1, generator=generator)).square().mean().backward()
        for each in optimizers:
            each.step()


def trained(storage=None, steps=3):
    model = Model(storage)
    optimizer = row_wise(model)
    train(model, optimizer, range(steps))
    return model, optimizer


def snapshot(model, optimizer=None):
    """Plain copies of all that a checkpoint holds."""
    values = dict(model.state_dict())
    for name, p in model.named_parameters() if optimizer else ():
        values |= {f"{name}/{key}": value for key, value in optimizer.state.get(p, {}).items()}
    return {name: _plain(value) for name, value in values.items()}


def _plain(value):
    if isinstance(value, pmt.ManagedTensor):
        return value.detach().full_tensor()
    return torch.as_tensor(value).clone()


def assert_same(left, right):
    torch.testing.assert_close(left, right, rtol=0, atol=0, equal_nan=True)
