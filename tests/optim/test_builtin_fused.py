"""Torch's optimizers update a table in one pass, and nothing else about them changes."""

import copy
import pickle

import pytest
import torch
from torch import nn, optim

import pmt
from pmt.optim.builtin_rules import GroupStep
from tests.helpers import assert_same, assert_same_models, dense, twins

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")

BY_ROWS = [
    (optim.SGD, {"maximize": True}, False),
    (optim.SGD, {}, True),
    (optim.Adagrad, {"lr_decay": 0.3, "initial_accumulator_value": 0.1}, False),
    (optim.Adagrad, {"maximize": True}, True),
    (optim.SparseAdam, {"betas": (0.8, 0.9), "eps": 1e-3}, True),
    (optim.Adam, {"eps": 1e-3}, False),
]
WHOLE = [
    (optim.SGD, {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}, False),
    (optim.SGD, {"momentum": 0.9, "nesterov": True}, False),
    (optim.Adagrad, {"weight_decay": 0.1, "lr_decay": 0.1}, False),
    (optim.Adam, {"weight_decay": 0.1, "amsgrad": True, "maximize": True}, False),
    (optim.AdamW, {"foreach": True}, False),
    (optim.AdamW, {"fused": True}, False),
]


@pytest.fixture
def fused(monkeypatch):
    """Whether each table's update was fused, step by step."""
    taken, take = [], GroupStep.take
    monkeypatch.setattr(GroupStep, "take", lambda *args: taken.append(take(*args)) or taken[-1])
    return taken


def loss_of(model, step, l2=False):
    ids = torch.randint(30, (4, 2), generator=torch.Generator().manual_seed(step))
    penalty = sum(p.square().sum() for p in model.parameters()) / 50 if l2 else 0
    return model(ids).sin().sum() + penalty


def train(model, optimizer, steps=range(5), l2=False):
    scheduler = optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    for step in steps:
        optimizer.zero_grad(set_to_none=step % 3 > 0)
        loss_of(model, step, l2).backward()
        optimizer.step()
        scheduler.step()
    return optimizer


def assert_same_states(ours, theirs):
    ours, theirs = ours.state_dict(), theirs.state_dict()
    assert ours["param_groups"] == theirs["param_groups"]
    states = [
        [{k: dense(v) for k, v in s.items()} for s in d["state"].values()] for d in (ours, theirs)
    ]
    assert_same(*states, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("kind", "options", "sparse"), BY_ROWS)
def test_rules_that_leave_most_rows_alone_are_fused_everywhere(
    storage, fused, kind, options, sparse
):
    managed, plain = twins(nn.EmbeddingBag(30, 4, sparse=sparse), storage)
    ours, theirs = (train(m, kind(m.parameters(), lr=0.05, **options)) for m in (managed, plain))
    assert_same_models(managed, plain)
    assert_same_states(ours, theirs)
    assert fused[1:] == [True] * 4


@pytest.mark.parametrize("l2", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("kind", "options", "sparse"), WHOLE + [c for c in BY_ROWS if not c[2]])
def test_all_rules_are_fused_in_memory_and_resume(fused, kind, options, sparse, dtype, l2):
    managed, plain = twins(nn.Sequential(nn.Embedding(30, 4), nn.Linear(4, 2)).to(dtype))
    optimizers = []
    for model in (managed, plain):
        first, second = (kind(model.parameters(), lr=0.05, **options) for _ in range(2))
        second.load_state_dict(pickle.loads(pickle.dumps(train(model, first, l2=l2).state_dict())))
        optimizers.append(train(model, second, range(5, 8), l2))
    assert_same_models(managed, plain)
    assert_same_states(*optimizers)
    assert fused[1:] == [True] * 7


@pytest.mark.parametrize("kind", [optim.SGD, optim.AdamW, optim.SparseAdam])
def test_the_update_comes_after_hooks_and_closure_and_before_the_later_hooks(fused, kind):
    def run(model):
        optimizer, seen = kind(model.parameters(), lr=0.1), []

        def note(name, own, args=None, kwargs=None):
            assert own is optimizer and model.weight is own.param_groups[0]["params"][0]
            assert args is None or (list(args) == [optimizer] and kwargs == {"closure": closure})
            seen.append((name, dense(model.weight).clone(), model.weight.grad is None))

        def closure():
            note("closure", optimizer)
            optimizer.zero_grad()
            (loss := loss_of(model, len(seen))).backward()
            return loss

        optimizer.register_step_post_hook(lambda *args: note("after", *args))
        for _ in range(3):
            optimizer.register_step_pre_hook(lambda *args: note("before", *args))
            seen.append(optimizer.step(closure=closure).item())
        return [each[1:] if isinstance(each, tuple) else each for each in seen]

    assert_same(*map(run, twins(nn.Embedding(30, 4, sparse=kind is optim.SparseAdam))))
    assert fused[1:] == [True] * 2


