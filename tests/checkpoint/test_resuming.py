import itertools
import json
import math

import pytest
import safetensors.torch
import torch
from torch import nn

import pmt
from pmt.checkpoint import describe, transfer
from pmt.store import blocks
from tests.checkpoint.models import (
    STORAGES,
    Model,
    assert_same,
    row_wise,
    snapshot,
    train,
    trained,
)
from tests.ray_fixtures import in_process


def tables_and_rest(model, for_tables):
    tables = [model.user.weight, model.item.weight]
    return [for_tables(tables, lr=0.1), torch.optim.AdamW(model.top.parameters())]


OPTIMIZERS = {
    "SGD": lambda m: pmt.optim.SGD(m.parameters(), lr=0.1),
    "Adagrad": lambda m: pmt.optim.Adagrad(m.parameters(), lr=0.1),
    "RowWiseAdagrad": row_wise,
    "LazyAdam": lambda m: pmt.optim.LazyAdam(m.parameters(), lr=0.1),
    "stock momentum": lambda m: torch.optim.SGD(m.parameters(), lr=0.1, momentum=0.9),
    "stock Adagrad": lambda m: torch.optim.Adagrad(m.parameters(), initial_accumulator_value=0.1),
    "two stock": lambda m: tables_and_rest(m, torch.optim.SparseAdam),
}


@pytest.fixture
def small_pieces(monkeypatch):
    """Makes small tables take several chunks, and each chunk several blocks."""
    monkeypatch.setattr(transfer, "CHUNK_ROWS", 7)
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", 12)


@pytest.mark.parametrize(("source", "target"), list(itertools.product(STORAGES, repeat=2)))
def test_any_storage_loads_into_any_other(tmp_path, small_pieces, source, target):
    saved, loaded = trained(STORAGES[source]()), trained(STORAGES[target](), steps=9)
    pmt.save(tmp_path, *saved)
    pmt.load(tmp_path, *loaded)
    found = snapshot(*loaded), snapshot(*saved)
    if ("lazy" in source) != ("lazy" in target):  # only lazy tables have each row's last step
        found = [{k: v for k, v in each.items() if "last_step" not in k} for each in found]
    assert_same(*found)


@pytest.mark.parametrize("storage", ["host", "2 lazy by row"])
@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_resuming_equals_never_having_stopped(tmp_path, make, storage):
    model, resumed = Model(STORAGES[storage]()), Model(STORAGES[storage]())
    optimizer, resumed_optimizer = make(model), make(resumed)
    train(model, optimizer, range(3))
    pmt.save(tmp_path, model, optimizer)
    pmt.load(tmp_path, resumed, resumed_optimizer)
    train(model, optimizer, range(3, 6))
    train(resumed, resumed_optimizer, range(3, 6))
    assert_same(snapshot(resumed), snapshot(model))


def test_half_precision_resumes_with_the_same_rounding(tmp_path):
    model = Model(dtype=torch.bfloat16)
    optimizer = row_wise(model)
    train(model, optimizer, range(3))
    pmt.save(tmp_path, model, optimizer)
    torch.manual_seed(123)
    resumed = Model(dtype=torch.bfloat16)
    resumed_optimizer = row_wise(resumed)
    pmt.load(tmp_path, resumed, resumed_optimizer)
    train(model, optimizer, range(3, 6))
    train(resumed, resumed_optimizer, range(3, 6))
    assert_same(snapshot(resumed, resumed_optimizer), snapshot(model, optimizer))


@pytest.mark.parametrize("storage", ["3 by row", "lazy"])
def test_checkpoints_pass_between_managed_and_plain_models(tmp_path, storage):
    models = [Model(STORAGES[storage]()), pmt.unmanage(Model()), Model(STORAGES[storage]())]
    first, plain, last = [(m, torch.optim.Adagrad(m.parameters(), lr=0.1)) for m in models]
    train(*first, range(3))
    for source, target in ((first, plain), (plain, last)):
        pmt.save(tmp_path, *source)
        pmt.load(tmp_path, *target)
        assert_same(snapshot(*target), snapshot(*first))
    assert type(plain[0].user.weight) is nn.Parameter


@pytest.mark.slow
def test_row_wise_on_three_ray_shards_resumes_table_wise_on_two(tmp_path, ray_shards):
    saved, loaded = trained(ray_shards(3)), trained(ray_shards(2, by="table"), steps=0)
    pmt.save(tmp_path, *saved)
    pmt.load(tmp_path, *loaded)
    assert_same(snapshot(*loaded), snapshot(*saved))
    assert loaded[1].state[loaded[0].user.weight]["step"] == 3


def test_rows_stream_through_the_caller_when_shards_cannot_see_the_folder(tmp_path, monkeypatch):
    storage, folder = in_process(2), tmp_path / "visible"
    saved, loaded = trained(storage), trained(storage, steps=0)
    folder.mkdir()
    visit = storage.visit

    def visit_without_the_folder(*args, **kwargs):
        hidden = folder.rename(tmp_path / "hidden")
        try:
            return visit(*args, **kwargs)
        finally:
            hidden.rename(folder)

    with monkeypatch.context() as patch:
        patch.setattr(transfer, "TABLES_AT_ONCE", 1)
        patch.setattr(storage, "visit", visit_without_the_folder)
        pmt.save(folder, *saved)
        pmt.load(folder, *loaded)
    assert_same(snapshot(*loaded), snapshot(*saved))


