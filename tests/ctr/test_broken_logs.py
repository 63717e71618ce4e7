"""What is broken or ambiguous is refused, with its place."""

import gzip
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pmt.cli import main
from pmt.ctr.reader import text as text_file
from pmt.ctr.schema import LogError
from tests.ctr.logs import as_text, criteo_rows, read, refusal, write

GOOD = "label;user;price\n1;a;1\n\n  \n0;b;2\n"  # five rows, as a spreadsheet counts them


@pytest.mark.parametrize(
    "rows, message",
    [
        ("1;c", "column 'price': the row ends before this column (it has 2 of 3 cells)"),
        ("1;c;3;4", "column 'price': the row goes on past this last column (it has 4 of 3"),
        ("1;c;cheap", "column 'price': 'cheap' is not a number"),
        ("1;c;12 kg", "column 'price': '12 kg' is not a number"),
        ("1;c;#DIV/0!", "column 'price': '#DIV/0!' is not a number"),
        ("1;c;inf", "column 'price': 'inf' is infinite"),
        ("1;c;1e39", "column 'price': '1e39' is infinite or too large"),
        ("1;c;1,234", "column 'price': '1,234' may have decimals or a thousands separator"),
        ("1;c;1.234\n1;c;987", "column 'price': '1.234' may have decimals or a thousands"),
        ("1;c;2.5\n1;c;2,5", None),
        ("2;c;3", "column 'label': '2' is not a label"),
        ("-1;c;3", "column 'label': '-1' is not a label"),
        ("0.5;c;3", "column 'label': '0.5' is not a label"),
        ("maybe;c;3", "column 'label': 'maybe' is not a label"),
        (";c;3", "column 'label': an empty cell is not a label"),
        ("1;\x1b[2J;\x1b[2J", r"column 'price': '\x1b[2J' is not a number"),
        ("1;" + "x|" * 100_000 + ";3", "column 'user': 'x|x|"),
        ('1;"c;3\n0;d;4', "column 'user': the cell opens a quote and does not close it"),
        ('1;"c;3\n0;"d;4', "column 'user': the cell opens a quote and does not close it"),
        ('1;c;"3\n0;d;4', "column 'price': the cell opens a quote and does not close it"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_cell_is_named(tmp_path, rows, message):
    found = refusal(write(tmp_path / "log", f"{GOOD}{rows}\n1;e;5\n"), dense=["price"])
    mixed_marks = ", row 7, column 'price': '2,5' is not a number like the file's others"
    assert found.startswith(f", row 6, {message}" if message else mixed_marks)


def test_rows_are_numbered_across_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(text_file, "MAX_ROW_BYTES", 64)
    file = write(tmp_path / "log", "Title\r\nlabel,x\r\n" + "1,a\r\n\r\n" * 100 + "2,a\r\n")
    assert refusal(file).startswith(", row 203, column 'label'")


def test_a_late_decimal_comma_cannot_change_what_earlier_cells_meant(tmp_path, monkeypatch):
    monkeypatch.setattr(text_file, "MAX_ROW_BYTES", 64)
    file = write(tmp_path / "log", "label;x;y\n" + "1;a;1.234\n" * 20 + "1;a;1\n" * 20 + "1;a;2,5")
    assert refusal(file, dense=["y"]).startswith(", row 42, column 'y': '2,5' is not a number")


def test_a_repeated_header(tmp_path):
    assert refusal(write(tmp_path / "log", GOOD * 2)).startswith(", row 6: the header is repeated")


@pytest.mark.parametrize("row", [0, 1, 29])
@pytest.mark.parametrize("cells", [1, 2, 39])
def test_a_short_criteo_row_is_never_taken_for_a_title(tmp_path, row, cells):
    rows = criteo_rows()
    rows[row] = rows[row][:cells]
    assert refusal(write(tmp_path / "log", as_text(rows, "\t"))).startswith(f", row {row + 1}, col")


@pytest.mark.parametrize("cut", [20, 0.5, -3])
def test_a_cut_off_gzip(tmp_path, cut):
    packed = gzip.compress(as_text(criteo_rows(2000), "\t").encode())
    packed = packed[: len(packed) // 2 if cut == 0.5 else cut]
    found = refusal(write(tmp_path / "log", packed))
    row = int(found.removeprefix(", row ").partition(": the file is cut off or damaged")[0])
    assert row == {20: 1, 0.5: pytest.approx(1000, abs=50), -3: 2000}[cut]


def test_broken_parquet(tmp_path):
    path = tmp_path / "log"
    pq.write_table(pa.table({"label": [0, 1, None], "x": ["a"] * 3}), path, row_group_size=2)
    assert refusal(str(path)).startswith(", row 3, column 'label': an empty cell")
    assert "cut off or damaged" in refusal(write(path, path.read_bytes()[:-9]))
    pq.write_table(pa.table({"label": [0], "x": [{"a": 1}]}), path)
    assert "column 'x': {'a': 1} has type struct" in refusal(str(path))


@pytest.mark.parametrize(
    "text, options, message",
    [
        ("", {}, "it is empty"),
        ("\n \n", {}, "it is empty"),
        ("y;user\n1;a\n", {}, "say with --label which column is the label: 'y', 'user'"),
        ("label,click,x\n1,0,a\n", {}, "say with --label"),
        (GOOD, {"label": "liked"}, "column 'liked' is missing; the columns are 'label', 'user'"),
        (GOOD, {"dense": ["cost"]}, "column 'cost' is missing"),
        (GOOD, {"ignore": ["cost"]}, "column 'cost' is missing"),
        (GOOD, {"ignore": ["user", "price"]}, "no column is left"),
        ("label,user,User \n1,a,b\n", {}, "column 'user' more than once"),
        ("label" + ",x" * 500_000, {}, "limit of 10,000 columns"),
        ("x" * 5_000_000, {}, "row 1: the row is over the limit of 4 MiB"),
        (GOOD + "x" * 5_000_000, {}, "row 6: the row is over the limit of 4 MiB"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_cannot_be_used(tmp_path, text, options, message):
    assert message in refusal(write(tmp_path / "log", text), **options)


def test_a_later_file_that_lacks_a_column(tmp_path):
    with pytest.raises(LogError, match="second: column 'price' is missing"):
        read(write(tmp_path / "first", GOOD), write(tmp_path / "second", "label,user\n1,a\n"))


def test_what_is_no_log_at_all(tmp_path):
    assert "No such file" in refusal(str(tmp_path / "absent"))
    assert "a folder" in refusal(str(tmp_path))
    with zipfile.ZipFile(tmp_path / "book.xlsx", "w") as book:
        book.writestr("sheet", GOOD)
    assert "not a CSV, TSV, JSON Lines or Parquet file" in refusal(str(tmp_path / "book.xlsx"))


def test_too_many_categorical_columns_are_refused_at_once(tmp_path, capsys):
    """The refusal comes before the broken row at the end is read."""
    rows = [["label", *(f"x{n}" for n in range(1001))], *[[1, *"a" * 1001]] * 10_000, ["broken"]]
    file = write(tmp_path / "log", as_text(rows))
    assert main(["train", file, "--out", str(tmp_path / "run")]) == 1
    assert "1,001 categorical columns are over the limit of 1,000" in capsys.readouterr().err
