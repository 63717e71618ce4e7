"""Raw rows are scored as `pmt predict` scores a file of them."""

import csv

import numpy as np
import pytest

from pmt.cli import main
from pmt.ctr.predict import predict
from pmt.server import create_app
from tests.server.harness import running

PREDICT = "/v2/models/model/predict"
HEADER = "label", "user", "tags", "price", "place"
# Each row as JSON has it, and as a file does.
PAIRS = [
    ((1, "a|b", 1.234, [1, 2]), ("1", "a|b", "1.2340", "1|2")),
    (("2", ["a", "c"], 987, "3|4"), ("2", "a|c", "987", "3|4")),
    ((3.0, [" a ", None, 7], "2.5", [0.5, None]), ("3", "a|7", "2.5", "[0.5, 0]")),
    ((True, [], None, None), ("true", "", "", "")),
    ((2**64 + 1, None, True, []), (str(2**64 + 1), "", "1", "")),
    ((0.1, "e\u0301", "NA", "[1, 2]"), ("0.1", "é", "0", "1|2")),
    ((1e16, "|", -1e-30, [1e30, 0]), (str(10**16), "", "-1e-30", "1e30|0")),
]
ROWS = [dict(zip(HEADER[1:], values, strict=True)) for values, _ in PAIRS]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    with open(log := folder / "log.csv", "w", newline="", encoding="utf-8") as file:
        rows = [(number % 2, *cells) for number, (_, cells) in enumerate(PAIRS)]
        csv.writer(file).writerows([HEADER, *rows * 10])
    options = ["--dense", "price,place", "--holdout", "0", "--batch-size", "16"]
    assert main(["train", str(log), "--out", str(folder / "run"), *options]) == 0
    expected = np.concatenate([*predict(folder / "run", [str(log)])])[: len(ROWS)]
    with create_app(folder / "run", max_values=25_000) as app, running(app) as client:
        yield client, expected


def probabilities(client, rows):
    status, reply = client.ask(PREDICT, {"rows": rows})
    assert status == 200 and reply["model_version"], reply
    return reply["probabilities"]


def test_rows_score_as_in_a_file_alone_and_together(run):
    client, expected = run
    assert len(set(expected)) == len(ROWS)
    np.testing.assert_allclose(probabilities(client, ROWS * 700), np.tile(expected, 700), 1e-5)
    alone = [p for row in ROWS for p in probabilities(client, [row])]
    np.testing.assert_allclose(alone, expected, 1e-5)
    assert probabilities(client, []) == []


def test_the_case_and_order_of_keys_and_other_keys_do_not_matter(run):
    client, expected = run
    other = {"Label": {}} | {key.upper(): ROWS[1][key] for key in sorted(ROWS[1])}
    np.testing.assert_allclose(probabilities(client, [ROWS[0], other]), expected[:2], 1e-5)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"usr": 1, "tags": "", "price": 1, "place": ""}, "row 2: column 'user' is missing"),
        (ROWS[0] | {"USER": 1}, "column 'user' more than once"),
        (ROWS[0] | {"price": "about 12"}, "row 2, column 'price': 'about 12' is not a number"),
        (ROWS[0] | {"price": 1e39}, "too large for float32"),
        (ROWS[0] | {"place": [1, 2, 3]}, "has 3 value(s), but the column's vectors have 2"),
        (ROWS[0] | {"tags": [["a"]]}, "row 2, column 'tags': a cell is text"),
        (ROWS[0] | {"user": {"id": 1}}, "row 2, column 'user': a cell is text"),
        (ROWS[0] | {"user": "\ud800"}, "cannot be read"),
        ([1, 2], "Expected `object`"),
    ],
)
def test_a_broken_row_is_named(run, row, cause):
    status, reply = run[0].ask(PREDICT, {"rows": [ROWS[0], row]})
    assert status == 400 and cause in reply["error"]


def test_too_many_rows_are_refused(run):
    status, reply = run[0].ask(PREDICT, {"rows": ROWS[:1] * 5001})
    assert status == 400 and "5,001 rows have more than the limit" in reply["error"]


def test_the_ids_within_cells_count_towards_the_limit(run):
    status, reply = run[0].ask(PREDICT, {"rows": [ROWS[0] | {"tags": "a|" * 30_000}]})
    assert status == 400 and "more than the limit" in reply["error"]


def test_another_export_takes_no_rows(client):
    status, reply = client.ask(PREDICT, {"rows": ROWS})
    assert status == 400 and "not written by pmt train" in reply["error"]