def test_each_shard_writes_its_own_chunk_which_safetensors_can_read(tmp_path):
    model = Model(in_process(2))
    pmt.save(tmp_path, model)
    manifest = json.loads((tmp_path / "checkpoint.json").read_text())
    chunks = manifest["tables"]["model.user.weight"]["chunks"]
    assert [(chunk["shard"], chunk["shards"]) for chunk in chunks] == [(0, 2), (1, 2)]
    rows = safetensors.torch.load_file(tmp_path / chunks[1]["file"])["rows"]
    ids = [documented_id(local, 1, 2) for local in range(len(rows))]
    assert_same(rows, snapshot(model)["user.weight"][ids])


def documented_id(local, shard, shards):
    x = (local ^ local >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return local * shards + (shard - (((x ^ x >> 31) >> 32) * shards >> 32)) % shards


def test_a_huge_lazy_table_stores_only_its_written_rows_and_its_initialiser(tmp_path):
    saved = pmt.Embedding(2**40, 4, storage=in_process(3, pmt.Host(lazy=True)))
    loaded = pmt.Embedding(2**40, 4, storage=pmt.Host(lazy=True))
    ids = torch.tensor([5, 2**40 - 1, 2**33, 77, 2**39 + 1])
    with torch.no_grad():
        saved.weight[ids[:3]] = torch.randn(3, 4)
        loaded.weight[ids[3:]] = 9.0
    pmt.save(tmp_path, saved)
    pmt.load(tmp_path, loaded)
    assert_same(loaded(ids), saved(ids))
    (table,) = describe(tmp_path).tables
    assert (table.name, table.rows, table.lazy, table.stored_rows) == ("weight", 2**40, True, 3)
    assert pmt.stats(loaded.weight)[0].rows == 3


def test_tied_tables_are_stored_once(tmp_path):
    def tied():
        model = nn.ModuleDict({"a": pmt.Embedding(9, 4), "b": pmt.Embedding(9, 4)})
        model.b.weight = model.a.weight
        return model

    saved, loaded = tied(), tied()
    pmt.save(tmp_path, saved)
    pmt.load(tmp_path, loaded)
    assert len(describe(tmp_path).tables) == 1
    assert_same(snapshot(loaded), snapshot(saved))


def test_extra_comes_back_as_it_was(tmp_path):
    model, optimizer = trained()
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer).state_dict()
    plain = {"row": 2**70, 3: (1.5, None, [True, "é"]), "dict": {"tuple": -math.inf}, **scheduler}
    tensors = [torch.get_rng_state(), torch.empty(0, 2), torch.eye(3, dtype=torch.bfloat16).T]
    pmt.save(tmp_path, model, extra=[plain, tensors])
    loaded = pmt.load(tmp_path, model)
    assert loaded[0] == plain
    assert_same(loaded[1], tensors)


def test_learning_rates_and_a_module_s_extra_state_are_restored(tmp_path):
    class Counting(Model):
        seen = None

        def get_extra_state(self):
            return self.seen

        def set_extra_state(self, state):
            self.seen = state

    saved, loaded = Counting(), Counting()
    saved.seen, optimizer = {"rows": 7}, row_wise(loaded)
    pmt.save(tmp_path, saved, pmt.optim.RowWiseAdagrad(saved.parameters(), lr=0.25))
    pmt.load(tmp_path, loaded, optimizer)
    assert (loaded.seen, optimizer.param_groups[0]["lr"]) == ({"rows": 7}, 0.25)


def test_wrappers_and_the_order_of_parameters_do_not_matter(tmp_path):
    saved, model = trained(), Model()
    optimizer = pmt.optim.RowWiseAdagrad(list(model.parameters())[::-1], lr=0.1)
    pmt.save(tmp_path, nn.DataParallel(saved[0]), saved[1])
    pmt.load(tmp_path, model, optimizer)
    assert_same(snapshot(model, optimizer), snapshot(*saved))


def test_loading_drops_the_gradients_of_the_old_weights(tmp_path):
    model, optimizer = trained()
    pmt.save(tmp_path, model, optimizer)
    assert model.user.weight.grad is not None
    pmt.load(tmp_path, model, optimizer)
    assert all(p.grad is None for p in model.parameters())


def test_a_schedulers_counter_stays_one(tmp_path):
    model, optimizer = trained()
    state = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 3, 5]).state_dict()
    pmt.save(tmp_path, model, extra=state)
    assert list(pmt.load(tmp_path, model)["milestones"].elements()) == [3, 3, 5]


def test_a_table_that_a_state_dict_hook_copies_is_still_loaded(tmp_path):
    def halve(module, state, *_):
        state["weight"] = state["weight"].half()

    saved, loaded = pmt.Embedding(9, 4), pmt.Embedding(9, 4)
    for module in (saved, loaded):
        module.register_state_dict_post_hook(halve)
    pmt.save(tmp_path, saved)
    pmt.load(tmp_path, loaded)
    assert torch.equal(loaded.weight, saved.weight.half().float())


@pytest.mark.parametrize("storage", STORAGES)
def test_a_graph_that_saved_the_old_rows_fails_after_a_load_as_in_torch(tmp_path, storage):
    model = pmt.EmbeddingBag(9, 4, mode="sum", storage=STORAGES[storage]())
    pmt.save(tmp_path, model)
    out = model(torch.tensor([[1, 2]]), per_sample_weights=torch.ones(1, 2, requires_grad=True))
    pmt.load(tmp_path, model)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
