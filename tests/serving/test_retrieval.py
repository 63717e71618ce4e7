"""A model that calls `pmt.topk` is served with the live model's results."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pmt
from bench.serving import torch_alone
from pmt.exporter.quantize import QUANTIZERS
from pmt.serving.compiled import CompiledTables
from pmt.tensor import retrieval
from tests.ray_fixtures import in_process

DIM, K, PADDING = 6, 5, 3


@pytest.fixture(autouse=True)
def many_blocks(monkeypatch):
    monkeypatch.setattr("pmt.store.blocks.BLOCK_ELEMENTS", 512)


class Towers(nn.Module):
    """The items share a bank with a table before them and one after, whose rows would win."""

    def __init__(self, storage=None, rows=200, k=K, **options):
        super().__init__()
        self.users = pmt.Embedding(rows, DIM, storage=storage)
        self.items = pmt.Embedding(rows, DIM, PADDING, storage=storage, **options)
        self.other = pmt.Embedding(rows, DIM, storage=storage)
        self.k, self.ids = k, torch.arange(150) * (rows // 200) + PADDING
        with torch.no_grad():
            self.users.weight[torch.arange(20)] = torch.rand(20, DIM) * 9
            self.items.weight[self.ids] = torch.randn(50, DIM).repeat(3, 1)  # with ties
            self.items.weight[PADDING] = self.other.weight[0] = 50.0

    def forward(self, users, seen):
        return pmt.topk(self.items.weight, self.users(users), self.k, exclude=seen)

    def request(self, batch=4, seen=3):
        """It leaves out some of each user's best items."""
        users = torch.randint(20, (batch,))
        best = pmt.topk(self.items.weight, self.users(users), seen).ids
        return users, best.masked_fill(torch.rand(best.shape) < 0.3, -1)


def as_stored(table, quantize):
    ids = pmt.held_ids(table.weight)
    rows = table.weight.detach()[ids]
    return ids, QUANTIZERS[quantize].pack(rows)[1] if quantize else rows


def assert_serves(served, model, quantize=None):
    """Against a stable sort of all scores, and against the live model."""
    (ids, items), (_, queries) = (as_stored(x, quantize) for x in (model.items, model.users))
    for size in (1, 1), (7, 9), (2, 0), (0, 2):
        users, seen = model.request(*size)
        scores = (queries[users].double() @ items.double().T).float()
        scores[(ids == PADDING) | (ids == seen[:, :, None]).any(1)] = -torch.inf
        scores, order = scores.sort(descending=True, stable=True)
        found = served(users, seen)
        torch.testing.assert_close(found, (scores[:, :K], ids[order[:, :K]]))
        if not quantize:
            torch.testing.assert_close(found, tuple(model(users, seen)), rtol=0, atol=0)


def test_a_table_in_any_storage_is_searched_as_it_is_live(storage, tmp_path):
    model = Towers(storage)
    report = pmt.export(model, model.request(), tmp_path / "export")
    assert report.max_difference == 0 and report.requests >= 6
    assert_serves(pmt.load_exported(tmp_path / "export"), model)


