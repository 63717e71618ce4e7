"""The server takes the highest export that loads, and each reply names the one that made it."""

import errno
import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import pmt
from pmt.server import create_app
from tests.s3_fixtures import upload
from tests.server.harness import INFER, message, running, scores, wait_until


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "exports"


@pytest.fixture
def publish(chain, folder, tmp_path):
    def copy(*numbers, damaged=False, name=None):
        folder.mkdir(exist_ok=True)
        for number in numbers:
            staged = shutil.copytree(chain.folder / number, tmp_path / "staged")
            if damaged:
                rows = staged / "rows0.bin"
                rows.write_bytes(bytes(byte ^ 1 for byte in rows.read_bytes()))
            staged.rename(folder / (name or number))

    return copy


def check(reply, chain, number=None):
    expected = chain.results[number or reply["model_version"]]["score"]
    torch.testing.assert_close(scores(reply), expected)


def after_more_looks(client, monkeypatch):
    looks, names = [], pmt.files.Directory.names
    monkeypatch.setattr(pmt.files.Directory, "names", lambda self: looks.append(1) or names(self))
    wait_until(lambda: len(looks) > 5)
    return client.infer()


def test_no_reply_fails_or_is_mixed_as_exports_come_and_go(serve, chain, folder, publish):
    publish("8")
    (folder / "notes").mkdir()
    (folder / "11").mkdir()  # as in a bucket, before the manifest is written
    client, done = serve(folder), threading.Event()

    def ask():
        while not done.is_set():
            check(client.infer(), chain)

    with ThreadPoolExecutor() as pool:
        askers = [pool.submit(ask) for _ in range(3)]
        try:
            for _ in range(3):
                publish("9", "10")
                check(client.wait_for("10"), chain)
                for gone, left in ("10", "9"), ("9", "8"):
                    shutil.rmtree(folder / gone)
                    check(client.wait_for(left), chain)
        finally:
            done.set()
    assert [asker.result() for asker in askers] == [None] * 3
    assert client.metric("pmt_updates_total") >= 9
    assert 'version="8"} 1' in client.ask("/metrics")[1]


def test_a_damaged_export_is_logged_once_and_taken_when_whole(
    serve, chain, folder, publish, caplog, monkeypatch
):
    publish("8")
    client = serve(folder)
    publish("9", damaged=True)
    wait_until(lambda: client.metric("pmt_failed_loads"))
    check(after_more_looks(client, monkeypatch), chain, "8")
    assert caplog.text.count("rows0.bin is damaged") == client.metric("pmt_failed_loads") == 1
    shutil.copy(chain.folder / "9/rows0.bin", folder / "9")
    check(client.wait_for("9"), chain)


def test_it_starts_with_the_highest_that_loads(serve, chain, folder, publish):
    publish("8", "9")
    publish("10", damaged=True)
    check(serve(folder).infer(), chain, "9")


def test_damage_to_the_served_files_does_not_roll_back(serve, chain, folder, publish, monkeypatch):
    publish("8", "9")
    client = serve(folder)
    (folder / "9/export.json").write_text("{")
    wait_until(lambda: client.metric("pmt_failed_loads"))
    check(after_more_looks(client, monkeypatch), chain, "9")


def test_it_serves_on_without_its_folder(serve, chain, folder, publish, tmp_path):
    publish("8", "9")
    client = serve(folder)
    folder.rename(tmp_path / "away")
    wait_until(lambda: client.metric("pmt_failed_listings"))
    check(client.infer(), chain, "9")
    folder.symlink_to(folder)  # so that listing raises
    failed = client.metric("pmt_failed_listings")
    wait_until(lambda: client.metric("pmt_failed_listings") > failed + 1)
    check(client.infer(), chain, "9")
    folder.unlink()
    publish("8")
    check(client.wait_for("8"), chain)


