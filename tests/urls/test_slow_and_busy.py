"""A server that is slow to complete an upload, or asks for a commit to be sent again."""

import threading
import time

import pytest

import pmt
from tests.s3_fixtures import top_names
from tests.urls.writers import both, export, extra_at, save

TIMEOUT = 0.5
TWO_PARTS = 21_000  # rows
NO_SUCH_UPLOAD = 404, [], b"<Error><Code>NoSuchUpload</Code></Error>"
BUSY = 409, [], b"<Error><Code>ConditionalRequestConflict</Code></Error>"


def is_completion(method, path):
    return method == "POST" and "uploadId" in path


def is_commit(method, path):
    return method == "PUT" and path.endswith(("/checkpoint.json", "/export.json"))


def silently(forward):
    time.sleep(4 * TIMEOUT)
    return forward()


def sending_spaces(forward):
    """As AWS does. This server also gives up if the client hangs up."""

    def body():
        for _ in range(12):
            time.sleep(TIMEOUT / 4)
            yield b" "
        yield forward()[2].split(b"?>")[-1]

    return 200, [], body()


def losing_the_reply(forward):
    forward()


@pytest.mark.alone
@pytest.mark.parametrize(
    ("write", "complete"),
    [(save, silently), (save, sending_spaces), (save, losing_the_reply), (export, sending_spaces)],
)
def test_a_slow_completion_of_an_upload_is_awaited(s3, proxy, monkeypatch, write, complete):
    def intercept(method, path, forward):
        if "uploadId" in path and attempts:  # a second completion, or an abort
            return NO_SUCH_UPLOAD
        if not is_completion(method, path):
            return forward()
        attempts.append(path)
        return complete(forward)

    attempts, proxy.intercept = [], intercept
    monkeypatch.setenv("PMT_URL_TIMEOUT", str(TIMEOUT))
    write(s3, "new", TWO_PARTS)
    assert attempts and extra_at(s3, write) == "new"


@pytest.mark.alone
@pytest.mark.parametrize("slow", ["every completion", "one part"])
def test_a_silent_server_is_asked_again_and_not_told_to_abort(s3, proxy, monkeypatch, slow):
    def intercept(method, path, forward):
        if slow == "every completion" and is_completion(method, path):
            return silently(forward)
        if slow == "one part" and "partNumber" in path and hangs:
            return time.sleep(hangs.pop())
        return forward()

    hangs, proxy.intercept = [10 * TIMEOUT], intercept
    monkeypatch.setenv("PMT_URL_TIMEOUT", str(TIMEOUT))
    save(s3, "new", TWO_PARTS)
    assert extra_at(s3, save) == "new"


@pytest.mark.alone
@pytest.mark.parametrize("moment", [is_completion, is_commit])
def test_a_server_that_freezes_at_the_end_is_noticed_in_time(s3, proxy, monkeypatch, moment):
    def freeze(method, path, forward):
        if not frozen and not moment(method, path):
            return forward()
        frozen.append(time.monotonic())
        over.wait()

    frozen, over, proxy.intercept = [], threading.Event(), freeze
    monkeypatch.setenv("PMT_URL_TIMEOUT", str(TIMEOUT))
    with pytest.raises(pmt.CheckpointError, match="the server is gone"):
        save(s3, "new", TWO_PARTS)
    over.set()
    assert time.monotonic() - frozen[0] < 6 * TIMEOUT


@pytest.mark.alone
def test_an_upload_that_is_never_completed_is_an_error(s3, proxy, monkeypatch):
    save(s3, "old")
    monkeypatch.setattr("pmt.files.buckets.client.COMPLETION_TIMEOUTS", 3)
    monkeypatch.setenv("PMT_URL_TIMEOUT", str(TIMEOUT))
    proxy.intercept = lambda *it: time.sleep(9 * TIMEOUT) if is_completion(*it[:2]) else it[2]()
    with pytest.raises(pmt.CheckpointError, match=r"did not finish the upload within 1\.5 s"):
        save(s3, "new", TWO_PARTS)
    assert extra_at(s3, save) == "old"


def test_an_upload_that_the_server_has_aborted_fails_at_once(s3, proxy):
    proxy.intercept = lambda *it: NO_SUCH_UPLOAD if is_completion(*it[:2]) else it[2]()
    with pytest.raises(pmt.CheckpointError, match=r"^cannot write.*NoSuchUpload"):
        save(s3, "new", TWO_PARTS)


@both
def test_a_commit_that_the_server_asks_to_repeat_is_repeated(s3, proxy, write):
    proxy.intercept = lambda *it: refusals.pop() if refusals and is_commit(*it[:2]) else it[2]()
    for extra in "first", "second":
        refusals = [BUSY] * 2
        write(s3, extra)
        assert not refusals and extra_at(s3, write) == extra


def test_a_real_conflict_behind_such_an_answer_is_refused(s3, proxy):
    def overtake(method, path, forward):
        if not is_commit(method, path):
            return forward()
        proxy.relay()
        save(s3, "faster")
        return BUSY

    for _ in "first", "second":
        proxy.intercept = overtake
        with pytest.raises(pmt.CheckpointError, match="another save has written"):
            save(s3, "slower")
        assert extra_at(s3, save) == "faster" and len(top_names(s3)) == 2


@pytest.mark.alone
def test_a_commit_that_is_always_refused_blames_the_server(s3, proxy, monkeypatch):
    monkeypatch.setenv("PMT_URL_TIMEOUT", str(TIMEOUT))
    proxy.intercept = lambda *it: BUSY if is_commit(*it[:2]) else it[2]()
    with pytest.raises(pmt.CheckpointError, match=r"cannot write.*ConditionalRequestConflict"):
        save(s3, "new")


@pytest.mark.alone
def test_a_commit_whose_reply_is_too_late_counts(s3, proxy, monkeypatch):
    def delay(method, path, forward):
        reply = forward()
        time.sleep(2 * TIMEOUT * is_commit(method, path))
        return reply

    monkeypatch.setenv("PMT_URL_TIMEOUT", str(TIMEOUT))
    proxy.intercept = delay
    save(s3, "new")
    assert extra_at(s3, save) == "new"
