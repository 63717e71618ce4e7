"""How often a step waits for the shards, and that skipping a wait changes no result."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

import pmt
from pmt.store.local.table import LazyTable
from tests.helpers import dense
from tests.ray_fixtures import in_process

TABLES, ROWS, BATCH = 26, 500, 8


class Collection(nn.Module):
    def __init__(self, storage=None):
        super().__init__()
        shapes = {f"t{number}": (ROWS, 4) for number in range(TABLES)}
        self.tables = pmt.EmbeddingBagCollection(shapes, storage=storage)
        self.top = nn.Linear(4 * TABLES, 1)

    def forward(self, ids):
        return self.top(self.tables(ids.flatten(), torch.arange(ids.numel() + 1))).square().mean()


class Modules(nn.Module):
    def __init__(self, make=nn.Embedding, use=lambda table, ids: table(ids)):
        super().__init__()
        self.tables = nn.ModuleList(make(ROWS, 4) for _ in range(TABLES))
        self.top, self.use = nn.Linear(4 * TABLES, 1), use

    def forward(self, ids):
        rows = [self.use(table, own) for table, own in zip(self.tables, ids, strict=True)]
        return self.top(torch.cat(rows, -1)).square().mean()


class Weighted(nn.EmbeddingBag):
    def __init__(self, rows, dim):
        super().__init__(rows, dim, mode="sum", padding_idx=1)
        self.scales = nn.Parameter(torch.randn(4, 2))


def ids_for(step):
    return torch.randint(ROWS, (TABLES, BATCH), generator=torch.Generator().manual_seed(step))


def train(model, optimizer, steps, clip=False, set_to_none=True, passes=1):
    for step in steps:
        optimizer.zero_grad(set_to_none)
        for number in range(passes):
            model(ids_for(passes * step + number)).backward()
        if clip:
            assert nn.utils.clip_grad_norm_(model.parameters(), 0.01) > 0.01
        optimizer.step()


def waits_in_a_step(storage, *arguments, **options):
    train(*arguments, range(2), **options)
    before = storage.traffic()
    train(*arguments, range(2, 5), **options)
    return (storage.traffic() - before).waits / 3


def assert_same(model, reference):
    torch.testing.assert_close(*([*map(dense, m.parameters())] for m in (model, reference)))


@pytest.mark.parametrize("clip", [False, True])
@pytest.mark.parametrize(
    ("lazy", "by", "optimizer", "options"),
    [
        (False, "table", pmt.optim.RowWiseAdagrad, {}),
        (False, "row", torch.optim.Adagrad, {"set_to_none": False}),
        (True, "row", pmt.optim.LazyAdam, {"set_to_none": False}),
        (True, "table", partial(pmt.optim.Adagrad, admit_after=2), {}),
        (True, "row", torch.optim.SGD, {"passes": 2}),
    ],
)
def test_a_step_waits_for_its_lookups_and_for_the_norms(lazy, by, optimizer, options, clip):
    models = []
    for storage in pmt.Host(lazy=lazy), in_process(2, pmt.Host(lazy=lazy), by):
        torch.manual_seed(0)
        models.append(Collection(storage))
    own = [optimizer([{"params": m.tables.parameters()}], lr=0.1) for m in models]
    train(models[0], own[0], range(5), clip, **options)
    waits = waits_in_a_step(storage, models[1], own[1], clip=clip, **options)
    assert waits == options.get("passes", 1) + clip
    assert_same(*models)


@pytest.mark.parametrize(
    ("make", "use"),
    [
        (nn.Embedding, lambda table, ids: table(ids)),
        (partial(nn.Embedding, padding_idx=3), lambda table, ids: table(ids % 5)),
        (partial(nn.Embedding, scale_grad_by_freq=True), lambda table, ids: table(ids % 5)),
        (partial(nn.Embedding, sparse=True), lambda table, ids: table(ids[:, None]).squeeze(1)),
        (nn.Embedding, lambda table, ids: table(ids.view(-1, 2)).sum(1)[:, None].float()),
        (partial(nn.EmbeddingBag, mode="max"), lambda table, ids: table(ids.view(-1, 2))),
        (nn.EmbeddingBag, lambda table, ids: table(ids, torch.tensor([0, 0, 5]))),
        (
            partial(nn.EmbeddingBag, mode="sum", padding_idx=0),
            lambda table, ids: table(ids.view(4, 2) % 9, None, ids.view(4, 2) / ROWS),
        ),
        (Weighted, lambda table, ids: table(ids.view(4, 2) % 9, None, table.scales)),
    ],
)
@pytest.mark.parametrize("by", ["row", "table"])
def test_so_does_a_model_of_modules_after_manage(make, use, by):
    torch.manual_seed(0)
    plain, storage = Modules(make, use), in_process(2, by=by)
    managed = pmt.manage(copy.deepcopy(plain), storage)
    train(plain, torch.optim.Adagrad(plain.parameters(), 0.1, eps=1e-3), range(5))
    optimizer = torch.optim.Adagrad(managed.parameters(), 0.1, eps=1e-3)
    assert waits_in_a_step(storage, managed, optimizer) == 1
    assert_same(managed, plain)


@pytest.mark.parametrize("kind", ["modules", "collection"])
def test_and_one_whose_features_share_a_lazy_table(kind):
    storage = in_process(2, pmt.Host(lazy=True))
    if kind == "modules":
        model = Modules()
        model.tables = nn.ModuleList([model.tables[0]] * TABLES)
        pmt.manage(model, storage)
    else:
        model = pmt.EmbeddingCollection({"t": (ROWS, 4)}, {"a": "t", "b": "t"}, storage=storage)
        model.register_forward_pre_hook(lambda _, args: ({"a": args[0], "b": args[0][0]},))
        model.register_forward_hook(lambda *call: call[2]["a"].sum() + call[2]["b"].sum())
    assert waits_in_a_step(storage, model, pmt.optim.Adagrad(model.parameters(), 0.1)) == 1


@pytest.mark.filterwarnings("ignore")
def test_torchrecs_collections_go_together():
    torchrec = pytest.importorskip("torchrec")

    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            bags = [torchrec.EmbeddingBagConfig(ROWS, 4, k, feature_names=[k]) for k in "abc"]
            rows = [torchrec.EmbeddingConfig(ROWS, 4, k, feature_names=[k]) for k in "abc"]
            self.rows = torchrec.EmbeddingCollection(rows)
            self.bags = torchrec.EmbeddingBagCollection(bags)

        def forward(self, ids):
            lengths = torch.tensor([3, 0, 5] * 3)
            batch = torchrec.KeyedJaggedTensor([*"abc"], ids[:3].flatten(), lengths=lengths)
            rows, bags = self.rows(batch), self.bags(batch)
            return sum(each.values().sin().sum() for each in (*rows.values(), bags))

    plain, storage = Both(), in_process(2)
    managed = pmt.manage(copy.deepcopy(plain), storage)
    train(plain, torch.optim.SGD(plain.parameters(), 0.1), range(5))
    assert waits_in_a_step(storage, managed, torch.optim.SGD(managed.parameters(), 0.1)) == 1
    assert_same(managed, plain)


def test_traffic_counts_messages_and_bytes():
    storage = in_process(2, same_node=[False, False])
    model = pmt.Embedding(1000, 256, storage=storage)
    optimizer, before = pmt.optim.SGD(model.parameters(), 0.1), storage.traffic()
    model(torch.arange(100)).sum().backward()
    optimizer.step()
    step = storage.traffic() - before
    assert (step.messages, step.waits) == (2 * 3, 1)
    assert [step.bytes_sent, step.bytes_received] == pytest.approx([100 * 1024] * 2, rel=0.05)


def lazy_model():
    model = pmt.Embedding(2**40, 4, storage=(storage := in_process(2, pmt.Host(lazy=True))))
    optimizer = pmt.optim.Adagrad(model.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.arange(10)).sum().backward()
        optimizer.step()
    optimizer.zero_grad()
    return storage, model, optimizer


def full(shard):
    """From now on, that shard's tables cannot grow."""
    reserve = LazyTable.reserve

    def refuse(table, more):
        if table.spec.shard == shard and not table.column.index.fits(more):
            raise table.out_of_space(more, MemoryError("the node is full"))
        reserve(table, more)

    return mock.patch.object(LazyTable, "reserve", refuse)


