"""Optimizers and tables under torch's own checkpoints, schedulers and weight decay."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import pmt
from tests.helpers import assert_same, assert_same_models, twins
from tests.optim.test_eviction import OPTIMIZERS, build, held, learn
from tests.test_options_machine import through_a_file

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_distributed_checkpoint_restores_a_fresh_optimizer(storage, kind, dtype, tmp_path):
    runs = []
    for seed in range(2):
        torch.manual_seed(seed)
        model = pmt.manage(nn.Sequential(nn.Embedding(5, 2), nn.Linear(2, 1)).to(dtype), storage)
        runs.append((model, kind(model.parameters(), 0.1)))
    learn(*runs[0], [1], [1, 2])
    for action, (model, optimizer) in zip((dcp.save, dcp.load), runs, strict=True):
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        action(state, checkpoint_id=tmp_path / "saved")
    if dtype is torch.float32:  # which torch's Adagrad can do without
        optimizer.load_state_dict(state["optimizer"])
    for run in runs:
        learn(*run, [1, 3])
    assert_same_models(runs[1][0], runs[0][0], rtol=0, atol=0)


def test_a_state_dict_makes_no_state_for_what_is_frozen():
    model = nn.Sequential(pmt.Embedding(5, 2), nn.Linear(2, 1)).requires_grad_(False)
    assert not pmt.optim.Adagrad(model.parameters(), 1.0).state_dict()["state"]


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("change", [pmt.manage, nn.Module.double])
def test_a_model_may_change_between_a_state_dict_and_its_first_step(kind, change):
    models = [nn.Sequential(nn.Embedding(5, 2), nn.Linear(2, 1)) for _ in range(2)]
    models[1].load_state_dict(models[0].state_dict())
    optimizers = [kind(model.parameters(), 0.1) for model in models]
    optimizers[0].state_dict()
    for model, optimizer in zip(models, optimizers, strict=True):
        learn(change(model), optimizer, [1])
    assert_same_models(*models)


def test_an_optimizer_shares_no_age_with_one_that_has_loaded_its_state():
    model = build()
    learn(model, optimizer := pmt.optim.SGD(model.parameters(), 0.1), [1], [2])
    other = pmt.optim.SGD((copied := copy.deepcopy(model)).parameters(), 0.1)
    other.load_state_dict(optimizer.state_dict())
    learn(copied, other, *[[1]] * 5)
    assert pmt.evict(model, optimizer, idle=1) == 1 and held(model) == [2]


def test_torchs_adam_takes_the_state_of_lazy_adam():
    model = nn.Embedding(5, 2)
    learn(model, ours := pmt.optim.LazyAdam(model.parameters()), [1])
    theirs = torch.optim.AdamW(model.parameters(), foreach=True)
    theirs.load_state_dict(theirs.state_dict() | {"state": ours.state_dict()["state"]})
    learn(model, theirs, [1])
    assert theirs.state[model.weight]["step"] == 2


def test_rows_that_distributed_checkpoint_brings_untrained_are_the_oldest(tmp_path):
    runs = [(model := build(rows=9), pmt.optim.SGD(model.parameters(), 0.1)) for _ in range(2)]
    learn(*runs[0], [7], [8])
    for action, (model, optimizer) in zip((dcp.save, dcp.load), runs, strict=True):
        action({"m": model.state_dict(), "o": optimizer.state_dict()}, checkpoint_id=tmp_path)
    pmt.evict(model, optimizer, keep=2)
    assert held(model) == [7, 8]


def test_distributed_checkpoint_refuses_admission(tmp_path):
    optimizer = pmt.optim.SGD(build(rows=9).parameters(), 0.1, admit_after=2)
    with pytest.raises(dcp.CheckpointException, match=r"admit_after; use pmt\.save"):
        dcp.save(optimizer.state_dict(), checkpoint_id=tmp_path)


@pytest.mark.parametrize("on_disk", [False, True])
def test_an_asynchronous_save_has_the_state_at_its_call(on_disk, tmp_path):
    model, plain = twins(nn.Embedding(5, 2), pmt.Disk(tmp_path) if on_disk else None)
    optimizer = pmt.optim.Adagrad(model.parameters(), 0.1)
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    future = dcp.async_save(state, checkpoint_id=tmp_path / "saved")
    learn(model, optimizer, [1])
    future.result()
    assert state["optimizer"]["state"][0]["step"] == 1
    dcp.load(state, checkpoint_id=tmp_path / "saved")
    assert_same(model.weight, plain.weight)
    assert not optimizer.state[model.weight]["sum"].any()
    assert optimizer.state[model.weight]["step"] == 0


def test_an_asynchronous_save_of_a_table_without_a_buffer_names_what_works(tmp_path):
    with pytest.raises(pmt.Error, match=r"async_save.*pmt\.save"):
        dcp.async_save(build(rows=9).state_dict(), checkpoint_id=tmp_path)


def test_torch_save_keeps_a_tie_between_a_table_and_a_plain_weight():
    model = nn.Sequential(pmt.Embedding(5, 2), nn.Linear(2, 5))
    model[1].weight.data = model[0].weight.data
    model = through_a_file(model, weights_only=False)
    model[0].weight.data[3] = 7.0
    assert model[1].weight[3].eq(7).all()


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.RMSprop, torch.optim.SGD])
def test_weight_decay_on_a_huge_table_is_refused_before_the_step(kind):
    model = nn.Sequential(nn.Linear(2, 2), pmt.Embedding(2**40, 2, storage=pmt.Host(lazy=True)))
    optimizer, bias = kind(model.parameters(), 0.1, weight_decay=0.01), model[0].bias.clone()
    model[0](model[1](torch.tensor([3]))).sum().backward()
    with pytest.raises(pmt.Error, match=r"weight decay.*LazyAdam"):
        optimizer.step()
    assert torch.equal(model[0].bias, bias) and not optimizer.state


@pytest.mark.parametrize(
    "schedule",
    [
        lambda *a, **k: torch.optim.lr_scheduler.OneCycleLR(*a, 0.1, total_steps=9, **k),
        lambda *a, **k: torch.optim.lr_scheduler.CyclicLR(*a, 0.01, 0.1, **k),
    ],
)
def test_a_scheduler_that_cycles_momentum_is_told_what_to_pass(schedule):
    model = build()
    with pytest.raises(pmt.Error, match="pass cycle_momentum=False"):
        schedule(optimizer := pmt.optim.SGD(model.parameters(), 0.1))
        learn(model, optimizer, [1])
    schedule(optimizer := pmt.optim.SGD(model.parameters(), 0.1), cycle_momentum=False)
    learn(model, optimizer, [1])


def test_stats_lists_the_tables_in_an_optimizers_state():
    model = nn.Sequential(build(), nn.Linear(4, 1))
    for given, name in (model.parameters(), "0"), (model.named_parameters(), "0.weight"):
        learn(model, optimizer := pmt.optim.Adagrad(given, 0.1), [1, 2])
        rows = {key: records[0].rows for key, records in pmt.stats(optimizer).items()}
        assert rows == {f"{name}.sum": 2, f"{name}.last_step": 2}
