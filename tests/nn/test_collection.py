import pytest
import torch
import torch.nn.functional as F

import pmt
from tests.helpers import assert_same, dense, random_bags

TABLES = {"user": (9, 4), "items": (12, 7), "idle": (3, 4)}
FEATURES = {"clicked": "items", "user": "user", "shown": "items"}


def move_one_table(collection):
    pmt.manage(collection.embedding_bags["user"], pmt.Host(lazy=True))


@pytest.mark.parametrize("change", [lambda collection: None, move_one_table, pmt.unmanage])
@pytest.mark.parametrize("mode", ["sum", "mean", "max", "weighted"])
def test_a_collection_is_one_bag_for_each_feature(storage, mode, change):
    ids, offsets = random_bags(9, 3 * 5)
    scales = [torch.linspace(0, 1, len(ids), requires_grad=True) for _ in range(2)]
    mode, scales = ("sum", scales) if mode == "weighted" else (mode, [None, None])
    collection = pmt.EmbeddingBagCollection(TABLES, FEATURES, mode, storage=storage)
    change(collection)
    assert list(collection.state_dict()) == [f"embedding_bags.{name}.weight" for name in TABLES]
    plain = {
        n: dense(b.weight).clone().requires_grad_() for n, b in collection.embedding_bags.items()
    }
    pooled = [
        F.embedding_bag(ids, plain[name], offsets[:-1], mode=mode, per_sample_weights=scales[1])
        for name in FEATURES.values()
    ]
    expected = torch.cat([out[f * 5 : f * 5 + 5] for f, out in enumerate(pooled)], 1)
    out = collection(ids.int(), offsets, scales[0])
    assert_same(out, expected)
    out.mul_(2).square().sum().backward()
    expected.mul(2).square().sum().backward()
    for name, bag in collection.embedding_bags.items():
        assert_same(bag.weight.grad, plain[name].grad)
    if scales[0] is not None:
        assert_same(scales[0].grad, scales[1].grad)


def test_a_frozen_table_gets_no_gradient(storage):
    collection = pmt.EmbeddingBagCollection(TABLES, storage=storage)
    collection.embedding_bags["items"].requires_grad_(False)
    collection(torch.arange(3), torch.arange(4)).sum().backward()
    assert [p.grad is None for p in collection.parameters()] == [False, True, False]


@pytest.mark.parametrize(
    ("ids", "offsets", "error", "message"),
    [
        ([11, 11, 11], [0, 1, 2, 3], IndexError, r"id 11 .* for table 'user' \(9 rows\)"),
        ([0, 0, 0], [0, 1, 3], pmt.Error, r"3 features need 3 \* batch \+ 1 offsets, not 3"),
        ([0, 0, 0], [0, 1, 2, 2], pmt.Error, "last of the offsets is 2, but there are 3 ids"),
        ([0, 0, 0], [0, 2, 1, 3], pmt.Error, "must not decrease"),
        ([[0, 0, 0]], [0, 1, 1, 1], ValueError, "ids must have one dimension"),
    ],
)
def test_bad_input_is_named(ids, offsets, error, message):
    with pytest.raises(error, match=message):
        pmt.EmbeddingBagCollection(TABLES, FEATURES)(torch.tensor(ids), torch.tensor(offsets))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (({},), "at least one table"),
        ((TABLES, {"a": "b"}), "feature 'a' uses table 'b'"),
        ((TABLES, None, "min"), "mode must be"),
        (({"a.b": (1, 1)},), "hold a dot"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        pmt.EmbeddingBagCollection(*arguments)


@pytest.mark.parametrize("option", ["padding_idx", "max_norm"])
def test_an_option_that_the_collection_would_ignore_is_refused(option):
    tables = pmt.EmbeddingBagCollection({"user": (5, 2)})
    setattr(tables.embedding_bags["user"], option, 1)
    with pytest.raises(pmt.Error, match="'user' has padding_idx or max_norm"):
        tables(torch.tensor([1]), torch.tensor([0, 1]))
