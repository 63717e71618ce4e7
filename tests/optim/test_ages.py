"""What eviction spares, how old a row is, and which rows a lazy table holds."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pmt
from tests.helpers import assert_same, rows_held, twins
from tests.optim.test_eviction import build, held, learn, pickled
from tests.ray_fixtures import in_process

LAZY = {
    "host": lambda path: pmt.Host(lazy=True),
    "disk": lambda path: pmt.Disk(path, lazy=True, cache=300),
    "by-row": lambda path: in_process(3, pmt.Host(lazy=True)),
}
LIMITS = [{"idle": 2}, {"keep": 2}]


@pytest.fixture(params=LAZY)
def lazy(request, tmp_path):
    return LAZY[request.param](tmp_path / "rows")


@pytest.mark.parametrize("limit", [*LIMITS, {"ids": [4]}], ids=str)
@pytest.mark.parametrize("whole_module", [True, False])
def test_a_padding_row_stays_zero_and_does_not_count(lazy, limit, whole_module):
    model = pmt.Embedding(2**40, 3, padding_idx=4, storage=lazy)
    optimizer = pmt.optim.SGD(model.parameters(), 0.1)
    learn(model, optimizer, *[[4, 5, 6]] * 3)
    assert pmt.evict(model if whole_module else model.weight, optimizer, **limit) == 0
    assert held(model) == [4, 5, 6] and not model.weight[4].any()


@pytest.mark.parametrize(
    "change",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: pmt.manage(model, in_process(2, pmt.Host(lazy=True))),
        lambda model: model.load_state_dict(pickled(model.state_dict()), assign=True) and model,
    ],
)
def test_a_weight_knows_its_padding_row_before_any_lookup(change):
    weight = change(pmt.EmbeddingBag(99, 3, padding_idx=-1, storage=pmt.Host(lazy=True))).weight
    pmt.evict(weight, pmt.optim.SGD([weight], 0.1), keep=0)
    assert not weight[98].any()


def test_a_padding_row_of_a_functional_lookup_is_spared():
    weight = build().weight
    weight.data[3] = 1.0
    F.embedding_bag(torch.tensor([[3, 4]]), weight, padding_idx=3).sum().backward()
    (optimizer := pmt.optim.SGD([weight], 0.1)).step()
    assert pmt.evict(weight, optimizer, keep=0) == 1
    assert weight[3].eq(1).all()


@pytest.mark.parametrize("limit", LIMITS, ids=str)
@pytest.mark.parametrize("in_optimizer", [True, False])
def test_a_frozen_table_is_left_alone(lazy, limit, in_optimizer):
    rows = torch.randn(9, 4)
    model = nn.ModuleList([pmt.Embedding.from_pretrained(rows, storage=lazy), build(lazy)])
    optimizer = pmt.optim.Adagrad((model if in_optimizer else model[1]).parameters(), 0.1)
    learn(model[1], optimizer, [1], [2], [3])
    assert pmt.evict(model, optimizer, **limit) == 1
    assert_same(model[0].weight, rows)


def test_rows_loaded_without_their_optimizer_are_new(lazy, tmp_path):
    old, model = build(), build(lazy)
    learn(old, pmt.optim.SGD(old.parameters(), 0.1), [1, 2, 3])
    pmt.save(tmp_path / "saved", old)
    pmt.load(tmp_path / "saved", model)
    learn(model, optimizer := pmt.optim.SGD(model.parameters(), 0.1), [3])
    assert pmt.evict(model, optimizer, idle=1000) == 0
    assert pmt.evict(model, optimizer, idle=1) == 2


@pytest.mark.parametrize("resumes", [False, True])
def test_a_row_is_as_old_as_its_first_write_or_its_last_update(lazy, resumes, tmp_path):
    model = build(lazy)
    optimizer = pmt.optim.SGD(model.parameters(), 0.1)
    learn(model, optimizer, [1], [9], [9])
    if resumes:
        optimizer.load_state_dict(pickled(optimizer.state_dict()))
    model.weight.data[[1, 2]] = 1.0
    for path, base in ("base", None), ("delta", tmp_path / "base"):
        if resumes:
            pmt.save(tmp_path / path, model, optimizer, base=base)
            pmt.load(tmp_path / path, model, optimizer)
        learn(model, optimizer, [9])
    assert pmt.evict(model, optimizer, idle=3) == 1 and held(model) == [2, 9]
    assert pmt.evict(model, optimizer, idle=2) == 1 and held(model) == [9]


def test_keep_bounds_the_counters_while_no_row_is_removed(lazy):
    model, frequent = build(lazy), torch.arange(5)
    optimizer = pmt.optim.SGD(model.parameters(), 0.1, admit_after=2)
    for rare in torch.arange(100, 700).view(-1, 30):
        learn(model, optimizer, torch.cat([frequent, rare]))
        assert pmt.evict(model, optimizer, keep=10) == 0
    counters = optimizer.state[model.weight]["waiting"]
    assert pmt.held_ids(counters).tolist() == [*range(640, 650), *range(670, 700)]


def test_max_norm_with_admission_is_refused_before_the_step(lazy):
    model = pmt.Embedding(2**40, 3, max_norm=1, storage=lazy)
    optimizer = pmt.optim.SGD(model.parameters(), 0.1, admit_after=3)
    (before := model(torch.tensor([5]))).sum().backward()
    with pytest.raises(pmt.Error, match="admit_after and max_norm"):
        optimizer.step()
    assert_same(model.weight[5], before[0])
    model.max_norm = None
    learn(model, optimizer, [6])
    assert 6 not in held(model)


def test_max_norm_writes_only_the_rows_that_it_shrinks(lazy):
    model = pmt.Embedding(2**40, 3, max_norm=1.5, storage=lazy).eval()
    ids = torch.arange(20)
    too_long = ids[model.weight[ids].norm(dim=1) > 1.5]
    model(ids)
    assert 0 < len(too_long) < 20 and held(model) == too_long.tolist()
    found = pmt.topk(model.weight, torch.ones(1, 3), len(too_long)).ids
    assert sorted(found[0].tolist()) == too_long.tolist()


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("kind", [pmt.optim.Adagrad, torch.optim.Adagrad])
def test_a_table_that_is_initialised_again_holds_no_old_row(lazy, kind, tmp_path):
    models = model, _ = twins(nn.Embedding(20, 4, sparse=True), lazy)
    optimizers = kind(model.parameters(), 0.1), torch.optim.Adagrad(models[1].parameters(), 0.1)
    for each, optimizer in zip(models, optimizers, strict=True):
        learn(each, optimizer, [7], [7])
        nn.init.constant_(each.weight, 0.5)
    pmt.save(tmp_path / "saved", model, optimizers[0])
    pmt.load(tmp_path / "saved", model, optimizers[0])
    assert held(model) == []
    for ids, rows in ([8], [8]), ([7], [7, 8]):  # as in torch, the optimizer remembers row 7
        for each, optimizer in zip(models, optimizers, strict=True):
            learn(each, optimizer, ids)
        assert held(model) == rows
        assert_same(model.weight, models[1].weight)


def test_torchs_adam_moves_the_rows_that_it_remembers_after_a_reset(lazy):
    models = twins(nn.Embedding(100, 4), lazy)
    for model in models:
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        learn(model, optimizer, range(60), range(60))
        nn.init.constant_(model.weight, 0.5)
        learn(model, optimizer, [70], [71])
    assert_same(*(model.weight for model in models))


def test_a_row_that_is_written_after_a_reset_is_new(lazy):
    model = build(lazy)
    learn(model, optimizer := pmt.optim.SGD(model.parameters(), 0.1), [1], *[[2]] * 5)
    model.reset_parameters()
    model.weight.data[1] = 7.0
    assert pmt.evict(model, optimizer, idle=3) == 0


def test_ages_do_not_outlast_a_time_as_a_dense_table():
    model = build(rows=9)
    learn(model, optimizer := pmt.optim.SGD(model.parameters(), 0.1), [1])
    learn(pmt.manage(model, pmt.Host()), optimizer, *[[1]] * 5)
    assert pmt.evict(pmt.manage(model, pmt.Host(lazy=True)), optimizer, idle=3) == 0


def test_keep_bounds_the_state_that_has_outlasted_its_rows(lazy):
    model = build(lazy)
    learn(model, optimizer := pmt.optim.Adagrad(model.parameters(), 0.1), range(50))
    model.reset_parameters()
    learn(model, optimizer, [1])
    assert pmt.evict(model, optimizer, keep=5) == 0
    assert rows_held(optimizer.state[model.weight]["sum"]) == 1


def test_a_copy_of_a_weight_and_a_weight_that_is_tied_to_it_know_its_padding_row():
    source, tied = pmt.Embedding(2**40, 4, padding_idx=0, storage=pmt.Host(lazy=True)), build()
    tied.weight.data = source.weight.data
    for weight in nn.Parameter(source.weight.detach().clone()), tied.weight:
        pmt.evict(weight, pmt.optim.SGD([weight], 0.1), keep=0)
        assert not weight[0].any()


def test_writing_to_the_state_gives_the_table_no_row(lazy):
    model = build(lazy)
    learn(model, optimizer := pmt.optim.Adagrad(model.parameters(), 0.1), [1])
    optimizer.state[model.weight]["sum"][2] = 9.0
    learn(model, optimizer, [3])
    assert held(model) == [1, 3] and optimizer.state[model.weight]["sum"][2].eq(9).all()


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_ids_are_evicted_from_an_optimizer_that_has_only_been_loaded():
    old, model = build(), build()
    learn(old, first := torch.optim.Adagrad(old.parameters(), 0.1), [1, 2])
    optimizer = torch.optim.Adagrad(model.parameters(), 0.1)
    optimizer.load_state_dict(pickled(first.state_dict()))
    pmt.evict(model, ids=[2])
    assert rows_held(optimizer.state[model.weight]["sum"]) == 1


def test_an_admitted_id_loses_its_counter_beside_another_optimizers_ages():
    table = pmt.Embedding(100, 2, storage=pmt.Host(lazy=True))
    first, second = (pmt.optim.SGD(table.parameters(), 0.1, admit_after=n) for n in (1, 2))
    for optimizer, id in (first, 1), (second, 7), (second, 7):
        optimizer.zero_grad()
        table(torch.tensor([id])).sum().backward()
        optimizer.step()
    assert pmt.held_ids(table.weight).tolist() == [1, 7]
    assert pmt.stats(second)["0.waiting"][0].rows == 0
