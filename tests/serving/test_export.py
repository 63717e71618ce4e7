import dataclasses
import os
from typing import NamedTuple

import pytest
import torch
from torch import nn

import pmt
from pmt.exporter import banks
from pmt.files import directory
from pmt.serving import describe, is_export
from pmt.store.local.store import LocalStore
from pmt.store.local.table import DenseTable
from tests.helpers import dense
from tests.ray_fixtures import in_process
from tests.serving.models import (
    Ranker,
    assert_refuses_bad_input,
    assert_serves,
    assert_serves_any_batch,
    batch,
)

IDS = torch.tensor([3, 1, 4])


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """From a sharded model in training mode, and an example whose batch is 1."""
    model, path = Ranker(in_process(3)), tmp_path_factory.mktemp("export")
    pmt.export(model, batch(1), path, extra={"columns": ("a", "b")})
    assert all(module.training for module in model.modules())
    return model, path, pmt.load_exported(path)


def test_one_program_serves_any_batch_and_any_number_of_ids(exported):
    model, _, served = exported
    assert_serves_any_batch(served, model)
    assert_serves(served, model, *batch(0))


def test_bad_ids_and_offsets_raise(exported):
    assert_refuses_bad_input(exported[2])


def test_inputs_are_checked_and_may_go_by_name(exported):
    model, _, served = exported
    x, ids, offsets = batch(3)
    assert_serves(served, model, x, offsets=offsets.int(), ids=ids.int())
    with pytest.raises(TypeError, match="tensor for 'offsets'"):
        served(x, ids)
    with pytest.raises(TypeError, match=r"'ids' must be torch\.int64"):
        served(x, ids.float(), offsets)
    with pytest.raises(ValueError, match="must have 2 dimensions"):
        served(x[0], ids, offsets)
    with pytest.raises((ValueError, RuntimeError)):
        served(x[:2], ids, offsets)


def test_the_graph_has_only_torchs_own_ops_and_nothing_of_training(exported):
    program = torch.export.load(exported[1] / "model.pt2")
    targets = {str(node.target) for node in program.graph.nodes if node.op == "call_function"}
    assert all(target.startswith(("aten.", "<built-in", "<function sym_")) for target in targets)
    assert not [target for target in targets if "detach" in target or "grad" in target]


def test_describe_and_extra(exported):
    _, path, served = exported
    description = describe(path)
    assert served.extra == description.extra == {"columns": ("a", "b")}
    assert description.bytes == sum(file.stat().st_size for file in path.iterdir())
    assert description.tables[0] == (
        "tables.embedding_bags.item.weight",
        40,
        4,
        "float32",
        0,
        40,
        640,
    )


def test_structured_arguments_and_results(tmp_path):
    class Pair(NamedTuple):
        ids: torch.Tensor
        scale: float

    @dataclasses.dataclass(frozen=True)
    class Request:
        pair: Pair
        more: dict

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = pmt.Embedding(9, 2)

        def forward(self, request, negate=False, *, bias=None):
            rows = self.table(request.pair.ids) * request.pair.scale + bias
            return {"rows": [-rows if negate else rows], "more": (self.table(request.more["b"]),)}

    model, bias = Model(), torch.ones(2)
    example = Request(Pair(IDS, 2.0), {"a": None, "b": IDS})
    shapes = {"request": {"pair": [{0: torch.export.Dim("n", max=5)}], "more": None}, "bias": None}
    pmt.export(model, (example,), tmp_path, kwargs={"bias": bias}, dynamic_shapes=shapes)
    served = pmt.load_exported(tmp_path)
    assert_serves(served, model, Request(Pair(IDS[:1], 2.0), {"b": IDS + 1, "a": None}), bias=bias)
    with pytest.raises(ValueError, match="'negate' was False"):
        served(example, True, bias=bias)
    with pytest.raises(ValueError, match="at most 5"):
        served(Request(Pair(IDS.repeat(2), 2.0), example.more), bias=bias)
    with pytest.raises(ValueError, match=r"'request\.more\.b' .* must be 3"):
        served(Request(example.pair, {"a": None, "b": IDS[:2]}), bias=bias)


def test_a_model_that_fixes_the_batch_size_gets_a_warning(tmp_path):
    model = pmt.Embedding(9, 2)
    model.register_forward_hook(lambda _, args, rows: rows / len(rows))
    with pytest.warns(UserWarning, match="fixes the first size of 'input' at 3"):
        pmt.export(model, (IDS,), tmp_path)


