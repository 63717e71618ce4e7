"""Saves that are killed or race, readers that are overtaken, and servers that fail."""

import itertools
import os
import signal
import threading
import time
import traceback
from pathlib import Path

import pytest
import torch

import pmt
from pmt.checkpoint import is_checkpoint, staging
from pmt.checkpoint.plan import LoadPlan
from pmt.files import manifest
from tests.checkpoint.models import STORAGES, Model, assert_same, snapshot, trained
from tests.helpers import run_python
from tests.s3_fixtures import KEYS, Proxy, objects, top_names, unused_endpoint


def is_commit(method, path):
    return method == "PUT" and path.endswith("/checkpoint.json")


def is_upload(method, path):
    return method == "PUT" and "table0" in path


def forked(action):
    if (child := os.fork()) == 0:
        try:
            action()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    return child


def status_of(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def kill_saves_at_every_request(url, folder, wait):
    """Fork a save over an old checkpoint, kill it after its nth request, and load."""
    torch.set_num_threads(1)
    proxy = Proxy(os.environ["AWS_ENDPOINT_URL"])
    models = {name: pmt.Embedding(9, 2) for name in ("old", "new", "loaded")}
    pmt.save(folder, models["old"])  # so that no child has to load the kernels
    pmt.load(folder, models["loaded"])

    def serve_and_kill(method, path, forward):
        reply = forward()
        if next(requests) == point:
            started.wait()
            os.kill(victim, signal.SIGKILL)
        return reply

    def save_new():
        os.environ["AWS_ENDPOINT_URL"] = proxy.endpoint
        if future := pmt.save(url, models["new"], extra="new", wait=wait):
            models["new"].weight.data.zero_()
            future.result()

    def save_old():
        pmt.save(url, models["old"], extra="old")
        assert len(top_names(url)) == 2, "what the killed save left has been cleared"

    def check():
        which = pmt.load(url, models["loaded"])
        assert_same(snapshot(models["loaded"]), snapshot(models[which]))
        print(which, status, flush=True)
        save_old()

    proxy.intercept = serve_and_kill
    assert_same(snapshot(models["loaded"]), snapshot(models["old"]))
    assert status_of(forked(save_old)) == 0
    for point in itertools.count():  # noqa: B007
        requests, started = itertools.count(), threading.Event()
        victim = forked(save_new)
        started.set()
        status = status_of(victim)
        assert status_of(forked(check)) == 0
        if status != -signal.SIGKILL:
            return


def test_a_process_that_was_forked_too_late_is_told_so(s3):
    def ask():
        signal.alarm(20)
        with pytest.raises(pmt.CheckpointError, match="forked"):
            is_checkpoint(s3)

    assert not is_checkpoint(s3)
    assert status_of(forked(ask)) == 0


@pytest.mark.slow
@pytest.mark.parametrize("wait", [True, False])
def test_a_save_killed_at_any_request_leaves_the_old_or_the_new_checkpoint(s3, wait):
    code = f"import {__name__} as m; m.kill_saves_at_every_request(*{(s3, os.getcwd(), wait)})"
    outcomes = run_python(code, cwd=Path(__file__).parents[2]).splitlines()
    assert outcomes.count("old -9") > 5 and outcomes.count("new -9") > 1
    assert outcomes[-1] == "new 0"


@pytest.mark.parametrize("existed", [False, True])
@pytest.mark.parametrize("moment", [is_upload, is_commit])
def test_of_two_racing_saves_the_slower_is_refused(s3, proxy, existed, moment):
    faster, loaded = Model(), Model()
    if existed:
        pmt.save(s3, Model())
    proxy.before(moment, lambda: pmt.save(s3, faster))
    with pytest.raises(pmt.CheckpointError, match="another save has written"):
        pmt.save(s3, Model())
    pmt.load(s3, loaded)
    assert_same(snapshot(loaded), snapshot(faster))
    assert len(top_names(s3)) == 2


def test_a_slow_clean_up_spares_the_next_checkpoint(s3, proxy):
    def save_again(method, path, forward):
        reply = forward()
        if is_commit(method, path):
            proxy.relay()
            pmt.save(s3, Model(), extra="next")
        return reply

    proxy.intercept = save_again
    pmt.save(s3, Model())
    assert pmt.load(s3, Model()) == "next"


def test_a_commit_whose_reply_is_lost_counts(s3, proxy):
    def lose_reply(method, path, forward):
        reply = forward()
        if is_commit(method, path):
            proxy.relay()
            return 503, [], b""
        return reply

    pmt.save(s3, Model(), extra="old")
    proxy.intercept = lose_reply
    pmt.save(s3, Model(), extra="new")
    assert pmt.load(s3, Model()) == "new" and len(top_names(s3)) == 2


def test_a_commit_that_arrives_after_its_save_gave_up_finds_its_data(s3, proxy):
    def delay(method, path, forward):
        if not is_commit(method, path):
            return forward()
        late.append(forward)
        return 400, [], b""

    late, proxy.intercept = [], delay
    with pytest.raises(pmt.CheckpointError, match="cannot write"):
        pmt.save(s3, Model(), extra="late")
    late[0]()
    assert pmt.load(s3, Model()) == "late"


@pytest.mark.parametrize("storage", ["plain", "host", "3 by row"])
@pytest.mark.parametrize("stage", ["verifying", "restoring"])
def test_a_load_that_a_save_overtakes_gives_the_new_checkpoint(
    s3, proxy, monkeypatch, storage, stage
):
    def overtakes(method, path):
        return "table1" in path and method == "GET" and (stage == "verifying" or bool(fetched))

    def read_rows(plan, stores, read=LoadPlan.read_rows):
        fetched.append(plan)
        read(plan, stores)

    monkeypatch.setattr(LoadPlan, "read_rows", read_rows)
    monkeypatch.setattr(staging, "has_room", lambda *_: stage == "verifying")
    new, fetched = Model(), []
    loaded = pmt.unmanage(Model()) if storage == "plain" else Model(STORAGES[storage]())
    pmt.save(s3, Model(), extra="old")
    left = proxy.before(overtakes, lambda: pmt.save(s3, new, extra="new"))
    assert pmt.load(s3, loaded) == "new" and not left
    assert_same(snapshot(loaded), snapshot(new))


def test_a_load_that_is_always_overtaken_says_so(s3, proxy, monkeypatch):
    monkeypatch.setattr(manifest, "ATTEMPTS", 2)
    pmt.save(s3, Model())
    reads_rows = lambda method, path: method == "GET" and "table0" in path  # noqa: E731
    proxy.before(reads_rows, lambda: pmt.save(s3, Model()), times=2)
    with pytest.raises(pmt.CheckpointError, match="replaced while it was being read"):
        pmt.load(s3, Model())


def test_a_server_that_is_gone_is_an_error_and_not_an_absent_checkpoint(s3, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", unused_endpoint())
    monkeypatch.setenv("PMT_URL_TIMEOUT", "0.2")
    for call in (pmt.save, pmt.load, lambda url, _: is_checkpoint(url)):
        with pytest.raises(pmt.CheckpointError, match=f"{s3}.*the server is gone"):
            call(s3, Model())


@pytest.mark.alone
@pytest.mark.parametrize("fault", ["gone", "frozen"])
@pytest.mark.parametrize("call", [pmt.save, pmt.load])
def test_a_server_that_fails_midway_is_noticed_in_time(s3, proxy, monkeypatch, call, fault):
    def fail(method, path, forward):
        if not failed and not (method in ("PUT", "GET") and "table0" in path):
            return forward()
        failed.append(time.monotonic())
        if fault == "frozen":
            over.wait()

    model, failed, over = pmt.Embedding(100_000, 64), [], threading.Event()
    pmt.save(s3, model, extra="old")
    with monkeypatch.context() as patch:
        patch.setenv("PMT_URL_TIMEOUT", str(timeout := 0.5))
        proxy.intercept = fail
        with pytest.raises(pmt.CheckpointError, match="the server is gone"):
            call(s3, model)
    assert time.monotonic() - failed[0] < 6 * timeout
    over.set()
    proxy.relay()
    assert pmt.load(s3, model) == "old"


def test_a_refused_upload_leaves_nothing_and_shows_no_secret(s3, proxy):
    """S3's reply to a wrong signature quotes the request, with its key id and any token."""
    quoted = " ".join(KEYS.values())
    body = f"<Error><Code>SignatureDoesNotMatch</Code><Request>{quoted}</Request></Error>"
    for text, gist in [(body, "SignatureDoesNotMatch"), (quoted, "403")]:
        proxy.intercept = lambda *request, text=text: (
            (403, [], text.encode()) if is_upload(*request[:2]) else request[2]()
        )
        with pytest.raises(pmt.CheckpointError, match=f"table0.*{gist}") as caught:
            pmt.save(s3, Model())
        assert "dummy" not in "".join(traceback.format_exception(caught.value))
        assert not objects(s3)


def test_a_password_in_the_endpoint_is_not_shown(s3, monkeypatch):
    password = "hunter2"
    monkeypatch.setenv("AWS_ENDPOINT_URL", unused_endpoint().replace("//", f"//me:{password}@"))
    monkeypatch.setenv("PMT_URL_TIMEOUT", "0.2")
    with pytest.raises(pmt.CheckpointError, match=r"127\.0\.0\.1") as caught:
        pmt.load(s3, Model())
    assert password not in "".join(traceback.format_exception(caught.value))


def test_an_endpoint_without_tls_must_be_allowed(s3, monkeypatch):
    monkeypatch.delenv("AWS_ALLOW_HTTP")
    with pytest.raises(pmt.CheckpointError, match="AWS_ALLOW_HTTP=true"):
        pmt.save(s3, Model())


def test_no_file_holds_a_key_or_an_address(s3):
    pmt.save(f"{s3}/base", *trained())
    pmt.save(f"{s3}/delta", *trained(steps=4), base=f"{s3}/base")
    everything = b"".join(objects(s3).values())
    assert b"../base" in everything
    assert not [text for text in (b"dummy", b"127.0.0.1", b"s3:") if text in everything]
