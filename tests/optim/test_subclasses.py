"""An optimizer subclass is fused where it calls `super().step()`, and gives torch's results."""

import copy
import functools

import pytest
import torch
from torch import nn, optim

import pmt
from pmt.internals import without_step_hooks
from pmt.store.local.store import LocalStore
from tests.helpers import assert_same, assert_same_models, dense, twins

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")

STEPS = 4


@pytest.fixture
def launches(monkeypatch):
    """The name of the rule in each fused update."""
    names, prepare = [], LocalStore.prepare

    def counted(store, rule, updates):
        names.append(rule.name)
        return prepare(store, rule, updates)

    monkeypatch.setattr(LocalStore, "prepare", counted)
    return names


@pytest.fixture(params=[False, True], ids=["parent unused", "parent used"])
def parent(request, monkeypatch):
    """Torch's Adagrad, whose own `step` runs the hooks only once that class has had an instance."""
    monkeypatch.setattr(optim.Adagrad, "step", without_step_hooks(optim.Adagrad.step))
    if request.param:
        optim.Adagrad(nn.Linear(1, 1).parameters())
    return optim.Adagrad


def subclasses(parent):
    """New classes, each with the number of fused updates in one of its steps."""

    class Delegates(parent):
        def step(self, closure=None):
            return super().step(closure)

    class Clips(parent):
        def step(self, closure=None):
            loss = closure()
            nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.1)
            self.param_groups[0]["lr"] *= 0.5
            super().step()
            self.seen += [dense(p.grad).clone() for p in self.param_groups[0]["params"]]
            return loss

    class Twice(parent):
        def step(self, closure=None):
            super().step(closure=closure)
            return super().step(closure)

    class Never(parent):
        def step(self, closure=None):
            return closure()

    class OwnArithmetic(parent):
        def step(self, closure=None):
            loss = closure()
            for p in self.param_groups[0]["params"]:
                p.data.sub_(p.grad.sign(), alpha=0.1)
            return loss

    class Decorated(parent):
        step = functools.wraps(without_step_hooks(parent.step))(lambda self, closure: closure())

    class OwnHelper(Delegates):
        def _init_group(self, group, *lists):
            self.seen.append(len(group["params"]))
            return super()._init_group(group, *lists)

    class NamesItsParent(parent):
        def step(self, closure=None):
            return parent.step(self, closure)

    class Counting:
        def step(self, closure=None):
            type(self).count = getattr(type(self), "count", 0) + 1
            return super().step(closure)

    class Mixed(Counting, parent):
        pass

    class Renamed(parent):
        pass

    class Grandchild(Renamed):
        def step(self, closure=None):
            return super(type(self), self).step(closure)

    class Diamond(Delegates, Twice):
        pass

    Renamed(nn.Linear(1, 1).parameters(), lr=0.1)  # which gives it a `step` that runs the hooks
    fused = {Delegates: 1, Clips: 1, Twice: 2, Mixed: 1, Grandchild: 1, Diamond: 2}
    unfused = dict.fromkeys([Never, OwnArithmetic, Decorated, OwnHelper, NamesItsParent], 0)
    return {kind.__name__: (kind, count) for kind, count in (fused | unfused).items()}


def train(model, kind):
    """What the optimizer, its hooks and its caller have seen."""
    optimizer = kind(model.parameters(), lr=0.1)
    seen = optimizer.seen = []

    def note(own, args, kwargs):
        assert own is optimizer and args[0] is optimizer
        seen.append(dense(model[0].weight).clone())

    def closure():
        optimizer.zero_grad()
        ids = torch.randint(30, (4, 2), generator=torch.Generator().manual_seed(len(seen)))
        (loss := model(ids).sin().sum()).backward()
        return loss

    optimizer.register_step_pre_hook(note)
    optimizer.register_step_post_hook(note)
    scheduler = optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    for _ in range(STEPS):
        seen.append(optimizer.step(closure).detach())
        scheduler.step()
    assert type(optimizer) is kind
    return seen


def new_model():
    return nn.Sequential(nn.Embedding(30, 4), nn.Linear(4, 2))


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        *("Delegates", "Clips", "Twice", "Mixed", "Grandchild", "Diamond"),
        *("Never", "OwnArithmetic", "Decorated", "OwnHelper", "NamesItsParent"),
    ],
)
def test_a_subclass_of_torchs_optimizer(parent, launches, name, lazy):
    managed, plain = twins(new_model(), pmt.Host(lazy=lazy))
    again = copy.deepcopy(plain)
    expected = train(plain, subclasses(parent)[name][0])
    kind, count = subclasses(parent)[name]
    assert_same(train(managed, kind), expected)
    assert_same_models(managed, plain)
    assert launches.count("adagrad") == STEPS * count
    assert_same(train(again, kind), expected)  # the class still serves plain models


@pytest.mark.parametrize("name", ["Delegates", "Clips", "Twice"])
def test_a_subclass_of_pmts_optimizer(launches, name):
    managed, plain = twins(new_model())
    kind, count = subclasses(pmt.optim.Adagrad)[name]
    train(managed, kind)
    assert launches.count("adagrad") == STEPS * count
    train(plain, subclasses(pmt.optim.Adagrad)[name][0])
    assert_same_models(managed, plain)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("base", [optim.SGD, optim.Adam, optim.AdamW, optim.SparseAdam])
def test_a_subclass_launches_what_its_parent_does(launches, base, lazy):
    class Delegates(base):
        def step(self, closure=None):
            return super().step(closure)

    initial, found = nn.Sequential(nn.Embedding(30, 4, sparse=base is optim.SparseAdam)), []
    for kind in base, Delegates:
        model = pmt.manage(copy.deepcopy(initial), pmt.Host(lazy=lazy))
        optimizer = kind(model.parameters(), lr=0.1)
        launches.clear()
        for step in range(STEPS):
            optimizer.zero_grad()
            model(torch.tensor([step, 9])).sin().sum().backward()
            optimizer.step()
        found.append((list(launches), dense(model[0].weight).tolist()))
    assert found[0] == found[1]
