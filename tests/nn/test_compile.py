"""`torch.compile` makes one graph of a model with managed tables, which trains as in eager mode."""

import copy
import gc
import pickle
import sys
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch._dynamo import compiled_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import pmt
from tests.helpers import assert_same, assert_same_models, twins

IDS = torch.tensor([[1, 2, 2], [7, 0, 19]])
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(model, backend="aot_eager", **options):
    return torch.compile(model, backend=backend, fullgraph=True, **options)


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(20, 4, padding_idx=-1, scale_grad_by_freq=True)
        self.sums = nn.EmbeddingBag(20, 4, mode="sum", padding_idx=2, include_last_offset=True)
        self.means = nn.EmbeddingBag(20, 4, sparse=True)
        self.maxima = nn.EmbeddingBag(20, 4, mode="max")
        self.maxima.weight = self.words.weight
        features = {"a": "a", "b": "b", "again": "a"}
        self.many = pmt.unmanage(pmt.EmbeddingBagCollection({"a": (20, 4), "b": (20, 4)}, features))
        self.head = nn.Linear(28, 1)

    def forward(self, ids, scales):
        flat, ends = ids.flatten(), torch.arange(ids.shape[0] + 1) * 3
        parts = [
            (self.words(ids) + self.words(ids)).sum(1),  # which the compiler would like to merge
            self.sums(flat, ends, scales.flatten().sin()),
            self.means(ids),
            self.maxima(flat, ends[:-1]),
            self.many(flat, torch.arange(flat.shape[0] + 1), scales.flatten().cos()),
        ]
        return self.head(torch.cat(parts, 1).tanh()).square().mean()


def assert_trains_alike(managed, plain, run, batches=(5, 4, 7)):
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in (managed, plain)]
    for batch in batches:
        ids, scales = torch.randint(20, (batch, 3)), torch.rand(batch, 3, requires_grad=True)
        results = []
        for model, optimizer in zip((run, plain), optimizers, strict=True):
            optimizer.zero_grad()
            scales.grad = None
            (loss := model(ids, scales)).backward()
            optimizer.step()
            results.append((loss, scales.grad))
        torch.testing.assert_close(*results)
        assert_same_models(managed, plain)
    assert managed.means.weight.grad.is_sparse and not managed.words.weight.grad.is_sparse


def test_every_lookup_trains_in_one_graph_for_all_batch_sizes():
    managed, plain = twins(Everything())
    counter = CompileCounterWithBackend("aot_eager")
    assert_trains_alike(managed, plain, compiled(managed, counter, dynamic=True))
    assert counter.frame_count == 1


def test_on_every_storage(storage):
    managed, plain = twins(Everything(), storage)
    managed.compile(backend="eager", fullgraph=True)
    assert_trains_alike(managed, plain, managed, (5, 5))


