"""A full disk or exhausted memory changes nothing, or leaves a refusal."""

import contextlib
import os
import resource
import sys

import pytest
import torch
from torch import nn

import pmt
from pmt.tensor import table_of
from tests.helpers import dense, run_python
from tests.ray_fixtures import in_process

FEW, MANY = torch.arange(5), torch.arange(100_000)


@contextlib.contextmanager
def full_disk(largest_file=2**20):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def two_tables(first, second):
    tables = {"first": pmt.Embedding(10, 16, storage=first), "layer": nn.Linear(16, 1)}
    return pmt.manage(nn.ModuleDict(tables | {"second": pmt.Embedding(2**40, 16, storage=second)}))


def backward(model, ids):
    model.zero_grad()
    (model["layer"](model["first"](FEW)).sum() + model["second"](ids).sum()).backward()


def state_of(model, optimizer):
    found = [(p, optimizer.state.get(p, {})) for p in model.parameters()]
    return [
        (p[:5].tolist(), {k: v if k == "step" else v[:5].tolist() for k, v in own.items()})
        for p, own in found
    ]


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("layout", ["two groups", "two storages", "shards"])
def test_a_full_disk_stops_a_step_before_anything_changes(tmp_path, layout, trained):
    disk = pmt.Disk(tmp_path, lazy=True, cache=1 << 16)
    second = in_process(2, disk) if layout == "shards" else disk
    model = two_tables(disk if layout == "two groups" else pmt.Host(), second)
    table_of(model["second"].weight).rename("second")
    groups = [{"params": m.parameters(), "lr": 0.1 * (n + 1)} for n, m in enumerate(model.values())]
    optimizer = pmt.optim.Adagrad(groups, lr=0.1)
    if trained:
        backward(model, FEW)
        optimizer.step()
    model["second"].weight.data[MANY[:500] + 2**30] = 1.0  # which the step has to evict
    before = state_of(model, optimizer)
    with full_disk(1):
        backward(model, MANY)  # in which shards try to reserve the room
        with pytest.raises(pmt.Error, match=r"table 'second'.*: no space"):
            optimizer.step()
    assert state_of(model, optimizer) == before
    optimizer.step()
    assert all(now != then for now, then in zip(state_of(model, optimizer), before, strict=True))


@pytest.mark.parametrize("shards", [0, 2])
def test_a_full_disk_in_a_load_leaves_a_refusal_until_the_next(tmp_path, shards):
    saved = two_tables(None, pmt.Host(lazy=True))
    saved["second"].weight.data[MANY] = 1.0
    pmt.save(tmp_path / "run", saved)
    disk = pmt.Disk(tmp_path / "rows", lazy=True, cache=1 << 16)
    model = two_tables(None, in_process(shards, disk) if shards else disk)
    with full_disk(), pytest.raises(pmt.Error, match="no space"):
        pmt.load(tmp_path / "run", model)
    for name in ("first", "second"):
        with pytest.raises(pmt.Error, match=r"pmt\.load was stopped halfway .*no space"):
            model[name](FEW)
    pmt.load(tmp_path / "run", model)
    assert model["second"](MANY).eq(1).all()


def test_a_full_disk_in_an_export_is_an_error_and_not_an_abort(tmp_path):
    model = nn.Sequential(pmt.EmbeddingBag(10, 1000), nn.Linear(1000, 1000))
    with full_disk(), pytest.raises(pmt.CheckpointError, match="cannot export"):
        pmt.export(model, (torch.ones(2, 3, dtype=torch.long),), tmp_path / "export")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("read_first", [False, True])
@pytest.mark.parametrize("on_disk", [False, True])
def test_reserved_capacity_follows_the_distinct_ids(tmp_path, on_disk, read_first):
    storage = pmt.Disk(tmp_path, lazy=True, cache=1 << 20) if on_disk else pmt.Host(lazy=True)
    bag = pmt.EmbeddingBag(2**40, 64, mode="sum", storage=storage)
    before = bag(torch.tensor([[7]]))
    bag(torch.full((4000, 100), 7)).sum().backward()
    if read_first:
        assert bag.weight.grad.max() == 400_000
        assert table_of(bag.weight.grad).column.index.capacity < 100
    with full_disk(2**14):
        pmt.optim.Adagrad(bag.parameters(), lr=1).step()
    assert table_of(bag.weight).column.index.capacity < 100
    torch.testing.assert_close(bag(torch.tensor([[7]])), before - 1)


@pytest.mark.skipif(sys.platform != "linux", reason="looks into /proc")
def test_exhausted_memory_loses_no_gradient_and_names_the_table():
    printed = run_python("""
        import resource, torch, pmt
        model = pmt.EmbeddingBagCollection({"user": (2**40, 256)}, storage=pmt.Host(lazy=True))
        (w,), optimizer = model.parameters(), pmt.optim.SGD(model.parameters(), lr=1)
        for count in (10_000, 250_000):  # the first round compiles, and starts the threads
            optimizer.step()
            optimizer.zero_grad()
            model(torch.arange(count), torch.tensor([0, count])).sum().backward()
            if count == 10_000:
                w.grad.norm()
        before, limits = w[:3].tolist(), resource.getrlimit(resource.RLIMIT_AS)
        size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + 2**26, limits[1]))
        for use in (w.grad.norm, optimizer.step):
            try:
                use()
            except pmt.Error as error:
                print(error)
        resource.setrlimit(resource.RLIMIT_AS, limits)
        assert w[:3].tolist() == before and w.grad.norm() == 8000
    """)
    assert printed.count("table 'user' cannot grow to") == 2


def test_a_lazy_table_stops_at_a_containers_limit(monkeypatch):
    monkeypatch.setattr("pmt.store.host.memory_limits", lambda: [(1 << 30, 20 << 20)])
    w = pmt.table(2**40, 64, storage=pmt.Host(lazy=True))
    w[FEW] = 1.0
    with pytest.raises(pmt.Error, match=r"cannot grow to 100,000 rows: .* are free; .*pmt\.Disk"):
        w[MANY] = 2.0
    assert dense(w[:6])[:, 0].tolist() == [1] * 5 + [0]


@pytest.mark.slow
def test_a_thousand_disk_tables_keep_no_files_open(tmp_path):
    run_python(f"""
        import resource, torch, pmt
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        caches = [9000 if n % 50 < 2 else None for n in range(1000)]
        stores = [pmt.Disk({str(tmp_path)!r}, n % 2, cache) for n, cache in enumerate(caches)]
        tables = torch.nn.ModuleList(pmt.Embedding(500, 4, storage=store) for store in stores)
        optimizer = pmt.optim.Adagrad(tables.parameters(), lr=1)
        for ids in (torch.arange(2), torch.arange(2, 500)):
            optimizer.zero_grad()
            before = torch.stack([table(ids) for table in tables])
            before.sum().backward()
            optimizer.step()
            torch.testing.assert_close(torch.stack([table(ids) for table in tables]), before - 1)
    """)
