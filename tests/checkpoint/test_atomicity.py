import errno
import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import pmt
from pmt.checkpoint import folder, is_checkpoint
from pmt.files import location_of
from pmt.files.commit import drafting
from pmt.files.syncing import syncing_later
from pmt.store.local import snapshots
from tests.checkpoint.models import Model, assert_same, row_wise, snapshot, train, trained


def listing(path):
    return sorted(str(each.relative_to(path)) for each in path.rglob("*"))


def kill_saves_at_every_point(path, wait):
    """Fork a save over an old checkpoint, kill it at its nth call to the system, and load."""
    torch.set_num_threads(1)
    states = {"old": trained(steps=1), "new": trained(steps=5)}
    target, events = trained(), itertools.count()

    def count_and_die(*_):
        if next(events) == point:
            os.kill(os.getpid(), signal.SIGKILL)

    for point in itertools.count():  # noqa: B007
        pmt.save(path, *states["old"], extra="old")
        assert len(os.listdir(path)) == 2, "what the killed save left has been cleared"
        if (child := os.fork()) == 0:
            sys.addaudithook(lambda name, _: name.startswith(("open", "os.")) and count_and_die())
            os.fsync = count_and_die
            if future := pmt.save(path, *states["new"], extra="new", wait=wait):
                train(*states["new"], [5])
                future.result()
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        which = pmt.load(path, *target)
        assert_same(snapshot(*target), snapshot(*states[which]))
        print(which, status, flush=True)
        if status != -signal.SIGKILL:
            return


@pytest.mark.parametrize("wait", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_save_killed_at_any_point_leaves_the_old_or_the_new_checkpoint(tmp_path, wait):
    code = f"import sys, {__name__} as m; m.kill_saves_at_every_point(sys.argv[1], {wait})"
    root = Path(__file__).parents[2]
    run = subprocess.run([sys.executable, "-c", code, tmp_path], cwd=root, capture_output=True)
    assert run.returncode == 0, run.stderr.decode()
    outcomes = run.stdout.decode().splitlines()
    assert outcomes.count("old -9") > 15 and outcomes.count("new -9") > 5
    assert outcomes[-1] == "new 0"


@pytest.mark.parametrize(("wait", "unsynced"), [(True, 32), (False, 32), (False, 1)])
def test_everything_reaches_the_disk_before_the_commit(tmp_path, monkeypatch, wait, unsynced):
    monkeypatch.setattr("pmt.files.syncing._MAX_UNSYNCED", unsynced)
    events, fsync, replace = [], os.fsync, os.replace
    monkeypatch.setattr(os, "fsync", lambda fd: (fsync(fd), events.append(os.fstat(fd).st_ino)))
    monkeypatch.setattr(os, "replace", lambda a, b: (replace(a, b), events.append(Path(b).name)))
    path = tmp_path / "new"
    if saving := pmt.save(path, *trained(), wait=wait):
        saving.result()
    commit = events.index("checkpoint.json")
    synced = {each for each in events[:commit] if type(each) is int}  # kernels get cached too
    assert synced == {each.stat().st_ino for each in [tmp_path, *tmp_path.rglob("*")]}
    assert events[commit + 1 :] == [path.stat().st_ino]


def test_a_background_save_frees_its_snapshots_before_it_waits_for_the_disk(tmp_path, monkeypatch):
    def failing(descriptor, fsync=os.fsync):
        if "/table" not in os.readlink(f"/proc/self/fd/{descriptor}"):
            return fsync(descriptor)
        left.append(len(snapshots.active))
        raise OSError(errno.EIO, "Input/output error")

    pmt.save(tmp_path / "old", *(run := trained()))
    before, descriptors, left = listing(tmp_path), set(os.listdir("/proc/self/fd")), []
    monkeypatch.setattr(os, "fsync", failing)
    with pytest.raises(pmt.CheckpointError, match="Input/output error"):
        pmt.save(tmp_path / "old", *run, wait=False).result()
    assert left == [0] and listing(tmp_path) == before
    assert set(os.listdir("/proc/self/fd")) <= descriptors


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_keep_unsynced_files_open(tmp_path):
    with syncing_later():
        location_of(tmp_path).write("chunk", [b"rows"])
        if not (child := os.fork()):
            links = Path("/proc/self/fd").iterdir()
            os._exit(any(os.path.realpath(link).endswith("/chunk") for link in links))
        assert os.waitpid(child, 0)[1] == 0


def test_a_full_disk_leaves_things_as_they_were(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    pmt.save(tmp_path / "old", Model(), extra="old")
    before = listing(tmp_path)
    monkeypatch.setattr(os, "replace", full)
    for name in ("old", "new"):
        with pytest.raises(pmt.CheckpointError, match="No space left"):
            pmt.save(tmp_path / name, Model())
    assert listing(tmp_path) == before
    assert pmt.load(tmp_path / "old", Model()) == "old"


@pytest.mark.parametrize("name", ["notes.txt", "checkpoint.json"])
def test_a_folder_that_holds_something_else_is_not_replaced(tmp_path, name):
    (tmp_path / name).write_text("{}")
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(pmt.CheckpointError, match="something other than a checkpoint"):
            pmt.save(path, Model())
    assert listing(tmp_path) == [name]


def test_a_damaged_checkpoint_can_be_replaced_and_files_beside_it_stay(tmp_path):
    pmt.save(tmp_path, Model())
    (tmp_path / "checkpoint.json").write_text("{")
    (tmp_path / "notes.txt").write_text("mine")
    pmt.save(tmp_path, Model(), extra=2)
    assert pmt.load(tmp_path, Model()) == 2
    assert len(os.listdir(tmp_path)) == 3


def test_two_saves_cannot_write_to_one_folder_at_once(tmp_path):
    with (
        drafting(location_of(tmp_path), folder.FORMAT),
        pytest.raises(pmt.CheckpointError, match="another save"),
    ):
        pmt.save(tmp_path, Model())


def test_what_cannot_be_stored_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(TypeError, match=r"extra\.when\.0 is a set"):
        pmt.save(tmp_path / "new", Model(), extra={"when": [set()]})
    with pytest.raises(ValueError, match="not in the model"):
        pmt.save(tmp_path / "new", Model(), row_wise(Model()))
    with pytest.raises(TypeError, match="not a dict"):
        pmt.save(tmp_path / "new", model := Model(), {"all": row_wise(model)})
    model.register_buffer("graph", torch.eye(3).to_sparse())
    with pytest.raises(TypeError, match=r"model\.graph, which is sparse"):
        pmt.save(tmp_path / "new", model)
    assert not is_checkpoint(tmp_path / "new") and listing(tmp_path) == []
