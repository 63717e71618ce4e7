"""A directory has one writer at a time, also on NFS, and its readers follow a replacement."""

import fcntl
import os
import stat

import pytest
import torch

import pmt
from pmt.checkpoint import folder, transfer
from pmt.checkpoint.places import place_at
from pmt.checkpoint.places.lock import LOCK, locked
from pmt.ctr.folder import RunFolder
from pmt.serving.folder import replacing
from tests.checkpoint.models import Model, assert_same, snapshot

WRITERS = {
    "save": lambda path: folder.staging(place_at(path)),
    "export": lambda path: replacing(place_at(path)),
    "run": lambda path: RunFolder(path).locked(),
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
