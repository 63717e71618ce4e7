"""A `Disk` with a cache gives the bits of `Host`, in the memory and disk space that it states."""

import gc
import os
import random
import threading

import numpy as np
import pytest
import torch
from torch import nn

import pmt
from pmt.store.log import directory, file, log
from pmt.tensor import table_of
from tests.atomic.test_out_of_memory import full_disk
from tests.helpers import TINY_CACHE, dense
from tests.ray_fixtures import in_process

ROWS, DIM = 3000, 6
SMALL = 40_000  # bytes, for about a tenth of the rows


@pytest.fixture(autouse=True)
def small_segments(monkeypatch):
    """So that little data fills many segments, and the cleaner has to run."""
    monkeypatch.setattr(file, "SEGMENT", 16 << 10)


def index_of(module):
    return table_of(module.weight).column.index


def train(module, optimizer, ids, clip=False):
    optimizer.zero_grad()
    module(ids).float().square().sum().backward()
    if clip:
        nn.utils.clip_grad_norm_(module.parameters(), 1.0)
    optimizer.step()


def skewed(*shape, rows=ROWS):
    return (torch.rand(shape) ** 3 * rows).long() * 7919 % rows


def everything(module, optimizer):
    values = [each for own in optimizer.state.values() for each in own.values()]
    tables = [*module.parameters(), *(each for each in values if getattr(each, "ndim", 0) == 2)]
    return [pmt.held_ids(each) for each in module.parameters()] + [dense(t) for t in tables]


def assert_same_bits(ours, theirs):
    assert len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))


def written(storage, rows=ROWS, dim=DIM):
    module = pmt.Embedding.from_pretrained(torch.randn(rows, dim), freeze=False, storage=storage)
    return module, dense(module.weight)


