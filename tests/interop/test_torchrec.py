import pytest
import torch
from torch import nn

import pmt
from tests.helpers import assert_same, assert_same_models, dense, random_bags, twins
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


def deduplicated(sizes, batch, weighted=False):
    """Each key of SHUFFLED has so many bags, which `batch` examples share."""
    ids, offsets = random_bags(20, sum(sizes))
    inverse = torch.stack([torch.randint(size, (batch,)) for size in sizes])
    return torchrec.KeyedJaggedTensor(
        SHUFFLED,
        ids,
        torch.rand(len(ids)) if weighted else None,
        lengths=offsets.diff(),
        stride_per_key_per_rank=[[size] for size in sizes] if len(set(sizes)) > 1 else None,
        inverse_indices=(SHUFFLED[::-1], inverse.flip(0)),
    )


FORMS = {
    "inverse": lambda: deduplicated([2] * 4, 3, weighted=True),
    "inverse, with a batch size for each key": lambda: deduplicated([3, 1, 2, 4], 5, weighted=True),
    "empty inverse": lambda: rebuilt(inverse_indices=(SHUFFLED, torch.empty(4, 0))),
    "one batch size, given for each key": lambda: rebuilt(stride_per_key_per_rank=[[1, 2]] * 4),
    "offsets": lambda: rebuilt(by="offsets"),
    "stride": lambda: rebuilt(stride=3),
    "a key twice": lambda: rebuilt([*FEATURES, "user"]),
}


def rebuilt(keys=SHUFFLED, by="lengths", **fields):
    source = jagged(keys, 3, weighted=True)
    fields[by] = getattr(source, by)()
    return torchrec.KeyedJaggedTensor(keys, source.values(), source.weights(), **fields)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_a_jagged_tensor_gives_torchrec_s_result(storage, form):
    theirs, ours = their_collection(weighted=True), our_collection(storage=storage)
    ours.load_state_dict(theirs.state_dict())
    managed, features = twins(theirs, storage)[0], FORMS[form]()
    results = [module(features) for module in (ours, managed, theirs)]
    for result in results:
        assert_same_keyed(result, results[-1])
        result.values().square().sum().backward()
    assert_same_models(ours, theirs)
    assert_same_models(managed, theirs)


@pytest.mark.filterwarnings("error:the model fixes")
@pytest.mark.parametrize(
    ("build", "example", "later"),
    [(our_collection, [2] * 4, [3] * 4), (their_collection, [3, 1, 2, 4], [1, 5, 2, 2])],
)
def test_inverse_indices_are_served(tmp_path, build, example, later):
    model, theirs = build(), their_collection()
    theirs.load_state_dict(model.state_dict())
    pmt.export(model, (deduplicated(example, 3),), tmp_path)
    served = pmt.load_exported(tmp_path)
    for batch in (1, 7):
        features = deduplicated(later, batch)
        assert_same_keyed(served(features), theirs(features))
    features.inverse_indices()[1][1, 0] = later[2]
    with pytest.raises(RuntimeError, match="inverse_indices name a bag"):
        served(features)
    with pytest.raises(TypeError, match="inverse_indices"):
        served(jagged(SHUFFLED, 3))


def test_inverse_indices_that_the_example_lacked_are_refused(tmp_path):
    pmt.export(our_collection(), (jagged(SHUFFLED, 2),), tmp_path)
    with pytest.raises((TypeError, ValueError), match="inverse_indices"):
        pmt.load_exported(tmp_path)(deduplicated([2] * 4, 3))


def test_jagged_tensors_that_make_no_batch_are_refused():
    features = deduplicated([2] * 4, 3)
    for bad in (2, -1):  # each is a bag of another key
        features.inverse_indices()[1][1, 0] = bad
        with pytest.raises(RuntimeError, match="inverse_indices name a bag"):
            our_collection()(features)
    with pytest.raises(pmt.Error, match="needs inverse_indices"):
        our_collection()(rebuilt(stride_per_key_per_rank=[[2], [4], [3], [3]]))
    with pytest.raises(KeyError, match="lacks the features"):
        our_collection()(jagged(["user"], 2))
    with pytest.raises(TypeError, match="KeyedJaggedTensor alone"):
        our_collection()(jagged(["user"], 2)["user"])


