"""Where an export would differ from the live model, `export` says so."""

import warnings
import zlib

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, rnn

import pmt
from tests.serving.models import assert_serves

HISTORY = torch.arange(15).view(3, 5)


class Reader(nn.Module):
    def __init__(self, read, layer=None):
        super().__init__()
        self.table, self.layer, self.read = pmt.Embedding(20, 4), layer, read

    def forward(self, history):
        return self.read(self, history)


def recurrent(model, history):
    return model.layer(model.table(history))[0][:, -1]


def by_index(model, history):
    rows = model.table(history)
    return sum(rows[:, step] * step for step in range(rows.shape[1]))


@pytest.mark.parametrize(
    ("read", "layer"),
    [
        (recurrent, nn.GRU(4, 2, batch_first=True)),
        (recurrent, nn.LSTM(4, 2, batch_first=True)),
        (by_index, None),
        (lambda model, history: sum(model.table(history).unbind(1)), None),
        (lambda model, history: sum(model.table(history).transpose(0, 1)), None),
    ],
)
def test_a_loop_over_a_history_gets_a_warning_that_names_it(tmp_path, read, layer):
    model = Reader(read, layer)
    with pytest.warns(UserWarning, match="takes 'history' only with 5 as its size 1") as caught:
        pmt.export(model, (HISTORY,), tmp_path)
    assert __file__ in [each.filename for each in caught]
    served = pmt.load_exported(tmp_path)
    assert_serves(served, model, HISTORY[:2])
    with pytest.raises(ValueError, match=r"'history' .* must be 5"):
        served(HISTORY[:, :4])


@pytest.mark.parametrize(
    "read",
    [
        lambda model, ids: model.layer(model.table(ids).flatten(1)),
        lambda model, ids: model.layer(torch.cat(list(map(model.table, ids.unbind(1))), 1)),
    ],
)
def test_a_size_that_the_live_model_fixes_too_gets_no_warning(tmp_path, read):
    model = Reader(read, nn.Linear(20, 1))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the export takes|the model fixes")
        pmt.export(model, (HISTORY,), tmp_path)
    assert_serves(pmt.load_exported(tmp_path), model, HISTORY[:1])


def test_packed_sequences_are_refused_by_name(tmp_path):
    def packed(model, history):
        lengths = (history >= 0).sum(1)
        return model.layer(rnn.pack_padded_sequence(model.table(history), lengths, True, False))[1]

    with pytest.raises(pmt.Error, match="packed sequences"):
        pmt.export(Reader(packed, nn.GRU(4, 2)), (HISTORY,), tmp_path)
    with pytest.raises(pmt.Error, match="packed sequences"):
        pmt.export(nn.GRU(4, 2), (rnn.pack_sequence([torch.ones(3, 4)]),), tmp_path)


def test_a_branch_on_values_is_refused_by_name(tmp_path):
    model = Reader(lambda model, ids: model.table(ids if ids.max() < 20 else ids % 20))
    with pytest.raises(pmt.Error, match="branches or loops on the values"):
        pmt.export(model, (HISTORY,), tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda bag: parametrize.register_parametrization(bag, "weight", nn.Tanh()), "parametriz"),
        (nn.Module.double, "differ in dtype"),
    ],
)
def test_a_collection_that_is_not_one_lookup_is_refused(tmp_path, change, message):
    model = pmt.EmbeddingBagCollection({"a": (9, 4), "b": (9, 4)})
    change(model.embedding_bags["b"])
    with pytest.raises(pmt.Error, match=message):
        pmt.export(model, (torch.arange(4), torch.arange(5)), tmp_path)


WRITES = {
    "out": lambda w: torch.add(w[0], 1, out=w[1]),
    "inplace": lambda w: nn.functional.hardtanh(w[2:4], inplace=True),
    "setitem": lambda w: w.__setitem__(0, 1.0),
    "foreach": lambda w: torch._foreach_mul_([w], 2.0),
    "init": nn.init.zeros_,
    "data": lambda w: setattr(w, "data", w * 2),
    "renorm": lambda w: torch.embedding_renorm_(w, torch.arange(2), 1.0, 2.0),
}


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("write", WRITES)
def test_every_way_to_write_a_table_is_refused(tmp_path, write, lazy):
    def read(model, ids):
        WRITES[write](model.table.weight)
        return model.table(ids)

    model = pmt.manage(Reader(read), pmt.Host(lazy))
    before = model.table.weight.full_tensor()
    with pytest.raises(pmt.Error, match=r"on table 'table\.weight' in eval mode"):
        pmt.export(model, (HISTORY,), tmp_path)
    assert torch.equal(model.table.weight.full_tensor(), before)