class FewKernels(nn.Module):
    """Inductor builds one between any two lookups, and may write into their inputs and results."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(20, 4, padding_idx=0)
        self.means = nn.EmbeddingBag(20, 4, sparse=True)

    def forward(self, ids, scales):
        sums = F.embedding_bag(ids, self.words.weight, mode="sum", per_sample_weights=scales * 2)
        rows = self.words(ids) + self.words(ids)
        return (rows * (sums * self.means(ids))[:, None]).tanh().mean()


@slow
@pytest.mark.parametrize("storage", ["host", "lazy", "by-row"], indirect=True)
def test_under_inductor(storage, quick_inductor, monkeypatch):
    monkeypatch.setattr("pmt.tensor.graph._sites", iter(range(100)))  # so that its cache serves
    managed, plain = twins(FewKernels(), storage)
    assert_trains_alike(managed, plain, compiled(managed, "inductor", dynamic=True))


class Small(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.words, self.scale = nn.Embedding(20, 4, **options), nn.Parameter(torch.randn(4))

    def forward(self, ids):
        return (self.words(ids) * self.scale).sin().sum()


def test_hooks_accumulation_and_autograd_grad():
    managed, plain = twins(Small())
    results = []
    for model, run in (managed, compiled(managed)), (plain, plain):
        weight, calls = model.words.weight, []
        weight.register_hook(lambda gradient, calls=calls: calls.append("hook") or gradient * 2)
        weight.register_post_accumulate_grad_hook(lambda _, calls=calls: calls.append("after"))
        loss = run(IDS) + run(IDS + 0) + weight[IDS].sum()
        torch.autograd.grad(loss, model.scale, retain_graph=True)
        [gradient] = torch.autograd.grad(loss, weight, retain_graph=True)
        assert weight.grad is None
        loss.backward()
        run(IDS.flip(0)).backward()
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()
        results.append((calls, gradient))
    assert results[0][0] == results[1][0]
    assert_same(results[0][1], results[1][1])
    assert_same_models(managed, plain)
    assert pmt.held_ids(managed.words.weight.grad).tolist() == [0, 1, 2, 7, 19]


def test_a_table_may_change_after_compiling():
    managed, plain = twins(Small())
    run, rows = compiled(managed), torch.randn(30, 4, dtype=torch.float64)

    def replace(model):
        model.words.weight = nn.Parameter(pmt.from_tensor(rows) if model is managed else rows)

    changes = [
        lambda model: model.words.requires_grad_(False),
        lambda model: model.words.requires_grad_(True),
        nn.Module.double,
        replace,
    ]
    for change in changes:
        for model, forward in (managed, run), (plain, plain):
            change(model)
            forward(IDS).backward()
        assert_same_models(managed, plain)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    managed, plain = twins(Small())
    run = compiled(managed)
    with mode():
        result = run(IDS)
        assert not result.requires_grad
        assert_same(result, plain(IDS))


WRAPPERS = {
    "inside": lambda model: compiled(lambda ids: checkpoint(model, ids, use_reentrant=False)),
    "outside": lambda model: lambda ids: checkpoint(compiled(model), ids, use_reentrant=False),
}


@pytest.mark.parametrize("where", WRAPPERS)
def test_activation_checkpointing(where):
    managed, plain = twins(Small())
    WRAPPERS[where](managed)(IDS).backward()
    plain(IDS).backward()
    assert_same_models(managed, plain)


def test_saved_tensors_may_be_copied():
    managed, plain = twins(Small())
    run = compiled(managed)
    run(IDS)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        loss = run(IDS)
    (loss + plain(IDS)).backward()
    assert_same_models(managed, plain)


def test_a_frozen_table_gives_its_per_sample_weights_a_gradient():
    managed, plain = twins(nn.EmbeddingBag(20, 4, mode="sum").requires_grad_(False))
    scales = torch.rand(2, 3, requires_grad=True)
    losses = [run(IDS, None, scales).square().sum() for run in (compiled(managed), plain)]
    assert_same(*[torch.autograd.grad(loss, scales)[0] for loss in losses])


def test_many_tables_compile_once():
    tables = pmt.EmbeddingBagCollection({f"table{number}": (20, 4) for number in range(12)})
    run = compiled(tables, counter := CompileCounterWithBackend("eager"))
    for _ in range(3):
        ids, offsets = torch.randint(20, (24,)), torch.arange(25)
        assert_same(run(ids, offsets), tables(ids, offsets))
    assert counter.frame_count == 1


@slow
def test_inductors_freezing_leaves_a_table_live(quick_inductor):
    words = pmt.Embedding(20, 4)
    with torch._inductor.config.patch(freezing=True), torch.no_grad():
        run = torch.compile(words)
        for _ in range(2):
            assert_same(run(IDS), words(IDS))
            words.weight.add_(1)


def test_a_detached_result_gives_no_gradient():
    first, second = pmt.Embedding(20, 4), pmt.Embedding(20, 4)
    compiled(lambda ids: (first(ids) * second(ids).detach()).sum())(IDS).backward()
    assert first.weight.grad is not None and second.weight.grad is None


def test_bad_input_raises_as_in_eager_mode():
    bags = pmt.EmbeddingBag(20, 4)
    run = compiled(bags)
    with pytest.raises(IndexError, match="id 20 is out of range"):
        run(torch.tensor([1, 20]), torch.tensor([0, 1]))
    with pytest.raises(pmt.Error, match="offsets must start at 0"):
        run(torch.tensor([1, 2]), torch.tensor([1, 1]))
    with pytest.raises(AssertionError, match="Padding_idx"):
        torch.compile(lambda ids: F.embedding(ids, bags.weight, 20), backend="eager")(IDS)


def test_a_second_derivative_is_refused():
    model = pmt.manage(Small())
    loss = compiled(model, "eager")(IDS)
    [gradient] = torch.autograd.grad(loss, model.words.weight, create_graph=True)
    with pytest.raises(pmt.Error, match="second derivative"):
        gradient[IDS].sum().backward()


def test_max_norm_breaks_the_graph():
    managed, plain = twins(Small(max_norm=0.5))
    (torch.compile(managed, backend="eager")(IDS) + plain(IDS)).backward()
    assert_same_models(managed, plain)


def assign_rows(model):
    model.words.weight.data = torch.arange(80.0).view(20, 4)


def freeze_for_one_lookup(model):
    model.words.weight.requires_grad = False
    loss = model(IDS)
    model.words.weight.requires_grad = True
    return loss


def use_operators(model):
    weight = model.words.weight.data
    weight += 1
    weight *= 3
    weight -= 2
    weight /= 4


def add_hook(model):
    model.words.weight.register_hook(torch.neg)


@pytest.mark.parametrize("change", [assign_rows, freeze_for_one_lookup, use_operators, add_hook])
def test_a_change_between_two_lookups_keeps_its_place(change):
    def program(model):
        return [model(IDS), change(model), model(IDS)]

    managed, plain = twins(Small())
    results = torch.compile(program, backend="eager")(managed), program(plain)
    torch.testing.assert_close(*results)
    sum(loss for own in results for loss in own if loss is not None).backward()
    assert_same_models(managed, plain)


def test_a_collection_in_two_stores_breaks_the_graph():
    plain = pmt.unmanage(pmt.EmbeddingBagCollection({"a": (20, 4), "b": (20, 4)}))
    stores = {"a": pmt.Host(), "b": pmt.Host(lazy=True)}
    managed = pmt.manage(copy.deepcopy(plain), lambda name, _: stores[name[-1]])
    for run in torch.compile(managed, backend="eager"), plain:
        run(IDS.flatten(), torch.tensor([0, 2, 6])).square().sum().backward()
    assert_same_models(managed, plain)


def test_other_tracers_still_refuse():
    model = pmt.manage(Small())
    with pytest.raises(Exception, match="call_outside_graph"):
        torch.export.export(model, (IDS,), strict=True)
    with pytest.raises(pmt.Error, match=r"use pmt\.export"):
        torch.compile(torch.func.vmap(model), backend="eager")(IDS)


@slow
def test_compiled_autograd():
    managed, plain = twins(Small())
    loss = compiled(managed)(IDS) + plain(IDS)
    with compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()
    assert_same_models(managed, plain)


def test_a_compiled_model_can_be_unmanaged():
    managed, plain = twins(Small())
    run = compiled(managed)
    for change in nn.Module.train, pmt.unmanage:
        change(managed)
        (run(IDS) + plain(IDS)).backward()
        assert_same_models(managed, plain)


@slow
def test_torchs_own_ddp_still_gets_its_gradients(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    managed, plain = twins(Small())
    managed.compile(backend="aot_eager")
    dist.init_process_group("gloo", f"file://{tmp_path / 'store'}", rank=0, world_size=1)
    try:
        for wrap in (lambda model: model), nn.parallel.DistributedDataParallel:
            for model in managed, plain:
                model.zero_grad()
                (wrapped := wrap(model))(IDS).backward()
                del wrapped
            assert_same_models(managed, plain)
            assert isinstance(managed.words.weight.grad, pmt.ManagedTensor) != isinstance(
                wrap, type
            )
    finally:
        dist.destroy_process_group()


def test_copies_share_a_graph_and_no_rows_and_are_freed():
    model, counter = pmt.manage(Small()), CompileCounterWithBackend("aot_eager")
    run = compiled(lambda model: model(IDS), counter)
    run(model).backward()
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        other.zero_grad()
        run(other).backward()
        assert_same_models(other, model)
    assert counter.frame_count == 1
    tables = [weakref.ref(each.words.weight._table) for each in (model, other)]
    del model, other
    gc.collect()
    assert [table() for table in tables] == [None, None]


@slow
@pytest.mark.parametrize("keys", [["a", "b"], ["b", "a"]])
@pytest.mark.parametrize("owner", ["pmt", "torchrec"])
def test_a_keyed_jagged_tensor(owner, keys):
    import torchrec

    if owner == "pmt":
        plain = pmt.unmanage(pmt.EmbeddingBagCollection({"a": (20, 4), "b": (20, 4)}))
    else:
        tables = [torchrec.EmbeddingBagConfig(20, 4, name, feature_names=[name]) for name in "ab"]
        plain = torchrec.EmbeddingBagCollection(tables)
    managed, plain = twins(plain)
    for run in compiled(managed), plain:
        batch = torchrec.KeyedJaggedTensor(keys, IDS.flatten(), lengths=torch.tensor([1, 2, 0, 3]))
        run(batch).values().square().sum().backward()
    assert_same_models(managed, plain)


@pytest.mark.parametrize("storage", ["host", "lazy", "by-row"], indirect=True)
@pytest.mark.parametrize("jagged", [False, pytest.param(True, marks=slow)])
def test_a_sequence_collection(storage, jagged):
    features = {"seen": "item", "user": "user", "next": "item"}
    plain = pmt.unmanage(pmt.EmbeddingCollection({"item": (20, 4), "user": (20, 4)}, features))
    managed, plain = twins(plain, storage)
    run = compiled(managed)
    for batch in 2, 3:
        ids = {"next": torch.randint(20, (batch,)), "seen": torch.randint(20, (batch, 5))}
        ids["user"] = torch.randint(20, (batch, 2))
        if jagged:
            import torchrec

            values = torch.cat([each.flatten() for each in ids.values()])
            lengths = torch.tensor([1, 5, 2]).repeat_interleave(batch)
            ids = torchrec.KeyedJaggedTensor(list(ids), values, lengths=lengths)
        results = [[*forward(ids).values()] for forward in (run, plain)]
        results = [[each.values() if jagged else each for each in own] for own in results]
        torch.testing.assert_close(*results)
        sum(each.sin().sum() for own in results for each in own).backward()
        assert_same_models(managed, plain)
