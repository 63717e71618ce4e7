"""The commands, called as a user would, with the tables in this process."""

import os
import re
import shutil
import signal
import sys

import numpy as np
import pytest

import pmt
from pmt.cli import main
from pmt.ctr.folder import RunFolder
from pmt.ctr.job import UNCHECKED_STEPS
from pmt.ctr.metrics import Metrics
from pmt.ctr.model import DLRM, Probabilities
from pmt.ctr.reader import ClickLog
from pmt.ctr.schema import Schema
from tests.ctr.logs import HEADER, as_text, write
from tests.ctr.runs import ROWS, before_step, metrics_of, train


@pytest.fixture
def run(reference, tmp_path):
    """A copy of the finished run, for tests that change it."""
    return shutil.copytree(reference, tmp_path / "run")


def predict(capsys, export, file, warnings=0):
    capsys.readouterr()
    assert main(["predict", str(export), file]) == 0
    out, err = capsys.readouterr()
    assert err.count("\n") == err.count("new to the model") == warnings
    return np.array(out.splitlines(), float)


def failure(capsys, status):
    out, err = capsys.readouterr()
    assert (status, out, err.count("\n")) == (1, "", 1)
    return err


def holdout_metrics(probabilities):
    p, metrics = probabilities[800:], Metrics()
    metrics.add(np.log(p / (1 - p)), np.array([float(row[0]) for row in ROWS[800:]]))
    return {"auc": metrics.auc, "logloss": metrics.logloss, "rows_train": 800, "rows_holdout": 200}


def test_training_learns_and_predict_reproduces_its_metrics(reference, log, capsys):
    assert metrics_of(reference)["auc"] > 0.85
    served = holdout_metrics(predict(capsys, reference / "export", log))
    assert served == pytest.approx({name: metrics_of(reference)[name] for name in served}, abs=1e-4)


def test_predict_serves_a_delta(run, log, capsys):
    full = pmt.load_exported(run / "export")
    schema = Schema(None, tuple(full.extra["dense"]), tuple(full.extra["categorical"]))
    dim = pmt.serving.describe(run / "export").tables[0].dim
    model = Probabilities(DLRM(schema, dim, pmt.Host(lazy=True)))
    example = next(ClickLog([log], schema).batches(1000)).inputs()
    pmt.export(model, example, run / "delta", base=run / "export", extra=full.extra)
    expected = model(*example).detach().numpy()
    served = predict(capsys, run / "delta", log, warnings=3)  # the new model has no rows
    assert served == pytest.approx(expected, abs=1e-6)


def test_only_the_last_checkpoints_are_kept_and_the_best_epoch_before_them(reference):
    names = sorted(path.name for path in (reference / "checkpoints").iterdir())
    assert names == ["step-000000013", "step-000000016", "step-000000024", "step-000000026"]


@pytest.mark.parametrize("count", [0, 1, 50])
def test_predict_takes_any_column_order_without_the_label(reference, log, tmp_path, capsys, count):
    rows = [[*row[:0:-1], "extra"] for row in [HEADER, *ROWS[:count]]]
    found = predict(capsys, reference, write(tmp_path / "new", as_text(rows, ";")))
    assert found == pytest.approx(predict(capsys, reference, log)[:count], abs=1e-6)


def test_one_column_no_dense_and_no_holdout(tmp_path, capsys):
    file = write(tmp_path / "log", "label,Items.[/b]\n1,a\n0,b|c\n1,\n")
    assert main(["train", file, "--out", str(tmp_path), "--holdout", "0", "--dim", "3"]) == 0
    out, err = capsys.readouterr()
    assert "'items.[/b]'" in out
    assert err == ""
    known = {name: value for name, value in metrics_of(tmp_path).items() if value is not None}
    assert known == {"best_epoch": UNCHECKED_STEPS, "rows_train": 3, "rows_holdout": 0}
    unseen = write(tmp_path / "new", "items.[/b]\na\nnever seen\nb|c\n")
    a, unknown, b = predict(capsys, tmp_path / "export", unseen)
    assert a > unknown > b


