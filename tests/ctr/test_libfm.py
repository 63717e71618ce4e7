"""libFM's one-hot rows are read, and other libSVM files are refused by that name."""

import gzip

import pytest

from pmt.ctr.reader import ClickLog, Form
from pmt.ctr.reader import text as text_file
from pmt.ctr.schema import Schema
from tests.ctr.logs import contents, read, refusal, write

LINES = "-1 14:1 907:1 2210:1\n1 15:1 907:1 2211:1\n-1 14:1 908:1 2210:1\n"
TABLE = "label,c1,c2,c3\n0,14,907,2210\n1,15,907,2211\n0,14,908,2210\n"


@pytest.mark.parametrize(
    "content",
    [
        LINES,
        LINES[:-1],
        LINES.replace("\n", " \r\n\r\n"),
        LINES.replace("\n", "\r"),
        LINES.replace(" ", "\t"),
        LINES.replace(" ", "  ").replace(":1", ":1.0").replace("\n1", "\n+1"),
        "# made by a script\n#\n" + LINES.replace("\n", " # café\n"),
        LINES.encode("utf-16"),
        gzip.compress(LINES.encode("utf-8-sig")),
    ],
    ids=lambda content: ascii(content[:26]) if isinstance(content, str) else "bytes",
)
def test_each_entry_is_a_categorical_column(tmp_path, content):
    assert read(write(tmp_path / "log", content)) == read(write(tmp_path / "table", TABLE))


def test_predict_needs_no_label(tmp_path):
    file = write(tmp_path / "log", "14:1 907:1 2210:1\n15:1 907:1 2211:1\n14:1 908:1 2210:1\n")
    found = contents(ClickLog([file], Schema(None, (), ("c1", "c2", "c3"))))
    assert found["bags"] == read(write(tmp_path / "table", TABLE))["bags"]


def test_ratings_as_labels(tmp_path):
    assert read(write(tmp_path / "log", "5 1:1\n3.5 2:1\n"), threshold=4)["labels"] == [1, 0]


@pytest.mark.parametrize(
    "content, row",
    [
        (LINES + "1 14:1 907:1\n", 4),
        (LINES * 9 + "\n1 14:1 907:1 2210:1 2211:1\n", 29),
        (LINES + "1 14:1 907:0.5 2210:1\n", 4),
        (LINES + "1 14:1 \xff:1 2210:1\n", 4),
        ("1\n" + LINES, 2),
        ("1 1:0.25 2:-3e2\n", 1),
        ("3 qid:1 1:1 2:1\n", 1),
    ],
    ids=["fewer", "more", "weight", "bytes", "no entry", "values", "ranking"],
)
def test_other_libsvm_files(tmp_path, monkeypatch, content, row):
    monkeypatch.setattr(text_file, "MAX_ROW_BYTES", 100)
    message = refusal(write(tmp_path / "log", content))
    assert message.startswith(f", row {row}: ")
    assert "libSVM" in message


@pytest.mark.parametrize("options", [{}, {"label": "y"}, {"form": Form(("y", "u", "i"))}], ids=str)
@pytest.mark.parametrize(
    "line, name",
    [
        ("1 0:0:0.37 2:1163:0.37", "libffm"),
        ("0:14:1 1:907:1", "libffm"),
        ("2 |u 1 |i 7", "Vowpal Wabbit"),
        ("-1 | price:.23 sqft:.25 2006", "Vowpal Wabbit"),
        ("1 2.0 'first|user a b:2 |item c", "Vowpal Wabbit"),
        ("|u 1 |i 7", "Vowpal Wabbit"),
        ("1 |tags label click", "Vowpal Wabbit"),
    ],
)
def test_other_notations_are_refused_by_name(tmp_path, line, name, options):
    assert f"is {name}'s notation" in refusal(write(tmp_path / "log", f"{line}\n" * 3), **options)


def test_times_of_day_are_not_entries(tmp_path):
    assert read(write(tmp_path / "log", "2026 10:30\nlabel,x\n1,9:15\n0,9:1\n"))["labels"] == [1, 0]
    times = ClickLog([write(tmp_path / "log", "x\n9:1\n9:15\n9:30\n")], Schema(None, (), ("x",)))
    assert times.survey().rows == 3
