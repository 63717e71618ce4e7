"""Admission and eviction, beyond what the lifecycle's state machine covers."""

import copy
import io

import pytest
import torch
from torch import nn

import pmt
from pmt.store.local import reference
from pmt.tensor import table_of
from tests.ray_fixtures import in_process

OPTIMIZERS = [pmt.optim.SGD, pmt.optim.Adagrad, pmt.optim.RowWiseAdagrad, pmt.optim.LazyAdam]


class Reference(pmt.Host):
    def backend(self, format):
        return reference


def build(storage=None, rows=2**40, dim=4):
    torch.manual_seed(0)
    return pmt.Embedding(rows, dim, sparse=True, storage=storage or pmt.Host(lazy=True))


def learn(model, optimizer, *batches):
    for ids in batches:
        optimizer.zero_grad()
        model(torch.as_tensor(ids)).sin().sum().backward()
        optimizer.step()


def held(model):
    return table_of(model.weight).written().tolist()


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_row_is_first_updated_in_its_kth_step(optimizer):
    model, twin = build(), build()
    learn(model, optimizer(model.parameters(), 0.1, admit_after=3), [1, 1, 1, 2], [2], [2, 1], [2])
    learn(twin, optimizer(twin.parameters(), 0.1), [9], [9], [2], [2])
    assert held(model) == [2]
    assert torch.equal(model.weight[:3], twin.weight[:3])


@pytest.mark.parametrize("storage", [Reference(lazy=True), in_process(3, pmt.Host(lazy=True))])
def test_large_batches_on_several_threads_admit_the_same_ids_everywhere(storage):
    batches, found = torch.randint(60_000, (8, 20_000)) * 2**20, []
    for model in build(), build(storage):
        optimizer = pmt.optim.Adagrad(model.parameters(), 0.1, eps=0.1, admit_after=3)
        learn(model, optimizer, *batches[:5])
        pmt.evict(model, optimizer, keep=5000)
        learn(model, optimizer, *batches[5:])
        state, ids = optimizer.state[model.weight], batches.flatten()
        found.append([torch.tensor(held(model)), model(ids), state["waiting"][ids]])
    assert 5000 < len(found[0][0]) < 30_000
    torch.testing.assert_close(*found)


def test_freed_slots_are_used_again_and_a_counter_is_small():
    model = build(dim=64)
    optimizer, sizes = pmt.optim.SGD(model.parameters(), 0.1, admit_after=2), []
    for ids in torch.arange(60_000).view(6, -1):
        learn(model, optimizer, ids, ids)
        assert pmt.evict(model, optimizer, keep=10_000) == (10_000 if sizes else 0)
        sizes.append(table_of(model.weight).column.memory.size())
    assert sizes[-1] == sizes[1]
    learn(model, optimizer, *torch.arange(10**6, 10**6 + 100_000).view(100, -1))
    [counters] = pmt.stats(optimizer.state[model.weight]["waiting"])
    assert counters.rows == 100_000 and counters.bytes <= 48 * counters.rows


@pytest.mark.parametrize("names_optimizer", [True, False])
@pytest.mark.parametrize(
    "make",
    [
        lambda p: torch.optim.SGD(p, 0.1, momentum=0.9),
        lambda p: torch.optim.Adagrad(p, 0.1, initial_accumulator_value=0.5),
    ],
)
@pytest.mark.parametrize("shards", [0, 2])
def test_an_id_evicted_under_a_builtin_optimizer_starts_afresh(shards, make, names_optimizer):
    models = [build(in_process(shards, pmt.Host(lazy=True)) if shards else None) for _ in range(2)]
    optimizers = [make(model.parameters()) for model in models]
    learn(models[0], optimizers[0], [1, 2], [1, 2])
    learn(models[1], optimizers[1], [1], [1])
    assert pmt.evict(models[0], optimizers[0] if names_optimizer else None, ids=[2, 2, 3]) == 1
    for model, optimizer in zip(models, optimizers, strict=True):
        learn(model, optimizer, [1], [2])
    torch.testing.assert_close(*(model.weight[:4].full_tensor() for model in models))


def test_between_backward_and_step_the_gradient_goes_to_the_fresh_row():
    model = build()
    optimizer, initial = pmt.optim.SGD(model.parameters(), 1.0), model.weight[1].detach().clone()
    learn(model, optimizer, [1])
    optimizer.zero_grad()
    model(torch.tensor([1])).sum().backward()
    assert pmt.evict(model, optimizer, keep=0) == 1
    optimizer.step()
    torch.testing.assert_close(model.weight[1].full_tensor(), initial - 1)


def pickled(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_state_dict_carries_counters_and_last_steps(duplicate):
    model, resumed = build(), build()
    optimizer = pmt.optim.SGD(model.parameters(), 0.1, admit_after=2)
    learn(model, optimizer, [1, 2, 3], [1], [2])
    resumed.load_state_dict(model.state_dict())
    other = pmt.optim.SGD(resumed.parameters(), 0.1)
    other.load_state_dict(duplicate(optimizer.state_dict()))
    learn(resumed, other, [3, 4])
    assert pmt.evict(resumed, other, idle=2) == 1
    assert held(resumed) == [2, 3]


def test_a_module_stands_for_its_lazy_tables_and_a_bad_id_changes_none():
    model = nn.ModuleList([build(), build(pmt.Host(), 5), build(rows=100), nn.Linear(2, 2)])
    for table in model[0], model[2]:
        table.weight.data[7] = 1.0
    with pytest.raises(IndexError, match="id 200 is out of range"):
        pmt.evict(model, ids=[7, 200])
    assert pmt.evict(model, ids=[]) == 0
    assert pmt.evict(model, ids=torch.tensor([[7]], dtype=torch.int32)) == 2


def test_what_cannot_be_done_is_refused():
    lazy, dense = build(), build(pmt.Host(), 5)
    builtin = torch.optim.SGD(lazy.parameters(), 0.1)
    for error, reason, call in [
        (pmt.Error, "is dense", lambda: pmt.evict(dense.weight, ids=[1])),
        (pmt.Error, "no lazy table", lambda: pmt.evict(dense, ids=[1])),
        (pmt.Error, "a view", lambda: pmt.evict(lazy.weight[:5], ids=[1])),
        (pmt.Error, "pmt.optim optimizer", lambda: pmt.evict(lazy, idle=1)),
        (pmt.Error, "pmt.optim optimizer", lambda: pmt.evict(lazy, builtin, keep=1)),
        (pmt.Error, "int32 or int64", lambda: pmt.evict(lazy, ids=[1.5])),
        (TypeError, "ids=, idle= or keep=", lambda: pmt.evict(lazy)),
        (ValueError, "0 or more", lambda: pmt.evict(lazy, keep=-1)),
        (ValueError, "admit_after", lambda: pmt.optim.SGD([lazy.weight], 1, admit_after=0)),
        (ValueError, "admit_after", lambda: pmt.optim.SGD([{"params": [], "admit_after": 1.5}], 1)),
    ]:
        with pytest.raises(error, match=reason):
            call()
    with pytest.raises(pmt.Error, match="admit_after concerns lazy tables"):
        learn(dense, pmt.optim.SGD(dense.parameters(), 0.1, admit_after=2), [1])
