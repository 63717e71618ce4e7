import pytest
import torch
from torch import nn

import pmt
from tests.helpers import assert_same, assert_same_models, random_bags
from tests.serving.models import assert_serves

torchrec = pytest.importorskip("torchrec")

FEATURES = {"user": "user", "shown": "item", "clicked": "item"}
SHUFFLED = ["clicked", "unused", "user", "shown"]


def their_collection(pooling="SUM", weighted=False):
    options = {"embedding_dim": 4, "pooling": torchrec.PoolingType[pooling]}
    tables = [
        torchrec.EmbeddingBagConfig(name=name, num_embeddings=rows, feature_names=keys, **options)
        for name, rows, keys in [("user", 20, ["user"]), ("item", 30, ["shown", "clicked"])]
    ]
    return torchrec.EmbeddingBagCollection(tables, is_weighted=weighted)


def our_collection(mode="sum", storage=None):
    tables = {"user": (20, 4), "item": (30, 4)}
    return pmt.EmbeddingBagCollection(tables, FEATURES, mode, storage=storage)


def jagged(keys, batch, longest=4, weighted=False):
    ids, offsets = random_bags(20, len(keys) * batch, longest)
    weights = torch.rand(len(ids)) if weighted else None
    return torchrec.KeyedJaggedTensor(list(keys), ids, weights, lengths=offsets.diff().int())


def assert_same_keyed(ours, theirs):
    assert isinstance(ours, torchrec.KeyedTensor) and ours.keys() == theirs.keys()
    assert_same(ours.to_dict(), theirs.to_dict())


@pytest.mark.parametrize("keys", [FEATURES, SHUFFLED])
@pytest.mark.parametrize(("mode", "weighted"), [("sum", False), ("sum", True), ("mean", False)])
def test_the_collection_replaces_torchrec_s_and_loads_its_state(storage, keys, mode, weighted):
    theirs, ours = their_collection(mode.upper(), weighted), our_collection(mode, storage)
    ours.load_state_dict(theirs.state_dict())
    features = jagged(keys, 5, weighted=weighted)
    results = [module(features) for module in (ours, theirs)]
    assert_same_keyed(*results)
    for result in results:
        result.values().square().sum().backward()
    assert_same_models(ours, theirs)


def test_torchrec_loads_the_collection_s_state_and_checkpoint(tmp_path):
    ours, features = our_collection(), jagged(FEATURES, 5)
    by_state, by_checkpoint = their_collection(), their_collection()
    by_state.load_state_dict(ours.state_dict())
    pmt.save(tmp_path, ours)
    pmt.load(tmp_path, by_checkpoint)
    assert_same_keyed(by_state(features), ours(features))
    assert_same_keyed(by_checkpoint(features), ours(features))


def test_a_collection_exports_with_keyed_tensors_in_and_out(tmp_path):
    model = our_collection()
    pmt.export(model, (jagged(SHUFFLED, 3, weighted=True),), tmp_path)
    served = pmt.load_exported(tmp_path)
    for batch, longest in [(6, 4), (1, 3), (2, 0)]:
        features = jagged(SHUFFLED, batch, longest, weighted=True)
        assert_same_keyed(served(features), model(features))
    with pytest.raises(ValueError, match=r"'ids\.keys' was"):
        served(jagged(SHUFFLED[::-1], 3, weighted=True))


class Both(nn.Module):
    """TorchRec's own DLRM, and a lookup that takes a KeyedJaggedTensor apart."""

    def __init__(self):
        from torchrec.models.dlrm import DLRM

        super().__init__()
        self.dlrm = DLRM(their_collection(), 2, [4], [4, 1])
        self.user = nn.EmbeddingBag(20, 1, include_last_offset=True)

    def forward(self, dense, features):
        user = features["user"]
        return self.dlrm(dense, features) + self.user(user.values(), user.offsets())


def test_torchrec_s_own_modules_export_after_manage(tmp_path):
    model = pmt.manage(Both())
    pmt.export(model, (torch.randn(3, 2), jagged(FEATURES, 3)), tmp_path)
    served = pmt.load_exported(tmp_path)
    for batch in (1, 6):
        assert_serves(served, model, torch.randn(batch, 2), jagged(FEATURES, batch))
    assert not any("forward" in vars(module) for module in model.modules())
