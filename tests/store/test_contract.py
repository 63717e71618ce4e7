"""What every store must do. The oracle is a plain matrix, or formulas written out here."""

import pickle

import pytest
import torch
import torch.nn.functional as F

import pmt
from pmt.store.bags import Bags
from pmt.store.base import Rule, Spec, Update
from pmt.store.blocks import as_tensor
from pmt.store.init import ZEROS, Init
from pmt.store.lookup import Lookup
from tests.helpers import TINY_CACHE, UvmOnCpu, pool, random_bags
from tests.kernels.oracle import Oracle, initial_values
from tests.ray_fixtures import in_process

ROWS, DIM = 23, 5
ALL = range(ROWS)
NORMAL = Init("normal", 0.5, 2.0, seed=7)

STORES = {
    "host": lambda request, path: pmt.Host(),
    "lazy": lambda request, path: pmt.Host(lazy=True),
    "disk": lambda request, path: pmt.Disk(path),
    "lazy-disk": lambda request, path: pmt.Disk(path, lazy=True),
    "cached": lambda request, path: pmt.Disk(path, cache=TINY_CACHE),
    "lazy-cached": lambda request, path: pmt.Disk(path, lazy=True, cache=TINY_CACHE),
    "uvm-on-cpu": lambda request, path: UvmOnCpu("cpu"),
    "ray": lambda request, path: request.getfixturevalue("ray_shards")(2),
    "gpu": lambda request, path: pmt.Gpu(),
    "uvm": lambda request, path: pmt.Uvm(),
    "uvm-host-mapped": lambda request, path: pmt.Uvm(host_mapped=True),
}
ON_GPU = ["gpu", "uvm", "uvm-host-mapped"]
SHARDABLE = ["host", "lazy", "disk", "cached", "lazy-cached", "uvm-on-cpu"]


@pytest.fixture(
    params=[
        *(
            pytest.param((name, None), marks=[pytest.mark.gpu] * (name in ON_GPU))
            for name in STORES
        ),
        *((name, "row") for name in SHARDABLE),
        ("host", "table"),
    ],
    ids=lambda param: "-by-".join(filter(None, param)),
)
def store(request, tmp_path):
    name, by = request.param
    local = STORES[name](request, tmp_path)
    return in_process(3, on=local, by=by) if by else local


def filled(store, rows=ROWS, dim=DIM, dtype=torch.float32):
    table, values = store.create(Spec(rows, dim, dtype)), torch.randn(rows, dim).to(dtype)
    table.write(range(rows), values)
    return table, values


def check(table, expected, **tolerances):
    torch.testing.assert_close(table.read(range(len(expected))).cpu(), expected, **tolerances)


