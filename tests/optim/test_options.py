"""Each option of torch's optimizers, given to `pmt.optim` in each way, is honoured or refused."""

import copy
import inspect

import pytest
import torch
from torch import nn, optim

import pmt
from tests.helpers import assert_same_models, dense, twins

# For each option, a value that is not its default. A new option in torch fails the collection.
VALUES = {
    "lr": torch.tensor(0.2),
    "eps": 1e-12,
    "weight_decay": 0.3,
    "betas": (0.5, 0.6),
    "momentum": 0.9,
    "dampening": 0.5,
    "lr_decay": 0.5,
    "initial_accumulator_value": 0.5,
    "decoupled_weight_decay": True,
    **dict.fromkeys(["nesterov", "maximize", "amsgrad", "capturable", "differentiable"], True),
    **dict.fromkeys(["foreach", "fused"], True),
}
HONOURED = {"lr", "eps", "weight_decay", "betas", "decoupled_weight_decay", "foreach", "fused"}
PAIRS = [
    (pmt.optim.SGD, optim.SGD),
    (pmt.optim.Adagrad, optim.Adagrad),
    (pmt.optim.RowWiseAdagrad, optim.Adagrad),  # the same rule, on the one column of `network`
    (pmt.optim.LazyAdam, optim.AdamW),
]
OPTIONS = [
    pytest.param(ours, theirs, name, VALUES[name], id=f"{ours.__name__}-{name}")
    for ours, theirs in PAIRS
    for name in list(inspect.signature(theirs).parameters)[1:]
]

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")


def network(**options):
    return nn.Sequential(nn.EmbeddingBag(6, 1, mode="sum", **options), nn.Linear(1, 2))


def train(model, optimizer, steps=3):
    """Every row is in every batch, so rules that skip rows agree with those that do not."""
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.arange(6).view(3, 2)).float().square().mean().backward()
        optimizer.step()


def by_constructor(kind, model, settings):
    return kind([{"params": model.parameters(), **settings}], lr=0.1)


def by_added_group(kind, model, settings):
    optimizer = kind([nn.Parameter(torch.zeros(1))], lr=0.1)
    optimizer.add_param_group({"params": model.parameters(), **settings})
    return optimizer


def by_edit(kind, model, settings):
    optimizer = kind(model.parameters(), lr=0.1)
    optimizer.param_groups[0].update(settings)
    return optimizer


def by_load(kind, model, settings):
    optimizer = kind(model.parameters(), lr=0.1)
    saved = optimizer.state_dict()
    saved["param_groups"][0].update(settings)
    optimizer.load_state_dict(saved)
    return optimizer


@pytest.mark.parametrize(("ours", "theirs", "name", "value"), OPTIONS)
def test_an_option_is_honoured_or_refused(ours, theirs, name, value):
    settings = {"weight_decay": 0, "eps": 1e-10, name: value}
    for way in (by_constructor, by_added_group, by_edit, by_load):
        managed, plain = twins(network())
        if name in HONOURED:
            train(managed, way(ours, managed, settings))
            train(plain, by_constructor(theirs, plain, settings))
        else:
            with pytest.raises(pmt.Error, match=f"{name}={value}.*{ours.__name__}"):
                train(managed, way(ours, managed, settings))
            managed.zero_grad()
        assert_same_models(managed, plain)


@pytest.mark.parametrize(
    ("ours", "theirs", "settings"),
    [
        (pmt.optim.SGD, optim.SGD, {"weight_decay": 0.1}),
        (pmt.optim.Adagrad, optim.Adagrad, {"initial_accumulator_value": 0.5}),
        (pmt.optim.LazyAdam, optim.Adam, {"eps": 1e-12}),
        (pmt.optim.LazyAdam, optim.AdamW, {"eps": 1e-12}),
        (pmt.optim.LazyAdam, optim.SparseAdam, {"eps": 1e-3}),
    ],
)
def test_training_goes_on_from_the_state_of_torchs_optimizer(storage, ours, theirs, settings):
    sparse = theirs is optim.SparseAdam
    managed, plain = twins(network(sparse=True)[0] if sparse else network(), storage)
    first, whole = (theirs(each.parameters(), lr=0.1, **settings) for each in (managed, plain))
    train(managed, first)
    second = ours(managed.parameters(), lr=9, weight_decay=0.9)
    second.load_state_dict(first.state_dict())
    train(managed, second)
    train(plain, whole, 6)
    assert_same_models(managed, plain)


def test_rows_that_a_loaded_adagrad_never_saw_start_from_its_initial_sum(storage):
    managed, plain = twins(network(), storage)
    first, whole = (
        optim.Adagrad(each.parameters(), initial_accumulator_value=0.5) for each in (managed, plain)
    )
    second = pmt.optim.Adagrad(managed.parameters(), lr=9)
    second.load_state_dict(first.state_dict())
    train(managed, second)
    train(plain, whole)
    assert_same_models(managed, plain)