def test_one_feature_goes_into_two_tables(storage, tmp_path):
    options = {"num_embeddings": 20, "embedding_dim": 4, "feature_names": ["item"]}
    theirs = torchrec.EmbeddingBagCollection(
        [torchrec.EmbeddingBagConfig(name=name, **options) for name in "ab"]
    )
    tables, names = dict.fromkeys("ab", (20, 4)), {"item@a": "a", "item@b": "b"}
    ours = pmt.EmbeddingBagCollection(tables, names, storage=storage)
    ours.load_state_dict(theirs.state_dict())
    features = jagged(["item"], 5)
    assert_same_keyed(ours(features), theirs(features))
    if repr(storage) == repr(pmt.Host()):
        for model in (ours, theirs):
            pmt.export(model, (jagged(["item"], 3),), tmp_path / "export")
            assert_same_keyed(pmt.load_exported(tmp_path / "export")(features), theirs(features))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_float32_weights_suit_a_collection_of_any_dtype(storage, dtype):
    ours, theirs = our_collection(storage=storage).to(dtype), their_collection(weighted=True)
    theirs.load_state_dict(ours.state_dict())
    features = jagged(FEATURES, 5, weighted=True)
    weights = features.weights().requires_grad_()
    results = [module(features).values() for module in (ours, theirs)]
    assert results[0].dtype == dtype
    close = dict.fromkeys(["rtol", "atol"], max(4 * torch.finfo(dtype).eps, 1e-6))
    assert_same(results[0].float(), results[1], **close)
    assert_same(*(torch.autograd.grad(each.sum(), weights) for each in results), **close)


def test_a_float16_collection_serves_float32_weights(tmp_path):
    model = our_collection().half()
    pmt.export(model, (jagged(FEATURES, 3, weighted=True),), tmp_path)
    features = jagged(FEATURES, 5, weighted=True)
    assert_same_keyed(pmt.load_exported(tmp_path)(features), model(features))


def test_an_export_follows_is_weighted(tmp_path):
    with pytest.raises(pmt.Error, match="is_weighted=True"):
        pmt.export(their_collection(weighted=True), (jagged(FEATURES, 3),), tmp_path)
    model, features = their_collection("MEAN"), jagged(FEATURES, 3, weighted=True)
    pmt.export(model, (features,), tmp_path)
    assert_same_keyed(pmt.load_exported(tmp_path)(features), model(features))


@pytest.mark.parametrize("change", ["parametrization", "forward"])
def test_an_export_keeps_what_was_changed_in_one_of_torchrec_s_bags(tmp_path, change):
    model, features = their_collection(), jagged(FEATURES, 3)
    bag = model.embedding_bags["user"]
    if change == "forward":
        bag.forward = lambda **arguments: -nn.EmbeddingBag.forward(bag, **arguments)
    else:
        nn.utils.parametrize.register_parametrization(bag, "weight", nn.Tanh())
    pmt.export(model, (features,), tmp_path)
    assert_same_keyed(pmt.load_exported(tmp_path)(features), model(features))


KINDS = [
    (torchrec.EmbeddingBagCollection, torchrec.EmbeddingBagConfig),
    (torchrec.EmbeddingCollection, torchrec.EmbeddingConfig),
]


@pytest.mark.filterwarnings("error:the weights of")
@pytest.mark.parametrize(("kind", "config"), KINDS)
def test_a_collection_on_the_meta_device_is_initialised_by_its_configs(storage, kind, config):
    fields = {
        "default": {},
        "range": {"weight_init_min": 2, "weight_init_max": 3, "data_type": torchrec.DataType.FP16},
        "function": {"init_fn": lambda weight: nn.init.constant_(weight, 7)},
    }
    configs = [config(100, 4, name, **own) for name, own in fields.items()]
    model = pmt.manage(kind(configs, device=torch.device("meta")), storage)
    default, ranged, constant = map(dense, model.parameters())
    assert 0.09 < default.abs().max() <= 0.1 and (constant == 7).all()
    assert 2 <= ranged.min() < ranged.max() <= 3 and ranged.dtype == torch.float16
    model.reset_parameters()
    assert model.device.type == "cpu" and not torch.equal(dense(next(model.parameters())), default)


@pytest.mark.parametrize(("kind", "config"), KINDS)
def test_a_meta_collection_that_was_initialised_again_gets_a_warning(kind, config):
    model = kind([config(100, 4, "user")], device=torch.device("meta"))
    nn.init.zeros_(next(model.parameters()))
    with pytest.warns(UserWarning, match=r"\.user.* initialised again"):
        pmt.manage(model)


def test_torchrec_s_sequence_collection_trains_as_before(storage):
    configs = [torchrec.EmbeddingConfig(20, 4, name, feature_names=["item"]) for name in "ab"]
    models = twins(torchrec.EmbeddingCollection(configs, need_indices=True), storage)
    features = jagged(["item"], 5)
    for model in models:
        found = model(features)
        (found["item@a"].values() * found["item@b"].values()).sum().backward()
    assert_same_models(*models)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_optimizer_in_backward_is_never_lost():
    from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

    (managed, plain), early = twins(their_collection()), their_collection()
    features = jagged(FEATURES, 5)
    for model in (managed, plain, early):
        apply_optimizer_in_backward(torch.optim.SGD, model.parameters(), {"lr": 0.1})
        model(features).values().sum().backward()
    assert_same_models(managed, plain)
    with pytest.raises(pmt.Error, match="cannot replace a weight"):
        pmt.manage(early)
