import shutil

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import pmt
from pmt.checkpoint import describe, transfer
from pmt.files import Directory
from pmt.store import blocks
from pmt.store.local import journal
from pmt.store.local.table import LazyTable
from pmt.tensor import table_of
from tests.checkpoint.models import STORAGES, Model, assert_same, snapshot, train, trained


def save_chain(folder, storage=None):
    """A base and three deltas, in folders 0 to 3."""
    model, optimizer = trained(storage, steps=0)
    for link in range(4):
        train(model, optimizer, [link])
        base = folder / str(link - 1) if link else None
        pmt.save(folder / str(link), model, optimizer, extra=link, base=base)
    return model, optimizer


@pytest.mark.parametrize("storage", STORAGES)
def test_resuming_from_a_moved_chain_equals_never_having_stopped(tmp_path, storage):
    saved, resumed = save_chain(tmp_path / "old", STORAGES[storage]()), trained(STORAGES[storage]())
    assert pmt.load((tmp_path / "old").rename(tmp_path / "new") / "3", *resumed) == 3
    train(*saved, range(4, 7))
    train(*resumed, range(4, 7))
    assert_same(snapshot(*resumed), snapshot(*saved))


@pytest.mark.parametrize("storage", ["host", "2 lazy by row"])
def test_one_percent_of_the_rows_make_a_delta_under_two_percent(tmp_path, storage):
    model = pmt.Embedding.from_pretrained(torch.randn(100_000, 16), storage=STORAGES[storage]())
    pmt.save(tmp_path / "base", model)
    model.weight[torch.randperm(100_000)[:1000]] = 0.5
    pmt.save(tmp_path / "delta", model, base=tmp_path / "base")
    base, delta = describe(tmp_path / "base"), describe(tmp_path / "delta")
    assert delta.tables[0].stored_rows == 1000
    assert delta.bytes < 0.02 * base.bytes


VALUES = st.sampled_from([0.0, -0.0, 1.0, 2.0, float("nan")])
WRITES = st.dictionaries(st.integers(0, 29), VALUES, max_size=12)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from(list(STORAGES)), st.booleans(), WRITES), max_size=4))
def test_a_chain_survives_any_writes_resets_and_changes_of_storage(tmp_path_factory, links):
    base = None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transfer, "CHUNK_ROWS", 5)
        patch.setattr(blocks, "BLOCK_ELEMENTS", 12)
        for storage, reset, writes in links:
            model = torch.nn.Module()
            model.register_buffer("rows", pmt.table(30, 4, storage=STORAGES[storage]()))
            if base and not reset:
                pmt.load(base, model)
            for row, value in writes.items():
                model.rows[row] = value
            expected = model.rows.full_tensor().view(torch.int32)
            pmt.save(folder := tmp_path_factory.mktemp("link"), model, base=base)
            model.rows.fill_(7)
            pmt.load(base := folder, model)
            assert_same(model.rows.full_tensor().view(torch.int32), expected)


def test_a_table_that_its_base_lacks_is_written_whole(tmp_path):
    saved, loaded = trained(), trained(steps=0)
    pmt.save(tmp_path / "base", Model(rows={"user": 7, "item": 31}))
    pmt.save(tmp_path / "delta", *saved, base=tmp_path / "base")
    pmt.load(tmp_path / "delta", *loaded)
    assert_same(snapshot(*loaded), snapshot(*saved))


@pytest.mark.parametrize("link", ["0", "1", "2"])
@pytest.mark.parametrize("fault", ["missing", "swapped", "damaged"])
def test_a_broken_chain_is_refused_naming_the_link(tmp_path, link, fault):
    save_chain(tmp_path / "run")
    victim = tmp_path / "run" / link
    if fault == "damaged":
        next(victim.glob("*/table0*")).write_bytes(b"")
    else:
        shutil.rmtree(victim)
    if fault == "swapped":
        save_chain(tmp_path / "other")
        (tmp_path / "other" / link).rename(victim)
    target = trained()
    before = snapshot(*target)
    with pytest.raises(pmt.CheckpointError, match=f"run/{link}"):
        pmt.load(tmp_path / "run" / "3", *target)
    with pytest.raises(pmt.CheckpointError, match=f"run/{link}"):
        pmt.save(tmp_path / "run" / "4", *target, base=tmp_path / "run" / "3")
    assert_same(snapshot(*target), before)


@pytest.mark.parametrize("link", ["0", "3"])
def test_a_delta_cannot_replace_its_own_base(tmp_path, link):
    model, _ = save_chain(tmp_path)
    with pytest.raises(pmt.CheckpointError, match="based on"):
        pmt.save(tmp_path / link, model, base=tmp_path / "3")
    assert pmt.load(tmp_path / "3", model) == 3


def accumulate(w):
    other = pmt.table(*w.shape, storage=table_of(w).store)
    other[3] = 1.0
    w.add_(other)


def step_of(optimizer, **options):
    def step(w):
        weight = torch.nn.Parameter(w)
        own = optimizer([weight], lr=0.5, **options)
        for ids in [1, 9], [4]:
            own.zero_grad()
            F.embedding(torch.tensor(ids), weight).sum().backward()
            own.step()

    return step


