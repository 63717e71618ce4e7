"""Rows that a table does not hold keep their exact value, and are not held without need."""

import pickle

import pytest
import torch
import torch.nn.functional as F

import pmt
from tests.helpers import assert_same, rows_held, twin_tables
from tests.ray_fixtures import in_process
from tests.tensor.test_operations import each

HUGE = 2**38


@pytest.fixture(params=["lazy", "sharded"])
def lazy(request):
    store = pmt.Host(lazy=True)
    return store if request.param == "lazy" else in_process(3, on=store)


def sparse_gradient(w, ids):
    return torch.autograd.grad(F.embedding(torch.tensor(ids), w, sparse=True).square().sum(), w)[0]


@pytest.mark.parametrize(
    "expression",
    each("""
        g * nan | nan * g | g * inf | g.mul_(nan) | g.mul_(torch.tensor(inf)) | g / 0 | g.div_(nan)
        torch.tensor(nan) * g | g * -2 | g * bad | bad * g | g * bad[0] | g.mul_(bad) | g * table
        table * g | g * (other * nan) | g.add(other, alpha=nan) | g.sub_(other, alpha=inf)
        w.add_(g, alpha=nan) | w.sub(g, alpha=inf) | bad.add(g, alpha=-inf)
        torch._foreach_mul([g], nan)[0]
    """),
)
def test_nan_and_infinity_reach_only_the_rows_of_a_sparse_gradient(storage, expression):
    bad = torch.randn(20, 4).index_fill_(1, torch.tensor([1]), torch.nan)
    names, results = {"torch": torch, "nan": torch.nan, "inf": torch.inf, "bad": bad}, []
    tables = twin_tables(storage, requires_grad=True)
    for w, table in zip(tables, (pmt.from_tensor(bad, storage), bad), strict=True):
        g, other = sparse_gradient(w, [3, 5]), sparse_gradient(w, [5, 9])
        own = {"w": w.detach(), "g": g, "other": other, "table": table}
        results.append(eval(expression, names | own))
    assert results[0].is_sparse == results[1].is_sparse
    assert_same(*results, equal_nan=True)


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, pmt.optim.SGD])
@pytest.mark.parametrize("sparse", [False, True])
def test_a_step_with_a_gradient_times_nan_spoils_the_rows_that_torch_does(
    storage, optimizer, sparse
):
    tables = twin_tables(storage, requires_grad=True)
    for w, make in zip(tables, (optimizer, torch.optim.SGD), strict=True):
        F.embedding(torch.tensor([3]), w, sparse=sparse).sum().backward()
        w.grad *= torch.nan
        make([w], lr=0.1).step()
    assert tables[1].isnan().any(1).sum() == (1 if sparse else 20)
    assert_same(*tables, equal_nan=True)


def seeded_table(rows, storage, written):
    torch.manual_seed(1)
    w = pmt.table(rows, 4, storage=storage).normal_()
    w[torch.tensor(written)] = torch.tensor(written, dtype=torch.float32)[:, None].expand(-1, 4)
    return w


@pytest.mark.parametrize("rows", [50, HUGE])
def test_growing_a_lazy_table_copies_only_the_written_rows(lazy, rows):
    smaller, larger = seeded_table(rows, lazy, [3, 7]), seeded_table(2 * rows, lazy, [9, rows + 1])
    larger[:rows] = smaller
    assert pmt.held_ids(larger).tolist() == [3, 7, 9, rows + 1]
    assert torch.equal(larger[:50], smaller[:50]) and larger[rows + 1, 0] == rows + 1


@pytest.mark.parametrize("shrink", [torch.clone, lambda view: torch.empty_like(view).copy_(view)])
def test_shrinking_a_lazy_table_copies_only_the_written_rows(lazy, shrink):
    larger = seeded_table(2 * HUGE, lazy, [3, HUGE + 1])
    smaller = shrink(larger[:HUGE])
    assert pmt.held_ids(smaller).tolist() == [3] and torch.equal(smaller[:50], larger[:50])


