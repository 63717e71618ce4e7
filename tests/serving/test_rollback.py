"""Rolling back, pinning a version, and calling it with flat tensors."""

import gc
import shutil
import tempfile
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

import pmt
from pmt.files import location_of
from pmt.serving import TensorSpec, chain, checksum
from pmt.serving.folder import FORMAT
from tests.serving.models import Ranker, batch
from tests.serving.test_deltas import EVERY_ID, Towers, export

BASES = {"0": None, "1": "0", "2": "1", "3": "2", "sibling": "1", "other": None, "next": "other"}


def write_family(root, **options):
    """Write the exports of `BASES`, and give what each answers when it is loaded by itself."""
    model = Towers()
    for name, base in BASES.items():
        model.learn()
        export(model, root / name, base=base and root / base, extra=name, check=False, **options)
    return {name: pmt.load_exported(root / name)(EVERY_ID) for name in BASES}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    root = tmp_path_factory.mktemp("family")
    return root, write_family(root)


@pytest.fixture
def family(written, tmp_path):
    return shutil.copytree(written[0], tmp_path / "copy"), written[1]


def test_an_update_goes_from_any_export_to_any_other(family):
    root, expected = family
    served = pmt.load_exported(root / "3")
    for start in BASES:
        for end in BASES:
            served.update(root / start)
            pinned = served.version
            served.update(root / end)
            assert torch.equal(served(EVERY_ID), expected[end]) and served.extra == end
            assert torch.equal(pinned(EVERY_ID), expected[start]) and pinned.extra == start
            assert (pinned.path, pinned.checksum) == (str(root / start), checksum(root / start))


def test_an_update_reads_only_what_it_lacks(family):
    root, expected = family
    served = pmt.load_exported(root / "0")
    shutil.rmtree(root / "0")
    served.update(root / "3")
    shutil.rmtree(root / "1")
    for path in (root / "2").glob("*.bin"):
        path.unlink()
    for name in "2", "3", "sibling":
        served.update(root / name)
        assert torch.equal(served(EVERY_ID), expected[name])
    with pytest.raises(pmt.CheckpointError, match=r"2/\w+\.bin is missing"):
        served.update(root / "3")
    assert served.extra == "sibling"


@pytest.mark.parametrize("obstacle", ["limit", "folder"])
def test_deltas_that_could_not_be_kept_are_read_again(family, monkeypatch, obstacle):
    root, expected = family
    if obstacle == "limit":
        monkeypatch.setattr(chain, "_MIN_ARCHIVE_BYTES", 0)
    else:
        monkeypatch.setattr(tempfile, "tempdir", str(root / "missing"))
    served = pmt.load_exported(root / "3")
    for name in "2", "sibling", "3", "1", "0":
        served.update(root / name)
        assert torch.equal(served(EVERY_ID), expected[name])


def test_a_version_is_freed_with_its_last_holder(family):
    root, _ = family
    served = pmt.load_exported(root / "1")
    pinned, rows = served.version, weakref.ref(served.version._rows.chain)
    held = served.holds("users.weight", EVERY_ID)
    gc.disable()
    try:
        served.update(root / "3")
        assert torch.equal(pinned.holds("users.weight", EVERY_ID), held)
        assert not torch.equal(served.holds("users.weight", EVERY_ID), held)
        del pinned
        assert rows() is None
    finally:
        gc.enable()


def test_a_copy_of_the_served_export_has_its_own_path(family):
    root, _ = family
    served = pmt.load_exported(root / "1")
    pinned = served.version
    served.update(shutil.copytree(root / "1", root / "9"))
    assert (pinned.path, served.version.path) == (str(root / "1"), str(root / "9"))


def forget_outputs(path):
    """Make an export like those of earlier releases."""
    manifest = FORMAT.read(location_of(path))
    manifest["signature"].pop("outputs", None)
    del manifest["checksum"]
    (path / FORMAT.manifest).write_bytes(FORMAT.encode(manifest))


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = pmt.Embedding(10, 3)

    def forward(self, batch, scale=2.0):
        rows = self.rows(batch["ids"][0]) * scale + batch["dense"]
        return {"rows": rows, "more": (rows.argmax(1), None, rows.sum())}


