"""A checkpoint in a bucket does what one on disk does."""

import json
import os
import re
import tempfile
from pathlib import Path

import pytest
import torch

import pmt
from pmt.checkpoint import describe, is_checkpoint, staging, transfer
from pmt.files.buckets import bucket
from pmt.store import blocks
from tests.checkpoint.models import STORAGES, Model, assert_same, snapshot, train, trained
from tests.helpers import run_python
from tests.ray_fixtures import in_process
from tests.s3_fixtures import download, objects, put, top_names, unused_endpoint, upload

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    "source, target",
    [("host", "3 by row"), ("3 by row", "2 by table"), ("2 lazy by row", "lazy")],
)
def test_a_chain_of_deltas_resumes_in_another_storage(s3, monkeypatch, source, target):
    monkeypatch.setattr(transfer, "CHUNK_ROWS", 32)
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", 64)
    saved, resumed = trained(STORAGES[source]()), trained(STORAGES[target](), steps=0)
    assert not is_checkpoint(f"{s3}/0")
    for link in range(3):
        train(*saved, [3 + link])
        pmt.save(f"{s3}/{link}", *saved, extra=link, base=f"{s3}/{link - 1}" if link else None)
    assert is_checkpoint(f"{s3}/0") and not os.listdir()
    assert pmt.load(f"{s3}/2", *resumed) == 2
    assert_same(snapshot(*resumed), snapshot(*saved))
    found = describe(f"{s3}/2")
    assert found.details["base"] == f"{s3}/1" and found.tables[0].stored_rows <= 4
    assert found.bytes == sum(map(len, objects(f"{s3}/2").values()))


def test_a_table_of_many_parts_loads_into_a_plain_model(s3):
    model, plain = pmt.Embedding(50_000, 64), torch.nn.Embedding(50_000, 64)
    pmt.save(s3, model)
    assert describe(s3).bytes > 2 * bucket.PART_BYTES
    pmt.load(s3, plain)
    assert_same(snapshot(plain), snapshot(model))


def test_checkpoints_can_be_copied_between_a_disk_and_a_bucket(s3, tmp_path):
    released = ROOT / "tests/checkpoint/version_1"
    upload(released, f"{s3}/released")
    assert describe(f"{s3}/released/delta").tables == describe(released / "delta").tables

    saved, loaded = trained(), trained(steps=0)
    pmt.save(f"{s3}/new/base", *loaded)
    pmt.save(f"{s3}/new/delta", *saved, base=f"{s3}/new/base")
    pmt.load(download(f"{s3}/new", tmp_path / "copy") / "delta", *loaded)
    assert_same(snapshot(*loaded), snapshot(*saved))


def test_a_base_must_be_in_the_same_bucket(s3, tmp_path):
    for path, base in [(s3, tmp_path), (tmp_path / "new", s3), (s3, "s3://another/base")]:
        with pytest.raises(pmt.CheckpointError, match="relative path"):
            pmt.save(path, Model(), base=base)
    pmt.save(s3, Model())
    with pytest.raises(pmt.CheckpointError, match="based on"):
        pmt.save(s3, Model(), base=f"{s3}/")


@pytest.mark.parametrize("shards", [0, 2, 3])
def test_a_load_downloads_each_file_once_and_leaves_nothing(s3, proxy, monkeypatch, shards):
    def count(method, path, forward):
        downloads.extend([path] * (method == "GET" and "safetensors" in path))
        return forward()

    saved, downloads = trained(in_process(2)), []
    loaded = trained(in_process(shards) if shards else None, steps=0)
    pmt.save(s3, *saved, wait=False).result()
    monkeypatch.setattr(tempfile, "tempdir", os.getcwd())
    proxy.intercept = count
    pmt.load(s3, *loaded)
    assert len(downloads) == len(set(downloads)) == 9 and not os.listdir()
    assert_same(snapshot(*loaded), snapshot(*saved))


@pytest.mark.parametrize(("storage", "has_room"), [("host", True), ("3 by row", False)])
def test_damage_is_found_before_the_model_changes(s3, monkeypatch, storage, has_room):
    monkeypatch.setattr(staging, "has_room", lambda *_: has_room)
    pmt.save(s3, Model())
    target = Model(STORAGES[storage]())
    before = snapshot(target)
    for name, intact in objects(s3).items():
        for damaged in (intact[:-5], intact[:-5] + bytes([intact[-5] ^ 1]) + intact[-4:]):
            put(s3, name, damaged)
            with pytest.raises(pmt.CheckpointError, match=re.escape(f"{s3}/{name} is damaged")):
                pmt.load(s3, target)
        put(s3, name, intact)
    assert_same(snapshot(target), before)


def test_a_save_removes_the_old_data_and_nothing_else(s3):
    put(s3, "run/notes.txt", b"mine")
    with pytest.raises(pmt.CheckpointError, match="something other than a checkpoint"):
        pmt.save(f"{s3}/run", Model())
    pmt.save(url := f"{s3}/ru", Model())
    put(url, "notes.txt", b"mine")
    pmt.save(url, Model())
    data = json.loads(objects(url)["checkpoint.json"])["data"]
    assert top_names(url) == ["checkpoint.json", data, "notes.txt"]
    assert top_names(f"{s3}/run") == ["notes.txt"]


def test_what_is_not_there_is_named(s3):
    with pytest.raises(pmt.CheckpointError, match=f"no checkpoint at {s3}"):
        pmt.load(s3, Model())
    with pytest.raises(pmt.CheckpointError, match="no checkpoint at s3://absent/run"):
        pmt.load("s3://absent/run", Model())


def test_shards_move_their_own_rows(s3):
    saved, loaded = (pmt.Embedding(20_000, 16, storage=in_process(2)) for _ in range(2))
    for model, move in ((saved, pmt.save), (loaded, pmt.load)):
        links = pmt.tensor.table_of(model.weight).store.session.links
        before = links.bytes
        move(s3, model)
        assert links.bytes - before < model.weight.nbytes / 20
    assert_same(snapshot(loaded), snapshot(saved))


@pytest.mark.slow
def test_ray_shards_use_the_bucket_if_they_can_and_else_the_caller(s3):
    """In a process of its own, so that Ray starts with this test's keys and endpoint."""
    code = f"""
        import os
        import torch, pmt
        from pmt.tensor import table_of
        from tests.checkpoint.models import assert_same, snapshot, trained

        def round_trip(url, saved, loaded):
            before = storage.traffic()
            pmt.save(url, *saved, wait=False).result()
            print((storage.traffic() - before).bytes_received)
            pmt.load(url, *loaded)
            assert_same(snapshot(*loaded), snapshot(*saved))
            bag, ids = saved[0].item, torch.arange(31)[:, None]
            pmt.export(bag, (ids,), url + "-export")
            assert_same(pmt.load_exported(url + "-export")(ids), bag(ids))

        with pmt.Sharded(2, by="row") as storage:
            saved, loaded = trained(storage), trained(storage, steps=0)
            round_trip("{s3}/direct", saved, loaded)
            cut_off = lambda _: os.environ.update(AWS_ENDPOINT_URL="{unused_endpoint()}")
            storage.visit(cut_off, [table_of(saved[0].user.weight)])
            round_trip("{s3}/relayed", trained(storage, steps=5), loaded)
    """
    direct, relayed = map(int, run_python(code, cwd=ROOT).split())
    assert relayed - direct >= (50 + 31) * 4 * 4  # the rows
