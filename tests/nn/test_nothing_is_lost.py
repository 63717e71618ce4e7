"""What a model has set up on its weights is kept, or its loss is reported."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import pmt
from tests.helpers import assert_same_models, dense


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("other", ["embedding", "linear"])
def test_assigning_a_state_does_not_cut_a_tie_made_by_assignment(storage, other, order):
    def build(kind, **options):
        first = kind(9, 4, **options)
        second = kind(9, 4, **options) if other == "embedding" else nn.Linear(4, 9)
        second.weight = first.weight
        return nn.ModuleList([first, second][::order])

    model, source = build(pmt.Embedding, storage=storage), build(nn.Embedding)
    for target in (copy.deepcopy(model), model):
        target.load_state_dict(source.state_dict())
        assert target[0].weight is target[1].weight
        assert_same_models(target, source)
        with pytest.raises(pmt.Error, match=r"would untie '[01]\.weight'"):
            target.load_state_dict(source.state_dict(), assign=True)


def test_a_tied_model_refuses_to_assign_separate_copies():
    model = nn.ModuleList([pmt.Embedding(9, 4), pmt.Embedding(9, 4)])
    model[1].weight = model[0].weight
    with pytest.raises(pmt.Error, match="would untie"):
        model.load_state_dict({f"{n}.weight": torch.ones(9, 4) for n in range(2)}, assign=True)
    assert model[0].weight is model[1].weight


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_tie_made_in_a_copy_is_not_cut(duplicate):
    model = duplicate(nn.ModuleList([nn.Linear(4, 9), pmt.Embedding(9, 4)])).half().float()
    model[0].weight = model[1].weight
    state = {name: dense(value) for name, value in model.state_dict().items()}
    with pytest.raises(pmt.Error, match="would untie"):
        duplicate(model).load_state_dict(state, assign=True)


def test_a_managed_model_refuses_a_tied_state_before_it_changes():
    model = pmt.manage(nn.ModuleList([nn.Linear(4, 9, bias=False), nn.Embedding(9, 4)]))
    first, rows = model[0].weight, torch.ones(9, 4)
    with pytest.raises(pmt.Error, match=r"would untie '1\.weight'"):
        model.load_state_dict({"0.weight": rows, "1.weight": rows.detach()}, assign=True)
    assert model[0].weight is first


def test_an_untied_table_can_be_assigned_again_and_again(storage):
    model = pmt.manage(nn.Sequential(nn.Embedding(9, 4)), storage)
    model[0].weight = model[0].weight
    for state in model.state_dict(), {"0.weight": torch.ones(9, 4)}, {"0.weight": torch.eye(9, 4)}:
        model.load_state_dict(state, assign=True)
    assert torch.equal(model[0].weight, torch.eye(9, 4))


def parametrize_for_a_while(module):
    parametrize.register_parametrization(module, "weight", nn.Identity())
    parametrize.remove_parametrizations(module, "weight")


def register_again(module):
    weight = module.weight
    del module.weight
    module.weight = weight


def take_from_a_discarded_module(module):
    module.weight = pmt.Embedding(9, 4).weight


@pytest.mark.parametrize(
    "move", [parametrize_for_a_while, register_again, take_from_a_discarded_module]
)
def test_a_weight_that_has_only_moved_is_not_tied(move):
    move(module := pmt.Embedding(9, 4))
    module.load_state_dict({"weight": torch.eye(9, 4)}, assign=True)
    assert torch.equal(module.weight, torch.eye(9, 4))
    move(module)
    other = nn.Linear(4, 9)
    other.weight = module.weight
    with pytest.raises(pmt.Error, match="would untie"):
        module.load_state_dict({"weight": torch.eye(9, 4)}, assign=True)


def test_a_module_that_gives_up_its_tables_keeps_nothing_of_pmt():
    module = nn.Linear(4, 9)
    module.weight = nn.Parameter(pmt.table(9, 4))
    module.register_buffer("frozen", pmt.table(9, 4))
    module.weight = nn.Parameter(torch.ones(9, 4))
    assert "_apply" in vars(module)
    module.frozen = None
    assert b"pmt" not in pickle.dumps(module)


def test_a_shallow_copy_converts_itself_once_it_is_managed():
    module = pmt.manage(copy.copy(pmt.Embedding(9, 4)))
    assert module.double() is module and module.weight.dtype == torch.float64


def test_unmanage_leaves_nothing_of_pmt_in_a_model():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9))
    model[1].weight = model[0].weight
    assert b"pmt" not in pickle.dumps(pmt.unmanage(pmt.manage(model)))


def test_separate_tables_are_assigned_from_one_block_of_memory(storage):
    model = nn.ModuleList(pmt.Embedding(9, 4, storage=storage) for _ in range(2))
    block = torch.randn(2, 9, 4)
    model.load_state_dict({f"{n}.weight": rows for n, rows in enumerate(block)}, assign=True)
    assert torch.equal(torch.stack([dense(each.weight) for each in model]), block)


class Narrow(nn.Embedding):
    def reset_parameters(self):
        super().reset_parameters()
        nn.init.normal_(self.weight, std=1e-4)


@pytest.mark.parametrize("padding", [None, 0])
def test_a_meta_weight_that_was_initialised_again_gets_a_warning(storage, padding):
    with torch.device("meta"):
        kinds = {"again": nn.Embedding, "once": nn.EmbeddingBag, "own": Narrow}
        model = nn.ModuleDict({n: kind(9, 4, padding_idx=padding) for n, kind in kinds.items()})
    nn.init.normal_(model.again.weight, std=1e-4)
    with pytest.warns(UserWarning, match=r"weights of \['again'\] were initialised") as caught:
        pmt.manage(model, storage)
    assert caught[0].filename == __file__
    assert 0 < dense(model.own.weight).std() < 1e-3


def test_too_many_weights_are_refused_when_the_tables_are_in_several_stores():
    collection = pmt.EmbeddingBagCollection({"a": (9, 4), "b": (9, 4)})
    pmt.manage(collection.embedding_bags["a"], pmt.Host(lazy=True))
    with pytest.raises(ValueError, match=r"per_sample_weights has shape \(3,\)"):
        collection(torch.arange(2), torch.arange(3), torch.ones(3))
