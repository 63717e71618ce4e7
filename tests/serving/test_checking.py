"""`export` and `check_export` compare the written program with the live model."""

import collections
import copy
import json
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pmt
from pmt.store.local.snapshots import LocalSnapshot
from pmt.store.local.table import DenseTable, LazyTable
from tests.helpers import assert_same
from tests.ray_fixtures import in_process
from tests.serving.models import Ranker, batch

IDS = torch.tensor([[1, 2, 3], [4, 5, 6]])


class Model(nn.Module):
    def __init__(self, forward, rows=50, storage=None, **options):
        super().__init__()
        self.table, self.run = pmt.Embedding(rows, 4, storage=storage, **options), forward

    def forward(self, *args):
        return self.run(self, *args)


def differs_when(condition):
    """A branch that no trace can see, as a library may have for its fast path."""

    def forward(model, ids):
        odd = not torch.compiler.is_exporting() and condition(ids)
        return model.table(ids).sum(1) + 0.001 * odd

    return forward


@pytest.mark.parametrize(
    ("condition", "label"),
    [
        (lambda ids: True, "the example\n"),
        (lambda ids: len(ids) == 1, "one row"),
        (lambda ids: len(ids) > 2, "3 rows"),
        (lambda ids: ids.shape[1] == 0, "0 for each size of 3"),
        (lambda ids: ids.numel() and bool(ids.max() == 0), "ids of 0"),
        (lambda ids: ids.numel() and bool(ids.max() > 2**30), "random ids"),
    ],
)
def test_a_program_that_differs_is_refused_and_the_earlier_export_stays(condition, label, tmp_path):
    model = Model(differs_when(lambda ids: False), 2**40, pmt.Host(lazy=True))
    pmt.export(model, (IDS,), tmp_path / "export", extra="earlier", check=False)
    model.run = differs_when(condition)
    with pytest.raises(pmt.Error, match=f"(?s){label}.*args.0 = .*of the model: .*of the export: "):
        pmt.export(model, (IDS,), tmp_path / "export", quantize="int4")
    assert pmt.load_exported(tmp_path / "export").extra == "earlier"
    assert [path.name for path in tmp_path.iterdir()] == ["export"]


def test_a_value_that_python_computes_is_not_served_for_ever(tmp_path):
    model = Model(lambda model, ids: model.table(ids) * random.random())
    with pytest.raises(pmt.Error, match="differs from the model"):
        pmt.export(model, (IDS,), tmp_path)


def test_the_users_requests_are_compared_and_must_be_answered(tmp_path):
    model = Model(differs_when(lambda ids: ids.shape[1] == 9))
    plain = pmt.export(model, (IDS,), tmp_path)
    assert pmt.export(model, (IDS,), tmp_path, check=[(IDS + 1,)]).requests == plain.requests + 1
    for error, reason, request in [
        (pmt.Error, "differs from the model, for request 0", (IDS.repeat(1, 3),)),
        (pmt.Error, "cannot run request 0: IndexError", (IDS + 50,)),
        (pmt.Error, "export cannot run request 0.*2 dimensions", (IDS[None],)),
        (TypeError, "a tuple of arguments", IDS),
    ]:
        with pytest.raises(error, match=reason):
            pmt.check_export(model, tmp_path, [request])
        with pytest.raises(error, match=reason):
            pmt.export(model, (IDS,), tmp_path, check=[request])


def test_a_right_export_passes_on_every_storage_and_the_report_says_how(storage, tmp_path):
    report = pmt.export(Ranker(storage), batch(5), tmp_path / "export")
    assert report.requests >= 8 and not report.refused and report.max_difference < 1e-6
    assert list(report.outputs) == ["output"] and report.worst.label.startswith("the example")
    assert f"on {report.requests} requests" in str(report) and "mean difference" in str(report)


def test_an_unchecked_export_does_not_look_checked(tmp_path):
    report = pmt.export(Model(differs_when(lambda ids: True)), (IDS,), tmp_path, check=False)
    assert report.max_difference is None and "not compared" in str(report)