def reuse_a_slot(w):
    w[1] = 5.0
    pmt.evict(w, ids=[1, 2])
    w[20] = 6.0


CHANGES = {
    "a row": lambda w: w[1].fill_(3),
    "a column": lambda w: w[:, 0].add_(1),
    "every written row": lambda w: w.mul_(2),
    "index_add_": lambda w: w.index_add_(0, torch.tensor([2, 25]), torch.ones(2, 4)),
    "max_norm": lambda w: F.embedding(torch.tensor([2]), w, max_norm=0.1),
    "a reset": lambda w: w.zero_(),
    "a reset and a row": lambda w: w.zero_()[7].fill_(1),
    "a new initialiser": lambda w: w.normal_(),
    "another table": accumulate,
    "a step": step_of(pmt.optim.LazyAdam),
    "a step of torch's": step_of(torch.optim.SGD, momentum=0.9),
    "a slot that is used again": reuse_a_slot,
    "a new table": lambda w: setattr(w, "data", w * 3),
}


@pytest.mark.parametrize("storage", ["lazy", "2 lazy by row"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_delta_misses_no_kind_of_write(tmp_path, storage, change):
    saved, loaded = holder(storage), holder(storage)
    saved.rows[:4] = torch.randn(4, 4)
    pmt.save(tmp_path / "base", saved)
    CHANGES[change](saved.rows)
    pmt.save(tmp_path / "delta", saved, base=tmp_path / "base")
    pmt.load(tmp_path / "delta", loaded)
    assert_same(snapshot(loaded), snapshot(saved))
    assert_same(*(table_of(model.rows).written() for model in (loaded, saved)))


def holder(storage, rows=30):
    model = torch.nn.Module()
    model.register_buffer("rows", pmt.table(rows, 4, storage=STORAGES[storage]()))
    return model


@pytest.mark.parametrize("storage", ["lazy", "2 lazy by row"])
def test_a_row_may_come_and_go_many_times_in_one_chain(tmp_path, storage):
    saved, loaded = holder(storage), holder(storage)
    for link in range(6):
        saved.rows[7 + link % 2] = link + 1.0
        pmt.evict(saved.rows, ids=[8 - link % 2])
        pmt.save(tmp_path / str(link), saved, base=tmp_path / str(link - 1) if link else None)
        pmt.load(tmp_path / str(link), loaded)
        assert pmt.held_ids(loaded.rows).tolist() == [7 + link % 2]
        assert_same(snapshot(loaded), snapshot(saved))


def test_a_delta_misses_no_write_to_state_that_began_as_a_gradient(tmp_path):
    models = [pmt.Embedding(30, 4, storage=pmt.Host(lazy=True)) for _ in range(2)]
    saved, loaded = [(m, torch.optim.SGD(m.parameters(), 0.1, momentum=0.9)) for m in models]
    models[0](torch.tensor([1, 2])).sum().backward()
    saved[1].step()
    pmt.save(tmp_path / "base", *saved)
    saved[1].state[models[0].weight]["momentum_buffer"].mul_(0.5)
    pmt.save(tmp_path / "delta", *saved, base=tmp_path / "base")
    pmt.load(tmp_path / "delta", *loaded)
    assert_same(snapshot(*loaded), snapshot(*saved))


@pytest.mark.parametrize("storage", ["lazy", "2 lazy by row"])
@pytest.mark.parametrize("after", ["save", "load"])
def test_a_lazy_tables_delta_reads_only_what_changed(tmp_path, monkeypatch, storage, after):
    model = holder(storage, 2**40)
    model.rows[:1000] = 1.0
    pmt.save(tmp_path / "base", model)
    if after == "load":
        pmt.load(tmp_path / "base", model := holder(storage, 2**40))
    monkeypatch.delattr(LazyTable, "written")
    monkeypatch.delattr(Directory, "read_range")
    for link in range(3):  # each on the first, which is no longer the latest mark
        model.rows[link] = 2.0
        pmt.evict(model.rows, ids=[500 + link])
        pmt.save(tmp_path / str(link), model, base=tmp_path / "base")
    monkeypatch.undo()
    assert describe(tmp_path / "2").tables[0].stored_rows == 3
    pmt.load(tmp_path / "2", loaded := holder(storage, 2**40))
    assert_same(loaded.rows[:1000].full_tensor(), model.rows[:1000].full_tensor())
    assert len(table_of(loaded.rows).written()) == 997


@pytest.mark.slow
def test_after_more_changes_than_the_journal_holds_a_delta_compares(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "_MIN_CAPACITY", 0)
    saved, loaded = holder("lazy", 10_000), holder("lazy", 10_000)
    saved.rows[0] = 1.0
    pmt.save(tmp_path / "0", saved)
    for link in range(1, 12):
        for row in range(link * 100, link * 100 + link % 4 * 3):
            saved.rows[row] = 1.0
            pmt.evict(saved.rows, ids=[row - 1, 0])
        for base in {0, link - 1}:
            pmt.save(tmp_path / str(link), saved, base=tmp_path / str(base))
            pmt.load(tmp_path / str(link), loaded)
            assert_same(snapshot(loaded), snapshot(saved))