def test_rows_of_one_constant_are_copied_to_any_place_without_being_held(lazy):
    source, target = (pmt.table(HUGE, 4, storage=lazy).fill_(2) for _ in range(2))
    source[5], target[7], target[8] = 1, 3, 4
    target[1::2] = source[: HUGE // 2]
    assert pmt.held_ids(target).tolist() == [7, 8, 11]
    assert target[6:13, 0].tolist() == [2, 2, 4, 2, 2, 1, 2]


@pytest.mark.parametrize(
    "statement",
    each("""
        a[5:25] = b | a[::2] = b | a[:20] = b * 2 | a[:20] = b.double() | a[:20] = b[:1]
        a[:20, :2] = b[:, :2] | b[:] = a[3:23] | a[:20] = b.normal_() | a[:4] = b[:4].T
    """),
)
def test_a_copy_between_lazy_tables_whose_unwritten_rows_differ_writes_them(lazy, statement):
    a, b = seeded_table(40, lazy, [9, 30]), seeded_table(20, lazy, [3, 7])
    plain = {"a": a.full_tensor(), "b": b.full_tensor()}
    exec(statement, {"a": a, "b": b})
    if "normal_" in statement:
        plain["b"], statement = b.full_tensor(), "a[:20] = b"
    exec(statement, plain)
    assert torch.equal(a, plain["a"]) and torch.equal(b, plain["b"])


@pytest.mark.parametrize(
    ("view", "rows"),
    [
        ("w[::2**36].diagonal()", [0, 2**36, 2**37, 3 * 2**36]),
        ("w.view(-1)[::2**38 + 1]", [0, 2**36, 2**37, 3 * 2**36]),
        ("w.view(2, -1, 4)[:, 5:7]", [5, 6, 2**37 + 5, 2**37 + 6]),
        ("w.view(2, -1)[:, 2:6].T", [0, 1, 2**37, 2**37 + 1]),
    ],
)
def test_a_view_with_gaps_touches_only_its_own_rows(lazy, view, rows):
    w = pmt.table(HUGE, 4, storage=lazy).normal_()
    before, values = w[torch.tensor(rows)], eval(view).clone()
    assert torch.isin(values, before).all() and values.unique().numel() == values.numel()
    eval(view).add_(100)
    assert pmt.held_ids(w).tolist() == rows and torch.equal(eval(view), values + 100)
    assert (w[torch.tensor(rows)] != before).sum() == values.numel()


@pytest.mark.parametrize(
    "view", ["w[::5].diagonal()", "w.view(-1)[3::9]", "w.view(2, 10, 4)[:, 5:7, 1:].mT"]
)
def test_a_view_with_gaps_reads_and_writes_as_in_torch(storage, small_blocks, view):
    results = []
    for w in twin_tables(storage):
        part = eval(view)
        part.copy_(part.clone() * torch.arange(part.numel()).view(part.shape))
        results.append(w)
    assert_same(*results)


def test_an_expanded_view_with_gaps_cannot_be_written():
    w = pmt.table(20, 4, storage=pmt.Host(lazy=True))
    with pytest.raises(RuntimeError):
        w[::5].diagonal().expand(2, 4).copy_(torch.randn(2, 4))
    assert rows_held(w) == 0


def test_the_gradient_of_a_diagonal_holds_its_rows():
    w = pmt.table(HUGE, 4, storage=pmt.Host(lazy=True)).requires_grad_()
    (w.diagonal().sum() + w[:: 2**36].diagonal().sum()).backward()
    assert rows_held(w.grad) == 7 and w.grad[0, 0] == 2 and w.grad[2**36, 1] == 1


@pytest.mark.parametrize("value", [2**53 + 1, -(2**53) - 1, 2**63 - 1])
@pytest.mark.parametrize(
    "expression",
    each("""
        full | full.clone() | full - 2 * full.sign() | full.long().fill_(value) | full.max()
        zeros.fill_(torch.tensor(value)) | zeros + value | zeros.copy_(full) | zeros.add_(full)
        pickle.loads(pickle.dumps(full))
    """),
)
def test_integers_beyond_a_floats_precision_are_exact(storage, expression, value):
    results = []
    for w in twin_tables(storage):
        full, zeros = (torch.full_like(w, each, dtype=torch.long) for each in (value, 0))
        names = {"torch": torch, "pickle": pickle, "full": full, "zeros": zeros, "value": value}
        results.append(eval(expression, names))
    assert_same(*results)


def test_a_checkpoint_keeps_such_an_integer(tmp_path):
    def module(value):
        bag = pmt.EmbeddingBag(20, 4, storage=pmt.Host(lazy=True))
        bag.register_buffer("stamps", torch.full_like(bag.weight, value, dtype=torch.long))
        return bag

    pmt.save(tmp_path / "run", module(2**53 + 1))
    pmt.load(tmp_path / "run", loaded := module(0))
    assert loaded.stamps[7, 1].item() == 2**53 + 1


@pytest.mark.parametrize("same", [torch.equal, torch.allclose])
@pytest.mark.parametrize("start", [lambda w, n: w.fill_(n), lambda w, n: w.normal_(n)])
def test_tables_that_differ_only_in_their_initial_values_are_not_equal(storage, same, start):
    a, b = (start(pmt.table(20, 4, storage=storage), number) for number in (1, 2))
    a[3] = b[3] = 5.0
    assert not same(a, b)
    assert same(a, a.clone())
