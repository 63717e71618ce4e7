"""`F.embedding` and `F.embedding_bag` on a managed weight."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pmt
from tests.helpers import assert_same, dense, gradient_rows, random_bags, twin_tables, twins


def compare(lookup, w, plain, **tolerances):
    ours, theirs = lookup(w), lookup(plain)
    assert type(ours) is torch.Tensor
    assert_same(ours, theirs, **tolerances)
    upstream = torch.randn_like(theirs)
    ours.backward(upstream)
    theirs.backward(upstream)
    assert_same(w.grad, plain.grad, **tolerances)
    assert_same(w, plain)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_match_torch_with_every_option(storage, mode):
    choices = {
        "padding_idx": [None, 3, -1],
        "max_norm": [None, 1.0],
        "include_last_offset": [False, True],
        "sparse": [False] if mode == "max" else [False, True],
    }
    for number, values in enumerate(itertools.product(*choices.values())):
        options = dict(zip(choices, values, strict=True))
        ids, offsets = (x.int() if number % 3 else x for x in random_bags(6, 9))
        ends = offsets if options["include_last_offset"] else offsets[:-1]
        compare(
            lambda w: F.embedding_bag(ids, w, ends, mode=mode, **options),  # noqa: B023
            *twin_tables(storage, 6, 5, requires_grad=True),
        )


@pytest.mark.parametrize("shape", [(), (0,), (7,), (2, 3, 4)])
@pytest.mark.parametrize(
    "options",
    [{}, {"padding_idx": 2}, {"scale_grad_by_freq": True}, {"max_norm": 0.5, "norm_type": 1.0}],
    ids=str,
)
def test_embedding_matches_torch(storage, shape, options):
    ids = torch.randint(0, 5, shape)
    compare(lambda w: F.embedding(ids, w, **options), *twin_tables(storage, requires_grad=True))


@pytest.mark.parametrize("padding_idx", [None, 1])
@pytest.mark.parametrize("frozen", [False, True])
def test_per_sample_weights_get_their_gradient(storage, small_blocks, padding_idx, frozen):
    ids, gradients = torch.randint(0, 5, (6, 3)), []
    tables = twin_tables(storage, requires_grad=not frozen)
    for w in tables:
        scales = torch.linspace(-1, 1, 18).view(6, 3).requires_grad_()
        options = {"mode": "sum", "per_sample_weights": scales, "padding_idx": padding_idx}
        F.embedding_bag(ids, w, **options).square().sum().backward()
        gradients.append(scales.grad)
    assert_same(*gradients)
    assert_same(tables[0].grad, tables[1].grad)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_other_dtypes_round_only_once(storage, dtype, mode):
    exact = torch.randn(20, 4).to(dtype).double().requires_grad_()
    w = pmt.from_tensor(exact.to(dtype), storage).requires_grad_()
    ids, upstream = torch.randint(0, 20, (3, 200)), torch.randn(3, 4).to(dtype)
    ours, theirs = (F.embedding_bag(ids, weight, mode=mode) for weight in (w, exact))
    ours.backward(upstream)
    theirs.backward(upstream.double())
    assert_same(ours, theirs.to(dtype))
    assert_same(w.grad, exact.grad.to(dtype))


def test_autocast_gives_torchs_dtypes(storage):
    managed, plain = twins(nn.Sequential(nn.EmbeddingBag(20, 4), nn.Linear(4, 2)), storage)
    ids = torch.randint(0, 20, (5, 3))
    for model in (managed, plain):
        with torch.autocast("cpu"):
            assert model[0](ids).dtype == torch.float32
            model(ids).sum().backward()
    assert_same(managed[0].weight.grad, plain[0].weight.grad)


def test_lookups_in_a_slice(storage):
    ids = torch.tensor([[0, 1], [1, 4]])
    compare(lambda w: F.embedding_bag(ids, w[5:10, :2]), *twin_tables(storage, requires_grad=True))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_empty_bags_give_zeros_and_no_gradient(storage, mode):
    w = pmt.from_tensor(-torch.ones(5, 1), storage).requires_grad_()
    out = F.embedding_bag(torch.tensor([3, 4]), w, torch.tensor([0, 0, 1, 1, 2]), mode=mode)
    out.backward(torch.tensor([[9.0], [1], [9], [2], [9]]))
    assert out.flatten().tolist() == [0, -1, 0, -1, 0]
    assert dense(w.grad).flatten().tolist() == [0, 0, 0, 1, 2] and gradient_rows(w) == 2

    nothing = torch.empty(0, dtype=torch.int64)
    assert F.embedding_bag(nothing, w, nothing, mode=mode).shape == (0, 1)
    F.embedding_bag(nothing, w, torch.tensor([0]), mode=mode).sum().backward()
    assert gradient_rows(w) == 2


@pytest.mark.parametrize(("mode", "expected"), [("sum", 6), ("mean", 3), ("max", 4)])
def test_ids_past_the_last_offset_belong_to_no_bag(storage, mode, expected):
    w = pmt.from_tensor(torch.tensor([[2.0], [4], [30]]), storage)
    options = {"mode": mode, "include_last_offset": True}
    assert F.embedding_bag(torch.arange(3), w, torch.tensor([0, 2]), **options).item() == expected


def test_scale_grad_by_freq_divides_each_row_by_its_own_count(storage):
    w = pmt.table(3, 1, storage=storage).requires_grad_()
    ids = torch.tensor([[0, 0, 1, 2, 2, 2]])
    F.embedding_bag(ids, w, mode="sum", scale_grad_by_freq=True).sum().backward()
    assert dense(w.grad).flatten().tolist() == [1, 1, 1]


def test_int32_ids_reach_values_past_two_to_the_31(tmp_path):
    bag = nn.EmbeddingBag.from_pretrained(pmt.table(2**25 + 2, 64, torch.bfloat16), freeze=False)
    ids = torch.tensor([[2**25 + 1]], dtype=torch.int32)
    bag(ids).sum().backward()
    pmt.optim.SGD(bag.parameters(), lr=1).step()
    assert bag(ids).eq(-1).all() and bag.weight[-1].eq(-1).all() and not bag.weight[:2].any()


@pytest.mark.parametrize("max_norm", [None, 0.1])
@pytest.mark.parametrize(
    ("ids", "offsets", "error", "message"),
    [
        ([1, 50], [0], IndexError, r"id 50 is out of range for the table \(5 rows\)"),
        ([1, -1], [0], IndexError, "id -1 is out of range"),
        ([1, -(2**63)], [0], IndexError, "is out of range"),
        ([1, 2, 3], [0, 2, 1, 3], pmt.Error, r"offsets\[2\] is 1, but offsets must not decrease"),
        ([1, 2, 3], [0, 9, 3], pmt.Error, r"offsets\[1\] is 9, but there are only 3 ids"),
        ([1, 2, 3], [1, 2], pmt.Error, "offsets must start at 0"),
        ([1.0], [0], pmt.Error, "ids must be int32 or int64, not torch.float32"),
        ([1], [0.0], pmt.Error, "offsets must be int32 or int64"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(storage, ids, offsets, error, message, max_norm):
    w, plain = twin_tables(storage, rows=5, requires_grad=True)
    given = torch.tensor(ids)
    with pytest.raises(error, match=message):
        F.embedding_bag(given, w, torch.tensor(offsets), max_norm=max_norm)
    assert given.tolist() == ids
    assert_same(w, plain, rtol=0, atol=0)


def test_per_sample_weights_need_the_tables_dtype():
    ids = torch.tensor([[1]])
    with pytest.raises(pmt.Error, match=r"per_sample_weights is torch.float64"):
        F.embedding_bag(ids, pmt.table(5, 4), mode="sum", per_sample_weights=ids.double())
