"""`predict`, `--resume` and `--init-from` read a log as its run did."""

import numpy as np
import pytest

import pmt
from pmt.checkpoint import describe
from pmt.cli import main
from pmt.ctr.batch import MAX_IDS
from pmt.ctr.folder import RunFolder
from pmt.ctr.predict import predict
from pmt.serving import Exported
from tests.ctr.logs import HEADER, as_text, write, write_parquet
from tests.ctr.runs import ROWS, metrics_of, train

READING = "--threshold", "4", "--list-separator", "^", "--dense", "e*", "--ignore", "note_*"


def rated(path, separator="^", lowest=3):
    """The reference's rows with ratings for labels, and price and age in one vector."""
    rows = [
        [lowest + int(y), user, item, tags.replace("|", separator), f"[{age}, {price or 0}]", "x"]
        for y, user, item, tags, price, age in ROWS
    ]
    return write(path, as_text([[*HEADER[:4], "emb", "note_1"], *rows]))


def run(file, out, *options):
    return main(["train", file, "--out", str(out), "--batch-size", "64", "--epochs", "2", *options])


def probabilities(export, *files):
    return np.concatenate(list(predict(export, files)))


@pytest.fixture(scope="module")
def ratings(tmp_path_factory):
    return rated(tmp_path_factory.mktemp("ratings") / "log")


@pytest.fixture(scope="module")
def first(ratings, tmp_path_factory):
    out = tmp_path_factory.mktemp("first")
    assert run(ratings, out, *READING) == 0
    return out


def test_predict_reads_as_train_did(first, ratings, tmp_path):
    log, reference = rated(tmp_path / "log", "|", lowest=0), tmp_path / "run"
    assert run(log, reference, "--ignore", "note_1") == 0
    assert metrics_of(first) == metrics_of(reference)
    assert probabilities(first, ratings).tolist() == probabilities(reference, log).tolist()
    assert pmt.load_exported(first / "export").extra["threshold"] == 4


def test_predict_refuses_vectors_of_another_length(first, tmp_path):
    columns = {"user": [1], "item": ["a"], "tags": ["x"], "emb": [[1.0, 2.0, 3.0]]}
    with pytest.raises(pmt.Error, match=r"row 1, column 'emb'.* vectors have 2"):
        probabilities(first, write_parquet(tmp_path / "log", columns))


@pytest.mark.parametrize("option, value", [("--threshold", "3.5"), ("--list-separator", "|")])
def test_resume_refuses_another_reading(first, ratings, capsys, option, value):
    assert run(ratings, first, *READING, option, value, "--resume") == 1
    assert f"{option} was" in capsys.readouterr().err


@pytest.mark.usefixtures("without_export")
def test_init_from_inherits_the_reading_unless_told(first, ratings, tmp_path):
    assert run(ratings, tmp_path / "a", "--init-from", str(first)) == 0
    settings = describe(RunFolder(tmp_path / "a").latest()).extra["settings"]
    assert (settings["--threshold"], settings["--list-separator"]) == (4, "^")

    other = rated(tmp_path / "other", "~")
    told = *READING, "--threshold", "3.5", "--list-separator", "~"
    assert run(other, tmp_path / "b", "--init-from", str(first), *told) == 0
    assert metrics_of(tmp_path / "b") == metrics_of(tmp_path / "a")


@pytest.mark.usefixtures("without_export")
def test_train_warns_of_options_that_seem_wrong(ratings, tmp_path, capsys):
    assert run(ratings, tmp_path, "--threshold", "5", "--epochs", "1") == 0
    lists, labels = capsys.readouterr().err.splitlines()
    assert lists.startswith(f"pmt: warning: {ratings}: column 'tags'")
    assert lists.endswith("--list-separator '^'")
    assert labels.endswith("with --threshold 5, every label is 0")


@pytest.mark.parametrize(
    "option", ["--threshold=nan", "--threshold=inf", "--list-separator=", "--list-separator=::"]
)
def test_values_that_the_options_refuse(log, tmp_path, capsys, option):
    with pytest.raises(SystemExit, match="2"):
        train(log, tmp_path, option)
    assert f"{option.partition('=')[0]}: must be" in capsys.readouterr().err


@pytest.mark.usefixtures("without_export")
def test_a_run_that_records_none_of_these_options(reference, log, tmp_path, monkeypatch):
    save = pmt.save

    def save_as_released(*arguments, extra, wait):
        new = "--threshold", "--list-separator", "the length of each vector"
        settings = {name: value for name, value in extra["settings"].items() if name not in new}
        return save(*arguments, extra=extra | {"settings": settings}, wait=wait)

    with monkeypatch.context() as patch:
        patch.setattr(pmt, "save", save_as_released)
        assert train(log, tmp_path / "old", "--epochs", "1") == 0
    assert train(log, tmp_path / "new", "--epochs", "1") == 0
    for name in "old", "new":
        assert train(log, tmp_path / f"after {name}", "--init-from", str(tmp_path / name)) == 0
    assert metrics_of(tmp_path / "after old") == metrics_of(tmp_path / "after new")
    assert train(log, tmp_path / "old", "--resume") == 0
    assert metrics_of(tmp_path / "old") == metrics_of(reference)


def test_an_export_that_records_none_of_these_options(reference, log, monkeypatch):
    expected, model = probabilities(reference, log), pmt.load_exported(reference / "export")
    for name in model.extra.keys() - {"dense", "categorical", "hash"}:
        del model.extra[name]
    monkeypatch.setattr(pmt, "load_exported", lambda _: model)
    assert probabilities(reference, log).tolist() == expected.tolist()


@pytest.mark.parametrize("rows, every, warned", [(1000, 1, True), (1000, 2, False), (5, 1, False)])
def test_predict_warns_of_a_column_of_new_values(
    reference, log, tmp_path, capsys, rows, every, warned
):
    changed = [[r[0], r[1] if n % every else f"{r[1]},000", *r[2:]] for n, r in enumerate(ROWS)]
    file = write(tmp_path / "new", as_text([HEADER, *changed[:rows]]))
    assert main(["predict", str(reference), log, file, file]) == 0
    out, err = capsys.readouterr()
    assert len(out.split()) == 1000 + 2 * rows
    warning = f"pmt: warning: {file}: 100% of the values in column 'user' are new to the model"
    assert [line.partition(";")[0] for line in err.splitlines()] == [warning] * warned


def test_predict_bounds_the_ids_in_a_batch(reference, tmp_path, monkeypatch):
    def log_with(count):
        rows = [
            [*row[:3], "|".join("xy"[n % 2] * count), *row[4:]] for n, row in enumerate(ROWS[:8])
        ]
        return write(tmp_path / "log", as_text([HEADER, *rows]))

    sizes, call = [], Exported.__call__

    def measured(model, dense, ids, offsets):
        sizes.append(len(ids))
        return call(model, dense, ids, offsets)

    expected = probabilities(reference, log_with(1))
    monkeypatch.setattr(Exported, "__call__", measured)
    assert probabilities(reference, log_with(99_999)) == pytest.approx(expected, abs=1e-3)
    assert 99_999 < max(sizes) <= MAX_IDS
