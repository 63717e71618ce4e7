"""`torch.optim` on a managed table."""

import inspect
import io

import pytest
import torch
from torch import nn, optim

import pmt
from tests.helpers import assert_same, rows_held, twins

EVERY = [
    kind
    for kind in vars(optim).values()
    if isinstance(kind, type) and issubclass(kind, optim.Optimizer) and kind is not optim.Optimizer
]
ROW_SPARSE = [
    (optim.SGD, {}, False),
    (optim.SGD, {"momentum": 0.9, "nesterov": True}, False),
    (optim.SGD, {"momentum": 0.9}, True),
    (optim.Adagrad, {"initial_accumulator_value": 0.1}, False),
    (optim.Adagrad, {}, True),
    (optim.SparseAdam, {}, True),
    (optim.Adam, {}, False),
    (optim.Adam, {"amsgrad": True, "maximize": True, "foreach": True}, False),
    (optim.AdamW, {"weight_decay": 0}, False),
    (optim.RMSprop, {"momentum": 0.5, "centered": True}, False),
]
DECAYING = [
    (kind, {"weight_decay": 0.1}, False)
    for kind in (optim.SGD, optim.Adagrad, optim.Adam, optim.AdamW, optim.RMSprop)
]

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")


def train(bag, optimizer, steps):
    for step in steps:
        ids = torch.randint(0, 30, (4, 2), generator=torch.Generator().manual_seed(step))

        def closure(ids=ids, step=step):
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            loss = bag(ids).square().sum()
            loss.backward()
            return loss

        optimizer.step(closure)


@pytest.mark.parametrize(("kind", "options", "sparse"), ROW_SPARSE + DECAYING)
def test_the_common_optimizers_match_and_resume(storage, kind, options, sparse):
    managed, plain = twins(nn.EmbeddingBag(30, 4, sparse=sparse), storage)
    first, second, theirs = (
        kind(bag.parameters(), lr=0.05, **options) for bag in (managed, managed, plain)
    )
    train(managed, first, range(3))
    file = io.BytesIO()
    torch.save(first.state_dict(), file)
    file.seek(0)
    second.load_state_dict(torch.load(file))
    train(managed, second, range(3, 5))
    train(plain, theirs, range(5))
    assert_same(managed.weight, plain.weight)


@pytest.mark.parametrize(("kind", "options", "sparse"), ROW_SPARSE)
def test_without_decay_they_touch_only_the_rows_they_train(kind, options, sparse):
    bag = pmt.EmbeddingBag(2**40, 4, sparse=sparse, storage=pmt.Host(lazy=True))
    optimizer = kind(bag.parameters(), lr=0.05, **options)
    train(bag, optimizer, range(3))
    tables = [t for t in optimizer.state[bag.weight].values() if isinstance(t, pmt.ManagedTensor)]
    assert all(0 < rows_held(table) <= 24 for table in (bag.weight, *tables))


KERNELS = [
    pytest.param(kind, options, id=f"{kind.__name__}-{next(iter(options), 'default')}")
    for kind in EVERY
    for options in ({}, {"foreach": True}, {"fused": True})
    if options.keys() <= inspect.signature(kind).parameters.keys()
]


@pytest.mark.parametrize(("kind", "options"), KERNELS)
def test_every_optimizer_matches_on_a_dense_table(small_blocks, kind, options):
    managed, plain = twins(nn.EmbeddingBag(30, 4, sparse=kind is optim.SparseAdam))
    before = plain.weight.clone()
    for bag in (managed, plain):
        train(bag, kind(bag.parameters(), **options), range(6))
    assert not torch.equal(plain.weight, before)
    assert_same(managed.weight, plain.weight)


@pytest.mark.parametrize(("kind", "options"), KERNELS)
def test_every_optimizer_matches_or_refuses_on_a_lazy_table(small_blocks, kind, options):
    bag = nn.EmbeddingBag(30, 4, sparse=kind is optim.SparseAdam)
    managed, plain = twins(bag, pmt.Host(lazy=True))
    if kind in (optim.LBFGS, optim.Muon) or ("fused" in options and issubclass(kind, optim.Adam)):
        with pytest.raises(pmt.Error, match="not supported on a managed table"):
            train(managed, kind(managed.parameters(), **options), range(6))
        assert torch.equal(managed.weight, plain.weight)
    else:
        for bag in (managed, plain):
            train(bag, kind(bag.parameters(), **options), range(6))
        assert_same(managed.weight, plain.weight)
