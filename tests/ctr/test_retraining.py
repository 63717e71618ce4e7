"""Going on from yesterday's run, with admission and eviction."""

import contextlib
import os
import re
import shlex
import shutil
import signal
from collections import Counter
from pathlib import Path

import pytest
import torch

import pmt
from pmt.checkpoint import describe
from pmt.cli import main
from pmt.ctr.folder import RunFolder
from pmt.ctr.options import MAX_ADMIT_AFTER
from pmt.ctr.trainer import Trainer
from tests.ctr.logs import HEADER, as_text, shop_rows, write
from tests.ctr.runs import before_step, metrics_of, train
from tests.ray_fixtures import in_process
from tests.s3_fixtures import upload

# Every third user is one of 75 rare ones. Training takes 240 rows, in 4 steps an epoch.
TODAY = [
    [label, user if n % 3 else f"rare {n * n % 149 // 2}", *rest]
    for n, (label, user, *rest) in enumerate(shop_rows(1300)[1000:])
]
LIMITS = "--admit-after", "2", "--max-rows", "30"


@pytest.fixture
def today(tmp_path):
    return write(tmp_path / "today.csv", as_text([HEADER, *TODAY]))


@pytest.fixture
def retrain(reference, today, tmp_path, without_export):
    def run(out, *options, file=today, origin=reference):
        return train(file, tmp_path / out, "--init-from", str(origin), *options)

    return run


def table_rows(capsys):
    line = re.search(r"table rows +(.*)", capsys.readouterr().out)[1]
    return {name: int(count) for count, name in re.findall(r"(\d+) (\w+)", line)}


def stored_rows(run):
    return {table.name: table.stored_rows for table in describe(RunFolder(run).latest()).tables}


@pytest.mark.slow
def test_the_manuals_recipe(log, today, tmp_path, monkeypatch, capsys):
    manual = (Path(__file__).parents[2] / "docs/commands.md").read_text()
    recipe = re.search(r"### Retraining every day.*?```sh\n(.*?)```", manual, re.S)[1]
    monkeypatch.chdir(tmp_path)
    for day, file in {"monday": log, "tuesday": today, "wednesday": today}.items():
        shutil.copy(file, f"{day}.csv")
    for line in recipe.splitlines():
        capsys.readouterr()
        assert main(shlex.split(line)[1:]) == 0
    assert len(capsys.readouterr().out.split()) == len(TODAY)

    assert main(["inspect", "runs/tuesday"]) == 0
    state = re.findall(r"\d_user\.weight\.(\w+)", capsys.readouterr().out)
    assert state == ["sum", "last_step", "waiting"]


def test_two_days_equal_two_epochs(log, retrain, tmp_path):
    once = "--no-shuffle", "--epochs", "1"
    assert train(log, tmp_path / "both", "--no-shuffle") == 0
    assert train(log, tmp_path / "first", *once) == 0
    assert retrain("second", *once, file=log, origin=tmp_path / "first") == 0
    assert metrics_of(tmp_path / "second")["logloss"] == metrics_of(tmp_path / "both")["logloss 2"]


def test_todays_settings_hold(retrain, tmp_path, monkeypatch):
    seen = []

    def note(trainer):
        seen.append([(g["lr"], g["admit_after"]) for g in trainer.optimizer.param_groups])

    before_step(monkeypatch, [0, 0], note)
    assert retrain("a", "--lr", "0.5", "--admit-after", "3") == 0
    assert retrain("b", origin=tmp_path / "a") == 0
    assert seen == [[(0.5, 3), (0.1, 1)], [(0.05, 1), (0.05 * 0.2, 1)]]


def test_rows_are_counted(retrain, tmp_path, capsys):
    batches = [{row[1] for row in TODAY[:240][n : n + 64]} for n in range(0, 240, 64)]
    steps = Counter(user for batch in batches for user in batch if "rare" in user)
    new = sum(count >= 2 for count in steps.values())
    assert 0 < new < len(steps)
    assert retrain("a", "--no-shuffle", "--epochs", "1", "--admit-after", "2") == 0
    assert table_rows(capsys) == {"inherited": 48, "admitted": new, "evicted": 0, "held": 48 + new}

    assert retrain("b", "--no-shuffle", "--epochs", "1", *LIMITS) == 0
    assert table_rows(capsys) == {"inherited": 48, "admitted": new, "evicted": 10 + new, "held": 38}
    assert stored_rows(tmp_path / "b")["tables.embedding_bags.2_user.weight"] == 30


