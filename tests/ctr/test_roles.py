"""What each column is taken for, how numbers are scaled, and what later runs keep of that."""

import datetime
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from pyarrow import csv

import pmt
from pmt.cli import main
from pmt.ctr.options import Options
from pmt.ctr.plan import plan
from pmt.ctr.predict import predict, predict_rows
from pmt.ctr.reader import ClickLog, sample
from pmt.ctr.reader import text as text_file
from pmt.ctr.scaling import Scaling
from pmt.ctr.schema import LogError, Schema
from tests.ctr.logs import write, write_parquet
from tests.ctr.runs import metrics_of

ROWS = 3000
RELEASED = Path(__file__).with_name("release_0_1")


def make_columns(seed=0):
    """The label follows from `average`, `year`, `income`, and the hidden weight of `who`."""
    draw = np.random.default_rng(seed)
    average, year = draw.normal(3.5, 0.1, ROWS), draw.normal(1995, 12, ROWS).astype(int)
    income, who = draw.lognormal(13, 1, ROWS).astype(int), draw.integers(60, size=ROWS)
    logits = 15 * (average - 3.5) + (year - 1995) / 12 + np.log(income) - 13
    logits += np.random.default_rng(9).normal(0, 1.5, 60)[who]
    seconds = 1_700_000_000 + draw.integers(10**7, size=ROWS)
    return {
        "label": (draw.logistic(size=ROWS) < logits).astype(int),
        "average": average.round(4),
        "year": [None if n % 50 == 0 else value for n, value in enumerate(year.tolist())],
        "income": income,
        "who": who,
        "shop_id": draw.integers(5, size=ROWS),
        "area": [f"{n:05}" for n in draw.integers(30, size=ROWS)],
        "hashed": draw.integers(-(2**62), 2**62, 40)[draw.integers(40, size=ROWS)],
        "n": np.arange(ROWS) + seed * ROWS,
        "token": [draw.bytes(8).hex() for _ in range(ROWS)],
        "seen": seconds,
        "when": [datetime.datetime.fromtimestamp(s // 3600 * 3600, datetime.UTC) for s in seconds],
    }


def write_csv(path, columns):
    csv.write_csv(pa.table(columns), path)
    return str(path)


def schema_of(file, **options):
    return plan(Options([file], Path(), split="random", **options), None).log.schema


def roles_of(tmp_path, cells, name="x"):
    columns = {"label": np.arange(len(cells)) // 3 % 2, name: cells, "other": ["a"] * len(cells)}
    schema = schema_of(write_parquet(tmp_path / "log", columns, row_group_size=70))
    roles = [role for role in ("dense", "categorical") if name in getattr(schema, role)]
    return " and ".join(roles) or dict(schema.left_out)[name]


def run(file, out, *options):
    return main(["train", str(file), "--out", str(out), *map(str, options)])


def scores(out, file):
    return np.concatenate([*predict(out, [str(file)])])


@pytest.mark.parametrize("save", [write_csv, write_parquet])
def test_each_column_gets_its_role(tmp_path, capsys, save):
    schema = schema_of(save(tmp_path / "log", make_columns()))
    assert schema.dense == ("average", "income", "year")
    assert schema.categorical == ("area", "hashed", "shop_id", "who")
    assert dict(schema.left_out) == {
        **dict.fromkeys(["n", "token"], "never recurs"),
        **dict.fromkeys(["seen", "when"], "a timestamp"),
    }
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    "cells, role",
    [
        ([[n / 7, 0.5] for n in range(200)], "dense"),
        ([None] * 100 + [[1.0, 2.0]] * 99 + [[0.5, 1.0]], "dense"),
        ([f"{n / 7}|0.5" for n in range(200)], "dense"),
        ([f"[{n / 7}, 0.5]" for n in range(200)], "dense"),
        (["1,5", "2,25", "NA", "3"] * 50, "dense"),
        (["1,200.50", "?", "17"] * 50, "dense"),
        ([0, 1, 2] * 50, "dense"),
        ([f"${n * 9.25:,.2f}" for n in range(200)], "dense"),
        ([f"{n}%" for n in range(200)], "dense"),
        ([f"{n / 7}" if n % 5 else "-" for n in range(200)], "dense"),
        (["$", "$$", "$$$"] * 50, "categorical"),
        (["1.2345e+17", "9.87e+17", ""] * 50, "categorical"),
        (["100001", "1e+05"] * 50, "categorical"),
        (["1.25e+01", "1e+05"] * 50, "dense"),
        ([str(n % 150) if n % 7 else "guest" for n in range(600)], "categorical"),
        ([[1, 2], [3]] * 100, "categorical"),
        ([[1.0, 2.0], [3.0]] * 100, "categorical"),
        (["1|2|3", "4|5|6"] * 100, "categorical"),
        ([f"a|{n}" for n in range(200)], "categorical"),
        (["1.2.3", "1.10"] * 100, "categorical"),
        (["250.01", "V57", "428"] * 100, "categorical"),
        ([20_000_001, 20_000_002] * 100, "categorical"),
        (["2026-01-03", "2026-01-04"] * 100, "categorical"),
        ([None, ""] * 100, "categorical"),
        ([*"abcdef"], "categorical"),
        ([1.7e9 + n / 8 for n in range(200)], "a timestamp"),
        ([1_700_000_000_000 + 977 * n for n in range(200)], "a timestamp"),
        (["12/31/2025 23:59"] * 200, "a timestamp"),
        ([float(n) for n in range(200)], "never recurs"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_kinds_of_cells(tmp_path, cells, role):
    assert roles_of(tmp_path, cells) == role


@pytest.mark.parametrize("name", ["user", "movieid", "store_id", "zip code", "c14"])
def test_a_name_marks_integers_as_ids(tmp_path, name):
    assert roles_of(tmp_path, [1, 2, 3] * 50, name) == "categorical"
    assert roles_of(tmp_path, [1, 2, 3] * 50, "paid") == "dense"


def test_a_quantity_whose_values_have_effects_of_their_own_is_both(tmp_path):
    draw = np.random.default_rng(0)
    x = draw.integers(200, size=20_000)
    labels = draw.logistic(size=len(x)) < (x - 100) / 40 + draw.normal(0, 1, 200)[x]
    schema = schema_of(write_csv(tmp_path / "log", {"label": labels, "x": x}))
    assert schema.dense == schema.categorical == ("x",)


def test_a_missing_number_is_not_zero_however_it_is_written(tmp_path):
    cells = ["0", "1", "", "NA", "unknown"]
    file = write_csv(tmp_path / "log", {"label": [0, 0, 1, 1, 1] * 20, "x": cells * 20})
    batch = next(ClickLog([file], schema_of(file)).batches(5))
    assert batch.lengths().tolist() == [[1, 1, 0, 0, 0]]


def test_a_number_that_is_a_category_too_has_one_id_however_it_is_written(tmp_path):
    file = write_csv(tmp_path / "log", {"x": ["2174", "2,174.00", "$2,174", "2.174e3"]})
    batch = next(ClickLog([file], Schema(None, ("x",), ("x",))).batches(4))
    assert batch.ids.tolist() == pmt.hash_ids([2174] * 4, 2**40).tolist()


def test_a_stray_word_among_decimals_is_refused(tmp_path):
    file = write(tmp_path / "log", "label,x\n" + "1,0.5\n0,1.5\n" * 100 + "1,about 12\n")
    with pytest.raises(LogError, match=r"row 202, column 'x': 'about 12' .* --categorical"):
        schema_of(file)
    assert schema_of(file, categorical=["x"]).categorical == ("x",)


@pytest.mark.parametrize("name, word", [("average", "inf"), ("income", "refused")])
def test_a_word_that_recurs_does_not_make_categories_of_a_quantity(tmp_path, name, word):
    columns = make_columns()
    columns[name] = [str(x) if n % 10 else word for n, x in enumerate(columns[name])]
    with pytest.raises(LogError, match=f"row 2, column '{name}': '{word}' is not a number"):
        schema_of(write_csv(tmp_path / "log", columns))


@pytest.mark.parametrize(
    "name, cells",
    [
        ("ctr_by_item_id", [0.25, 0.5] * 100),
        ("id_02", [n / 7 for n in range(200)]),
        ("id_embedding", ["[0.5, 1.5]", "[2.5, 1.0]"] * 100),
    ],
    ids=["statistic", "measure", "vector"],
)
def test_decimals_under_a_name_like_an_id(tmp_path, name, cells):
    assert roles_of(tmp_path, cells, name) == "dense"


@pytest.mark.parametrize(
    "cells, values",
    [
        (["$1,200.50", "-$3", "$-4", "($5.25)", "£ 7", "$-"], [1200.5, -3, -4, -5.25, 7, 0]),
        (["1.200,50 €", "12,5 %", "unknown"], [1200.5, 0.125, 0]),
        (["$1,200", "$987"], [1200, 987]),
        (["12%", "0.12", "-0.5%", "."], [0.12, 0.12, -0.005, 0]),
    ],
)
def test_money_and_percentages_are_numbers(tmp_path, cells, values):
    file = write_csv(tmp_path / "log", {"label": [1] * len(cells), "x": cells})
    log = ClickLog([file], Schema("label", ("x",), ()))
    assert next(log.batches(10)).dense[:, 0].tolist() == pytest.approx(values)


def test_a_column_of_vectors_may_be_empty_in_the_first_file(tmp_path):
    files = [
        write_csv(tmp_path / name, {"label": [0, 1] * 5, "x": [cell] * 10})
        for name, cell in [("monday", ""), ("tuesday", "[0.5, 1.5]")]
    ]
    assert plan(Options(files, Path()), None).log.schema.vectors == (("x", 2),)


def test_options_overrule_the_choice(tmp_path):
    file = write_csv(tmp_path / "log", make_columns())
    schema = schema_of(file, categorical=["n", "y*"], dense=["seen", "who"], ignore=["token"])
    assert schema.dense == ("average", "income", "seen", "who")
    assert {"n", "year"} < set(schema.categorical)
    assert schema.left_out == (("when", "a timestamp"),)
    with pytest.raises(LogError, match="more than one of"):
        schema_of(file, categorical=["n"], ignore=["n"])


def test_nothing_but_a_row_id(tmp_path):
    file = write_csv(tmp_path / "log", {"label": [0, 1] * 50, "n": range(100)})
    with pytest.raises(LogError, match=r"'n' \(never recurs\); --categorical"):
        schema_of(file)


@pytest.mark.parametrize("by", ["label", "income", "who"])
def test_the_order_of_the_rows_changes_no_role_and_no_scale(tmp_path, monkeypatch, by):
    monkeypatch.setattr(sample, "_ROWS", 300)  # so that the samples overflow
    monkeypatch.setattr(text_file, "MAX_ROW_BYTES", 50_000)
    table = pa.table(make_columns())
    ordered = write_csv(tmp_path / "sorted", table.sort_by(by))
    assert schema_of(ordered) == schema_of(write_csv(tmp_path / "log", table))


def test_a_sample_is_bounded_and_counts_exactly():
    sampler, keys = sample.DistinctSampler(500), np.arange(20_000)
    for labels in np.ones(len(keys)), np.zeros(len(keys)), keys % 2:
        sampler.add(keys, keys, labels)
    values, rows, positives, distinct = sampler.result()
    assert (len(values), set(rows)) == (500, {3})
    assert (positives == 1 + values % 2).all()
    assert distinct == pytest.approx(20_000, rel=0.15)


def test_scaled_values_are_centred_and_bounded(tmp_path):
    draw = np.random.default_rng(0)
    vectors = draw.normal([1995, 3.5], [10, 0.01], (500, 2))
    columns = {"label": [0, 1] * 250, "a": vectors.tolist(), "b": vectors[:, 0], "c": [0.5] * 500}
    scaling = Scaling(schema_of(write_parquet(tmp_path / "log", columns)))
    inputs = scaling(torch.tensor(np.c_[vectors, vectors[:, 0], columns["c"]]).float())
    assert inputs.mean(0).abs().max() < 1e-3
    assert inputs[:, :2].std(0).tolist() == pytest.approx([1, 1], abs=0.01)
    assert scaling(torch.tensor([[3e38] * 4, [-3e38] * 4])).abs().max() <= 5


def test_unused_buckets_take_any_value():
    assert not Scaling(Schema(None, ("x",), ()))(torch.tensor([[3e38]])).any()


@pytest.mark.parametrize(
    "leak",
    [
        lambda labels, noise: np.where(labels, "paid", "left"),
        lambda labels, noise: labels,
        lambda labels, noise: labels * (1 + noise),
        lambda labels, noise: labels + noise,
        lambda labels, noise: np.where(labels, noise.astype(str), ""),
    ],
    ids=["word", "copy", "amount", "threshold", "presence"],
)
def test_a_column_that_gives_the_label_away_is_named(tmp_path, capsys, leak):
    columns = make_columns()
    columns["outcome"] = leak(columns["label"], np.random.default_rng(0).random(ROWS))
    schema_of(write_csv(tmp_path / "log", columns))
    (warning,) = capsys.readouterr().err.splitlines()
    assert "column 'outcome' gives the label away" in warning


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    assert run(write_csv(folder / "log", make_columns()), folder, "--positive", "0") == 0
    return folder


def test_numbers_far_from_zero_are_learnt_and_served_raw(first):
    assert metrics_of(first)["auc"] > 0.87
    rows = pa.table(make_columns()).slice(0, 60).drop_columns(["when", "n"]).to_pylist()
    served = predict_rows(pmt.load_exported(first / "export"), rows, 10**6)
    assert served == pytest.approx(scores(first, first / "log")[:60], abs=1e-6)


def test_a_later_run_keeps_the_choices_and_may_add_a_column(first, tmp_path, capsys):
    columns = make_columns(1)
    columns["average"] += 1
    columns["n"] = columns["label"] * 7 + np.arange(ROWS) % 7  # it now recurs, and tells much
    file = write_csv(tmp_path / "log", columns)
    options = "--init-from", first, "--epochs", 1
    assert run(file, tmp_path / "still", *options, "--lr", 1e-12, "--categorical", "n") == 0
    assert "'seen' (a timestamp)" in (out := capsys.readouterr().out)
    assert "'n' (never" not in out
    # The same scales and weights give the same scores, but for the new table's initial rows.
    assert scores(tmp_path / "still", file) == pytest.approx(scores(first, file), abs=0.01)

    assert run(file, tmp_path / "next", "--init-from", tmp_path / "still", "--epochs", 3) == 0
    assert metrics_of(tmp_path / "next")["auc"] > 0.97
    assert scores(tmp_path / "next", file)[columns["label"] == 0].mean() > 0.6  # as --positive was
    assert run(file, tmp_path / "next", "--resume", "--categorical", "token") == 1
    assert run(file, tmp_path / "other", *options, "--categorical", "year") == 1
    assert "needs 'year' as dense" in capsys.readouterr().err


@pytest.mark.parametrize(
    "options",
    [
        ["--max-rows", 5, "--disk", "rows", "--quantize", "int8"],
        pytest.param(["--shards", 2, "--trainers", 2], marks=pytest.mark.slow),
    ],
    ids=["one process", "sharded"],
)
def test_only_numbers(tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    columns = {name: make_columns()[name] for name in ("label", "average", "year")}
    file = write_csv(tmp_path / "log", columns)
    assert run(file, tmp_path / "run", "--epochs", 2, *options) == 0
    assert metrics_of(tmp_path / "run")["auc"] > 0.75
    rows = pa.table(columns).slice(0, 3).to_pylist()
    served = predict_rows(pmt.load_exported(tmp_path / "run/export"), rows, 100)
    assert served == pytest.approx(scores(tmp_path / "run", file)[:3], abs=1e-6)


def test_a_released_run_predicts_resumes_and_continues_as_it_did(tmp_path):
    """That release wrote the run and the scores. Its columns are not what would be chosen now."""
    file, old = RELEASED / "log.csv", shutil.copytree(RELEASED / "run", tmp_path / "old")
    once, twice = (np.loadtxt(RELEASED / f"{name}.txt") for name in ("one_epoch", "two_epochs"))
    assert scores(old, file) == pytest.approx(once, abs=1e-6)
    options = "--batch-size", 16, "--epochs"
    assert run(file, tmp_path / "new", "--init-from", old, "--no-shuffle", *options, 1) == 0
    assert scores(tmp_path / "new", file) == pytest.approx(twice, abs=1e-5)
    assert run(file, old, "--resume", "--dense", "price", "--dim", 2, *options, 2) == 0
    assert scores(old, file) == pytest.approx(twice, abs=1e-5)


def test_a_released_run_and_its_successors_keep_reading_windows_1252(tmp_path):
    """Detection takes these bytes for Windows-1250, which would give them other ids."""
    rows = "label,row,user,score,price\n" + "1,0,Łódź,1.25,3\n0,1,Poznań,1.25,3\n" * 20
    file = write(tmp_path / "polish", rows.encode("cp1250"))
    as_released = write(tmp_path / "western", rows.encode("cp1250").decode("cp1252").encode())
    for name, log in ("one", file), ("other", as_released):
        assert run(log, tmp_path / name, "--init-from", RELEASED / "run", "--holdout", 0) == 0
    expected = scores(tmp_path / "other", as_released)
    assert expected[0] != expected[1]
    assert scores(tmp_path / "one", as_released) == pytest.approx(expected, abs=1e-7)
    assert scores(tmp_path / "one", file) == pytest.approx(expected, abs=1e-7)


def test_a_model_keeps_the_code_page_that_it_was_given(tmp_path):
    """Detection takes these bytes for Windows-1250."""
    rows = "label,town\n" + "1,Genève\n0,Bern\n" * 20
    file, utf8 = write(tmp_path / "log", rows.encode("cp1252")), write(tmp_path / "utf8", rows)
    assert run(file, tmp_path / "one", "--encoding", "cp1252", "--epochs", 1) == 0
    assert run(file, tmp_path / "two", "--init-from", tmp_path / "one", "--epochs", 1) == 0
    assert run(file, tmp_path / "two", "--resume") == 0
    assert scores(tmp_path / "two", file).tolist() == scores(tmp_path / "two", utf8).tolist()
