"""A directory has one writer at a time, also on NFS, and its readers follow a replacement."""

import ctypes
import errno
import fcntl
import os
import shutil
import stat
import threading

import pytest
import torch

import pmt
from pmt.checkpoint import folder as checkpoints
from pmt.checkpoint import transfer
from pmt.files import Directory, location_of
from pmt.files.commit import drafting
from pmt.files.lock import LOCK, locked
from pmt.serving import folder as exports
from tests.checkpoint.models import Model, assert_same, snapshot
from tests.urls.writers import both, export, extra_at, save

WRITERS = {
    "save": lambda path: drafting(location_of(path), checkpoints.FORMAT),
    "export": lambda path: drafting(location_of(path), exports.FORMAT),
    "run": lambda path: locked(path, "run"),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_second_writer_is_refused_by_a_lock_that_nfs_passes_on(tmp_path, monkeypatch, writer):
    def as_between_two_machines(file, operation, flock=fcntl.flock):
        writable = fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
        if writable and stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            flock(file, operation)

    monkeypatch.setattr(fcntl, "flock", as_between_two_machines)
    with WRITERS[writer](tmp_path / "new"):
        for _ in range(2):  # a refused writer leaves the lock in place
            refused = pytest.raises(pmt.CheckpointError, match=f"another {writer} is writing")
            with refused, WRITERS[writer](tmp_path / "new"):
                pass
    assert not os.listdir(tmp_path)


def test_a_lock_that_a_killed_writer_left_is_taken_over(tmp_path):
    (tmp_path / "saved").mkdir()
    for left in (tmp_path / "saved" / LOCK, tmp_path / f".export{LOCK}"):
        left.touch()
    pmt.save(tmp_path / "saved", Model())
    pmt.export(pmt.Embedding(9, 2), (torch.tensor([1, 2]),), tmp_path / "export")
    assert not list(tmp_path.rglob(f"*{LOCK}"))


def test_a_lock_on_a_file_that_its_last_holder_removed_does_not_count(tmp_path, monkeypatch):
    def after_another_took_over(file, operation, flock=fcntl.flock):
        (tmp_path / LOCK).unlink()
        (tmp_path / LOCK).touch()
        flock(file, operation)

    monkeypatch.setattr(fcntl, "flock", after_another_took_over)
    with pytest.raises(pmt.CheckpointError, match="another save"), locked(tmp_path, "save"):
        pass


@pytest.fixture
def no_locks(monkeypatch):
    """Such a file system cannot swap two folders in one step either."""

    def flock(file, operation):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(ctypes, "CDLL", lambda n, *a, load=ctypes.CDLL, **k: n and load(n, *a, **k))


@both
@pytest.mark.parametrize("moment", ["_store", "sync"])
def test_without_locks_a_later_writer_stops_the_earlier(
    tmp_path, monkeypatch, no_locks, write, moment
):
    def overtaken(folder, *arguments):
        method(folder, *arguments)
        if folder.path not in (tmp_path, path) and not others:
            others.append(folder)
            write(path, "later")

    path, others, method = tmp_path / "run", [], getattr(Directory, moment)
    write(path, "old")
    files = len(list(tmp_path.rglob("*")))
    monkeypatch.setattr(Directory, moment, overtaken)
    with pytest.raises(pmt.CheckpointError, match=f"another {write.__name__} is writing"):
        write(path, "earlier")
    assert extra_at(path, write) == "later" and len(list(tmp_path.rglob("*"))) == files


@both
def test_without_locks_a_writer_cannot_commit_what_another_is_removing(
    tmp_path, monkeypatch, no_locks, write
):
    def remove_slowly(folder, rmtree=shutil.rmtree, **options):
        if threading.current_thread() is later and not removing.is_set():
            next(each for each in folder.iterdir() if each.name[:4] in ("tabl", "rows")).unlink()
            removing.set()
            checked.wait(60)
        rmtree(folder, **options)

    def before_the_commit(folder, sync=Directory.sync):
        sync(folder)
        if folder.path not in (tmp_path, path) and later.ident is None:
            later.start()
            assert removing.wait(60)

    path, later = tmp_path / "run", threading.Thread(target=lambda: write(path, "later"))
    removing, checked = threading.Event(), threading.Event()
    write(path, "old")
    monkeypatch.setattr(shutil, "rmtree", remove_slowly)
    monkeypatch.setattr(Directory, "sync", before_the_commit)
    try:
        with pytest.raises(pmt.CheckpointError, match="another"):
            write(path, "earlier")
        assert extra_at(path, write) == "old"
    finally:
        checked.set()
        later.join()
    assert extra_at(path, write) == "later"


def test_without_locks_a_slow_clean_up_spares_the_next_save(tmp_path, monkeypatch, no_locks):
    def then_begin_another(*arguments, replace=os.replace):
        replace(*arguments)
        if not drafts:
            drafts.append(following.__enter__())

    drafts, following = [], drafting(location_of(tmp_path), checkpoints.FORMAT)
    monkeypatch.setattr(os, "replace", then_begin_another)
    save(tmp_path, "first")
    assert drafts[0].data.path.is_dir()
    following.__exit__(None, None, None)
    assert extra_at(tmp_path, save) == "first" and len(os.listdir(tmp_path)) == 2


def test_a_swap_in_steps_that_fails_puts_the_old_export_back(tmp_path, monkeypatch, no_locks):
    def rename(source, target, rename=os.rename):
        if target == tmp_path / "run" and not str(source).endswith(".old"):
            raise OSError(errno.EIO, "Input/output error")
        rename(source, target)

    export(tmp_path / "run", "old")
    monkeypatch.setattr(os, "rename", rename)
    with pytest.raises(pmt.CheckpointError, match="Input/output"):
        export(tmp_path / "run", "new")
    assert extra_at(tmp_path / "run", export) == "old" and os.listdir(tmp_path) == ["run"]


def test_a_load_that_a_save_overtakes_gives_the_new_checkpoint(tmp_path, monkeypatch):
    def overtaken(*arguments):
        monkeypatch.undo()
        pmt.save(tmp_path, new, extra="new")
        transfer.read_tables(*arguments)

    new, loaded = Model(), Model()
    pmt.save(tmp_path, Model(), extra="old")
    monkeypatch.setattr(transfer, "read_tables", overtaken)
    assert pmt.load(tmp_path, loaded) == "new"
    assert_same(snapshot(loaded), snapshot(new))


def test_a_lock_makes_its_folder_and_keeps_it_only_if_it_was_filled(tmp_path):
    with locked(tmp_path / "empty", "run"), locked(tmp_path / "filled", "run"):
        (tmp_path / "filled" / "file").touch()
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["file", "filled"]