@pytest.mark.parametrize(
    ("ours", "theirs", "settings", "message"),
    [
        (pmt.optim.SGD, optim.SGD, {"momentum": 0.9}, "momentum=0.9"),
        (pmt.optim.Adagrad, optim.Adagrad, {"lr_decay": 0.1}, "lr_decay=0.1"),
        (pmt.optim.LazyAdam, optim.Adam, {"amsgrad": True}, "amsgrad=True"),
        (pmt.optim.LazyAdam, optim.Adam, {"weight_decay": 0.1}, "L2 penalty"),
        (pmt.optim.LazyAdam, optim.NAdam, {}, "not the state of LazyAdam"),
        (pmt.optim.LazyAdam, optim.SGD, {}, "not one of LazyAdam"),
        (pmt.optim.SGD, optim.RMSprop, {}, "not the state of SGD"),
    ],
)
def test_a_state_that_would_change_its_meaning_is_refused_whole(ours, theirs, settings, message):
    managed, plain = twins(network())
    source, target = theirs(plain.parameters(), **settings), ours(managed.parameters(), lr=0.7)
    train(plain, source)
    before = copy.deepcopy(target.state_dict())
    with pytest.raises(pmt.Error, match=message):
        target.load_state_dict(source.state_dict())
    assert target.state_dict()["param_groups"] == before["param_groups"]
    torch.testing.assert_close(target.state_dict()["state"], before["state"], rtol=0, atol=0)


def test_a_decay_that_an_old_torch_saved_without_its_kind_is_refused_until_it_is_named():
    model = network()
    saved = optim.AdamW(model.parameters()).state_dict()
    del saved["param_groups"][0]["decoupled_weight_decay"]
    target = pmt.optim.LazyAdam(model.parameters())
    with pytest.raises(pmt.Error, match="decoupled_weight_decay=True"):
        target.load_state_dict(saved)
    saved["param_groups"][0]["decoupled_weight_decay"] = True
    target.load_state_dict(saved)
    assert target.param_groups[0]["weight_decay"] == 0.01


def test_a_checkpoint_with_a_refused_option_changes_nothing(tmp_path):
    first, (second, before) = pmt.manage(network()), twins(network())
    pmt.save(tmp_path, first, by_edit(pmt.optim.SGD, first, {"momentum": 0.9}))
    with pytest.raises(pmt.CheckpointError, match=r"momentum=0\.9"):
        pmt.load(tmp_path, second, pmt.optim.SGD(second.parameters(), lr=0.1))
    assert_same_models(second, before)


def test_load_hooks_see_the_state_of_tables():
    model = pmt.manage(network())
    source, target = (pmt.optim.Adagrad(model.parameters(), lr=0.1) for _ in range(2))
    train(model, source)
    seen = []

    def restart(optimizer, saved):
        return saved | {"state": {n: own | {"step": 0} for n, own in saved["state"].items()}}

    target.register_load_state_dict_pre_hook(restart)
    target.register_load_state_dict_post_hook(
        lambda optimizer: seen.extend(state["step"] for state in optimizer.state.values())
    )
    target.load_state_dict(source.state_dict())
    assert seen == [0, 0, 0]


@pytest.mark.parametrize("size", [0.0, 1e-5, 300.0])
@pytest.mark.parametrize("kind", [ours for ours, _ in PAIRS])
def test_a_plain_float16_layer_steps_as_in_float32(kind, size, tmp_path):
    """In float16, `eps` and the square of 1e-5 are zero, and the square of 300 is infinite."""
    half = nn.Linear(3, 2).half()
    wide = copy.deepcopy(half).float()
    for model in (half, wide):
        optimizer = kind(model.parameters(), lr=0.01)
        for _ in range(2):
            for parameter in model.parameters():
                parameter.grad = torch.full_like(parameter, size).half().to(parameter.dtype)
            optimizer.step()
            pmt.save(tmp_path, model, optimizer)
            pmt.load(tmp_path, model, optimizer := kind(model.parameters(), lr=9))
    torch.testing.assert_close(half.weight, wide.weight.half(), rtol=2e-3 * bool(size), atol=0)


@pytest.mark.parametrize("kind", [ours for ours, _ in PAIRS])
def test_a_zero_gradient_leaves_a_float16_model_unchanged(storage, kind):
    managed, plain = twins(network().half(), storage)
    (managed(torch.tensor([[1, 2]])) * 0).sum().backward()
    kind(managed.parameters(), lr=0.1).step()
    for ours, theirs in zip(managed.parameters(), plain.parameters(), strict=True):
        assert torch.equal(dense(ours), theirs)


@pytest.mark.parametrize(
    ("kind", "eps"), [(pmt.optim.Adagrad, 1e-10), (pmt.optim.RowWiseAdagrad, 1e-8)]
)
def test_the_default_eps_is_torchs_or_fbgemms(kind, eps):
    w = pmt.table(1, 4).requires_grad_()
    (eps * w[torch.tensor([0])]).sum().backward()
    kind([w], lr=1).step()
    torch.testing.assert_close(w.detach().full_tensor(), torch.full((1, 4), -0.5))