@pytest.mark.parametrize("recorded", [True, False])
def test_nested_arguments_and_results_have_flat_names(tmp_path, recorded):
    model, ids, dense = Nested(), torch.tensor([1, 2, 3, 9]), torch.randn(4, 3)
    pmt.export(model, ({"ids": [ids], "dense": dense}, 3.0), tmp_path, check=False)
    if not recorded:
        forget_outputs(tmp_path)
    version = pmt.load_exported(tmp_path).version
    assert version.inputs[0] == TensorSpec("batch.ids.0", torch.int64, (None,))
    assert version.inputs[1][:2] == ("batch.dense", torch.float32)
    assert version.outputs == [
        ("rows", torch.float32, (None, 3)),
        ("more.0", torch.int64, (None,)),
        ("more.2", torch.float32, ()),
    ]
    flat, live = (
        {"batch.dense": dense, "batch.ids.0": ids},
        model({"ids": [ids], "dense": dense}, 3),
    )
    expected = {"rows": live["rows"], "more.0": live["more"][0], "more.2": live["more"][2]}
    torch.testing.assert_close(version.run(flat), expected)
    with pytest.raises(TypeError, match="has no input 'scale'"):
        version.run(flat | {"scale": ids})
    with pytest.raises(TypeError, match=r"needs a tensor for 'batch\.dense'"):
        version.run({"batch.ids.0": ids})
    with pytest.raises(IndexError, match="out of range"):
        version.run(flat | {"batch.ids.0": ids + 1})


@pytest.mark.parametrize(
    "target", ["torch", *(pytest.param(x, marks=pytest.mark.slow) for x in ("onnx", "executorch"))]
)
def test_a_target_runs_flat_tensors(tmp_path, target):
    pytest.importorskip({"onnx": "onnxruntime"}.get(target, target))
    model, request = Ranker().eval(), batch(5)
    pmt.export(model, request, tmp_path, target=target, check=False)
    for _ in range(2):
        version = pmt.load_exported(tmp_path).version
        assert version.outputs == [("output", torch.float32, (None, 2))]
        flat = {spec.name: tensor for spec, tensor in zip(version.inputs, request, strict=True)}
        torch.testing.assert_close(version.run(flat), {"output": model(*request)})
        forget_outputs(tmp_path)


@pytest.mark.parametrize("fixture", ["version_1", "version_2/delta"])
def test_earlier_formats_describe_their_tensors(fixture):
    version = pmt.load_exported(Path(__file__).parent / fixture).version
    flat = {x.name: torch.zeros([n or 3 for n in x.shape], dtype=x.dtype) for x in version.inputs}
    for spec, (name, tensor) in zip(version.outputs, version.run(flat).items(), strict=True):
        assert spec == (name, tensor.dtype, (None, *tensor.shape[1:]))


@pytest.mark.slow
def test_jagged_tensors_are_flat_too(tmp_path):
    jagged = pytest.importorskip("torchrec.sparse.jagged_tensor")
    model = pmt.EmbeddingCollection({"a": (10, 2), "b": (10, 2)})
    values, lengths = torch.arange(5), torch.tensor([1, 2, 0, 2])
    features = jagged.KeyedJaggedTensor(["a", "b"], values, lengths=lengths)
    pmt.export(model, (features,), tmp_path, check=False)
    version = pmt.load_exported(tmp_path).version
    assert [spec.name.partition(".")[2] for spec in version.inputs] == ["values", "lengths"]
    result = version.run({version.inputs[0].name: values, version.inputs[1].name: lengths})
    assert [*result] == [spec.name for spec in version.outputs]
    assert [*result] == ["a.values", "a.lengths", "b.values", "b.lengths"]
    assert torch.equal(result["b.values"], model(features)["b"].values())