def test_a_hook_that_clips_and_a_closure_that_fails():
    managed, plain = twins(nn.Embedding(30, 4))
    for model in (managed, plain):
        optimizer = optim.SGD(model.parameters(), lr=0.1)
        optimizer.register_step_pre_hook(lambda *_, w=model.weight: (w.grad.mul_(0.1), None)[1])
        train(model, optimizer)
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        train(model, copy.copy(optimizer))
    assert_same_models(managed, plain)


class Halved(optim.SGD):
    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            p.grad.mul_(0.5)
        return super().step(closure)


class Renamed(optim.SGD):
    pass


@pytest.mark.parametrize("kind", [Halved, Renamed])
def test_a_subclass_is_fused(fused, kind):
    optim.SGD(nn.Linear(1, 1).parameters())  # from now on, the parent's step runs hooks too
    managed, plain = twins(nn.Embedding(30, 4))
    for model in (managed, plain):
        train(model, kind(model.parameters(), lr=0.1))
    assert_same_models(managed, plain)
    assert fused == [True] * 5


def test_grad_scaler_with_a_fused_optimizer_unscales_and_skips():
    managed, plain = twins(nn.Embedding(30, 4))
    for model in (managed, plain):
        optimizer = optim.Adam(model.parameters(), lr=0.1, eps=0.5, fused=True)
        scaler = torch.amp.GradScaler("cpu", 4.0)
        for step, size in enumerate((1.0, 1.0, torch.inf, 1.0)):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, step) * size).backward()
            scaler.step(optimizer)
            scaler.update()
    assert_same_models(managed, plain)


def test_a_fused_optimizer_resumes_on_disk(tmp_path):
    managed, plain = twins(nn.Embedding(30, 4), pmt.Disk(tmp_path))
    for model in (managed, plain):
        optimizer = train(model, optim.AdamW(model.parameters(), fused=True))
        optimizer.load_state_dict(pickle.loads(pickle.dumps(optimizer.state_dict())))
        train(model, optimizer)
    assert_same_models(managed, plain)


def test_a_momentum_buffer_stays_the_same_object():
    model = pmt.manage(nn.Embedding(30, 4))
    optimizer = train(model, optim.SGD(model.parameters(), momentum=0.9), [0])
    buffer = optimizer.state[model.weight]["momentum_buffer"]
    assert train(model, optimizer).state[model.weight]["momentum_buffer"] is buffer


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_may_be_listed_twice():
    managed, plain = twins(nn.Embedding(30, 4))
    for model in (managed, plain):
        train(model, optim.Adam([model.weight] * 2, lr=0.1))
    assert_same_models(managed, plain)


def test_a_gradient_from_before_the_table_grew_is_refused():
    w = pmt.table(3, 4).requires_grad_()
    w.grad = torch.ones(3, 4)
    w.data = torch.zeros(999, 4)
    with pytest.raises(RuntimeError, match=r"size|shape"):
        optim.SGD([w]).step()


def test_torchs_own_errors_stay():
    model = pmt.manage(nn.Embedding(30, 4))
    optimizer = train(model, optim.Adam(model.parameters()))
    model.sparse = True
    with pytest.raises(RuntimeError, match="does not support sparse gradients"):
        train(model, optimizer, [1])


@pytest.mark.slow
@pytest.mark.parametrize("kind", [optim.SGD, optim.Adam])
def test_a_compiled_step_updates_once_each_time(kind):
    managed, plain = twins(nn.Sequential(nn.Embedding(30, 4), nn.Linear(4, 2)))
    for model in (managed, plain):
        optimizer = kind(model.parameters(), lr=0.1)
        step = (
            torch.compile(optimizer.step, backend="eager") if model is managed else optimizer.step
        )
        for number in range(4):
            optimizer.zero_grad()
            loss_of(model, number).backward()
            step()
    assert_same_models(managed, plain)


@pytest.mark.parametrize("rows", [9, 20_000])
def test_a_dense_gradient_keeps_nothing_from_the_step_before(rows):
    plain = torch.nn.Embedding(rows, 4)
    models = plain, pmt.manage(copy.deepcopy(plain))
    for model in models:
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        for step in range(4):
            optimizer.zero_grad()
            model(torch.tensor([step, 8])).square().sum().backward()
            with torch.inference_mode(step == 1):
                optimizer.step()
    torch.testing.assert_close(models[1].weight.full_tensor(), plain.weight.detach())
