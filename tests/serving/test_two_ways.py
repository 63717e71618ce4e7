"""The kernels, the standalone program and the live model agree on random models and requests."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pmt
from bench.serving import torch_alone
from pmt_kernels import serving, threads
from tests.helpers import random_bags

ROWS, LONGEST = 50, 6
MODES = ["sum", "mean", "max"]


class RandomModel(nn.Module):
    def __init__(self, rng, dims, dtype):
        super().__init__()
        tables = {
            f"t{n}": (ROWS + n, dim) for n, dim in enumerate(rng.sample(dims * 2, 2 * len(dims)))
        }
        self.collection = pmt.EmbeddingBagCollection(tables, mode=rng.choice(MODES), dtype=dtype)
        for bag in rng.sample(list(self.collection.embedding_bags.values()), len(dims)):
            bag.weight = nn.Parameter(pmt.table(*bag.weight.shape, dtype, pmt.Host(lazy=True)))
            nn.init.uniform_(bag.weight, -rng.random(), rng.random())
        for weight in self.parameters():
            ids = torch.randperm(ROWS)[: rng.choice([0, 20, ROWS])]
            weight.data[ids] = torch.randn(len(ids), weight.shape[1]).to(dtype)
        self.options = [
            {"mode": rng.choice(MODES), "padding_idx": rng.choice([None, None, 3])} for _ in tables
        ]

    def forward(self, ids, offsets, scales, grid):
        results = [self.collection(ids, offsets)]
        for w, options in zip(self.parameters(), self.options, strict=True):
            weights = scales if options["mode"] == "sum" else None
            results += [
                F.embedding(grid, w),
                F.embedding_bag(grid, w, **options),
                F.embedding_bag(ids, w, offsets[:-1], per_sample_weights=weights, **options),
            ]
        return results

    def request(self, batch, longest=LONGEST):
        ids, offsets = random_bags(ROWS, len(self.options) * batch, longest)
        scales = torch.rand(len(ids)).to(next(self.parameters()).dtype)
        return ids, offsets, scales, torch.randint(ROWS, (batch, 3))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("seed", "dims", "dtype", "quantize"),
    [
        (0, [5, 4], torch.float32, None),
        (1, [5, 4], torch.float32, "int4"),
        (2, [16], torch.float32, "int8"),
        slow(3, [1, 3, 17, 32], torch.float32, "int4"),
        slow(4, [2, 64, 67], torch.float32, "int8"),
        slow(5, [128, 65], torch.bfloat16, "int4"),
        slow(6, [70], torch.float16, None),
        slow(7, [6], torch.float64, "int8"),
    ],
)
def test_both_ways_give_the_live_result(tmp_path, seed, dims, dtype, quantize):
    torch.manual_seed(seed)
    model = RandomModel(random.Random(seed), dims, dtype)
    report = pmt.export(model, model.request(3), tmp_path, quantize=quantize)
    kernels, standalone = pmt.load_exported(tmp_path), torch_alone(tmp_path)
    rounding = 1e-5 + 8 * LONGEST * torch.finfo(dtype).eps
    for batch, longest in [(1, 0), (1, 2), (4, 1), (9, LONGEST), (3000, LONGEST)]:
        request = model.request(batch, longest)
        with torch.no_grad():
            ours, theirs, live = kernels(*request), list(standalone(*request)), model(*request)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=rounding)
        torch.testing.assert_close(ours, live, rtol=0, atol=rounding + LONGEST * report.max_error)
        torch.testing.assert_close(ours[1], live[1], rtol=0, atol=rounding + report.max_error)

    for place, value, error in [
        (0, ROWS + 99, IndexError),
        (0, -(2**63), IndexError),
        (3, -1, IndexError),
        (1, 2**62, ValueError),
        (1, -1, ValueError),
    ] * 3:
        request = model.request(3000)
        request[place].view(-1)[torch.randint(request[place].numel(), ())] = value
        cause = f"id {value} is out of range for table 'collection|offsets must"
        with pytest.raises(error, match=cause):
            kernels(*request)
        with pytest.raises(RuntimeError, match=r"out of range|offsets must"):
            standalone(*request)


class Fields(nn.Module):
    def __init__(self, fields, lazy):
        super().__init__()
        storage = pmt.Host(lazy)
        self.tables = nn.ModuleList(pmt.Embedding(9, 4, storage=storage) for _ in range(fields))

    def forward(self, ids):
        return torch.cat([t(ids[:, n]) for n, t in enumerate(self.tables)], 1)


@pytest.mark.parametrize("lazy", [False, True])
def test_tables_that_are_looked_up_together_share_one_call(tmp_path, monkeypatch, lazy):
    def count_ops(fields):
        pmt.export(Fields(fields, lazy), (torch.ones(2, fields).long(),), tmp_path)
        return len(torch.export.load(tmp_path / "model.pt2").graph.nodes)

    assert count_ops(12) - count_ops(2) == 10  # a getitem for each field
    served, launches, run = pmt.load_exported(tmp_path), [], threads.run
    monkeypatch.setattr(threads, "run", lambda *args: launches.append(args[0]) or run(*args))
    served(torch.ones(1, 12).long())
    assert launches == [serving.serve]


def test_a_slice_of_one_column_may_be_squeezed(tmp_path):
    model = Using(lambda m, ids: m.a(ids[:, :1]).squeeze(1) - m.b(ids[:, 1:2]).squeeze(dim=1))
    pmt.export(model, (torch.ones(2, 3).long(),), tmp_path)
    for serve in pmt.load_exported(tmp_path), torch_alone(tmp_path):
        for ids in torch.randint(9, (1, 3)), torch.randint(9, (5, 3)):
            torch.testing.assert_close(serve(ids), model(ids))


@pytest.mark.parametrize(
    "column",
    [
        lambda ids: ids[..., -1:],
        lambda ids: ids[:, 1:][:, :1],
        lambda ids: ids[:, None, 2:3][:, 0],
        lambda ids: ids[:, ids.shape[1] - 2 : ids.shape[1] - 1],
    ],
)
def test_a_column_may_be_sliced_in_other_ways_and_squeezed(tmp_path, column):
    model = Using(lambda m, ids: m.a(column(ids)).squeeze(1) - m.b(ids[:, 0]))
    pmt.export(model, (torch.ones(2, 3).long(),), tmp_path)
    served = pmt.load_exported(tmp_path)
    for ids in torch.randint(9, (1, 3)), torch.randint(9, (5, 4)):
        torch.testing.assert_close(served(ids), model(ids))


def test_a_squeezed_size_that_depends_on_values_may_vary(tmp_path):
    model = Using(lambda m, ids: m.a(ids[ids > 2][None]).squeeze(1).sigmoid())
    pmt.export(model, (torch.tensor([3, 1, 4]),), tmp_path)
    for serve in pmt.load_exported(tmp_path), torch_alone(tmp_path):
        for ids in torch.tensor([3, 1, 1]), torch.arange(9):
            torch.testing.assert_close(serve(ids), model(ids))


class Using(nn.Module):
    def __init__(self, use, dtype=torch.float32):
        super().__init__()
        self.a, self.b = (
            nn.Embedding.from_pretrained((torch.rand(9, 4) * 9).to(dtype)) for _ in "ab"
        )
        self.layer, self.use, self.constant = nn.Linear(4, 4), use, torch.rand(4, 4).T

    def forward(self, ids):
        return self.use(self, ids)


def chained(model, ids):
    return model.b(model.a(ids)[:, 0].long()) + model.a(ids)


def with_changing_ids(model, ids):
    ids = ids.clone()
    first = model.a(ids)
    ids //= 2
    return first.mul_(2) + model.b(ids)


def under_autocast(model, ids):
    rows = model.a(ids)
    with torch.autocast("cpu", torch.bfloat16):
        return (model.layer(rows + model.b(ids)) @ model.constant).float()


def with_sizes_from_values(model, ids):
    return model.a(ids[ids > 2]).sum(0) + model.b(ids).masked_fill(ids[:, None] > 4, -torch.inf)


def with_columns(model, ids):
    grid = torch.stack([ids, 8 - ids, ids // 2], 1)
    return torch.cat([model.a(grid[:, 1]), model.b(grid[:, 2]) * grid[:, 2, None]], 1)


def with_columns_out_of_order(model, ids):
    grid = torch.stack([ids, 8 - ids, ids // 2], 1)
    return model.a(grid[:, -1]) - model.b(grid[:, 0]) * model.a(grid[:, 1:2]).squeeze(1)


def with_an_alias_reshaped(model, ids):
    rows = model.a(ids)
    return torch.cat([rows.detach().unsqueeze_(0)[0], rows[:].t_().T, rows], 1)


def with_a_condition(model, ids):
    return torch.cond(ids.sum() > 9, torch.sin, torch.cos, (model.a(ids),)) + model.b(ids)


@pytest.mark.parametrize(
    "use",
    [
        chained,
        with_changing_ids,
        under_autocast,
        with_sizes_from_values,
        with_columns,
        with_columns_out_of_order,
        with_an_alias_reshaped,
        with_a_condition,
    ],
)
def test_grouping_lookups_changes_no_result(tmp_path, use):
    model = Using(use)
    pmt.export(model, (torch.tensor([3, 1, 4]),), tmp_path)
    for serve in pmt.load_exported(tmp_path, warm=True), torch_alone(tmp_path):
        for ids in torch.tensor([1]), torch.arange(9):
            torch.testing.assert_close(serve(ids), model(ids))


def test_tables_without_kernels_are_served_by_torchs_own_ops(tmp_path):
    model, ids = Using(lambda model, ids: model.a(ids), torch.int32), torch.arange(9)
    pmt.export(model, (ids,), tmp_path / "0")
    served = pmt.load_exported(tmp_path / "0", warm=True)
    assert torch.equal(served(ids), model(ids))
    with pytest.raises(IndexError, match="out of range"):
        served(ids + 1)
    with pytest.raises(pmt.Error, match=r"no kernels for table 'a\.weight', of int32"):
        pmt.export(model, (ids,), tmp_path / "1", base=tmp_path / "0")