@pytest.mark.parametrize("storage", [None, in_process(2, pmt.Host(lazy=True))])
def test_the_report_shows_what_quantising_costs(storage, tmp_path):
    model = Model(lambda model, ids: {"rows": model.table(ids), "ids": ids}, storage=storage)
    model.table.weight.data[:4] *= 2  # a lazy table holds and quantises only these
    assert 0.01 < pmt.export(model, (IDS,), tmp_path, quantize="int4").max_difference < 1
    requests = [(IDS * 0 + 9,), (IDS,)]
    report, served = pmt.check_export(model, tmp_path, iter(requests)), pmt.load_exported(tmp_path)
    gaps = torch.stack([(served(*each)["rows"] - model(*each)["rows"]).abs() for each in requests])
    assert report.outputs["output.rows"] == pytest.approx((gaps.max().item(), gaps.mean().item()))
    assert report.outputs["output.ids"] == (0, 0) and report.requests == 2
    assert report.worst.label == f"request {gaps.flatten(1).amax(1).argmax()}"
    with pytest.raises(pmt.Error, match=r"by more than atol=0\.001"):
        pmt.check_export(model, tmp_path, requests, atol=0.001)


def test_check_export_notices_a_model_that_has_moved_on(tmp_path):
    model = Model(lambda model, ids: model.table(ids))
    pmt.export(model, (IDS,), tmp_path)
    model.table.weight.data[5, 2] += 1e-3
    with pytest.raises(pmt.Error, match=r"output\[1, 1, 2\] is"):
        pmt.check_export(model, tmp_path, [(IDS,)])
    assert pmt.check_export(model, tmp_path, [(IDS,)], atol=0.01).max_difference > 9e-4
    with pytest.raises(ValueError, match="at least one request"):
        pmt.check_export(model, tmp_path, [])


def test_rounding_that_the_model_magnifies_is_no_difference(tmp_path):
    def forward(model, ids):
        rows = model.table(ids)
        return (rows - model.table.weight.new_zeros(()) - model.known).sum(1) * 1e6

    model = Model(forward, 2**40, pmt.Host(lazy=True))
    model.register_buffer("known", model.table(IDS[:1]).detach())
    assert pmt.export(model, (IDS[:1],), tmp_path).max_difference > 0.01


@pytest.mark.parametrize("lazy", [False, True])
def test_a_delta_is_checked_with_its_bases(lazy, tmp_path, monkeypatch):
    model = Model(lambda model, ids: model.table(ids), storage=pmt.Host(lazy))
    model.table.weight.data[:4] = 1.0
    pmt.export(model, (IDS,), tmp_path / "0")
    model.table.weight.data[2:6] = 2.0
    if lazy:
        pmt.evict(model, ids=[1])
    assert pmt.export(model, (IDS,), tmp_path / "1", base=tmp_path / "0").max_difference < 1e-6
    model.table.weight.data[2] = 3.0
    select = LocalSnapshot.select
    monkeypatch.setattr(LazyTable, "logged", lambda *_: None)  # so that it is compared too
    monkeypatch.setattr(LocalSnapshot, "select", lambda own, ids, gone: select(own, ids[:0], gone))
    with pytest.raises(pmt.Error, match=r"is 3\.0, and 2\.0 as served"):
        pmt.export(model, (IDS,), tmp_path / "2", base=tmp_path / "1")


@pytest.mark.parametrize("by_module", [True, False])
@pytest.mark.parametrize("managed", [True, False])
def test_checking_does_not_change_the_model(by_module, managed, tmp_path):
    def forward(model, ids):
        model.calls += 1
        rows = model.table(ids) if by_module else F.embedding(ids, model.table.weight, max_norm=1)
        return F.dropout(rows, training=True)

    model = Model(forward, storage=pmt.Host(lazy=True), max_norm=1 if by_module else None)
    model.register_buffer("calls", torch.zeros(()))
    if not managed:
        pmt.unmanage(model)
    before, weight = copy.deepcopy(model.state_dict()), model.table.weight
    generator, version = torch.get_rng_state(), weight._version
    reports = pmt.export(model, (IDS,), tmp_path), pmt.check_export(model, tmp_path, [(IDS,)])
    assert all(report.requests and not report.random for report in reports)
    assert torch.equal(torch.get_rng_state(), generator) and model.training
    assert model.table.weight is weight and weight._version == version and model.calls == 0
    assert_same(weight, before["table.weight"], rtol=0, atol=0)
    assert not managed or not len(pmt.held_ids(weight))


