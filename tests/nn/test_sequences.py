import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import pmt
from tests.helpers import assert_same, assert_same_models, rows_held

TABLES = {"item": (30, 4), "type": (20, 3)}
FEATURES = {"seen": "item", "kind": "type", "next": "item"}


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(*shape) for shape in TABLES.values())
        self.embeddings = dict(zip(TABLES, self.tables, strict=True))

    def forward(self, ids):
        return {name: self.embeddings[table](ids[name]) for name, table in FEATURES.items()}


def pair(storage=None):
    ours, plain = pmt.EmbeddingCollection(TABLES, FEATURES, storage=storage), Plain()
    ours.load_state_dict({f"embeddings.{n}.weight": m.weight for n, m in plain.embeddings.items()})
    return ours, plain


def request(*shapes):
    shapes = shapes or [(3, 5), (4,), (3, 1, 2)]
    return {name: torch.randint(20, shape) for name, shape in zip(FEATURES, shapes, strict=True)}


def assert_alike(models, ids, used=FEATURES):
    results = [model(ids) for model in models]
    assert_same(*results)
    assert len({tuple(rows.requires_grad for rows in each.values()) for each in results}) == 1
    for result in results:
        sum(result[name].mul_(2).sin().sum() for name in used).backward()
    assert_same_models(*models)


def assert_trains_alike(models):
    kinds = pmt.optim.Adagrad, torch.optim.Adagrad
    optimizers = [k(m.parameters(), 0.1, eps=0.01) for k, m in zip(kinds, models, strict=True)]
    for shapes in [(), [(2, 0), (), (7,)], [(0,)] * 3]:
        assert_alike(models, request(*shapes))
        assert_alike(models, request(), used=["next"])
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        assert_same_models(*models)


def test_features_of_any_shapes_train_as_in_torch(storage):
    assert_trains_alike(pair(storage))


@pytest.mark.slow
@pytest.mark.parametrize("by", ["row", "table"])
def test_features_train_on_real_shards_also_after_a_bad_id(ray_shards, by):
    models = pair(ray_shards(2, by))
    with pytest.raises(IndexError):
        models[0](request() | {"next": torch.tensor([30])})
    assert_trains_alike(models)


def test_all_features_are_one_step_of_autograd():
    results = pair()[0](request()).values()
    assert len({rows.grad_fn.next_functions[0][0] for rows in results}) == 1


@pytest.mark.parametrize("features", [{"seen": "item"}, {"seen": "item", "next": "item"}])
def test_long_histories_survive_a_reused_input_and_gradient(features):
    ours = pmt.EmbeddingCollection({"item": (30, 4)}, features)
    plain = ours.embeddings["item"].weight.full_tensor().detach().clone().requires_grad_()
    ids, upstream = torch.randint(30, (300, 300)).T, torch.randint(3, (300, 300, 4)).float()
    rows = ours({"seen": ids, "next": ids[0]})["seen"]
    assert_same(rows, expected := plain[ids])
    expected.backward(upstream)
    ids.zero_()
    rows.backward(upstream)
    upstream.zero_()
    assert_same(ours.embeddings["item"].weight.grad, plain.grad)


def test_unused_and_frozen_tables_get_no_gradient(storage):
    models = pair(storage)
    assert_alike(models, request(), used=["kind"])
    for model in models:
        model.embeddings["item"].requires_grad_(False)
    assert_alike(models, request())


def test_a_kept_graph_gives_its_gradient_again(storage):
    models, ids = pair(storage), request()
    for model in models:
        rows = model(ids)
        for names in ["seen", "next"], ["next"], FEATURES:
            sum(rows[name].square().sum() for name in names).backward(retain_graph=True)
    assert_same_models(*models)


CHANGES = {
    "padding_idx": lambda tables: setattr(tables["item"], "padding_idx", 1),
    "max_norm": lambda tables: setattr(tables["item"], "max_norm", 0.5),
    "scale_grad_by_freq": lambda tables: setattr(tables["item"], "scale_grad_by_freq", True),
    "hook": lambda tables: tables["type"].register_forward_hook(lambda _, ids, rows: -rows),
    "tied": lambda tables: setattr(tables["type"], "weight", tables["item"].weight),
}


@pytest.mark.parametrize("change", CHANGES)
def test_what_is_set_on_a_table_s_module_applies(storage, change):
    models = pair(storage)
    for model in models:
        CHANGES[change](model.embeddings)
    assert_alike(models, {name: ids % 4 for name, ids in request().items()})


@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
def test_a_backward_hook_on_a_table_s_module_runs():
    models, ids = pair(), request()
    for model in models:
        model.embeddings["type"].register_full_backward_pre_hook(lambda _, given: (-given[0],))
        model(ids)["kind"].sum().backward()
    assert_same_models(*models)


def test_tables_may_differ_in_store_or_be_plain():
    ours, plain = pair()
    pmt.manage(ours.embeddings["type"], pmt.Host(lazy=True))
    assert_alike((ours, plain), request())
    ours, plain = pair()
    assert_alike((pmt.unmanage(ours), plain), request())


def test_bad_input_is_named_and_leaves_the_tables_usable(storage):
    models, ids = pair(storage), request()
    with pytest.raises(IndexError, match="id 20 is out of range for table 'type'"):
        models[0](ids | {"kind": torch.tensor([20])})
    with pytest.raises(pmt.Error, match=r"int32 or int64, not torch\.bool"):
        models[0](ids | {"kind": torch.tensor([True])})
    with pytest.raises(KeyError, match=r"lacks the features \['kind', 'next'\]"):
        models[0]({"seen": ids["seen"]})
    with pytest.raises(TypeError, match="a dict of ids or a KeyedJaggedTensor"):
        models[0](ids["seen"])
    assert_alike(models, ids | {"seen": ids["seen"].int().T, "label": 0.5})


@pytest.mark.parametrize(
    ("tables", "features"), [({}, None), ({"a.b": (2, 2)}, None), (TABLES, {"seen": "shop"})]
)
def test_bad_tables_and_features_are_refused(tables, features):
    with pytest.raises(ValueError, match="table"):
        pmt.EmbeddingCollection(tables, features)


def test_copies_saves_and_threads_give_the_same_rows(storage, tmp_path):
    (ours, plain), loaded, requests = pair(storage), pair()[0], [request() for _ in range(4)]
    pmt.save(tmp_path / "saved", ours)
    pmt.load(tmp_path / "saved", loaded)
    for model in ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(loaded)):
        with ThreadPoolExecutor(2) as threads:
            assert_same(list(threads.map(model, requests)), list(map(plain, requests)))


def test_rows_that_no_feature_has_trained_lately_are_evicted():
    tables, features = {"item": (2**40, 4)}, {"seen": "item", "next": "item"}
    model = pmt.EmbeddingCollection(tables, features, storage=pmt.Host(lazy=True))
    optimizer = pmt.optim.Adagrad(model.parameters(), 0.1)
    for step in range(3):
        rows = model({"seen": torch.tensor([step]), "next": torch.tensor([2**39 + step])})
        (rows["seen"] * rows["next"]).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    pmt.evict(model, optimizer, keep=2)
    assert rows_held(model.embeddings["item"].weight) == 2


def test_the_compiler_traces_the_forward_as_one_graph():
    ours, plain = pair()
    compiled = torch.compile(pmt.unmanage(ours), fullgraph=True, backend="eager")
    assert_alike((compiled, plain), request())
