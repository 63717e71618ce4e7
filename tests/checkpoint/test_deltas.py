import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pmt
from pmt.checkpoint import describe, transfer
from pmt.store import blocks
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
