"""Shards, trainers and their loss do not change what a run gives."""

import os
import re
import signal
import socket

import pytest

import pmt
from pmt.cli import main
from pmt.ctr.folder import RunFolder
from tests.ctr.runs import before_step, metrics_of, train
from tests.helpers import run_python

pytestmark = pytest.mark.slow


@pytest.mark.usefixtures("without_export")
def test_a_killed_shard_is_replaced(reference, log, tmp_path, monkeypatch, capsys):
    def kill_a_shard(trainer):
        trainer.saver.finish()  # or the checkpoint of step 8 might be lost with the shard
        pid = pmt.stats(next(trainer.model.tables.parameters()))[-1].pid
        assert pid != os.getpid()
        os.kill(pid, signal.SIGKILL)

    before_step(monkeypatch, [11], kill_a_shard)
    assert train(log, tmp_path, "--shards", "2") == 0
    assert "step-000000008 (recovery 1 of 3)" in capsys.readouterr().err
    assert metrics_of(tmp_path) == pytest.approx(metrics_of(reference), abs=1e-5)


def test_recovery_gives_up_and_leaves_a_run_to_resume(log, tmp_path, monkeypatch, capsys):
    def lose_a_shard(trainer):
        raise pmt.ShardError("shard 1 died")

    before_step(monkeypatch, [2, 9, 9, 9], lose_a_shard)
    assert train(log, tmp_path) == 1
    first, *_, last = lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 4
    assert "going back to the first row" in first
    assert "shard 1 died; gave up" in last
    assert RunFolder(tmp_path).latest().name == "step-000000008"


@pytest.mark.usefixtures("without_export")
def test_two_trainers_match_one(log, tmp_path, capfd):
    options = "--batch-size", "47"  # uneven shares, and a last batch of one row
    assert train(log, tmp_path / "one", *options) == 0
    assert train(log, tmp_path / "two", *options, "--trainers", "2", "--shards", "1") == 0
    assert metrics_of(tmp_path / "two") == pytest.approx(metrics_of(tmp_path / "one"), abs=1e-4)
    assert "wrote the checkpoint" not in capfd.readouterr().err


def test_the_demo_serves_what_it_trained(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("pmt.ctr.demo.ROWS", 8000)
    assert main(["demo", "--out", str(tmp_path)]) == 0
    out = capsys.readouterr().out
    assert "synthetic" in out
    assert float(re.search(r"8,000 predictions differ .* at most (\S+)\.", out)[1]) < 1e-5
    assert metrics_of(tmp_path)["auc"] > 0.6

    assert main(["demo", "--out", str(tmp_path)]) == 1
    assert "not empty" in capsys.readouterr().err


def test_a_cluster_that_cannot_be_reached_is_not_tried_again(log, tmp_path):
    with socket.socket() as refusing:  # it is bound, but does not listen
        refusing.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{refusing.getsockname()[1]}"
        command = ["train", log, "--out", str(tmp_path), "--shards", "1", "--address", address]
        output = run_python(f"""
            import sys, pmt.cli
            sys.stderr = sys.stdout
            assert pmt.cli.main({command}) == 1
        """)
    assert f"pmt: error: cannot reach a Ray cluster at '{address}'" in output
    assert "recovery" not in output and "gave up" not in output
