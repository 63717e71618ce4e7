import pytest
import torch
from torch import nn

import pmt
from tests.helpers import assert_same, assert_same_models, random_bags, twins
from tests.serving.models import assert_serves

torchrec = pytest.importorskip("torchrec")

KEYS = ["next", "unused", "seen"]
FEATURES = {"seen@item": "item", "next": "item", "seen@shop": "shop"}


def their_collection(**options):
    configs = [
        torchrec.EmbeddingConfig(20, 4, "item", feature_names=["seen", "next"]),
        torchrec.EmbeddingConfig(30, 4, "shop", feature_names=["seen"]),
    ]
    return torchrec.EmbeddingCollection(configs, **options)


def our_collection(storage=None):
    return pmt.EmbeddingCollection({"item": (20, 4), "shop": (30, 4)}, FEATURES, storage=storage)


def jagged(batch, longest=4):
    ids, offsets = random_bags(20, len(KEYS) * batch, longest)
    return torchrec.KeyedJaggedTensor(KEYS, ids, lengths=offsets.diff().int())


def deduplicated(sizes=(3, 1, 2)):
    ids, offsets = random_bags(20, sum(sizes))
    return torchrec.KeyedJaggedTensor(
        KEYS,
        ids,
        torch.rand(len(ids)),
        offsets=offsets,
        stride_per_key_per_rank=[[size] for size in sizes],
        inverse_indices=(KEYS, torch.stack([torch.randint(size, (4,)) for size in sizes])),
    )


def assert_same_jagged(ours, theirs):
    assert list(ours) == list(theirs)
    for name, each in ours.items():
        assert isinstance(each, torchrec.JaggedTensor)
        for part in "values", "lengths", "offsets", "weights_or_none":
            assert_same(getattr(each, part)(), getattr(theirs[name], part)())


def test_the_collection_replaces_torchrec_s_and_loads_its_state(storage):
    (managed, theirs), ours = twins(their_collection(), storage), our_collection(storage)
    ours.load_state_dict(theirs.state_dict())
    for features in jagged(5), jagged(2, longest=0), deduplicated():
        results = [module(features) for module in (ours, managed, theirs)]
        for result in results:
            assert_same_jagged(result, results[-1])
            sum(each.to_padded_dense(3).square().sum() for each in result.values()).backward()
        assert_same_models(ours, theirs)
        assert_same_models(managed, theirs)


def test_lengths_that_do_not_add_up_to_the_ids_are_refused():
    features = torchrec.KeyedJaggedTensor(KEYS, torch.arange(4), lengths=torch.tensor([1, 1, 1]))
    with pytest.raises(RuntimeError, match="sum exactly to 4"):
        our_collection()(features)


def test_the_compiler_traces_a_jagged_forward_as_one_graph():
    model = pmt.unmanage(our_collection())
    compiled, features = torch.compile(model, fullgraph=True, backend="eager"), jagged(3).sync()
    assert_same_jagged(compiled(features), model(features))


def export(model, example, path, target):
    if runtime := {"onnx": "onnxruntime", "executorch": "executorch.runtime"}.get(target):
        pytest.importorskip(runtime)
    pmt.export(model, (example,), path, target=target)
    return pmt.load_exported(path)


TARGETS = ["torch", *(pytest.param(x, marks=pytest.mark.slow) for x in ("onnx", "executorch"))]


@pytest.mark.parametrize("target", TARGETS)
def test_dicts_are_served(tmp_path, target):
    def request(batch, length):
        return {"seen": torch.randint(20, (batch, length)), "next": torch.randint(20, (batch,))}

    model = our_collection()
    served = export(model, request(6, 5), tmp_path, target)
    for sizes in (1, 1), (3, 0), (4, 3):
        assert_serves(served, model, request(*sizes))
    with pytest.raises(IndexError):
        served(request(1, 2) | {"next": torch.tensor([20])})


class Padding(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables = tables

    def forward(self, features):
        rows = self.tables(features)
        last = rows["next"]
        matrix = torch.ops.fbgemm.jagged_2d_to_dense(last.values(), last.offsets(), 3)
        return rows, rows["seen@item"].to_padded_dense(3, -1.0) + matrix


def assert_serves_jagged(served, model, features):
    (rows, padded), expected = served(features), model(features)
    assert_same_jagged(rows, expected[0])
    assert_same(padded, expected[1])


@pytest.mark.parametrize("target", [*TARGETS, pytest.param("aoti", marks=pytest.mark.slow)])
def test_jagged_tensors_are_served_and_padded(tmp_path, target, request):
    if target == "aoti":
        request.getfixturevalue("quick_inductor")
    model = Padding(our_collection())
    served = export(model, jagged(8, longest=8), tmp_path, target)
    for sizes in (1, 3), (2, 0), (5, 4):
        assert_serves_jagged(served, model, jagged(*sizes))
    features = jagged(3)
    features.lengths()[0] += 1
    with pytest.raises(Exception, match=r"(?i)split|assert|expected|out of range"):
        served(features)


@pytest.mark.parametrize("target", TARGETS)
def test_a_jagged_tensor_of_one_key_is_served(tmp_path, target):
    def request(*lengths):
        ids = torch.randint(20, (sum(lengths),))
        return torchrec.KeyedJaggedTensor(["item"], ids, lengths=torch.tensor(lengths))

    model = pmt.EmbeddingCollection({"item": (20, 4)})
    served = export(model, request(4, 5, 3), tmp_path, target)
    for features in request(0), request(2, 0, 7):
        assert_same_jagged(served(features), model(features))


def test_torchrec_s_own_collection_is_served(tmp_path):
    model = pmt.manage(Padding(their_collection(need_indices=True)), pmt.Host(lazy=True))
    served = export(model, jagged(3), tmp_path, "torch")
    for sizes in (1, 3), (2, 0), (5, 4):
        assert_serves_jagged(served, model, jagged(*sizes))


def test_keys_that_differ_in_batch_size_are_served(tmp_path):
    model, features = our_collection(), deduplicated([1, 4, 3])
    served = export(model, deduplicated(), tmp_path, "torch")
    assert_same_jagged(served(features), model(features))