@pytest.mark.parametrize(
    "number, step", [(signal.SIGINT, 4), (signal.SIGINT, 12), (signal.SIGTERM, 17)]
)
@pytest.mark.usefixtures("without_export")
def test_an_interrupted_run_resumes_to_the_same_result(
    reference, log, tmp_path, monkeypatch, capsys, number, step
):
    before_step(monkeypatch, [step], lambda trainer: os.kill(os.getpid(), number))
    assert train(log, tmp_path) == 130
    assert "--resume" in capsys.readouterr().err
    assert RunFolder(tmp_path).latest().name == f"step-{step + 1:09d}"
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler

    (tmp_path / "checkpoints" / "step-000000020").mkdir()  # as a killed save leaves it
    assert train(log, tmp_path, "--resume", "--disk", str(tmp_path / "rows")) == 0
    assert metrics_of(tmp_path) == metrics_of(reference)
    assert len(list((tmp_path / "checkpoints").iterdir())) == 4


@pytest.mark.usefixtures("without_export")
def test_a_finished_run_can_be_given_more_epochs(reference, log, tmp_path):
    assert train(log, tmp_path, "--epochs", "1", "--resume") == 0
    assert metrics_of(tmp_path) != metrics_of(reference)
    assert train(log, tmp_path, "--resume") == 0
    assert metrics_of(tmp_path) == metrics_of(reference)


@pytest.mark.parametrize("bits, tolerance", [("int8", 0.001), ("int4", 0.01)])
@pytest.mark.slow
def test_a_finished_run_can_be_quantised(run, log, capsys, bits, tolerance):
    exact = predict(capsys, run, log)
    assert train(log, run, "--resume", "--quantize", bits) == 0
    rounded = predict(capsys, run, log)
    assert (rounded != exact).any()
    assert holdout_metrics(rounded)["auc"] == pytest.approx(metrics_of(run)["auc"], abs=tolerance)
    for name in "auc", "logloss":
        served = metrics_of(run)[f"served_{name}"]
        assert served == pytest.approx(holdout_metrics(rounded)[name], abs=1e-6)
    assert metrics_of(run)["served_logloss"] != metrics_of(run)["logloss"]


@pytest.mark.parametrize(("holdout", "rows"), [("0.2", "held-out rows"), ("0", "training rows")])
def test_the_summary_says_how_far_the_export_is_off(log, tmp_path, capsys, holdout, rows):
    assert train(log, tmp_path, "--holdout", holdout) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert float(re.search(rf"by at most (\S+), on [\d,]+ {rows}", printed)[1]) < 1e-6


@pytest.mark.parametrize(
    "options, message",
    [
        ([], "already holds a run"),
        (["--resume", "--dim", "4"], "--dim was 16, and is now 4"),
        (["--resume", "--batch-size", "32"], "--batch-size was 64"),
        (["--resume", "--ignore", "tags"], "needs 'tags' as categorical"),
        (["--resume", "--split", "random"], "--split was 'last'"),
        (["--resume", "--no-shuffle"], "--no-shuffle was False"),
        (["--resume", "--epochs", "1"], "--epochs 2 or more"),
    ],
)
def test_a_run_is_never_changed_by_accident(run, log, capsys, options, message):
    def files():
        return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}

    before = files()
    assert message in failure(capsys, train(log, run, *options))
    assert files() == before


@pytest.mark.parametrize("options", [[], ["--resume"]])
def test_results_without_their_checkpoints_are_kept_too(run, log, capsys, options):
    shutil.rmtree(run / "checkpoints")
    assert "results but no checkpoint" in failure(capsys, train(log, run, *options))


