"""A model on another device trains, resumes and serves as its plain twin on that device does."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import pmt
from tests.device.standin import DEVICE, NAME
from tests.helpers import assert_same, assert_same_models, dense


class Model(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        self.bags = nn.EmbeddingBag(30, 4, mode="sum", sparse=sparse)
        self.rows = nn.Embedding(30, 4, padding_idx=0, sparse=sparse)
        self.top = nn.Linear(4, 1)

    def forward(self, ids):
        return self.top(self.bags(ids) * self.rows(ids[:, 0]))


class Concatenating(Model):
    """Its tables get plain gradients."""

    def forward(self, ids):
        every = torch.cat([self.bags.weight, self.rows.weight]).to(ids.device)
        return self.top(every[2 * ids].sum(1))


def twins(storage, model):
    return pmt.manage(copy.deepcopy(model), storage).to(DEVICE), model.to(DEVICE)


def batch(step):
    return torch.randint(30, (8, 3), generator=torch.Generator().manual_seed(step)).to(DEVICE)


def train(model, optimizer, steps, clip=False):
    for step in steps:
        optimizer.zero_grad()
        model(batch(step)).square().mean().backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()


def check_scaled_training(models, make_optimizers):
    """The second step overflows in the tables alone, which only their own check can report."""
    scales = []
    for model, make in zip(models, make_optimizers, strict=True):
        optimizer, scaler = make(model.parameters()), torch.amp.GradScaler(NAME, growth_interval=2)
        for step in range(5):
            optimizer.zero_grad()
            scaler.scale(model(batch(step)).square().mean()).backward()
            if step == 1:
                model.bags.weight.grad.mul_(torch.inf)
            scaler.step(optimizer)
            scaler.update()
        scales.append(scaler.get_scale())
    assert scales == [2**16, 2**16]
    for ours, theirs in zip(*(model.parameters() for model in models), strict=True):
        assert_same(ours, theirs, check_device=False)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("ours", [sgd, lambda parameters: pmt.optim.SGD(parameters, lr=0.1)])
def test_grad_scaler_unscales_tables_and_skips_their_overflows(storage, sparse, ours):
    check_scaled_training(twins(storage, Model(sparse)), [ours, sgd])


def test_grad_scaler_unscales_a_plain_gradient_of_a_table():
    check_scaled_training(twins(pmt.Host(), Concatenating()), [sgd, sgd])


def test_a_plain_gradient_becomes_a_table_with_the_same_memory_or_sparsity():
    w, flat = pmt.table(30, 4).requires_grad_(), torch.zeros(2, 30, 4)
    w.grad = flat[1]
    assert isinstance(w.grad, pmt.ManagedTensor)
    flat += 1
    assert_same(w.grad, torch.ones(30, 4))
    w.grad = torch.eye(30, 4).to_sparse(1)
    assert isinstance(w.grad, pmt.ManagedTensor) and w.grad.is_sparse
    assert pmt.held_ids(w.grad).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_grad_scaler_reaches_a_fused_optimizer(kind):
    def make(parameters):
        return kind(parameters, lr=0.1, fused=True)

    check_scaled_training(twins(pmt.Host(), Model()), [make, make])


@pytest.mark.parametrize(
    ("kind", "sparse", "options"),
    [
        ("SGD", True, {}),
        ("SGD", False, {"momentum": 0.9, "weight_decay": 0.1}),
        ("Adagrad", True, {}),
        ("AdamW", False, {}),
        ("AdamW", False, {"foreach": True, "amsgrad": True}),
        ("RMSprop", False, {}),
    ],
)
def test_builtin_optimizers_match(storage, kind, sparse, options):
    models = twins(storage, Model(sparse))
    for model in models:
        optimizer = getattr(torch.optim, kind)(model.parameters(), lr=0.01, **options)
        train(model, optimizer, range(3), clip=not sparse)
    assert_same_models(*models, check_device=False)


@pytest.mark.parametrize("kind", ["SGD", "Adagrad", "RowWiseAdagrad", "LazyAdam"])
def test_training_resumes_from_a_checkpoint_and_is_exported(storage, kind, tmp_path):
    def start(place):
        model = pmt.manage(copy.deepcopy(initial), place).to(DEVICE)
        return model, getattr(pmt.optim, kind)(model.parameters(), lr=0.1)

    initial = Model()
    (model, optimizer), (resumed, its_optimizer) = start(storage), start(storage)
    train(model, optimizer, range(2))
    pmt.save(tmp_path / "run", model, optimizer)
    pmt.load(tmp_path / "run", resumed, its_optimizer)
    train(resumed, its_optimizer, range(2, 4))

    on_cpu = pmt.manage(copy.deepcopy(initial))
    reference = getattr(pmt.optim, kind)(on_cpu.parameters(), lr=0.1)
    for step in range(4):
        reference.zero_grad()
        on_cpu(batch(step).cpu()).square().mean().backward()
        reference.step()
    assert_same_models(resumed, on_cpu, check_device=False)
    assert resumed.top.weight.device == DEVICE

    if kind == "SGD":
        pmt.export(resumed, (batch(0),), tmp_path / "export")
        served = pmt.load_exported(tmp_path / "export")
        assert_same(served(batch(9).cpu()), dense(resumed(batch(9))).cpu())


@pytest.fixture
def one_rank():
    """A process group that takes tensors on any device, and has no other rank to talk to."""
    from torch.testing._internal.distributed import fake_pg

    dist.Backend.register_backend("lone", fake_pg._create_fake_pg, True, devices=["cpu", NAME])
    dist.init_process_group("lone", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("options", [{"device_ids": [0]}, {"device_ids": [DEVICE]}, {}])
def test_data_parallelism_takes_a_model_that_has_only_tables(one_rank, storage, options):
    managed, plain = twins(storage, nn.EmbeddingBag(30, 4))
    wrapped = pmt.DistributedDataParallel(managed, **options)
    assert wrapped.device == DEVICE
    for model in wrapped, plain:
        train(model, sgd(model.parameters()), range(3))
    assert_same_models(managed, plain, check_device=False)


def test_unmanage_gives_weights_and_gradients_on_the_models_device(storage):
    managed, plain = models = twins(storage, Model())
    for model in models:
        model(batch(0)).sum().backward()
    pmt.unmanage(managed)
    for ours, theirs in zip(managed.parameters(), plain.parameters(), strict=True):
        assert type(ours) is nn.Parameter
        assert_same((ours, ours.grad), (theirs, theirs.grad))
    assert_same(managed(batch(1)), plain(batch(1)))


class Positions(Model):
    def forward(self, ids):
        places = torch.arange(ids.shape[1], device=self.rows.weight.device)
        return self.bags(ids.to(self.bags.weight.device)) + self.rows(places).sum(0)


def test_a_model_that_reads_its_tables_device_is_exported(storage, tmp_path):
    managed, plain = twins(storage, Positions())
    pmt.export(managed, (batch(0),), tmp_path / "export")
    assert_same(pmt.load_exported(tmp_path / "export")(batch(1).cpu()), plain(batch(1)).cpu())