def test_other_random_numbers_are_reported_as_not_compared(tmp_path):
    def forward(model, ids):
        if not torch.compiler.is_exporting():
            torch.rand(3)
        return model.table(ids) + torch.rand(4)

    report = pmt.export(Model(forward), (IDS,), tmp_path)
    assert report.random and report.max_difference is None and "random numbers" in str(report)


def test_the_check_reads_only_the_rows_that_it_names(tmp_path, monkeypatch):
    def counted(read):
        return lambda own, ids: counts.append(len(ids)) or read(own, ids)

    counts = []
    for kind in DenseTable, LocalSnapshot:
        monkeypatch.setattr(kind, "read", counted(kind.read))
    model = Model(lambda model, ids: model.table(ids), 100_000)
    pmt.export(model, (IDS,), tmp_path, quantize="int8")
    assert 100_000 < sum(counts) < 100_200


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_is_refused_by_name(storage, quantize, value, tmp_path):
    model = Model(lambda model, ids: model.table(ids), storage=storage)
    model.table.weight.data[37, 1] = value
    with pytest.raises(pmt.Error, match=r"row 37 of table 'table\.weight' is not finite"):
        pmt.export(model, (IDS,), tmp_path / "export", quantize=quantize)


def test_a_lazy_table_whose_initial_rows_are_not_finite_is_refused(tmp_path):
    model = Model(lambda model, ids: model.table(ids), 2**40, pmt.Host(lazy=True))
    nn.init.constant_(model.table.weight, torch.inf)
    with pytest.raises(pmt.Error, match=r"unwritten rows of table 'table\.weight' are not finite"):
        pmt.export(model, (IDS,), tmp_path)


def test_onnx_is_not_asked_for_the_maximum_of_a_nan(tmp_path):
    pytest.importorskip("onnxruntime")
    bag = nn.EmbeddingBag.from_pretrained(torch.tensor([[torch.nan], [1]]), mode="max")
    with pytest.raises(pmt.Error, match="row 0 of table 'weight' is not finite"):
        pmt.export(bag, (torch.tensor([[0, 1], [1, 0]]),), tmp_path, target="onnx", check=False)


def test_a_flipped_bit_in_the_rows_is_refused_by_a_load_and_by_an_update(tmp_path):
    pmt.export(Model(lambda model, ids: model.table(ids)), (IDS,), tmp_path)
    served, file = pmt.load_exported(tmp_path), tmp_path / "rows0.bin"
    assert "rows0.bin" in json.loads((tmp_path / "export.json").read_text())["files"]
    data = bytearray(file.read_bytes())
    data[-1] ^= 0x40
    with file.open("r+b") as damaged:
        damaged.write(data)
    for action in pmt.load_exported, served.update:
        with pytest.raises(pmt.CheckpointError, match=r"rows0\.bin is damaged"):
            action(tmp_path)
    assert pmt.load_exported(tmp_path, verify=False)(IDS).isfinite().all()


def ranks(model, ids):
    return (model.table(ids) @ model.table.weight.T).topk(100).indices


def masked(model, ids):
    return (model.table(ids) @ model.table.weight.T).masked_fill(torch.arange(5000) > 99, -1e9)


def draws(model, ids):
    torch.rand([])
    return model.table(ids)


@pytest.mark.parametrize("forward", [ranks, masked, draws])
def test_near_ties_masks_and_random_numbers_excuse_no_other_model(forward, tmp_path):
    model, requests = Model(forward, 5000), [(torch.arange(256),)]
    pmt.export(model, (IDS[0],), tmp_path, check=requests)
    with pytest.raises(pmt.Error, match="differs from the model"):
        pmt.check_export(Model(forward, 5000), tmp_path, requests)


def test_a_ranking_in_16_bits_excuses_no_other_model(tmp_path):
    model, other = (Model(ranks, 5000, dtype=torch.bfloat16) for _ in range(2))
    pmt.export(model, (IDS[0],), tmp_path)
    with pytest.raises(pmt.Error, match="differs from the model"):
        pmt.check_export(other, tmp_path, [(IDS[0],)])