OPTIMIZERS = {
    "row-wise": lambda p: pmt.optim.RowWiseAdagrad(p, lr=0.1),
    "lazy adam": lambda p: pmt.optim.LazyAdam(p, lr=0.01),
    "torch's adagrad": lambda p: torch.optim.Adagrad(p, lr=0.1, initial_accumulator_value=0.5),
    "torch's sgd": lambda p: torch.optim.SGD(p, lr=0.01),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("lazy", [False, True])
def test_training_gives_the_bits_of_host(tmp_path, lazy, kind, dtype):
    results = []
    for storage in pmt.Host(lazy), pmt.Disk(tmp_path, lazy, cache=SMALL):
        torch.manual_seed(0)
        bag = pmt.EmbeddingBag(ROWS, DIM, padding_idx=0, dtype=dtype, storage=storage)
        optimizer, batches = OPTIMIZERS[kind](bag.parameters()), skewed(26, 30, 4)
        for step in range(25):
            pmt.prefetch(bag, batches[step + 1])
            train(bag, optimizer, batches[step], clip=step % 3 == 0)
        results.append(everything(bag, optimizer))
    assert pmt.stats(bag.weight)[0].misses > 0
    if dtype == torch.bfloat16 and kind.startswith("torch") and not lazy:  # Host runs torch's ops
        torch.testing.assert_close(*results, atol=0.05, rtol=0.05)
    else:
        assert_same_bits(*results)


@pytest.mark.parametrize("shards", [0, 2])
@pytest.mark.parametrize("cache", [TINY_CACHE, SMALL])
def test_a_lazy_tables_whole_life_is_as_on_host(tmp_path, cache, shards):
    results = []
    for local in pmt.Host(lazy=True), pmt.Disk(tmp_path, lazy=True, cache=cache):
        torch.manual_seed(0)
        folder, seen = tmp_path / type(local).__name__, []
        table = pmt.Embedding(ROWS, DIM, storage=in_process(shards, local) if shards else local)
        optimizer = pmt.optim.Adagrad(table.parameters(), lr=0.1, admit_after=2)
        for step in range(24):
            train(table, optimizer, skewed(200))
            if step % 6 == 2:
                base = folder / str(step - 6) if step > 6 else None
                saving = pmt.save(folder / str(step), table, optimizer, base=base, wait=False)
            if step % 6 == 4:
                seen.append(torch.tensor(pmt.evict(table, optimizer, keep=500)))
                seen += pmt.topk(table.weight, torch.randn(3, DIM), 5)
        seen += everything(table, optimizer)
        saving.result()
        pmt.load(folder / "20", table, optimizer)
        train(table, optimizer, skewed(200))
        results.append(seen + everything(table, optimizer))
    assert_same_bits(*results)


def test_a_dense_table_saves_deltas_and_loads_its_state_into_the_same_records(tmp_path):
    table, _ = written(pmt.Disk(tmp_path, cache=SMALL))
    optimizer = pmt.optim.Adagrad(table.parameters(), lr=0.1)
    train(table, optimizer, skewed(500))
    pmt.save(tmp_path / "full", table, optimizer)
    train(table, optimizer, torch.arange(10))
    expected = everything(table, optimizer)
    saving = pmt.save(tmp_path / "delta", table, optimizer, base=tmp_path / "full", wait=False)
    train(table, optimizer, torch.arange(ROWS))
    saving.result()
    assert {each.stored_rows for each in pmt.checkpoint.describe(tmp_path / "delta").tables} == {10}
    other = pmt.Embedding(ROWS, DIM, storage=pmt.Disk(tmp_path, cache=SMALL))
    its = pmt.optim.Adagrad(other.parameters(), lr=0.1)
    pmt.load(tmp_path / "delta", other, its)
    assert_same_bits(everything(other, its), expected)
    assert table_of(its.state[other.weight]["sum"]).column.index is index_of(other)


@pytest.mark.parametrize("lazy", [False, True])
def test_a_save_keeps_a_weight_that_is_reset_while_its_state_trains_on(tmp_path, lazy):
    table, _ = written(pmt.Disk(tmp_path, lazy, cache=SMALL))
    optimizer = pmt.optim.Adagrad(table.parameters(), lr=0.1)
    train(table, optimizer, skewed(500))
    own, expected = table_of(table.weight), dense(table.weight)
    [[snapshot]] = own.store.snapshot([own], [pmt.store.base.Marks("now")])
    nn.init.normal_(table.weight)
    for _ in range(5):
        train(table, optimizer, torch.randint(ROWS, (400,)))
    assert torch.equal(snapshot.read(snapshot.written()), expected)
    snapshot.close()


def test_a_new_optimizer_writes_no_row(tmp_path):
    table, _ = written(pmt.Disk(tmp_path, lazy=True, cache=SMALL))
    far = np.arange(ROWS // 2, ROWS)
    before = index_of(table).log.directory.find(far)
    train(table, pmt.optim.LazyAdam(table.parameters(), lr=0.1), torch.arange(3))
    assert before.all() and np.array_equal(index_of(table).log.directory.find(far), before)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("kind", ["lookups", "norm", "in place", "save", "topk"])
def test_a_pass_over_the_table_leaves_the_hot_rows_cached(tmp_path, lazy, kind):
    table, _ = written(pmt.Disk(tmp_path, lazy, cache=SMALL))
    hot = torch.randperm(ROWS)[:150]
    for _ in range(3):
        table(hot)
    passes = {
        "lookups": lambda: [table(ids) for ids in torch.arange(ROWS).split(50)],
        "norm": lambda: table.weight.detach().norm(),
        "in place": lambda: table.weight.data.mul_(2),
        "save": lambda: pmt.save(tmp_path / "saved", table),
        "topk": lambda: pmt.topk(table.weight, torch.ones(1, DIM), 3),
    }
    passes[kind]()
    before = pmt.stats(table.weight)[0]
    table(hot)
    after = pmt.stats(table.weight)[0]
    assert (after.hits - before.hits, after.misses - before.misses) == (150, 0)


def test_the_cache_follows_the_rows_that_become_hot(tmp_path):
    table, _ = written(pmt.Disk(tmp_path, cache=SMALL))
    for hot in torch.arange(280), torch.arange(1000, 1280):
        for _ in range(150):
            before = pmt.stats(table.weight)[0].misses
            table(hot[torch.randint(280, (40,))])
        assert pmt.stats(table.weight)[0].misses - before <= 4


def test_tables_share_one_budget_by_their_use(tmp_path):
    storage = pmt.Disk(tmp_path, cache=4 * SMALL)
    (idle, _), (busy, rows), (small, _) = (written(storage, n) for n in (ROWS, ROWS, 50))
    optimizer = pmt.optim.LazyAdam([busy.weight, small.weight], lr=0.0)
    for _ in range(60):
        train(busy, optimizer, torch.randint(ROWS, (100,)))
        train(small, optimizer, torch.randint(50, (20,)))
    sizes = [index_of(each).size for each in (idle, busy, small)]
    assert sum(sizes) <= 4 * SMALL and sizes[1] > 3 * SMALL and index_of(small).used == 50
    assert torch.equal(dense(busy.weight), rows)


def test_a_batch_larger_than_the_cache_borrows_memory_and_gives_it_back(tmp_path):
    table, rows = written(pmt.Disk(tmp_path, cache=SMALL))
    train(table, pmt.optim.SGD(table.parameters(), lr=0.25), torch.arange(ROWS))
    assert index_of(table).size > 5 * SMALL
    assert torch.equal(table(torch.arange(9)), rows[:9] / 2)
    assert index_of(table).size <= SMALL and torch.equal(dense(table.weight), rows / 2)


def test_a_gradient_of_every_row_goes_through_in_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr("pmt.store.disk._MAX_PINNED", 0)
    monkeypatch.setattr("pmt.store.blocks.BLOCK_ELEMENTS", 600)
    table, rows = written(pmt.Disk(tmp_path, cache=SMALL))
    optimizer = pmt.optim.SGD(table.parameters(), lr=1)
    table.weight.grad = torch.ones_like(table.weight)
    optimizer.step()
    assert torch.equal(dense(table.weight), rows - 1) and index_of(table).size <= SMALL


def test_steps_over_many_whole_tables_share_one_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("pmt.store.disk._MAX_PINNED", 0)
    monkeypatch.setattr("pmt.store.blocks.BLOCK_ELEMENTS", 60)
    storage = pmt.Disk(tmp_path, cache=SMALL)
    tables = nn.ModuleList(written(storage, 200)[0] for _ in range(10))
    for table in tables:
        table.weight.grad = torch.ones_like(table.weight)
    pmt.optim.SGD(tables.parameters(), lr=1).step()
    assert sum(index_of(table).size for table in tables) <= 2 * SMALL


def test_a_mapped_tables_lookup_leaves_the_caches_alone(tmp_path, monkeypatch):
    """It has not locked them."""
    monkeypatch.delattr("pmt.store.cache.budget.Budget.rebalance")
    table, rows = written(pmt.Disk(tmp_path))
    assert torch.equal(table(torch.arange(9)), rows[:9])


@pytest.mark.parametrize("lazy", [False, True])
def test_disk_use_is_bounded_and_ends_with_the_table(tmp_path, lazy):
    other = pmt.table(1, 1, storage=pmt.Disk(tmp_path, lazy=True))  # keeps the file open
    table, rows = written(pmt.Disk(tmp_path, lazy, cache=SMALL), 10_000, 16)
    optimizer, own = pmt.optim.SGD(table.parameters(), lr=0.25), index_of(table).log
    for _ in range(200):
        train(table, optimizer, ids := torch.randperm(10_000)[:150])
        rows[ids] /= 2
    assert torch.equal(dense(table.weight), rows)
    descriptor, records = own.file._descriptor, 10_000 * (64 + 8 + 8 * lazy)
    assert os.fstat(descriptor).st_size <= 1.55 * records + (log.SPARE_SEGMENTS + 3) * file.SEGMENT
    del table, optimizer, own
    gc.collect()
    assert os.fstat(descriptor).st_blocks * 512 <= 0.1 * records and other.shape == (1, 1)


@pytest.mark.parametrize("step", [1, 2**30, 2**20 + 1])
def test_the_directory_takes_at_most_16_bytes_for_a_row(step):
    own, ids = directory.Hashed(), np.arange(200_000) * step
    locations = np.random.default_rng(0).integers(1 << 24, size=len(ids)) << 16 | 1
    for start in range(0, len(ids), 5000):
        own.reserve(part := ids[start : start + 5000])
        assert not own.exchange(part, locations[start : start + 5000]).any()
        assert own.nbytes <= 16 * (start + 5000)
    assert np.array_equal(own.exchange(ids[::3].copy(), 0 * ids[::3]), locations[::3])
    locations[::3] = 0
    assert np.array_equal(own.find(ids), locations)
    own.list_into(listed := np.empty(np.count_nonzero(locations), np.int64))
    assert np.array_equal(np.sort(listed), ids[locations != 0])


@pytest.mark.parametrize("lacks", ["direct reads", "io_submit"])
def test_it_works_where_the_system_lacks(tmp_path, monkeypatch, lacks):
    if lacks == "io_submit":
        monkeypatch.setattr(file, "_idle", [])
        monkeypatch.setattr(file.reading, "IO_SETUP", -1)
    else:
        real = file.fcntl.fcntl

        def refuse(descriptor, command, flags=0):
            if flags & os.O_DIRECT:
                raise OSError(22, "Invalid argument")
            return real(descriptor, command, flags)

        monkeypatch.setattr(file.fcntl, "fcntl", refuse)
    table, rows = written(pmt.Disk(tmp_path, cache=SMALL))
    assert torch.equal(table(ids := torch.randperm(ROWS)), rows[ids])
    assert not index_of(table).log.file._direct


@pytest.mark.parametrize("fault", ["full", "unreadable"])
@pytest.mark.parametrize("lazy", [False, True])
def test_a_failing_disk_leaves_a_step_undone_until_it_recovers(tmp_path, lazy, fault):
    storage = pmt.Disk(tmp_path, lazy, cache=SMALL)
    model = nn.ModuleList([written(pmt.Host())[0], written(storage)[0]])
    table_of(model[1].weight).rename("items")
    optimizer, ids = pmt.optim.Adagrad(model.parameters(), lr=0.1), torch.arange(1000, 1200)
    sum(table(ids).sum() for table in model).backward()
    for others in (torch.arange(1500, 2000).split(50)) * 3:  # which push the gradient's rows out
        model[1].weight.data[others] = model[1](others).detach()
    before, own = [dense(table.weight) for table in model], index_of(model[1]).log.file
    good = os.dup(own._descriptor)
    with full_disk(1 if fault == "full" else 2**40), open(os.devnull, "rb") as unreadable:
        if fault == "unreadable":
            os.dup2(unreadable.fileno(), own._descriptor)
        cause = "no space" if fault == "full" else "cannot (read|write) rows"
        with pytest.raises(pmt.Error, match=f"table 'items'.*{cause} .*{tmp_path}"):
            optimizer.step()
    os.dup2(good, own._descriptor)
    os.close(good)
    assert_same_bits([dense(table.weight) for table in model], before)
    optimizer.step()
    assert not torch.equal(model[1](ids), before[1][ids])


def test_a_record_that_the_disk_has_lost_is_an_error(tmp_path):
    table, _ = written(pmt.Disk(tmp_path, cache=SMALL))
    os.ftruncate(index_of(table).log.file._descriptor, 0)
    pmt.prefetch(table, ids := torch.arange(ROWS - 9, ROWS))
    for read in (lambda: table(ids)), table.weight.sum:
        with pytest.raises(pmt.Error, match=r"cannot read rows in .* other bytes"):
            read()


def test_threads_train_their_tables_in_one_cache(tmp_path):
    storage = pmt.Disk(tmp_path, lazy=True, cache=SMALL)
    pairs = [written(storage) for _ in range(3)]

    def work(table, rows, seed):
        optimizer, rng = pmt.optim.SGD(table.parameters(), lr=0.25), random.Random(seed)
        for _ in range(25):
            pmt.prefetch(table, ids := torch.tensor(rng.sample(range(ROWS), 80)))
            train(table, optimizer, ids)
            rows[ids] /= 2

    threads = [threading.Thread(target=work, args=(*pair, n)) for n, pair in enumerate(pairs)]
    for action in threading.Thread.start, threading.Thread.join:
        for thread in threads:
            action(thread)
    assert all(torch.equal(dense(table.weight), rows) for table, rows in pairs)


@pytest.mark.parametrize("lazy", [False, True])
def test_a_step_on_shards_still_waits_once(tmp_path, lazy):
    storage = in_process(2, pmt.Disk(tmp_path, lazy, cache=SMALL))
    table, _ = written(storage)
    optimizer = pmt.optim.Adagrad(table.parameters(), lr=0.1)
    for _ in range(4):
        before = storage.traffic()
        pmt.prefetch(table, ids := torch.randint(ROWS, (300,)))
        train(table, optimizer, ids)
    assert (storage.traffic() - before).waits == 1
    assert all(shard.misses for shard in pmt.stats(table.weight))


@pytest.mark.parametrize("cache", [0, -1, "1GB", True, float("nan"), float("inf")])
def test_a_cache_is_a_positive_number_of_bytes(tmp_path, cache):
    with pytest.raises(ValueError, match="cache must be a positive number of bytes"):
        pmt.Disk(tmp_path, cache=cache)
