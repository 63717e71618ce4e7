"""JSON Lines give the same labels, dense values and ids as a table of the same rows."""

import gzip
import json

import pytest

from pmt.ctr.reader import ClickLog, jsonl
from pmt.ctr.reader import text as text_file
from pmt.ctr.schema import LogError, Schema
from tests.ctr.logs import DENSE, contents, fnv, read, refusal, shop_rows, write
from tests.ctr.test_saved_forms import SHOP_READ


def lines(objects, **options):
    return "".join(json.dumps(each, **options) + "\n" for each in objects)


def shop_objects():
    for clicked, user, item, tags, price, age in shop_rows():
        always = {"Clicked": clicked == "1", "user": int(user), "age": int(age)}
        always |= {"tags": tags.split("|") if tags else [], "item": item or None}
        yield {"price": float(price), **always} if price else always


TEXT = lines(shop_objects(), ensure_ascii=False)


@pytest.mark.parametrize("size", [150, 1 << 20])
@pytest.mark.parametrize(
    "content",
    [
        lines(shop_objects(), sort_keys=True),
        TEXT[:-1],
        "\n" + TEXT.replace("\n", " \r\n\r\n"),
        TEXT.encode("utf-16"),
        TEXT.encode("cp1252"),
        gzip.compress(TEXT.encode("utf-8-sig")),
    ],
    ids=["escaped", "no last line end", "empty rows", "UTF-16", "Windows-1252", "gzip"],
)
def test_objects_are_rows(tmp_path, monkeypatch, content, size):
    monkeypatch.setattr(text_file, "MAX_ROW_BYTES", size)
    assert read(write(tmp_path / "log", content), dense=DENSE) == SHOP_READ


def bags(file, *names):
    return contents(ClickLog([file], Schema(None, (), names)))["bags"]


def test_nested_values(tmp_path):
    objects = [
        {"style": {"Size:": " L", "fit": {"cut": "slim"}}, "paths": [["a", "b"], ["c"]]},
        {"style": None, "paths": "d", "images": [{"url": "u", "n": 2}]},
    ]
    file = write(tmp_path / "log", lines(objects))
    assert bags(file, "style.size:", "style.fit.cut") == [[fnv("L")], [], [fnv("slim")], []]
    assert bags(file, "paths") == [[fnv("a"), fnv("b"), fnv("c")], [fnv("d")]]
    assert bags(file, "images") == [[], [fnv("url=u"), fnv("n=2")]]


def test_an_object_of_many_keys_is_one_column_in_every_file(tmp_path, capsys):
    objects = [{"label": 1, "u": 1, "seen": {f"k{n}": "v"}} for n in range(jsonl.MAX_KEYS + 1)]
    assert ClickLog.discover([write(tmp_path / "all", lines(objects))]).survey().rows == len(
        objects
    )
    for count in 1, len(objects):
        file = write(tmp_path / str(count), lines(objects[:count]))
        assert bags(file, "seen")[0] == [fnv("k0=v")]
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("other", [None, 1.5, 7, "a", True, [1.5], 2**70])
@pytest.mark.parametrize(
    "value, text",
    [
        (3.0, "3"),
        (1e-7, "1e-7"),
        (2.5, "2.5"),
        (2**63 + 1, str(2**63 + 1)),
        (False, "false"),
        ("2020-01-02T03:04:05", "2020-01-02T03:04:05"),
    ],
)
def test_an_id_does_not_depend_on_the_other_rows(tmp_path, value, text, other):
    assert bags(write(tmp_path / "log", lines([{"x": value}, {"x": other}])), "x")[0] == [fnv(text)]


def test_numbers_and_vectors(tmp_path):
    objects = [{"label": 1, "u": 1, "n": 1.234, "v": [1, 0.5]}, {"label": 0, "n": 987}]
    found = read(write(tmp_path / "log", lines(objects)), dense=["n", "v"])["dense"]
    assert found == [[pytest.approx(1.234), 1, 0.5], [987, 0, 0]]


def test_a_key_may_first_come_in_the_last_row(tmp_path, monkeypatch):
    monkeypatch.setattr(text_file, "MAX_ROW_BYTES", 64)
    file = write(tmp_path / "log", lines([{"label": 1}] * 200 + [{"label": 0, "late": "a"}]))
    assert read(file)["bags"] == [[]] * 200 + [[fnv("a")]]


def test_a_key_that_no_row_has(tmp_path, capsys):
    file = write(tmp_path / "log", lines([{"a": "x"}]))
    assert bags(file, "a", "vote") == [[fnv("x")], []]
    assert "no row has 'vote'" in capsys.readouterr().err
    for schema in Schema(None, (), ("b", "c")), Schema("label", (), ("a",)):
        with pytest.raises(LogError, match="is missing; the columns are 'a'"):
            ClickLog([file], schema)


@pytest.mark.parametrize(
    "line, message",
    [
        (b'{"label": 1, "x": "a', ": the line is not a JSON object (Unterminated string"),
        (b"{'label': 1}", ": the line is not a JSON object (Expecting property name"),
        (b"[1, 2]", ": the line is not a JSON object"),
        (b'{"x":' * 100_000, ": the line is not a JSON object"),
        (b'{"x": "a"}', ", column 'label': an empty cell is not a label"),
        (b'{"label": 1, "x": "a", "X": "b"}', ": it has 'x' twice"),
        (b'{"label": 1, "x": "\\ud83d"}', ", column 'x': "),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    file = write(tmp_path / "log", b'{"label": 1, "x": "a"}\n\n' + line)
    assert refusal(file).startswith(f", row 3{message}")


@pytest.mark.parametrize("value", [[{"label": 1}], {"label": 1}])
def test_other_json_is_refused_by_name(tmp_path, value):
    assert "not JSON Lines" in refusal(write(tmp_path / "log", json.dumps(value, indent=1)))


def test_text_above_the_objects_is_named(tmp_path):
    found = refusal(write(tmp_path / "log", "// exported\n" + TEXT))
    assert found.startswith(", row 1: the line is not a JSON object")