def gradient_of(store, table, ids):
    """A gradient of ones for each id."""
    out, backward = pool(store, [table], Bags(ids, torch.arange(len(ids) + 1)))
    return backward(torch.ones_like(out), [table])[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_a_table_starts_as_zeros_and_keeps_what_is_written(store, dtype):
    table, expected = store.create(Spec(ROWS, DIM, dtype)), torch.zeros(ROWS, DIM, dtype=dtype)
    for ids in (torch.tensor([22, 0, 7]), range(3, 20, 4), range(5, 5), range(6, 9)):
        rows = (torch.randn(len(ids), DIM) * 9).to(dtype)
        table.write(ids, rows)
        expected[as_tensor(ids)] = rows
        rows.zero_()
        table.read(ids).zero_()
        check(table, expected)
    assert torch.equal(table.read(torch.tensor([7, 7, 1])).cpu(), expected[[7, 7, 1]])


@pytest.mark.parametrize("rows", [0, 1, 2])
def test_tables_may_have_fewer_rows_than_shards(store, rows):
    table, values = filled(store, rows)
    check(table, values)
    assert sum(shard.rows for shard in store.stats(table, None)) == rows


@pytest.mark.parametrize(
    "init", [NORMAL, Init("uniform", -1, 2, seed=2**63 - 1), Init("constant", 3)]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_initial_values_do_not_depend_on_the_store(store, init, dtype):
    table, host = filled(store, dtype=dtype)[0], filled(pmt.Host(), dtype=dtype)[0]
    table.fill(init)
    host.fill(init)
    check(table, initial_values(init, ALL, DIM, dtype))
    check(table, host.read(ALL), rtol=0, atol=0)  # the formula leaves the last bit open
    pooled, _ = pool(store, [table], Bags(torch.arange(ROWS), torch.arange(ROWS + 1)))
    assert torch.equal(pooled.cpu(), host.read(ALL))


def test_a_lazy_table_holds_only_what_was_written(store):
    table = store.create(Spec(2**48, DIM, torch.float32), lazy=True)
    table.fill(NORMAL)
    ids = torch.tensor([2**48 - 1, 5, 2**33])
    pool(store, [table], Bags(ids, torch.tensor([0, 3])))
    before = table.read(ids).cpu()
    assert len(table.written()) == 0

    store.update(Rule("sgd", 1.0), [Update(table, gradient_of(store, table, ids[:2]))])
    assert as_tensor(table.written()).tolist() == [5, 2**48 - 1]
    table.fill(Init("constant", 2.0), keep_written=True)
    assert torch.equal(table.read(ids).cpu(), torch.cat([before[:2] - 1, torch.full((1, DIM), 2)]))
    table.fill(ZEROS)
    assert table.sparse and sum(shard.bytes for shard in store.stats(table, None)) == 0


@pytest.mark.parametrize("padding", [None, 3])
def test_rows_of_features_that_differ_in_length_match_torch(store, padding):
    (a, plain_a), (b, plain_b) = filled(store), filled(store, rows=40, dim=17)
    plain, lengths = [plain_a.requires_grad_(), plain_b.requires_grad_(), plain_a], [9, 0, 4]
    ids = torch.tensor([3, 1, 1, 0, 3, 2, 4, 3, 1, 1, 3, 5, 0])
    expected = [F.embedding(*pair, padding) for pair in zip(ids.split(lengths), plain, strict=True)]
    forward = store.start(Lookup([a, b, a], ids, lengths=lengths, padding_idx=padding))
    torch.testing.assert_close([rows.cpu() for rows in forward.wait()], expected)

    upstream = [torch.randn_like(rows) for rows in expected]
    torch.autograd.backward(expected, upstream)
    gradients = forward.backward(upstream, [a, b])
    check(gradients[a], plain_a.grad)
    check(gradients[b], plain_b.grad)
    assert forward.backward([None, upstream[1], None], [a]) == {}


def test_ids_may_be_stacked_by_feature_or_have_a_bag_in_each_row(store):
    (table, plain), ids = filled(store), torch.tensor([[3, 1, 1], [0, 2, 3]])
    stacked = store.start(Lookup([table, table], ids)).wait()
    torch.testing.assert_close(torch.stack(stacked).cpu(), plain[ids])
    [pooled] = store.start(Lookup([table], ids, mode="mean", padding_idx=1)).wait()
    torch.testing.assert_close(pooled.cpu(), F.embedding_bag(ids, plain, padding_idx=1))


@pytest.mark.parametrize("mode", ["rows", "sum"])
def test_a_lookup_has_the_ids_and_rows_of_its_start_whenever_it_is_awaited(store, mode):
    (table, plain), ids = filled(store), torch.tensor([[3], [1]])
    first = store.start(Lookup([table], ids, mode=mode))
    with pytest.raises(IndexError, match=f"id {ROWS} is out of range"):
        store.start(Lookup([table], ids + ROWS - 3, mode=mode))
    table.write(ids[:, 0], torch.ones(2, DIM))
    second = store.start(Lookup([table], ids, mode=mode))
    ids.zero_()
    assert second.wait()[0].eq(1).all()
    torch.testing.assert_close(first.wait()[0].cpu().view(2, DIM), plain[[3, 1]])


@pytest.mark.parametrize("mode", ["sum", "mean", "max", "weighted"])
def test_pooling_and_its_gradient_match_torch(store, mode):
    (a, plain_a), (b, plain_b) = filled(store), filled(store, rows=40, dim=17)
    tables, plain = [a, b, a], [plain_a.requires_grad_(), plain_b.requires_grad_(), plain_a]
    ids, offsets = random_bags(ROWS, 3 * 6)
    weights, mode = (torch.randn(len(ids)), "sum") if mode == "weighted" else (None, mode)
    expected = torch.cat(
        [
            F.embedding_bag(ids, weight, offsets[:-1], mode=mode, per_sample_weights=weights)[own]
            for weight, own in zip(plain, torch.arange(18).view(3, 6), strict=True)
        ],
        dim=1,
    )
    out, backward = pool(store, tables, Bags(ids, offsets, weights, mode))
    torch.testing.assert_close(out.cpu(), expected)

    upstream = torch.randn_like(expected)
    expected.backward(upstream)
    gradients = [*backward(upstream, [b, a]), *backward(upstream, [a])]
    upstream.zero_()
    for gradient, table, weight in zip(
        gradients, [b, a, a], [plain_b, plain_a, plain_a], strict=True
    ):
        assert gradient.sparse and gradient.colocated(table)
        check(gradient, weight.grad)


def test_gradients_accumulate_and_stay_independent(store):
    table, _ = filled(store)
    first, second = (gradient_of(store, table, torch.tensor(ids)) for ids in ([1, 2, 2], [2, 9]))
    first.accumulate(second)
    second.write(range(9, 10), torch.full((1, DIM), 10.0))
    first.accumulate(second)
    assert first.read(torch.tensor([0, 1, 2, 9]))[:, 0].tolist() == [0, 1, 4, 11]
    assert sum(shard.grad_rows for shard in store.stats(table, first)) == 3
    assert as_tensor(second.written()).tolist() == [2, 9]


def stepped(rule, step, rows, gradient, state):
    """Some rows and their state after a step, by the textbook's formulas."""
    if rule.name == "adam":
        mean = rule.beta1 * state[0] + (1 - rule.beta1) * gradient
        square = rule.beta2 * state[1] + (1 - rule.beta2) * gradient**2
        size = rule.lr * (1 - rule.beta2**step) ** 0.5 / (1 - rule.beta1**step)
        decayed = rows * (1 - rule.lr * rule.weight_decay)
        return decayed - size * mean / (square.sqrt() + rule.eps), mean, square
    gradient = gradient + rule.weight_decay * rows
    if rule.name == "sgd":
        return (rows - rule.lr * gradient,)
    squares = gradient**2 if rule.name == "adagrad" else (gradient**2).mean(1, keepdim=True)
    return rows - rule.lr * gradient / ((state[0] + squares).sqrt() + rule.eps), state[0] + squares


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("read_first", [False, True])
@pytest.mark.parametrize(
    ("name", "widths"),
    [("sgd", []), ("adagrad", [DIM]), ("rowwise_adagrad", [1]), ("adam", [DIM, DIM])],
)
def test_an_update_follows_its_formula_in_the_rows_that_were_used(
    store, name, widths, read_first, dtype
):
    rule = Rule(name, 0.1, 1e-2, 0.3, *((0.9, 0.99) if name == "adam" else ()))
    table, values = filled(store, dtype=dtype)
    state = tuple(store.create(Spec(ROWS, w, torch.float32), colocate_with=table) for w in widths)
    expected = [values.clone(), *(torch.zeros(ROWS, width) for width in widths)]
    for step in (1, 2):
        ids = torch.randint(0, ROWS - 1, (30,))
        upstream = torch.randint(-8, 9, (30, DIM)).to(dtype) / 4  # whose sums are exact
        _, backward = pool(store, [table], Bags(ids, torch.arange(31)))
        [gradient] = backward(upstream, [table])
        if read_first:
            gradient.written()
        store.update(rule, [Update(table, gradient, state, step)])

        total, used = torch.zeros(ROWS, DIM, dtype=dtype).index_add_(0, ids, upstream), ids.unique()
        rows, *sums = (each[used].double() for each in expected)
        after = stepped(rule, step, rows, total[used].double(), sums)
        for each, own, changed in zip((table, *state), expected, after, strict=True):
            own[used] = changed.to(own.dtype)
            check(each, own)
        check(gradient, total)
    assert torch.equal(table.read(ALL)[-1].cpu(), values[-1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_stochastic_rounding_depends_only_on_the_seed_and_the_row(store, dtype):
    values, ids, results = torch.randn(ROWS, DIM).to(dtype), torch.randint(0, ROWS, (30,)), []
    for place, seed in ((store, 5), (Oracle(), 5), (Oracle(), 6)):
        table = place.create(Spec(ROWS, DIM, dtype))
        table.write(ALL, values)
        update = Update(table, gradient_of(place, table, ids), seed=seed)
        place.update(Rule("sgd", 2**-12), [update])  # exact in float32
        results.append(table.read(ALL).cpu())
    assert torch.equal(results[0], results[1]) and not torch.equal(results[0], results[2])


def test_a_dense_gradient_updates_every_row(store):
    table, values = filled(store)
    gradient = store.create(table.spec, lazy=True, colocate_with=table)
    gradient.fill(Init("constant", 2.0))
    store.update(Rule("sgd", 0.5), [Update(table, gradient)])
    check(table, values - 1)


def test_a_visit_reaches_each_row_once(store):
    def number_the_rows(piece):
        rows, dim = piece.spec[:2]
        numbers = piece.spec.global_ids(torch.arange(rows))
        piece.write(range(rows), numbers.float()[:, None].repeat(1, dim))
        return rows

    table, _ = filled(store)
    assert sum(store.visit(number_the_rows, [table], writes=[table])) == ROWS
    check(table, torch.arange(ROWS).float()[:, None].repeat(1, DIM))


def test_a_local_store_pickles_as_its_arguments(tmp_path):
    for store in (pmt.Host(), pmt.Host(lazy=True), pmt.Disk(tmp_path, lazy=True), UvmOnCpu("cpu")):
        assert repr(pickle.loads(pickle.dumps(store))) == repr(store)
