"""`Gpu`'s own backend, in Triton's interpreter, with its rows on another device than the CPU."""

import copy
import itertools

import pytest
import torch
from torch import nn

import pmt
from tests.device.standin import DEVICE, full_after, traffic
from tests.device.stores import GpuOnStandIn
from tests.helpers import assert_same, assert_same_models, dense, random_bags
from tests.ray_fixtures import in_process

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton compiles for the GPU")

RULES = ["SGD", "Adagrad", "RowWiseAdagrad", "LazyAdam"]
IDS = torch.tensor([[1, 4, 4], [7, 1, 2]])


def twins(model, storage=None):
    return pmt.manage(copy.deepcopy(model), storage or GpuOnStandIn()).to(DEVICE), model.to(DEVICE)


@pytest.mark.parametrize("mode", ["sum", "weighted", "mean", "max", "rows"])
def test_lookups_and_their_gradients(mode):
    ids, offsets = random_bags(9, 20)
    inputs = [ids, offsets[:-1], torch.rand(len(ids))][: {"weighted": 3, "rows": 1}.get(mode, 2)]
    bags = nn.EmbeddingBag(9, 5, mode="sum" if mode in ("weighted", "rows") else mode)
    models = twins(nn.Embedding(9, 5, padding_idx=2) if mode == "rows" else bags)
    outs = [model(*(x.to(DEVICE) for x in inputs)) for model in models]
    assert_same(*outs)
    torch.autograd.backward(outs, [torch.randn_like(outs[1])] * 2)
    assert_same_models(*models)


class RowWise:
    """Torch has no optimizer with this rule."""

    def __init__(self, parameters, lr):
        [self.weight], self.lr, self.sum = parameters, lr, 0

    @torch.no_grad()
    def step(self):
        self.sum += self.weight.grad.square().mean(1, keepdim=True)
        self.weight -= self.lr * self.weight.grad / (self.sum.sqrt() + 1e-8)


@pytest.mark.parametrize("gradient", ["unread", "clipped", "dense", "shifted"])
@pytest.mark.parametrize("rule", RULES)
def test_training_with_a_checkpoint_between_the_steps(rule, gradient, tmp_path):
    def step(model, optimizer):
        model.zero_grad()
        penalty = model.weight.square().sum() if gradient == "dense" else 0
        (model(IDS.to(DEVICE)).square().sum() + penalty).backward()
        if gradient == "clipped":
            assert nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
        if gradient == "shifted":
            model.weight.grad.add_(0.5)
        optimizer.step()

    model, plain = twins(nn.EmbeddingBag(9, 5))
    resumed, _ = twins(nn.EmbeddingBag(9, 5))
    first, second = (getattr(pmt.optim, rule)(m.parameters(), lr=0.1) for m in (model, resumed))
    step(model, first)
    pmt.save(tmp_path / "run", model, first)
    pmt.load(tmp_path / "run", resumed, second)
    step(resumed, second)

    # Both steps use the same rows, and so Adam is LazyAdam but for the place of eps.
    kind = {"RowWiseAdagrad": RowWise, "LazyAdam": torch.optim.Adam}.get(rule)
    theirs = (kind or getattr(torch.optim, rule))(plain.parameters(), lr=0.1)
    for _ in range(2):
        step(plain, theirs)
    assert_same(resumed.weight, plain.weight, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", [torch.optim.Adagrad, torch.optim.Adam])
def test_torchs_optimizers_whose_state_grows(kind):
    models = twins(nn.EmbeddingBag(12, 5))
    for model in models:
        optimizer = kind(model.parameters(), lr=0.1)
        for step in range(3):
            optimizer.zero_grad()
            model((IDS + step).to(DEVICE)).square().sum().backward()
            optimizer.step()
    assert_same_models(*models)


def test_a_lazy_table_admits_and_evicts_as_on_the_host():
    storage, results = GpuOnStandIn(), []
    storage.lazy = True  # as is a parameter that was made by `zeros_like`
    for each in storage, pmt.Host(lazy=True):
        torch.manual_seed(0)
        model = pmt.Embedding(2**40, 3, storage=each)
        optimizer = pmt.optim.Adagrad(model.parameters(), lr=0.1, admit_after=2)
        for ids in [1, 2], [2, 3], [1, 3], [3, 4]:
            optimizer.zero_grad()
            model(torch.tensor(ids, device=DEVICE)).square().sum().backward()
            optimizer.step()
        pmt.evict(model, optimizer, keep=2)
        results.append((pmt.held_ids(model.weight).tolist(), dense(model.weight[:5]).cpu()))
    assert results[0][0] == [1, 3]
    torch.testing.assert_close(*results)


class Run:
    """Tables of two widths, in several groups and stores, just before their step."""

    def __init__(self, make_store, clip, trained=True):
        torch.manual_seed(0)
        first, second = make_store(), make_store()
        places = [(pmt.Host(), 4), (first, 4), (first, 3), (second, 4)]
        self.model = nn.ModuleList(pmt.EmbeddingBag(9, dim, storage=own) for own, dim in places)
        groups = [{"params": part.parameters()} for part in (self.model[:3], self.model[3:])]
        self.optimizer = pmt.optim.Adagrad(groups, lr=0.1)
        for step in range(1 + trained):
            if step:
                self.optimizer.step()
            self.optimizer.zero_grad()
            sum(table(IDS.to(DEVICE)).square().sum() for table in self.model).backward()
        if clip:
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)

    def state(self):
        found = [(w, self.optimizer.state.get(w, {})) for w in self.model.parameters()]
        return [
            (dense(w).tolist(), own.get("step"), own and dense(own["sum"]).tolist())
            for w, own in found
        ]


