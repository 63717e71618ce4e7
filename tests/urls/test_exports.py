"""Exports in buckets, and the commands that read them."""

import os
import tempfile
from pathlib import Path

import pytest
import torch

import pmt
from pmt.cli import main
from pmt.files import Bucket
from pmt.serving import describe, is_export
from tests.ctr.logs import HEADER, as_text, write
from tests.ctr.runs import ROWS, train
from tests.ray_fixtures import in_process
from tests.s3_fixtures import download, objects, put, top_names, upload

IDS = torch.tensor([1, 2, 7])


def export(url, **options):
    model = pmt.Embedding(9, 2)
    pmt.export(model, (IDS,), url, **options)
    return model(IDS).detach()


@pytest.mark.parametrize(
    "target",
    [
        "torch",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("aoti", "onnx", "executorch")),
    ],
)
def test_serving_outlasts_the_download_and_the_export(s3, monkeypatch, quick_inductor, target):
    if target in ("onnx", "executorch"):
        pytest.importorskip(target)
    expected = export(s3, target=target)
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "tempdir", os.getcwd())
        served = pmt.load_exported(s3)
    assert not os.listdir()
    export(s3)
    assert torch.equal(served(IDS), expected)


def test_the_check_downloads_only_the_rows_that_it_names(s3, monkeypatch):
    sizes, read = [], Bucket.read_range

    def counted(bucket, name, start, stop):
        sizes.append(stop - start)
        return read(bucket, name, start, stop)

    monkeypatch.setattr(Bucket, "read_range", counted)
    model = pmt.Embedding(100_000, 64)
    for path, base in (f"{s3}/0", None), (f"{s3}/1", f"{s3}/0"):
        model.weight.data[2] += 1
        sizes.clear()
        report = pmt.export(model, (IDS,), path, base=base)
        assert report.requests > 4 and report.max_difference == 0
        assert 0 < sum(sizes) < model.weight.nbytes / 20


def test_a_server_follows_deltas_in_a_bucket(s3):
    first = export(f"{s3}/0")
    served = pmt.load_exported(f"{s3}/0")
    second = export(f"{s3}/1", base=f"{s3}/0")
    assert torch.equal(served(IDS), first)
    served.update(f"{s3}/1")
    assert torch.equal(served(IDS), second)
    assert torch.equal(pmt.load_exported(f"{s3}/1")(IDS), second)


def test_a_shard_uploads_the_rows_of_all(s3):
    model = pmt.Embedding(20_000, 16, storage=(storage := in_process(2)))
    before = storage.traffic()
    pmt.export(model, (IDS,), s3, quantize="int8", wait=False).result()
    assert (storage.traffic() - before).bytes_received < model.weight.nbytes / 100
    assert pmt.check_export(model, s3, [(torch.arange(20_000),)], atol=0.05).requests


def test_an_export_is_described_and_verified(s3):
    assert not is_export(s3)
    report = pmt.export(pmt.Embedding(9, 2), (IDS,), s3, extra="mine")
    files, found = objects(s3), describe(s3)
    assert is_export(s3) and found.extra == "mine"
    assert report.bytes == found.bytes == sum(map(len, files.values()))
    name = next(name for name in files if name.endswith("rows0.bin"))
    put(s3, name, files[name][::-1])
    for read in (describe, pmt.load_exported):
        with pytest.raises(pmt.CheckpointError, match=f"{s3}/{name} is damaged"):
            read(s3)


def test_exports_can_be_copied_between_a_disk_and_a_bucket_and_replaced_there(s3, tmp_path):
    released = Path(__file__).parents[1] / "serving/version_1"
    upload(released, s3)
    assert describe(s3) == describe(released)
    assert pmt.load_exported(s3).extra == pmt.load_exported(released).extra
    expected = export(s3)
    assert len(top_names(s3)) == 2
    copy = download(s3, tmp_path / "copy")
    assert torch.equal(pmt.load_exported(copy)(IDS), expected)
    export(copy)
    assert "rows0.bin" in os.listdir(copy) and not any(path.is_dir() for path in copy.iterdir())


def test_an_export_and_a_checkpoint_do_not_replace_each_other(s3):
    pmt.save(f"{s3}/checkpoint", pmt.Embedding(9, 2))
    export(f"{s3}/export")
    with pytest.raises(pmt.CheckpointError, match="something other than an export"):
        export(f"{s3}/checkpoint")
    with pytest.raises(pmt.CheckpointError, match="something other than a checkpoint"):
        pmt.save(f"{s3}/export", pmt.Embedding(9, 2))


def test_of_two_racing_exports_the_slower_is_refused(s3, proxy):
    faster = []
    proxy.before(lambda method, path: "rows0" in path, lambda: faster.append(export(s3)))
    with pytest.raises(pmt.CheckpointError, match="another export has written"):
        export(s3)
    assert torch.equal(pmt.load_exported(s3)(IDS), faster[0])
    assert len(top_names(s3)) == 2


def test_a_download_that_an_export_overtakes_gives_the_new_one(s3, proxy):
    outputs = [export(s3)]
    proxy.before(lambda method, path: "rows0" in path, lambda: outputs.append(export(s3)))
    assert torch.equal(pmt.load_exported(s3)(IDS), outputs[1])


def test_a_run_is_trained_on_disk_and_can_be_read_from_a_bucket(s3, tmp_path, capsys):
    log = write(tmp_path / "shop.csv", as_text([HEADER, *ROWS[:200]]))
    for out, more in [(s3, []), ("run", ["--disk", s3])]:
        with pytest.raises(SystemExit, match="2"):
            train(log, out, *more)
        assert "must be a folder on disk" in capsys.readouterr().err
    assert train(log, (tmp_path / "run").as_uri()) == 0 and not os.listdir()
    upload(tmp_path / "run", s3)

    def output(*command):
        capsys.readouterr()
        assert main(command) == 0
        return capsys.readouterr().out

    assert output("predict", s3, log) == output("predict", str(tmp_path / "run"), log)
    assert f"{s3}/checkpoints/step-000000006" in output("inspect", s3)
    assert output("inspect", f"{s3}/export").startswith("export")