def test_a_replaced_export_is_noticed_by_its_checksum(serve, chain, folder, publish):
    publish("8", "9")
    publish("8", name="11")
    client = serve(folder)
    check(client.wait_for("11"), chain, "8")
    for file in (chain.folder / "10").iterdir():
        shutil.copy(file, folder / "copy")
        (folder / "copy").replace(folder / "11" / file.name)
    new = {"checksum": pmt.serving.checksum(chain.folder / "10")}
    wait_until(lambda: client.infer()["parameters"] == new)
    check(client.wait_for("11"), chain, "10")


def test_a_link_to_one_export_may_be_moved(serve, chain, tmp_path):
    (link := tmp_path / "current").symlink_to(chain.folder / "10")
    client = serve(link)
    assert client.infer()["model_version"] == pmt.serving.checksum(link)
    link.unlink()
    link.symlink_to(chain.folder / "8")
    check(client.wait_for(pmt.serving.checksum(link)), chain, "8")


def test_a_path_with_nothing_to_serve_is_refused(folder, publish):
    with pytest.raises(pmt.CheckpointError, match="exports is not an export, a run"):
        create_app(folder)
    publish("8", damaged=True)
    with pytest.raises(pmt.CheckpointError, match=r"rows0\.bin is damaged"):
        create_app(folder)


def test_a_shard_error_is_a_503_until_an_update_succeeds(serve, chain, monkeypatch):
    def lost(*_):
        raise pmt.ShardError("shard 1 died")

    client = serve(chain.folder)
    with monkeypatch.context() as patch:
        patch.setattr(pmt.serving.Version, "run", lost)
        patch.setattr(pmt.serving.Exported, "update", lost)
        assert client.ask(INFER, message()) == (503, {"error": "shard 1 died"})
        wait_until(lambda: client.metric("pmt_failed_loads"))
        assert [client.ask(f"/v2/health/{probe}")[0] for probe in ("live", "ready")] == [200, 503]
    wait_until(lambda: client.ask("/v2/health/ready")[0] == 200)
    check(client.infer(), chain, "10")
    assert client.metric("pmt_updates_total") == 1


@pytest.mark.slow
def test_shards_follow_and_a_lost_one_is_brought_back(chain, folder, publish):
    publish("8", "9")
    with (
        pmt.Sharded(2) as storage,
        create_app(folder, storage=storage, poll=0.01) as app,
        running(app) as client,
    ):
        publish("10")
        check(client.wait_for("10"), chain)
        os.kill(storage.peers[1](os.getpid), signal.SIGKILL)
        status, reply = client.ask(INFER, message())
        assert status == 503 and "is lost" in reply["error"]
        wait_until(lambda: client.ask("/v2/health/ready")[0] == 200, seconds=120)
        check(client.infer(), chain, "10")
        shutil.rmtree(folder / "10")
        check(client.wait_for("9"), chain)


@pytest.mark.slow
def test_it_follows_a_prefix_in_a_bucket(serve, chain, s3):
    upload(chain.folder / "8", f"{s3}/exports/8")
    client = serve(f"{s3}/exports")
    upload(chain.folder / "9", f"{s3}/exports/9")
    check(client.wait_for("9"), chain)
    pmt.files.location_of(f"{s3}/exports").remove(["9"])
    check(client.wait_for("8"), chain)


def test_a_swap_in_two_steps_does_not_roll_back(serve, chain, folder, publish):
    """Where folders cannot be exchanged, as on NFS, `export` leaves none for a moment."""
    publish("8", "9")
    client = serve(folder)
    aside = (folder / "9").rename(folder / f".9.pmt-{'0' * 16}.old")
    time.sleep(0.2)  # many looks
    reply = client.infer()
    aside.rename(folder / "9")
    assert reply["model_version"] == "9"
    assert client.metric("pmt_updates_total") == 0


def test_an_error_of_the_disk_does_not_roll_back(serve, chain, folder, publish, monkeypatch):
    publish("8", "9")
    client, stat = serve(folder), os.stat

    def failing(path, *args, **kwargs):
        if str(path).endswith("/9/export.json"):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return stat(path, *args, **kwargs)

    monkeypatch.setattr(os, "stat", failing)
    assert after_more_looks(client, monkeypatch)["model_version"] == "9"