def check_every_allocation(run, expected, path):
    """The device is full at each allocation of the step in turn, until it has room for all."""
    before = run.state()
    for allowed in itertools.count():
        try:
            with full_after(allowed):
                run.optimizer.step()
            break
        except (torch.OutOfMemoryError, pmt.Error) as error:
            assert "memory" in str(error)
        assert run.state() == before
        if allowed == 3:
            pmt.save(path, run.model, run.optimizer)
    expected.optimizer.step()
    assert allowed > 3 and run.state() == expected.state() != before


@pytest.mark.parametrize(("clip", "trained"), [(False, False), (True, True)])
def test_a_step_that_runs_out_of_memory_can_be_tried_again(clip, trained, tmp_path):
    runs = (Run(GpuOnStandIn, clip, trained) for _ in range(2))
    check_every_allocation(*runs, tmp_path / "run")


@pytest.mark.parametrize("clip", [False, True])
def test_a_step_that_cannot_compile_can_be_tried_again(clip, monkeypatch):
    from triton.runtime.interpreter import InterpretedFunction

    def compile_and_run(kernel, *args, **options):
        if options.get("RULE") == "adagrad" and options["DIM"] == 3:
            raise RuntimeError("ptxas was killed")
        return launch(kernel, *args, **options)

    run, launch = Run(GpuOnStandIn, clip, trained=False), InterpretedFunction.run
    before = run.state()
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="ptxas"):
        patch.setattr(InterpretedFunction, "run", compile_and_run)
        run.optimizer.step()
    assert run.state() == before
    run.optimizer.step()
    assert all(now != then for now, then in zip(run.state(), before, strict=True))


def test_a_step_does_not_copy_a_gradient_of_every_row():
    w = pmt.table(500, 8, storage=GpuOnStandIn()).requires_grad_()
    w.grad = pmt.from_tensor(torch.ones(500, 8), pmt.tensor.table_of(w).store)
    expected = dense(w) - 1
    with traffic() as used:
        pmt.optim.SGD([w], lr=1).step()
    assert used.largest_allocation < 500
    assert_same(w, expected)


def test_training_on_shards():
    models = twins(nn.EmbeddingBag(9, 5), in_process(2, GpuOnStandIn()))
    for model, kind in zip(models, (pmt.optim.Adagrad, torch.optim.Adagrad), strict=True):
        model(IDS.to(DEVICE)).square().sum().backward()
        kind(model.parameters(), lr=0.1).step()
    assert_same_models(*models, check_device=False)


@pytest.mark.parametrize("clip", [False, True])
def test_a_step_that_runs_out_of_memory_on_a_shard_can_be_tried_again(clip, tmp_path):
    runs = (Run(lambda: in_process(2, GpuOnStandIn(), "table"), clip) for _ in range(2))
    check_every_allocation(*runs, tmp_path / "run")