def test_quantising_excuses_no_nan(tmp_path):
    model = Model(lambda model, ids: model.table(ids))
    pmt.export(model, (IDS,), tmp_path, quantize="int8")
    model.table.weight.data[2] = torch.nan
    with pytest.raises(pmt.Error, match="is nan"):
        pmt.check_export(model, tmp_path, [(IDS,)])


def test_attention_over_an_empty_history_is_served_as_it_is_trained(tmp_path):
    def forward(model, ids):
        rows = model.table(ids)
        return model.attention(rows, rows, rows, key_padding_mask=ids == 0, need_weights=False)[0]

    model = Model(forward, padding_idx=0)
    model.attention = nn.MultiheadAttention(4, 2, batch_first=True)
    pmt.export(model, (IDS,), tmp_path)
    torch.testing.assert_close(pmt.load_exported(tmp_path)(IDS * 0), model(IDS * 0))
    assert torch.backends.mha.get_fastpath_enabled()


def test_the_rounding_of_a_long_sum_is_no_difference(tmp_path):
    bag, ids = pmt.EmbeddingBag(1000, 16, mode="sum"), torch.randint(1000, (4, 2000))
    assert pmt.export(bag, (ids,), tmp_path, quantize="int8").requests > 3


def test_a_runtime_may_rank_exact_ties_in_its_own_way(tmp_path):
    pytest.importorskip("onnxruntime")
    model = Model(ranks, 500, padding_idx=0)
    assert pmt.export(model, (IDS[0],), tmp_path, target="onnx").requests > 3


def test_state_that_the_model_replaces_at_each_call_is_not_served_frozen(tmp_path):
    def forward(model, ids):
        model.trend = model.trend / 2 + model.table(ids).sum()
        return model.table(ids) + model.trend

    model = Model(forward)
    model.register_buffer("trend", torch.zeros(()))
    with pytest.raises(pmt.Error, match="differs from the model"):
        pmt.export(model, (IDS,), tmp_path)


def test_what_a_model_keeps_in_lists_is_checked_and_left_as_it_was(tmp_path):
    def forward(model, ids):
        model.seen["ids"].append(ids)
        return F.embedding(ids, model.weights[0], max_norm=0.5)

    model = Model(forward)
    model.weights, model.seen = [model.table.weight], {"ids": collections.deque()}
    before = model.table(IDS).detach()
    assert pmt.export(model, (IDS,), tmp_path, quantize="int8").requests
    assert torch.equal(model.table(IDS), before) and not model.seen["ids"]
    assert model.weights[0] is model.table.weight


@pytest.mark.parametrize(
    "repeat", [lambda x, n: x.repeat_interleave(n, 0), lambda x, n: x[torch.repeat_interleave(n)]]
)
def test_counts_that_equal_some_ids_are_not_replaced_by_random_ones(repeat, tmp_path):
    def forward(model, ids, counts):
        assert torch.compiler.is_exporting() or counts.sum() < 20
        return repeat(model.table(ids), counts)

    report = pmt.export(Model(forward, 10_000), (IDS[0], IDS[0].flip(0)), tmp_path)
    assert report.requests > 3 and not report.refused


@pytest.mark.parametrize("dtypes", [(torch.int32, torch.int64), (torch.int64, torch.int32)])
def test_ids_that_the_model_hashes_are_not_converted(dtypes, tmp_path):
    model = Model(lambda model, ids: model.table(ids.flip(0) * 1_000_003 % 50))
    pmt.export(model, (IDS.to(dtypes[0]),), tmp_path)
    with pytest.raises(TypeError, match="the model multiplies it"):
        pmt.load_exported(tmp_path)(IDS.to(dtypes[1]) * 10_000)


def test_a_loader_may_fill_one_tensor_again_and_sees_the_model_as_it_is(tmp_path):
    model, ids = Model(lambda model, ids: model.table(ids)), IDS.clone()
    model.table.weight.data[7] *= 100
    pmt.export(model, (IDS,), tmp_path, quantize="int4")

    def loader():
        for number in range(10):
            assert model.training and torch.is_grad_enabled()
            yield (ids.fill_(number),)

    assert pmt.check_export(model, tmp_path, loader()).worst.args[0].unique().tolist() == [7]