@pytest.mark.parametrize(
    "lazy, shards, quantize",
    [(True, 0, None), (True, 3, "int8"), (False, 0, "int4"), (False, 2, None)],
)
def test_deltas_add_change_and_remove_candidates(lazy, shards, quantize, tmp_path):
    storage = in_process(shards, pmt.Host(lazy=lazy)) if shards else pmt.Host(lazy=lazy)
    model = Towers(storage, 2**40 if lazy else 200)
    pmt.export(model, model.request(), tmp_path / "0", quantize=quantize)
    served, items = pmt.load_exported(tmp_path / "0", warm=True), model.items.weight
    assert_serves(served, model, quantize)
    for number in 1, 2:  # the second brings back rows that the first removed, and the reverse
        best = model(torch.arange(20), None).ids.unique()
        ids = torch.cat([torch.tensor([number, 198, 199]), model.ids[1 :: 3 + number]]).unique()
        with torch.no_grad():
            items[ids] = torch.randn(len(ids), DIM) * 2 * number
        if lazy:
            pmt.evict(items, ids=best[::2])
        path, base = tmp_path / str(number), tmp_path / str(number - 1)
        pmt.export(model, model.request(), path, base=base, quantize=quantize)
        served.update(path)
        assert_serves(served, model, quantize)
    assert_serves(pmt.load_exported(path), model, quantize)
    assert pmt.check_export(model, path, [model.request()]).requests == 1


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_background_export_holds_the_candidates_of_its_instant(quantize, tmp_path):
    model = Towers(pmt.Host(lazy=True), 2**40)
    request = model.request()
    pmt.export(model, request, tmp_path / "now", quantize=quantize, check=False)
    exporting = pmt.export(model, request, tmp_path / "later", quantize=quantize, wait=False)
    with torch.no_grad():
        model.items.weight[7] = 99.0
    assert exporting.result().requests >= 6
    now, later = (pmt.load_exported(tmp_path / name)(*request) for name in ("now", "later"))
    torch.testing.assert_close(later, now, rtol=0, atol=0)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_the_check_notices_a_wrong_search(quantize, tmp_path, monkeypatch):
    def forgetful(self, table, queries, k, exclude):
        return retrieval.search(self.rows(table), queries, k, exclude[:, -1:])

    model = Towers(pmt.Host(lazy=True), 2**40)
    monkeypatch.setattr(CompiledTables, "search", forgetful)
    with pytest.raises(pmt.Error, match="nothing was exported, since the export differs"):
        pmt.export(model, model.request(), tmp_path / "export", quantize=quantize)


def test_too_few_rows_and_bad_requests(tmp_path):
    model = Towers(pmt.Host(lazy=True), k=150)
    pmt.export(model, model.request(), tmp_path)
    served, users = pmt.load_exported(tmp_path), torch.tensor([1, 2])
    seen = torch.tensor([[4, 5, 4], [PADDING, -1, 199]])
    scores, ids = served(users, seen)
    assert (ids == -1).sum(1).tolist() == [3, 1] and torch.equal(ids == -1, scores.isneginf())
    torch.testing.assert_close((scores, ids), tuple(model(users, seen)))
    with pytest.raises(IndexError, match=r"id 200 to exclude .* 'items\.weight'"):
        served(users, seen + 1)
    with pytest.raises(ValueError, match="seen"):
        served(users, seen[:1])
    with pytest.raises(RuntimeError, match=r"calls pmt\.topk .* only pmt\.load_exported serves"):
        torch_alone(tmp_path)(users, seen)
    model.k = 151
    with pytest.raises(pmt.Error, match=r"k is 151, but .* holds 150 rows"):
        pmt.export(model, (users, seen), tmp_path, check=False)


class Reranker(nn.Module):
    """It names its padding row only in a lookup, and looks up what it has found."""

    def __init__(self, dtype):
        super().__init__()
        self.items = nn.Parameter(pmt.from_tensor(torch.randn(90, DIM).to(dtype)))
        self.items.data[-1] = 9.0

    def forward(self, history):
        queries = F.embedding(history, self.items, padding_idx=-1).sum(1).abs()
        plain = pmt.topk(self.items, queries, K).ids
        fresh = pmt.topk(self.items.detach(), queries, K, exclude=history)
        return {"plain": plain, "fresh": fresh.scores, "rows": F.embedding(fresh.ids, self.items)}


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_model_may_go_on_with_what_it_has_found(dtype, tmp_path):
    model = Reranker(dtype)
    pmt.export(model, (torch.randint(90, (3, 4), dtype=torch.int32),), tmp_path, check=False)
    history = torch.randint(90, (8, 2), dtype=torch.int32)
    found = pmt.load_exported(tmp_path)(history)
    torch.testing.assert_close(found, model(history))
    assert 89 not in found["plain"]


@pytest.mark.parametrize("target", ["aoti", "onnx", "executorch"])
def test_other_targets_refuse(target, tmp_path):
    model = Towers()
    with pytest.raises(pmt.Error, match=r"calls pmt\.topk on table 'items\.weight'"):
        pmt.export(model, model.request(), tmp_path, target=target)


def test_a_table_whose_lookups_shrink_its_rows_is_refused(tmp_path):
    model = Towers(max_norm=1.0)
    model.users = model.items
    with pytest.raises(pmt.Error, match="with max_norm"):
        pmt.export(model, model.request(), tmp_path)
