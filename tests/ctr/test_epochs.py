"""How many epochs a run takes, and which one it leaves."""

import json
import math
import os
import shutil
import signal

import numpy as np
import pytest

import pmt
from pmt.cli import main
from pmt.ctr.feed import Feed
from pmt.ctr.folder import RunFolder
from pmt.ctr.job import PATIENCE
from pmt.ctr.saved import SavedRun
from tests.ctr.logs import as_text, write
from tests.ctr.runs import before_step, metrics_of

# The users who click in the holdout are the others, so each epoch scores worse than the last.
ROWS = [[int(n % 3 == (n >= 800)), f"u{n % 150}"] for n in range(1000)]
STEPS = 25  # in an epoch


@pytest.fixture(scope="module")
def fickle(tmp_path_factory):
    return write(tmp_path_factory.mktemp("fickle") / "log", as_text([["label", "user"], *ROWS]))


def train(file, out, *options):
    return main(["train", file, "--out", str(out), "--batch-size", "32", *map(str, options)])


@pytest.fixture(scope="module")
def overfitted(fickle, tmp_path_factory):
    out = tmp_path_factory.mktemp("overfitted")
    assert train(fickle, out, "--epochs", 5) == 0
    return out


def logloss(probabilities):
    labels = np.array([label for label, _ in ROWS[800:]])
    return -np.log(np.where(labels, probabilities, 1 - probabilities)).mean()


def test_the_best_epoch_is_exported_and_kept(overfitted, fickle, capsys):
    metrics = json.loads((overfitted / "metrics.json").read_text())
    losses = [epoch["logloss"] for epoch in metrics["epochs"]]
    assert len(losses) == 5
    assert metrics["best_epoch"] == 1
    assert metrics["logloss"] == losses[0] == min(losses) < losses[-1] - 0.05
    rate = np.mean([label for label, _ in ROWS[:800]])
    assert metrics["constant_logloss"] == pytest.approx(logloss(rate))

    capsys.readouterr()
    assert main(["predict", str(overfitted), fickle]) == 0
    served = np.array(capsys.readouterr().out.split(), float)
    assert logloss(served[800:]) == pytest.approx(losses[0], abs=1e-6)
    steps = sorted(int(path.name[5:]) for path in (overfitted / "checkpoints").iterdir())
    assert steps == [STEPS, 3 * STEPS, 4 * STEPS, 5 * STEPS]


def test_init_from_takes_the_best_epoch_unless_a_checkpoint_is_named(overfitted):
    assert SavedRun.to_start_from(str(overfitted)).step == STEPS
    assert SavedRun.to_start_from(str(overfitted / "checkpoints")).step == STEPS
    assert SavedRun.to_start_from(str(RunFolder(overfitted).latest())).step == 5 * STEPS


@pytest.mark.usefixtures("without_export")
def test_resume_continues_the_last_epoch(overfitted, fickle, tmp_path, capsys):
    assert train(fickle, tmp_path, "--epochs", 2) == 0
    capsys.readouterr()
    assert train(fickle, tmp_path, "--epochs", 5, "--resume", "--disk", tmp_path / "rows") == 0
    assert (metrics := metrics_of(tmp_path)) == metrics_of(overfitted)
    summary = " ".join(capsys.readouterr().out.split())
    assert f"epoch 1 log loss {metrics['logloss']:.4f}, AUC {metrics['auc']:.4f} (exp" in summary
    assert f"epoch 5 log loss {metrics['logloss 5']:.4f}" in summary
    assert f"a constant prediction has {metrics['constant_logloss']:.4f}" in summary


def test_a_best_epoch_that_was_deleted_is_named(overfitted, fickle, tmp_path, capsys):
    run = shutil.copytree(overfitted, tmp_path / "run")
    shutil.rmtree(best := RunFolder(run).checkpoint(STEPS))
    assert (
        train(fickle, run, "--resume") == train(fickle, tmp_path / "new", "--init-from", run) == 1
    )
    assert capsys.readouterr().err.count(f"{best}, is gone") == 2


@pytest.mark.usefixtures("without_export")
def test_by_default_it_stops_once_the_holdout_gets_worse(overfitted, fickle, tmp_path):
    for options in [], ["--resume"]:
        assert train(fickle, tmp_path, *options) == 0
        assert RunFolder(tmp_path).latest() == RunFolder(tmp_path).checkpoint(STEPS + PATIENCE)
        assert metrics_of(tmp_path)["logloss"] == metrics_of(overfitted)["logloss"]


@pytest.mark.usefixtures("without_export")
def test_a_small_log_gets_enough_steps(tmp_path):
    rows = [[(n % 4 + n // 4 % 4) % 2, f"a{n % 4}", f"b{n // 4 % 4}"] for n in range(160)]
    file = write(tmp_path / "log", as_text([["label", "a", "b"], *rows]))
    assert main(["train", file, "--out", str(tmp_path)]) == 0
    metrics = metrics_of(tmp_path)
    assert metrics["logloss"] < 0.1 * math.log(2) < 0.5 < metrics["logloss 1"]


@pytest.mark.usefixtures("without_export")
def test_stops_and_losses_between_epochs_change_nothing(overfitted, fickle, tmp_path, monkeypatch):
    def lose_a_shard(trainer):
        raise pmt.ShardError("shard 1 died")

    before_step(monkeypatch, [2 * STEPS - 1], lambda trainer: os.kill(os.getpid(), signal.SIGINT))
    assert train(fickle, tmp_path, "--epochs", 5) == 130  # before the second epoch has its score

    def training(feed, step, advance, read=Feed.training):
        if step == 3 * STEPS:
            os.kill(os.getpid(), signal.SIGTERM)
        return read(feed, step, advance)

    with monkeypatch.context() as patch:
        patch.setattr(Feed, "training", training)
        assert train(fickle, tmp_path, "--resume") == 130
    assert RunFolder(tmp_path).latest() == RunFolder(tmp_path).checkpoint(3 * STEPS)

    before_step(monkeypatch, [4 * STEPS], lose_a_shard)
    assert train(fickle, tmp_path, "--resume") == 0
    assert metrics_of(tmp_path) == metrics_of(overfitted)


@pytest.mark.slow
def test_two_trainers_stop_and_export_as_one(fickle, tmp_path):
    options = "--quantize", "int8"
    assert train(fickle, tmp_path / "one", *options) == 0
    assert train(fickle, tmp_path / "two", *options, "--trainers", 2, "--shards", 1) == 0
    two = metrics_of(tmp_path / "two")
    assert two == pytest.approx(metrics_of(tmp_path / "one"), abs=1e-3)
    assert two["served_logloss"] == pytest.approx(two["logloss"], rel=0.01)
    assert two["logloss"] < two["logloss 3"] - 0.01
