"""`pmt.optim` against torch's optimizers and FBGEMM's."""

import copy
import io

import pytest
import torch
from torch import nn

import pmt
from pmt.tensor import table_of
from tests.helpers import assert_same, assert_same_models, dense, random_bags, rows_held, twins

KINDS = [pmt.optim.SGD, pmt.optim.Adagrad, pmt.optim.RowWiseAdagrad, pmt.optim.LazyAdam]


def network(**options):
    return nn.Sequential(nn.EmbeddingBag(30, 4, mode="sum", **options), nn.Linear(4, 2))


def train(model, optimizers, steps, every_row=False, clip=None):
    for step in steps:
        ids = torch.randint(0, 30, (6, 3), generator=torch.Generator().manual_seed(step))
        model.zero_grad(set_to_none=step % 2 == 0)
        model(torch.arange(30).view(6, 5) if every_row else ids).float().square().mean().backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        for optimizer in optimizers:
            optimizer.step()


@pytest.mark.parametrize("clip", [None, 0.5])
@pytest.mark.parametrize("decay", [0, 0.1])
@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
def test_sgd_and_adagrad_match_torch(storage, name, decay, clip):
    managed, plain = twins(network(), storage)
    for model, module in ((managed, pmt.optim), (plain, torch.optim)):
        optimizer = getattr(module, name)(model.parameters(), lr=0.05, weight_decay=decay)
        train(model, [optimizer], range(5), every_row=bool(decay), clip=clip)
    assert_same_models(managed, plain)


def test_lazy_adam_is_sparse_adam_on_tables_and_adam_elsewhere(storage):
    managed, plain = twins(network(sparse=True), storage)
    options = {"lr": 0.05, "betas": (0.8, 0.9), "eps": 1e-3}
    train(managed, [pmt.optim.LazyAdam(managed.parameters(), **options)], range(5))
    sparse = torch.optim.SparseAdam(plain[0].parameters(), **options)
    train(plain, [sparse, torch.optim.Adam(plain[1].parameters(), **options)], range(5))
    assert_same_models(managed, plain)


def test_lazy_adams_decay_is_adamws(storage):
    managed, plain = twins(network(), storage)
    for model, kind in ((managed, pmt.optim.LazyAdam), (plain, torch.optim.AdamW)):
        optimizer = kind(model.parameters(), lr=0.05, eps=1e-12, weight_decay=0.3)
        train(model, [optimizer], range(5), every_row=True)
    assert_same_models(managed, plain)


@pytest.fixture(params=[0, 1, 2, 3], ids=lambda shards: f"{shards}-ray-shards")
def ray_or_host(request):
    return request.getfixturevalue("ray_shards")(request.param) if request.param else pmt.Host()


