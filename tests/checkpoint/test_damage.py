"""Whatever is wrong with a checkpoint, the error names it and the model stays as it was."""

import json
import re
import zlib

import pytest
import safetensors.torch
import torch
from torch import nn

import pmt
from pmt.checkpoint import describe
from pmt.checkpoint.folder import FORMAT
from pmt.files import location_of
from tests.checkpoint.models import Model, assert_same, row_wise, snapshot, trained


@pytest.fixture
def folder(tmp_path):
    pmt.save(tmp_path / "saved", *trained(pmt.Host(lazy=True)))
    return tmp_path / "saved"


def assert_refused(folder, reason, model=None, optimizer=None):
    if model is None:
        model, optimizer = trained()
    before = snapshot(model, optimizer)
    with pytest.raises(pmt.CheckpointError, match=reason):
        pmt.load(folder, model, optimizer)
    assert_same(snapshot(model, optimizer), before)


def edit_manifest(folder, edit):
    """Change a manifest and mend its checksum, as a faulty tool might."""
    manifest = FORMAT.read(location_of(folder))
    edit(manifest)
    (folder / FORMAT.manifest).write_bytes(FORMAT.encode(manifest))


@pytest.mark.parametrize("fault", ["missing", "truncated", "altered"])
def test_damage_to_any_file_is_found(folder, fault):
    for path in [path for path in folder.rglob("*") if path.is_file()]:
        intact = path.read_bytes()
        if fault == "missing":
            path.unlink()
        elif fault == "truncated":
            path.write_bytes(intact[:-5])
        else:
            path.write_bytes(intact[:-5] + bytes([intact[-5] ^ 1]) + intact[-4:])
        assert_refused(folder, re.escape(path.name))
        with pytest.raises(pmt.CheckpointError, match=re.escape(path.name)):
            describe(folder)
        path.write_bytes(intact)


def test_an_edited_manifest_is_refused(folder):
    path = folder / "checkpoint.json"
    path.write_text(path.read_text().replace('["step", 3]', '["step", 4]'))
    assert_refused(folder, "checksum")


def test_a_newer_version_is_refused(folder):
    path = folder / "checkpoint.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "version": 4}))
    assert_refused(folder, "version 4, which is newer")


def test_a_path_without_a_checkpoint_is_refused(tmp_path):
    (tmp_path / "file").touch()
    for name in ("", "absent", "file"):
        assert_refused(tmp_path / name, "no checkpoint at")


@pytest.mark.parametrize("way", ["name", "link"])
def test_no_path_leads_out_of_the_folder(folder, way):
    inside = next(folder.glob("*/tensors.safetensors"))
    outside = inside.rename(folder.parent / "outside")

    def point_outside(manifest):
        manifest["files"]["../outside"] = manifest["files"].pop(manifest["tensors"])
        manifest["tensors"] = "../outside"

    if way == "link":
        inside.symlink_to(outside)
    else:
        edit_manifest(folder, point_outside)
    assert_refused(folder, "leads out of")


@pytest.mark.parametrize("last_id", [50, -1, "repeated"])
def test_a_chunk_with_a_bad_id_is_refused_although_its_checksum_is_right(folder, last_id):
    path = next(folder.glob("*/table0-*"))
    tensors = {name: t.clone() for name, t in safetensors.torch.load_file(path).items()}
    tensors["ids"][-1] = tensors["ids"][-2] if last_id == "repeated" else last_id
    safetensors.torch.save_file(tensors, path)
    name = str(path.relative_to(folder))
    digest = {"bytes": path.stat().st_size, "crc32": zlib.crc32(path.read_bytes())}
    edit_manifest(folder, lambda manifest: manifest["files"].update({name: digest}))
    assert_refused(folder, "does not hold the rows")


def test_a_dense_table_that_lacks_a_chunk_is_refused(folder):
    pmt.save(folder, *trained())
    edit_manifest(folder, lambda manifest: manifest["tables"]["model.item.weight"]["chunks"].pop())
    assert_refused(folder, "item.weight' lacks rows")


def test_a_model_that_does_not_fit_is_refused(folder):
    assert_refused(folder, r"'item.weight' is .*\[31, 4\]", Model(rows={"user": 50, "item": 32}))
    assert_refused(folder, "'user.weight' is .*float32.*float64", Model(dtype=torch.float64))
    model = Model()
    model.more = nn.Linear(1, 1)
    assert_refused(folder, "lacks 'more.bias', 'more.weight'", model)
    del model.more, model.item
    assert_refused(folder, "has 'item.weight'", model)


def test_different_tables_do_not_load_into_a_tied_one(tmp_path):
    model = nn.ModuleDict({"a": pmt.Embedding(9, 4), "b": pmt.Embedding(9, 4)})
    pmt.save(tmp_path, model)
    model.b.weight = model.a.weight
    assert_refused(tmp_path, "'a.weight' and 'b.weight' are tied", model)


def test_a_model_on_the_meta_device_is_refused(folder):
    with pytest.raises(pmt.CheckpointError, match="meta device"):
        pmt.load(folder, pmt.unmanage(Model()).to("meta"))


def test_an_optimizer_that_does_not_fit_is_refused(folder):
    model, plain = Model(), pmt.unmanage(Model())
    assert_refused(folder, "RowWiseAdagrad, not SGD", model, pmt.optim.SGD(model.parameters(), 1))
    assert_refused(folder, "has 'item.weight', 'user.weight'", model, row_wise(model.top))
    assert_refused(folder, "managed on one side", plain, row_wise(plain))


def test_missing_optimizer_state_is_an_error(folder):
    pmt.save(folder, Model())
    assert_refused(folder, "state of 0 optimizers")
