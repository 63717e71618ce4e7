"""`topk`, `held_ids` and `stats` say the same of a table wherever it is."""

import pytest
import torch
from torch import nn

import pmt
from pmt.tensor import retrieval
from tests.ray_fixtures import in_process


@pytest.fixture(autouse=True)
def many_blocks(monkeypatch):
    monkeypatch.setattr("pmt.store.blocks.BLOCK_ELEMENTS", 1024)
    monkeypatch.setattr(retrieval, "_SCORES_AT_ONCE", 512)
    monkeypatch.setattr(retrieval, "_QUERIES_AT_ONCE", 4)


def check(w, rows, queries, k, ids=None):
    """Compare with a stable sort of all scores."""
    dtype = torch.float64 if torch.float64 in (rows.dtype, queries.dtype) else torch.float32
    products = (queries.double()[:, None] * rows.double()).sum(2).to(dtype)
    scores, order = products.sort(descending=True, stable=True)
    expected = scores[:, :k], (order if ids is None else ids[order])[:, :k]
    found = pmt.topk(w, queries, k)
    torch.testing.assert_close(tuple(found), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_the_best_rows_are_found(storage, dtype):
    rows = torch.randn(701, 9).to(dtype)
    w = pmt.from_tensor(rows, storage)
    for k in 0, 1, 40, 300, 701:
        check(w, rows, torch.randn(5, 9).to(dtype), k)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("distinct", [1, 5, 100])
def test_equal_rows_come_in_the_order_of_their_ids(storage, distinct, dtype):
    rows = torch.randn(distinct, 19, dtype=dtype)[torch.randint(distinct, (603,))]
    queries = torch.randn(5, 19, dtype=dtype)
    queries[2] = 0
    check(pmt.from_tensor(rows, storage), rows, queries, 10)


def test_rows_that_differ_by_less_than_a_products_rounding(storage):
    rows = torch.randn(64) + 1e-7 * torch.randn(400, 64)
    check(pmt.from_tensor(rows, storage), rows, torch.randn(5, 64), 3)


@pytest.mark.parametrize("count", [3, 200])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_nan_and_infinity_rank_as_in_torch(storage, count, value):
    rows, queries = torch.randn(600, 4), torch.randn(4, 4)
    rows[torch.randperm(600)[:count], 0] = queries[1, 1] = value
    check(pmt.from_tensor(rows, storage), rows, queries, 10)


def test_the_usual_search_scans_once_and_copies_only_its_shortlist(monkeypatch):
    w = pmt.from_tensor(torch.randn(2000, 8))
    read, copied = w._table.read, []
    monkeypatch.setattr(w._table, "read", lambda ids: copied.append(len(ids)) or read(ids))
    monkeypatch.setattr(torch.Tensor, "copy_", None)  # which only the exact scan calls
    pmt.topk(w, torch.randn(2, 8), 4)
    assert sum(copied) == 2 * (4 + retrieval._SPARE)


@pytest.mark.parametrize("count", [1, 200])
@pytest.mark.parametrize("shards", [0, 3])
def test_a_lazy_table_is_searched_in_the_rows_that_it_holds(shards, count):
    lazy = pmt.Host(lazy=True)
    w = pmt.table(2**40, 4, storage=in_process(shards, lazy) if shards else lazy).fill_(100)
    assert pmt.held_ids(w).tolist() == []
    ids, rows = torch.randint(2**40, (count + 1,)).unique(), torch.randn(count + 1, 4)
    w[ids] = rows
    pmt.evict(w, ids=ids[:1])
    assert torch.equal(pmt.held_ids(w), ids[1:])
    check(w, rows[1:], torch.rand(3, 4), min(count, 7), ids[1:])
    with pytest.raises(pmt.Error, match=f"holds {count} rows; a lazy table"):
        pmt.topk(w, torch.rand(3, 4), count + 1)


def test_queries_of_any_kind(storage):
    rows = torch.randn(100, 4)
    w = nn.Parameter(pmt.from_tensor(rows, storage))
    for queries in torch.randn(4, 6).T, torch.randn(0, 4), rows[:3].half(), rows[:3].double():
        check(w, rows, queries, 5)
    with torch.autocast("cpu"):
        check(w, rows, rows[:3], 5)
    found = pmt.topk(w, w, 5)
    assert not found.scores.requires_grad
    assert torch.equal(found.ids, pmt.topk(w, rows, 5).ids)


@pytest.mark.parametrize(
    "queries, k, error, message",
    [
        (torch.ones(4), 1, ValueError, r"shape \(n, 4\)"),
        (torch.ones(2, 3), 1, ValueError, r"not \(2, 3\)"),
        (torch.ones(2, 4).long(), 1, pmt.Error, "floats, not torch.int64"),
        (torch.ones(2, 4, device="meta"), 1, pmt.Error, "meta"),
        ([[1.0] * 4], 1, TypeError, "not list"),
        (torch.ones(2, 4), -1, ValueError, "negative"),
        (torch.ones(2, 4), 1.5, TypeError, "integer"),
        (torch.ones(2, 4), 6, pmt.Error, "k is 6, but the table holds 5 rows$"),
    ],
)
def test_bad_input_is_named(queries, k, error, message):
    with pytest.raises(error, match=message):
        pmt.topk(pmt.table(5, 4), queries, k)


def test_held_ids_and_stats_of_a_model(storage):
    model = nn.Sequential(pmt.Embedding(7, 2, storage=storage), nn.Linear(2, 1))
    weight = model[0].weight
    model(torch.tensor([5, 1])).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert pmt.held_ids(weight).tolist() == ([1, 5] if weight._table.lazy else [*range(7)])
    assert pmt.held_ids(weight.grad).tolist() == [1, 5]
    assert pmt.stats(model) == {"0.weight": pmt.stats(weight)}
    assert pmt.stats(model[1]) == {}


@pytest.mark.parametrize("k", [1, 12, 120])
def test_excluded_and_padding_rows_are_left_out(storage, k):
    rows, queries = torch.randn(40, 4).repeat(3, 1), torch.rand(6, 4)
    rows[7], rows[100:103, 0], rows[[9, 60], 1] = 9, -torch.inf, torch.nan
    w = pmt.Embedding.from_pretrained(rows, padding_idx=7, storage=storage).weight
    scores, order = (queries.double() @ rows.double().T).float().sort(descending=True, stable=True)
    exclude = order[:, torch.randint(30, (25,))].masked_fill(torch.rand(6, 25) < 0.3, -1).int()
    exclude[0], exclude[1] = -1, 7
    for given in exclude, exclude[:, :0], None:
        found = pmt.topk(w, queries, k, exclude=given)
        for n in range(6):
            kept = (order[n] != 7) & ~torch.isin(order[n], -1 if given is None else given[n])
            ids = torch.cat([order[n][kept], torch.full((k,), -1)])[:k]
            best = torch.cat([scores[n][kept], torch.full((k,), -torch.inf)])[:k]
            torch.testing.assert_close(
                (found.scores[n], found.ids[n]), (best, ids), rtol=0, atol=0, equal_nan=True
            )


@pytest.mark.parametrize(
    "exclude, error, message",
    [
        (torch.tensor([1, 2]), ValueError, r"shape \(2, m\)"),
        (torch.tensor([[1, 2]]), ValueError, r"not \(1, 2\)"),
        (torch.ones(2, 1), TypeError, "not torch.float32"),
        ([[1], [2]], TypeError, "not list"),
        (torch.tensor([[1], [5]]), IndexError, "id 5 to exclude"),
        (torch.tensor([[-2], [0]]), IndexError, "id -2 to exclude"),
    ],
)
def test_bad_ids_to_exclude_are_named(exclude, error, message):
    with pytest.raises(error, match=message):
        pmt.topk(pmt.table(5, 4), torch.ones(2, 4), 1, exclude=exclude)


def test_it_works_under_another_default_device_and_in_compiled_code():
    w, queries = pmt.Embedding(50, 4, padding_idx=0).weight, torch.randn(3, 4)
    exclude = pmt.topk(w, queries, 2).ids
    expected = pmt.topk(w, queries, 7).ids[:, 2:]

    def find(queries):
        return pmt.topk(w, queries * 2, 5, exclude=exclude).ids

    with torch.device("meta"):
        assert torch.equal(find(queries), expected)
    assert torch.equal(torch.compile(find, backend="eager")(queries), expected)


@pytest.mark.parametrize("how", ["attribute", "tie", "load", "export"])
def test_a_padding_row_is_left_out_before_any_lookup_has_named_it(how, tmp_path):
    class Search(torch.nn.Module):
        def __init__(self, items):
            super().__init__()
            self.items = items

        def forward(self, queries):
            return pmt.topk(self.items.weight, queries, 1).ids

    rows, queries = torch.tensor([[9.0], [1.0], [2.0]]), torch.ones(2, 1)
    search = Search(pmt.Embedding.from_pretrained(rows))
    if how == "tie":
        pmt.Embedding(3, 1, padding_idx=0).weight = search.items.weight
    else:
        if how != "attribute":
            search = pmt.manage(Search(torch.nn.Embedding.from_pretrained(rows)))
        search.items.padding_idx = 0
    if how == "load":
        pmt.save(tmp_path, search)
        pmt.load(tmp_path, search)
    if how == "export":
        pmt.export(search, (queries,), tmp_path)
        search = pmt.load_exported(tmp_path)
    assert search(queries).tolist() == [[2], [2]]