def test_stopping_and_sharding_change_nothing(reference, retrain, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("pmt.ctr.job.MIN_EVICTION_INTERVAL", 3)
    options = *LIMITS, "--checkpoint-every", "5"
    assert retrain("whole", *options) == 0
    expected = metrics_of(tmp_path / "whole"), table_rows(capsys)

    origin = shutil.copytree(reference, tmp_path / "origin")
    before_step(monkeypatch, [1], lambda trainer: os.kill(os.getpid(), signal.SIGINT))
    assert retrain("parts", *options, origin=origin) == 130
    shutil.rmtree(origin)
    assert retrain("parts", *options, "--resume", "--epochs", "1", origin=origin) == 0
    capsys.readouterr()
    assert train(str(tmp_path / "today.csv"), tmp_path / "parts", *options, "--resume") == 0
    assert (metrics_of(tmp_path / "parts"), table_rows(capsys)) == expected

    shards = in_process(3, pmt.Host(lazy=True))
    monkeypatch.setattr("pmt.ctr.train._storage", lambda _: contextlib.nullcontext(shards))
    assert retrain("sharded", *options) == 0
    assert metrics_of(tmp_path / "sharded") == pytest.approx(expected[0], abs=1e-5)
    assert table_rows(capsys) == expected[1]


def test_a_loss_before_the_first_checkpoint_goes_back_to_yesterday(retrain, tmp_path, monkeypatch):
    def lose_a_shard(trainer):
        raise pmt.ShardError("shard 1 died")

    assert retrain("calm") == 0
    before_step(monkeypatch, [2], lose_a_shard)
    assert retrain("lost") == 0
    assert metrics_of(tmp_path / "lost") == metrics_of(tmp_path / "calm")


@pytest.mark.slow
def test_two_trainers_admit_and_evict_as_one(retrain, tmp_path, capsys):
    assert retrain("one", *LIMITS) == 0
    expected = table_rows(capsys)
    assert retrain("two", *LIMITS, "--trainers", "2", "--shards", "2") == 0
    assert table_rows(capsys) == expected
    assert metrics_of(tmp_path / "two") == pytest.approx(metrics_of(tmp_path / "one"), abs=1e-4)


def test_a_run_at_a_url(reference, retrain, s3, tmp_path):
    upload(reference, s3)
    assert retrain("local") == retrain("remote", origin=s3) == 0
    assert metrics_of(tmp_path / "remote") == metrics_of(tmp_path / "local")


@pytest.mark.usefixtures("without_export")
def test_the_width_and_the_columns_come_from_the_run(log, today, tmp_path):
    rows = [row[::-1] for row in [[name.upper() for name in HEADER], *TODAY]]
    untidy = write(tmp_path / "untidy", as_text(rows, ";"))
    options = "--dim", "4", "--ignore", "tags", "--init-from", str(tmp_path / "first")
    assert train(log, tmp_path / "first", *options[:4]) == 0
    assert train(today, tmp_path / "told", *options) == 0
    bare = ["train", untidy, "--out", str(tmp_path / "bare"), "--batch-size", "64", *options[4:]]
    assert main([*bare, "--epochs", "1"]) == main([*bare, "--epochs", "2", "--resume"]) == 0
    assert metrics_of(tmp_path / "bare") == metrics_of(tmp_path / "told")


@pytest.mark.parametrize(
    "renamed, options, message",
    [
        ({"user": "visitor", "age": ""}, [], "it lacks 'age', 'user'; it has 'visitor' instead"),
        ({"clicked": "bought"}, [], "it lacks 'clicked'; it has 'bought' instead"),
        ({"": "shop"}, [], "the run has no 'shop', which --ignore would leave out"),
        ({}, ["--dense", "item"], "the run needs 'item' as categorical"),
        ({}, ["--ignore", "tags"], "the run needs 'tags' as categorical"),
        ({}, ["--dim", "8"], "have width 16"),
    ],
)
def test_what_does_not_fit_is_named(retrain, tmp_path, capsys, renamed, options, message):
    rows = [[renamed.get(name, name) for name in [*HEADER, ""]], *([*row, "x"] for row in TODAY)]
    assert retrain("out", *options, file=write(tmp_path / "other", as_text(rows))) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_what_cannot_be_started_from(reference, retrain, tmp_path, capsys):
    pmt.save(tmp_path / "other", torch.nn.Linear(1, 1))
    own = shutil.copytree(reference, tmp_path / "own")
    for out, origin, message in [
        ("out", tmp_path / "nothing", "has no checkpoint"),
        ("out", tmp_path / "today.csv", "has no checkpoint"),
        ("out", reference / "export", "has no checkpoint"),
        ("out", tmp_path / "other", "not written by pmt train"),
        ("own", own, "a folder of its own"),
        ("own", RunFolder(own).latest(), "a folder of its own"),
        ("own", reference, "--init-from was None"),
    ]:
        assert retrain(out, "--resume", origin=origin) == 1
        assert message in capsys.readouterr().err


@pytest.mark.parametrize("option", ["--admit-after", "--max-rows", "--checkpoint-every"])
def test_resume_refuses_other_limits(retrain, capsys, option):
    assert retrain("out", *LIMITS) == 0
    assert retrain("out", *LIMITS, "--resume", option, "3") == 1
    assert f"{option} was" in capsys.readouterr().err


def test_a_run_that_knows_none_of_the_new_options(log, retrain, tmp_path, monkeypatch):
    def save_as_released(trainer):
        settings = dict(trainer.job.settings)
        del settings["--init-from"], settings["--admit-after"], settings["--max-rows"]
        del settings["--no-shuffle"], settings["--split"]
        path, extra = trainer.folder.checkpoint(trainer.step), {"step": trainer.step}
        pmt.save(path, trainer.model, trainer.optimizer, extra=extra | {"settings": settings})

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_save", save_as_released)
        assert train(log, tmp_path / "old", "--no-shuffle", "--epochs", "1") == 0
    assert retrain("new", *LIMITS, origin=tmp_path / "old") == 0
    bare = ["train", log, "--out", str(tmp_path / "old"), "--batch-size", "64", "--resume"]
    assert main(bare) == 0
    assert RunFolder(tmp_path / "old").latest().name == "step-000000013"  # one epoch, as it was
    assert train(log, tmp_path / "old", "--resume") == 0
    assert train(log, tmp_path / "whole", "--no-shuffle") == 0
    assert metrics_of(tmp_path / "old") == metrics_of(tmp_path / "whole")


def test_the_limit_on_admission_is_that_of_the_optimizers():
    parameters = [torch.zeros(1, requires_grad=True)]
    pmt.optim.SGD(parameters, lr=1, admit_after=MAX_ADMIT_AFTER)
    with pytest.raises(ValueError, match="admit_after"):
        pmt.optim.SGD(parameters, lr=1, admit_after=MAX_ADMIT_AFTER + 1)