def test_attention_serves_a_batch_of_1_but_an_untraced_branch_does_not(tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = pmt.Embedding(9, 4)
            self.attention = nn.MultiheadAttention(4, 2, batch_first=True)

        def forward(self, history, ids):
            rows = self.table(history) * self.attention.out_proj.bias.data.exp()
            return self.attention(rows, rows, rows)[0], ids if ids.shape[0] == 1 else -ids

    model = Model()
    pmt.export(model, (torch.randint(9, (3, 5)), IDS), tmp_path)
    served = pmt.load_exported(tmp_path)
    for shape in [(1, 4), (2, 1), (1, 1)]:
        assert_serves(served, model, torch.randint(9, shape), IDS)
    with pytest.raises(RuntimeError, match="assertion failed"):
        served(torch.randint(9, (3, 5)), IDS[:1])


def test_a_failure_leaves_the_model_as_it_was_and_tracing_reads_no_rows(tmp_path, monkeypatch):
    class Failing(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.frozen, self.seen = pmt.Embedding(9, 2), nn.Linear(2, 2).eval(), []

        def forward(self, ids):
            self.last = self.frozen(self.table(ids))
            self.seen.append(self.last)
            raise KeyError("mine")

    model = Failing()
    model.table(IDS).sum().backward()
    before, gradient = dict(model.named_parameters()), dense(model.table.weight.grad)
    with monkeypatch.context() as patch, pytest.raises(KeyError, match="mine"):
        patch.delattr(DenseTable, "read")
        patch.delattr(LocalStore, "_pool")
        pmt.export(model, (IDS,), tmp_path / "export")
    assert all(p is before[name] and p.requires_grad for name, p in model.named_parameters())
    assert (model.training, model.frozen.training, model.seen) == (True, False, [])
    assert not hasattr(model, "last") and not os.listdir(tmp_path)
    assert torch.equal(dense(model.table.weight.grad), gradient)


@pytest.mark.parametrize("atomic", [True, False])
def test_an_export_replaces_an_older_one_whole_or_not_at_all(tmp_path, monkeypatch, atomic):
    if not atomic:
        monkeypatch.setattr(directory, "_RENAME_EXCHANGE", 1 << 20)  # as if the system lacked it
    path, old, new = tmp_path / "export", pmt.Embedding(9, 2), nn.Embedding(9, 2)
    pmt.export(old, (IDS,), path)
    still_serving = pmt.load_exported(path)
    with monkeypatch.context() as patch, pytest.raises(pmt.CheckpointError, match="No space"):
        patch.setattr(banks.Bank, "write", lambda *_: open("/dev/full", "wb", 0).write(b"x"))  # noqa: SIM115
        pmt.export(new, (IDS,), path)
    assert_serves(pmt.load_exported(path), old, IDS)
    (tmp_path / f".export.pmt-{'0' * 16}").mkdir()  # as a killed export leaves it
    pmt.export(new, (IDS,), path)
    assert_serves(pmt.load_exported(path), new, IDS)
    assert_serves(still_serving, old, IDS)
    assert os.listdir(tmp_path) == ["export"]


def test_a_folder_that_holds_something_else_is_not_replaced(tmp_path):
    model = pmt.Embedding(9, 2)
    pmt.save(tmp_path / "checkpoint", model)
    pmt.export(model, (IDS,), tmp_path / "export")
    (tmp_path / "export" / "notes").touch()
    for name in ("checkpoint", "export", "export/notes"):
        with pytest.raises(pmt.CheckpointError, match="something other than an export"):
            pmt.export(model, (IDS,), tmp_path / name)
    with pytest.raises(pmt.CheckpointError, match="something other than a checkpoint"):
        pmt.save(tmp_path / "export", model)
    assert is_export(tmp_path / "export") and not is_export(tmp_path / "checkpoint")


def test_damage_is_found(tmp_path):
    pmt.export(pmt.Embedding(9, 2), (IDS,), tmp_path)
    for path in tmp_path.iterdir():
        intact = path.read_bytes()
        path.write_bytes(intact[:-4])
        with pytest.raises(pmt.CheckpointError, match=path.name):
            pmt.load_exported(tmp_path)
        path.write_bytes(intact[:-4] + bytes([intact[-4] ^ 1]) + intact[-3:])
        with pytest.raises(pmt.CheckpointError, match=path.name):
            describe(tmp_path)
        path.write_bytes(intact)


@torch.library.custom_op("pmt_tests::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


double.register_fake(torch.empty_like)


def test_what_cannot_be_exported_is_refused(tmp_path):
    model, stray = pmt.Embedding(9, 2), pmt.table(9, 2)
    with pytest.raises(TypeError, match="tuple"):
        pmt.export(model, IDS, tmp_path)
    with pytest.raises(ValueError, match="int8 or int4"):
        pmt.export(model, (IDS,), tmp_path, quantize="fp8")
    with pytest.raises(ValueError, match="torch, aoti, onnx, executorch"):
        pmt.export(model, (IDS,), tmp_path, target="tflite")
    with (
        model.register_forward_hook(lambda _, args, rows: double(rows)),
        pytest.raises(pmt.Error, match=r"pmt_tests\.double.*torch alone"),
    ):
        pmt.export(model, (IDS,), tmp_path)
    with (
        model.register_forward_hook(lambda _, args, rows: model.weight.data.mul_(2)),
        pytest.raises(pmt.Error, match="mul_ on table 'weight'"),
    ):
        pmt.export(model, (IDS,), tmp_path)
    with (
        model.register_forward_hook(lambda _, args, rows: stray[args[0]]),
        pytest.raises(pmt.Error, match="none of its modules holds"),
    ):
        pmt.export(model, (IDS,), tmp_path)


class Using(nn.Module):
    def __init__(self, use, rows=9, storage=None):
        super().__init__()
        self.table, self.use = pmt.Embedding(rows, 2, storage=storage), use

    def forward(self, *inputs):
        return self.use(self.table, *inputs)


def serve(model, example, path):
    pmt.export(model, example, path)
    return pmt.load_exported(path)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("view", [lambda w: w[0], lambda w: w.T[1], lambda w: w[2:4, :][0]])
def test_a_write_through_a_view_is_refused(tmp_path, lazy, view):
    def use(table, ids):
        view(table.weight.data).zero_()
        return table(ids)

    with pytest.raises(pmt.Error, match=r"zero_ on table 'table\.weight'"):
        serve(Using(use, storage=pmt.Host(lazy)), (IDS,), tmp_path)


@pytest.mark.parametrize(
    "write", [lambda w: torch.neg(w, out=w), lambda w: nn.functional.relu(w, inplace=True)]
)
def test_a_write_by_an_option_is_refused(tmp_path, write):
    with pytest.raises(pmt.Error, match=r"(neg|relu) on table 'table\.weight'"):
        serve(Using(lambda table, ids: write(table.weight.data)[ids]), (IDS,), tmp_path)


def test_a_few_rows_of_a_huge_table_may_be_read_in_any_way(tmp_path):
    def use(table, ids):
        w = table.weight
        rows = (
            w[ids, :].mul_(2) + torch.index_select(w, dim=0, index=ids) + w[-1] + w[5:90:2].sum(0)
        )
        return rows + w.new_ones(2) + ids[:, None].type_as(w)

    model = Using(use, 2**40, pmt.Host(lazy=True))
    assert_serves(serve(model, (IDS,), tmp_path), model, torch.tensor([7, 0]))


def test_a_squeezed_batch_of_1_is_served_only_if_its_rank_cannot_matter(tmp_path):
    model = Using(lambda table, ids: table(ids).sum(1, keepdim=True).squeeze().sigmoid())
    assert_serves(serve(model, (IDS,), tmp_path), model, IDS[:1])
    model = Using(lambda table, ids: (rows := table(ids).squeeze() * 2) / rows.shape[0])
    served = serve(model, (IDS,), tmp_path)
    assert_serves(served, model, IDS[:2])
    with pytest.raises(RuntimeError, match=r"Ne\(|!= 1"):
        served(IDS[:1])
    with pytest.raises(RuntimeError, match="squeezes a size that is 1"):
        serve(model, (IDS[:1],), tmp_path)


def test_one_user_may_be_scored_against_many_items(tmp_path):
    model = Using(lambda table, user, items: (table(user) * table(items)).sum(-1))
    assert_serves(serve(model, (IDS[:1], IDS), tmp_path), model, IDS[1:2], torch.arange(7))