def test_resume_refuses_other_rows(run, tmp_path, capsys):
    swapped = write(tmp_path / "log", as_text([HEADER, ROWS[1], ROWS[0], *ROWS[2:]]))
    assert "checksum of the rows" in failure(capsys, train(swapped, run, "--resume"))


def test_two_runs_cannot_share_a_folder(log, tmp_path, capsys):
    with pmt.files.locked(tmp_path, "run"):
        assert "another run" in failure(capsys, train(log, tmp_path))


def test_a_broken_last_row_stops_the_run_before_it_trains(tmp_path, capsys):
    file = write(tmp_path / "log", as_text([HEADER, *ROWS, ["1", *"abc", "[red]\x1b[2J", "1"]]))
    message = failure(capsys, train(file, tmp_path / "run"))
    assert f"{file}, row 1002, column 'price': '[red]\\x1b[2J' is not a number" in message
    assert not (tmp_path / "run").exists()


def test_a_log_that_shrinks_during_training(tmp_path, monkeypatch, capsys):
    file = write(tmp_path / "log", as_text([HEADER, *ROWS]))
    shorter = as_text([HEADER, *ROWS[:99]])
    before_step(monkeypatch, [11], lambda trainer: write(tmp_path / "log", shorter))
    assert "lost rows" in failure(capsys, train(file, tmp_path / "run"))


@pytest.mark.parametrize(
    "options, message",
    [
        (["--trainers", "2"], "needs --shards"),
        (["--address", "auto"], "needs --shards"),
        (["--quantize", "int4", "--dim", "5"], "even --dim"),
        (["--holdout", "0.9999"], "none to train on"),
        (["--lr", "1e20"], "diverged"),
        (["--ignore", "price"], "more than one of"),
    ],
)
def test_options_that_cannot_work(log, tmp_path, capsys, options, message):
    assert message in failure(capsys, train(log, tmp_path, *options))


@pytest.mark.parametrize(
    "option", ["--dim=0", "--lr=nan", "--holdout=1", "--shards=-1", "--epochs=x"]
)
def test_values_out_of_range(log, tmp_path, capsys, option):
    with pytest.raises(SystemExit, match="2"):
        train(log, tmp_path, option)
    assert f"{option.partition('=')[0]}: must be" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["demo", "train", "predict", "inspect"])
def test_help(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"usage: pmt {command}" in capsys.readouterr().out


@pytest.mark.usefixtures("without_export")
def test_progress_shows_on_a_terminal_and_stays_off_stdout(log, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    assert train(log, tmp_path, "--epochs", "1") == 0
    out, err = capsys.readouterr()
    assert "Training" in err
    assert "Training" not in out
    assert "\x1b" not in out


@pytest.mark.parametrize(
    "part, kind", [("export", "export"), ("checkpoints/step-000000026", "checkpoint")]
)
def test_inspect_describes_and_verifies(run, capsys, part, kind):
    assert main(["inspect", str(run / part)]) == 0
    out = capsys.readouterr().out
    assert out.startswith(kind)
    users = next(line for line in out.splitlines() if "2_user.weight" in line)
    assert users.split()[1:5] == [f"{2**40:,}", "16", "float32", "40"]

    victim = max((run / part).rglob("*.*"), key=lambda path: path.stat().st_size)
    victim.write_bytes(victim.read_bytes()[:-1] + b"\xff")
    assert victim.name in failure(capsys, main(["inspect", str(run / part)]))


@pytest.mark.parametrize("part", ["", "checkpoints"])
def test_inspect_takes_a_runs_latest_checkpoint(reference, capsys, part):
    assert main(["inspect", str(reference / part)]) == 0
    assert "step-000000026" in capsys.readouterr().out


def test_what_is_not_an_export(log, tmp_path, capsys):
    assert str(tmp_path) in failure(capsys, main(["predict", str(tmp_path), log]))
    assert str(tmp_path) in failure(capsys, main(["inspect", str(tmp_path)]))
