"""Each target is run in its real runtime."""

import sys

import pytest
import torch

import pmt
from tests.serving.models import Ranker, assert_refuses_bad_input, assert_serves_any_batch, batch


def export_and_check(path, model, rows=40, **options):
    dense, _, offsets = batch(8, longest=0)
    example = dense, torch.zeros(32 * 4, dtype=torch.int64), offsets + torch.arange(33) * 4
    report = pmt.export(model, example, path, **options)
    served = pmt.load_exported(path)
    assert_refuses_bad_input(served, rows)
    assert_serves_any_batch(served, model, 1e-5 + 4 * report.max_error, rows)
    with pytest.raises(Exception, match=r"(?i)shape|size|dimension|expected|out of range"):
        served(torch.zeros(3, 2), *batch(2)[1:])
    return served


@pytest.mark.slow
def test_aoti_serves_quantised_lazy_tables(tmp_path, quick_inductor):
    model = Ranker(pmt.Host(lazy=True), rows=2**40, mode="max")
    with torch.no_grad():
        for weight in model.tables.parameters():
            weight[:20] = torch.randn(20, weight.shape[1])
    served = export_and_check(tmp_path, model, 2**40, target="aoti", quantize="int8")
    assert_serves_any_batch(served, model, atol=0.05)
    assert served(*batch(0)).shape == (0, 2)


def test_onnx_serves_quantised_tables_from_external_data(tmp_path):
    pytest.importorskip("onnxruntime")
    onnx = pytest.importorskip("onnx")
    export_and_check(tmp_path, Ranker(mode="max"), target="onnx", quantize="int8")
    graph = onnx.load(tmp_path / "model.onnx", load_external_data=False).graph
    assert [value.name for value in graph.input] == ["dense", "ids", "offsets"]


@pytest.mark.slow
def test_executorch_serves_batches_up_to_the_example_s_size(tmp_path):
    pytest.importorskip("executorch.runtime")
    served = export_and_check(tmp_path, Ranker(), target="executorch")
    with pytest.raises(ValueError, match="at most 8"):
        served(*batch(9))


@pytest.mark.slow
def test_executorch_refuses_max_pooling(tmp_path):
    pytest.importorskip("executorch.runtime")
    model, ids = pmt.EmbeddingBag(9, 2, mode="max"), torch.zeros(2, 2, dtype=torch.int64)
    with pytest.raises(pmt.Error, match="max pooling"):
        pmt.export(model, (ids,), tmp_path / "export", target="executorch")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("target", ["onnx", "executorch"])
def test_portable_targets_refuse_lazy_tables(tmp_path, target):
    with pytest.raises(pmt.Error, match=r"cannot hold the lazy table '.*item\.weight'"):
        pmt.export(Ranker(pmt.Host(lazy=True)), batch(2), tmp_path, target=target)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(pmt.Error, match="needs pmt's 'onnx' extra"):
        pmt.export(pmt.Embedding(9, 2), (torch.arange(3),), tmp_path, target="onnx")