MANY = torch.arange(10, 20_000)


def test_a_full_shard_fails_the_step_and_not_the_lookup_and_nothing_changes():
    _, model, optimizer = lazy_model()
    before = model.weight.data[MANY - 10]
    with full(1):
        model(MANY).sum().backward()
        with pytest.raises(pmt.Error, match=r"cannot grow.*the node is full"):
            optimizer.step()
    assert torch.equal(model.weight[MANY - 10], before)
    assert optimizer.state[model.weight]["step"] == 2
    optimizer.step()
    assert len(pmt.held_ids(model.weight)) == 20_000


def test_a_shard_that_fills_up_after_the_lookup_has_the_room_already():
    storage, model, optimizer = lazy_model()
    model(MANY).sum().backward()
    before = storage.traffic()
    with full(1):
        optimizer.step()
    assert (storage.traffic() - before).waits == 0
    assert len(pmt.held_ids(model.weight)) == 20_000


@pytest.mark.parametrize("how", ["gradient", "added", "weight", "state", "twice", "earlier"])
def test_rows_that_were_not_reserved_make_the_step_ask_first(how):
    _, model, optimizer = lazy_model()
    weight, other = model.weight, MANY + 2**30
    loss = model(MANY if how != "gradient" else MANY[:1]).sum()
    if how == "earlier":  # the step in between uses up the room
        model(other).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    loss.backward(retain_graph=True)
    with torch.no_grad():
        if how == "gradient":
            weight.grad[other] = 1.0
        elif how == "added":
            extra = torch.zeros_like(weight.grad)
            extra[other] = 1.0
            weight.grad += extra
        elif how in ("weight", "state"):
            (weight if how == "weight" else optimizer.state[weight]["sum"])[other] = 1.0
        elif how == "twice":
            loss.backward()
    before = pmt.held_ids(weight)
    refusal = mock.patch.object(LazyTable, "reserve", side_effect=pmt.Error("full"))
    with refusal, pytest.raises(pmt.Error, match="full"):
        optimizer.step()
    assert torch.equal(pmt.held_ids(weight), before)


def test_an_update_that_fails_unseen_stops_all_use_and_names_its_cause(tmp_path):
    storage, model, optimizer = lazy_model()
    pmt.save(tmp_path, model, optimizer)
    before = model.weight[:10].clone()
    model(torch.arange(10)).sum().backward()
    worker = storage.session.links.workers[1]
    with mock.patch.object(worker._store, "_update", side_effect=OSError("bad sector")):
        optimizer.step()
    with pytest.raises(pmt.ShardError, match="bad sector"):
        pmt.save(tmp_path, model, optimizer)
    with pytest.raises(pmt.ShardError, match=r"shard 1 .*bad sector"):
        model(torch.arange(10))
    pmt.load(tmp_path, model, optimizer)
    assert torch.equal(model.weight[:10], before)