def test_a_huge_table_lends_its_device_and_dtype(tmp_path):
    def read(model, ids):
        weight = model.table.weight
        return model.table(ids.to(weight.device)) + ids.to(weight).unsqueeze(2)

    model = Reader(read)
    model.table = pmt.Embedding(2**40, 4, storage=pmt.Host(lazy=True))
    pmt.export(model, (HISTORY,), tmp_path)
    assert_serves(pmt.load_exported(tmp_path), model, HISTORY[:2])


def bucket(text):
    return zlib.crc32(f"user:{text}".encode()) % 20


ESCAPES = {
    "hashed": lambda ids: torch.tensor([zlib.crc32(str(i).encode()) % 20 for i in ids.tolist()]),
    "formatted": lambda ids: ids + bucket(f"{ids[0].item() + 1:d}"),
    "a list's text": lambda ids: ids + bucket(ids.tolist()),
    "a tensor's text": lambda ids: ids + bucket(repr(ids * 2)),
    "a float's text": lambda ids: ids + len(str(ids.float().mean().item())),
    "hash": lambda ids: ids + hash(tuple(ids.tolist())) % 2,
    "dict": lambda ids: ids + {3: 1}.get(ids.item(), 0),
    "dict by text": lambda ids: ids + {"3": 1}.get(str(ids.item()), 0),
    "dict by longer text": lambda ids: torch.tensor([{"u3": 1}.get(f"u{ids.item()}", 0)]),
    "numpy": lambda ids: torch.from_numpy(ids.numpy() % 20),
}


@pytest.mark.filterwarnings("ignore:the model fixes")
@pytest.mark.parametrize("escape", ESCAPES)
def test_computing_with_a_tensor_s_values_in_python_is_refused(tmp_path, escape):
    model = Reader(lambda model, ids: model.table(ESCAPES[escape](ids)))
    with pytest.raises(pmt.Error, match="cannot follow a tensor's values through Python"):
        pmt.export(model, (torch.tensor([3]),), tmp_path)


def test_a_model_may_print_values_and_take_sizes_from_them(tmp_path):
    def read(model, ids):
        rows = model.table(ids)
        print(ids, f"{rows.mean().item():.2f}", ids[0, :2].tolist())
        return rows.sum(1) * torch.tensor([1.0, 2, 3, 4]) + torch.ones(ids[0, 1].item() + 1).sum()

    model = Reader(read)
    pmt.export(model, (HISTORY,), tmp_path, dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    assert_serves(pmt.load_exported(tmp_path), model, HISTORY[1:])


def tied_by_memory(weight):
    return nn.Embedding.from_pretrained(weight.data)


def tied(**options):
    def make(weight):
        module = nn.EmbeddingBag(20, 4, **options)
        module.weight = weight
        return module

    return make


@pytest.mark.parametrize(
    ("make_layer", "read"),
    [
        (tied(), lambda model, ids: model.table.weight.T),
        (tied(), lambda model, ids: model.table.weight[ids]),
        (tied(), lambda model, ids: model.layer(ids)),
        (tied(max_norm=2.0), lambda model, ids: model.layer(ids)),
        (tied(max_norm=1.0, norm_type=1.0), lambda model, ids: model.layer(ids)),
        (tied_by_memory, lambda model, ids: model.layer(ids)),
        (lambda w: nn.ParameterList([w.data[:2]]), lambda model, ids: model.layer[0] * 2),
    ],
)
def test_a_table_that_is_renormed_and_read_in_another_way_is_refused(tmp_path, make_layer, read):
    model = Reader(lambda model, ids: (model.table(ids), read(model, ids)))
    model.table = nn.Embedding(20, 4, max_norm=1.0)
    model.layer = make_layer(model.table.weight)
    with pytest.raises(pmt.Error, match=r"table '\w+\.weight' with max_norm"):
        pmt.export(model, (HISTORY,), tmp_path)


def test_tied_tables_may_share_a_max_norm(tmp_path):
    model = Reader(lambda model, ids: model.table(ids).sum(1) + model.layer(ids))
    model.table = nn.Embedding(20, 4, max_norm=1.0)
    model.layer = tied(max_norm=1.0)(model.table.weight)
    pmt.export(model, (HISTORY,), tmp_path)
    assert_serves(pmt.load_exported(tmp_path), model, HISTORY + 3)
