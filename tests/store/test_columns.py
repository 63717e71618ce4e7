"""A lazy weight and its optimizer state share one index, whose slots can be freed and reused."""

import random
import threading

import pytest
import torch

import pmt
from pmt.store.locks import locked
from pmt.tensor import table_of
from tests.helpers import assert_same, dense, twins


def trained(storage, ids=(3, 7, 11), kind=pmt.optim.LazyAdam):
    table = pmt.Embedding(50, 4, storage=storage)
    optimizer = kind(table.parameters(), lr=0.1)
    step(table, optimizer, ids)
    return table, optimizer


def step(table, optimizer, ids):
    optimizer.zero_grad()
    table(torch.tensor(ids)).square().sum().backward()
    optimizer.step()


def indexes(table, optimizer):
    state = optimizer.state[table.weight]
    return {table_of(t).column.index for t in (table.weight, state["exp_avg"], state["exp_avg_sq"])}


def test_weight_and_state_have_one_index_also_after_a_load(tmp_path):
    saved, loaded = trained(pmt.Host(lazy=True)), trained(pmt.Host(lazy=True), [1])
    pmt.save(tmp_path, *saved)
    pmt.load(tmp_path, *loaded)
    assert len(indexes(*saved)) == len(indexes(*loaded)) == 1


@pytest.mark.parametrize("on_disk", [False, True])
def test_freed_slots_are_reused_and_forget_their_rows(tmp_path, on_disk):
    storage = pmt.Disk(tmp_path, lazy=True) if on_disk else pmt.Host(lazy=True)
    table = pmt.Embedding(2**40, 4, storage=storage)
    optimizer, rng = pmt.optim.Adagrad(table.parameters(), lr=1), random.Random(0)
    ids = torch.randint(2**40, (300,))
    initial, index = table(ids).detach(), table_of(table.weight).column.index
    weights, sums = initial.clone(), torch.zeros(300, 4)
    for _ in range(60):
        used, freed = (rng.sample(range(300), count) for count in (40, 150))
        optimizer.zero_grad()
        table(ids[used]).sum().backward()
        optimizer.step()
        sums[used] += 1
        weights[used] -= sums[used].rsqrt()
        index.remove(ids[freed])
        weights[freed], sums[freed] = initial[freed], 0
        assert_same(table(ids), weights)
        assert_same(optimizer.state[table.weight]["sum"][ids], sums)
        assert index.ids().tolist() == sorted(ids[sums[:, 0] > 0].tolist())
    assert index.capacity < 300


CHANGES = {
    "the weight is reset": lambda w, state: w.data.fill_(0.5),
    "the state is reset": lambda w, state: state["exp_avg"].zero_(),
    "the state starts above zero": lambda w, state: state["exp_avg_sq"].fill_(0.3),
    "the state is shifted": lambda w, state: state["exp_avg_sq"].add_(0.3),
    "a row of the state is set": lambda w, state: state["exp_avg"][20].fill_(1),
    "a row of the weight is set": lambda w, state: w.data[20].fill_(1),
    "the state is a gradient": lambda w, state: state.update(exp_avg=w.grad.clone().to_dense()),
    "the state is plain": lambda w, state: state.update(exp_avg=torch.ones(50, 4)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_columns_change_independently(storage, change):
    managed, plain = twins(torch.nn.Embedding(50, 4, sparse=True), storage)
    results = []
    for table, kind in ((managed, pmt.optim.LazyAdam), (plain, torch.optim.SparseAdam)):
        optimizer = kind(table.parameters(), lr=0.1)
        step(table, optimizer, [3, 7])
        CHANGES[change](table.weight, state := optimizer.state[table.weight])
        step(table, optimizer, [7, 20, 30])
        results.append([dense(t) for t in (table.weight, state["exp_avg"], state["exp_avg_sq"])])
    assert_same(*results)


def test_a_copy_of_the_gradient_can_be_state(storage):
    table, optimizer = trained(storage)
    state, gradient = optimizer.state[table.weight], dense(table.weight.grad.clone())
    state["exp_avg"] = table.weight.grad.clone()
    optimizer.step()
    assert_same(state["exp_avg"], gradient)  # the mean of a gradient and itself


def test_two_optimizers_may_keep_state_for_one_lazy_table():
    results = []
    for lazy in (False, True):
        torch.manual_seed(0)
        table, first = trained(pmt.Host(lazy))
        second = pmt.optim.Adagrad(table.parameters(), lr=0.1)
        for number, optimizer in enumerate([second, first, second, first]):
            step(table, optimizer, [7, 20 + number])
            second.state[table.weight]["sum"].add_(0.5)
        results.append(dense(table.weight))
    assert torch.equal(*results)


def test_threads_wait_only_for_the_tables_that_they_use():
    storage = pmt.Host(lazy=True)
    (table, optimizer), (other, _) = trained(storage), trained(storage)
    threads = [threading.Thread(target=each, args=[torch.tensor(3)]) for each in (table, other)]

    def meanwhile():
        for thread, patience in zip(threads, (0.2, 60), strict=True):
            thread.start()
            thread.join(patience)
        return [thread.is_alive() for thread in threads]

    assert locked([table_of(optimizer.state[table.weight]["exp_avg"])], meanwhile) == [True, False]
    threads[0].join()