def test_ten_steps_match_torch_and_fbgemm(ray_or_host):
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

    shapes = {"user": (50, 16), "item": (70, 8)}
    for kind in (pmt.optim.SGD, pmt.optim.RowWiseAdagrad):
        ours = pmt.EmbeddingBagCollection(shapes, storage=ray_or_host)
        optimizer = kind(ours.parameters(), lr=0.1)
        if kind is pmt.optim.SGD:
            theirs = pmt.EmbeddingBagCollection(shapes)
            weights = list(pmt.unmanage(theirs).parameters())
            step = torch.optim.SGD(weights, lr=0.1).step
        else:
            place = tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU
            theirs = tbe.SplitTableBatchedEmbeddingBagsCodegen(
                [(*shape, *place) for shape in shapes.values()],
                optimizer=tbe.OptimType.EXACT_ROWWISE_ADAGRAD,
                learning_rate=0.1,
            )
            weights, step = theirs.split_embedding_weights(), lambda: None
        for weight, own in zip(weights, ours.parameters(), strict=True):
            weight.data.copy_(own.detach())
        for _ in range(10):
            bags, upstream = random_bags(50, 2 * 16), torch.randn(16, 24)
            for model in (ours, theirs):
                model.zero_grad()
                model(*bags).backward(upstream)
            optimizer.step()
            step()
        for weight, own in zip(weights, ours.parameters(), strict=True):
            assert_same(own, weight, rtol=0, atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_only_rows_in_the_batch_change_and_only_at_the_step(storage, kind):
    used, unused, frozen = tables = [pmt.Embedding(9, 4, storage=storage) for _ in range(3)]
    frozen.requires_grad_(False)
    before = [dense(table.weight) for table in tables]
    optimizer = kind(nn.ModuleList(tables).parameters(), lr=0.1, weight_decay=0.5)
    for id in (1, 2, 2, 4):
        (used(torch.tensor(id)) + frozen(torch.tensor(id))).sum().backward()
    assert torch.equal(used.weight, before[0])
    optimizer.step()
    assert (dense(used.weight) != before[0]).any(1).nonzero().flatten().tolist() == [1, 2, 4]
    assert torch.equal(unused.weight, before[1]) and torch.equal(frozen.weight, before[2])
    assert unused.weight.grad is None and list(optimizer.state) == [used.weight]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", KINDS)
def test_resuming_from_a_file_equals_never_stopping(storage, kind, dtype):
    first = pmt.manage(network().to(dtype), storage)
    optimizer = kind(first.parameters(), lr=0.05)
    train(first, [optimizer], range(3))
    file = io.BytesIO()
    torch.save([first.state_dict(), optimizer.state_dict()], file)
    train(first, [optimizer], range(3, 6))

    torch.manual_seed(1)
    second = pmt.manage(network().to(dtype), storage)
    resumed = kind(second.parameters(), lr=9)
    file.seek(0)
    for target, state in zip((second, resumed), torch.load(file), strict=True):
        target.load_state_dict(state)
    train(second, [resumed], range(3, 6))
    assert_same_models(second, first)
    state = resumed.state[second[0].weight]
    assert state["step"] == 6
    for name, value in state.items():
        if torch.is_tensor(value):
            assert value.dtype == (torch.int64 if name == "last_step" else torch.float32)
            assert table_of(value).colocated(table_of(second[0].weight))


def test_state_of_another_kind_or_shape_is_refused():
    model = pmt.manage(network())
    kinds = {kind: kind(model.parameters(), lr=0.1) for kind in KINDS}
    train(model, kinds.values(), range(1))
    target = kinds[pmt.optim.RowWiseAdagrad]
    before = copy.deepcopy(target.state_dict()["state"])
    for kind, message in ((pmt.optim.LazyAdam, "not the state of"), (pmt.optim.Adagrad, "shape")):
        with pytest.raises(pmt.Error, match=message):
            target.load_state_dict(kinds[kind].state_dict())
    assert torch.equal(target.state_dict()["state"][0]["sum"], before[0]["sum"])


def test_groups_schedulers_closures_and_dense_gradients(storage):
    managed, plain = twins(network(), storage)
    for model, module in ((managed, pmt.optim), (plain, torch.optim)):
        groups = [{"params": model[0].parameters(), "lr": 0.2}, {"params": model[1].parameters()}]
        optimizer = module.Adagrad(groups, lr=0.01)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        weight = model[0].weight
        train(model, [optimizer, scheduler], range(3))
        optimizer.step(lambda: weight.square().sum().backward())  # noqa: B023
        weight.grad = torch.ones(30, 4)
        optimizer.step()
        weight.grad = torch.eye(30, 4).to_sparse()
        with torch.sparse.check_sparse_tensor_invariants():
            optimizer.step()
    assert_same_models(managed, plain)


def test_state_follows_a_weight_that_changes_dtype_but_not_shape():
    managed = pmt.manage(network())
    optimizer = pmt.optim.Adagrad(managed[0].parameters(), lr=0.1)
    train(managed, [optimizer], range(1))
    train(managed.double(), [optimizer], range(1))
    assert optimizer.state[managed[0].weight]["sum"].dtype == torch.float64
    managed.zero_grad()
    managed[0].weight.data = torch.zeros(40, 4, dtype=torch.float64)
    with pytest.raises(pmt.Error, match=r"optimizer's 'sum' has shape \(30, 4\)"):
        train(managed, [optimizer], range(1))


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_parameters_that_are_listed_twice_are_stepped_twice():
    managed, plain = twins(network())
    for model, module in ((managed, pmt.optim), (plain, torch.optim)):
        optimizer = module.Adagrad([*model.parameters()] * 2, lr=0.05)
        train(model, [optimizer], range(2))
        assert [int(state["step"]) for state in optimizer.state.values()] == [4] * 3
    assert_same_models(managed, plain)


def test_lazy_state_holds_only_the_trained_rows():
    bag = pmt.EmbeddingBag(2**40, 4, storage=pmt.Host(lazy=True))
    optimizer = pmt.optim.LazyAdam(bag.parameters())
    bag(torch.tensor([[3, 2**39]])).sum().backward()
    optimizer.step()
    assert rows_held(bag.weight) == rows_held(optimizer.state[bag.weight]["exp_avg"]) == 2


@pytest.mark.parametrize("options", [{"lr": -1}, {"eps": -1}, {"betas": (1, 0.5)}])
def test_bad_settings_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        pmt.optim.LazyAdam(network().parameters(), **options)
