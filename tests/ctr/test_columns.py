"""Labels, vectors, lists and the options that give columns their roles."""

import itertools

import numpy as np
import pyarrow as pa
import pytest

from pmt.ctr.reader import ClickLog
from pmt.ctr.reader import text as text_file
from tests.ctr.logs import (
    DENSE,
    HEADER,
    as_text,
    criteo_rows,
    fnv,
    read,
    refusal,
    shop_rows,
    write,
    write_parquet,
)


def labelled(path, labels):
    return write(path / "log", as_text([["label", "x"], *([label, "a"] for label in labels)], ";"))


@pytest.mark.parametrize(
    "labels, threshold",
    [
        (["-1", "1", "-1", "1"], None),
        (["-1.0", "+1", "\u22121", "1,0"], None),
        (["1", "4", "3", "5"], 4),
        (["3,5", "4,0", "0,5", "4,5"], 4),
        (["999.5", "1,000", "2", "12,000.5"], 1000),
        (["-1", "1", "0", "true"], 1),
        (["-2", "0", "-0.5", "3"], 0),
    ],
)
def test_labels(tmp_path, labels, threshold):
    assert read(labelled(tmp_path, labels), threshold=threshold)["labels"] == [0, 1, 0, 1]


def test_a_float32_rating_reaches_its_own_threshold(tmp_path):
    ratings = pa.array([3.5, 3.6, 1e-9], pa.float32())
    file = write_parquet(tmp_path / "log", {"label": ratings, "x": [*"abc"]})
    assert read(file, threshold=3.6)["labels"] == [0, 1, 0]


@pytest.mark.parametrize(
    "last, threshold, message",
    [
        ("0", None, "'0' is not a label in a file that has -1 in row 2; with --threshold 1"),
        ("4", None, "yes or no; with --threshold X"),
        ("", 4, "an empty cell is not a number"),
        ("NaN", 4, "'NaN' is not a number"),
        ("good", 4, "'good' is not a number"),
        ("1,234", 4, "may have decimals or a thousands separator"),
    ],
)
def test_what_is_not_a_label(tmp_path, monkeypatch, last, threshold, message):
    monkeypatch.setattr(text_file, "MAX_ROW_BYTES", 32)
    found = refusal(labelled(tmp_path, ["-1", *"1" * 20, last]), threshold=threshold)
    assert found.startswith(", row 23, column 'label': ")
    assert message in found


VECTORS = [None, [0.5, -1.0, 2.0], [], [3.0, 0.25, 1e-3]]
WITH_PRICE = np.float32([[0, 0, 0, 1], [0.5, -1, 2, 2], [0, 0, 0, 3], [3, 0.25, 1e-3, 4]]).tolist()


def with_vectors(path, vectors):
    columns = {"label": [0, 1, 0, 1], "x": [*"abcd"], "price": [1, 2, 3, 4], "emb": vectors}
    return write_parquet(path / "log", columns, row_group_size=1)


@pytest.mark.parametrize(
    "vectors",
    [
        pa.array(VECTORS),
        pa.array(VECTORS, pa.large_list(pa.float32())),
        pa.array([v or [0, None, np.nan] for v in VECTORS], pa.list_(pa.float32(), 3)),
        pa.FixedShapeTensorArray.from_numpy_ndarray(np.float32([v or [0] * 3 for v in VECTORS])),
    ],
    ids=["list", "large list", "fixed size", "tensor"],
)
def test_vectors_in_parquet(tmp_path, vectors):
    assert read(with_vectors(tmp_path, vectors), dense=["emb", "price"])["dense"] == WITH_PRICE


@pytest.mark.parametrize(
    "spell, separator",
    [
        (lambda v: "|".join(map(str, v)), "|"),
        (lambda v: " ^ ".join(map(str, v)).replace(".", ","), "^"),
        (lambda v: " ".join(map(str, v)), " "),
        (str, "|"),
        (lambda v: str(np.array(v)), "|"),
    ],
    ids=["bars", "decimal commas", "spaces", "Python", "NumPy"],
)
def test_vectors_in_text(tmp_path, spell, separator):
    rows = [[1, "a", n + 1, "" if v is None else spell(v)] for n, v in enumerate(VECTORS)]
    file = write(tmp_path / "log", as_text([["label", "x", "price", "emb"], *rows]))
    assert read(file, dense=["emb", "price"], list_separator=separator)["dense"] == WITH_PRICE


def test_a_number_is_never_split_into_a_vector(tmp_path):
    file = write(tmp_path / "log", "label;x;price\n1;a,b;2,5\n")
    assert read(file, dense=["price"], list_separator=",")["dense"] == [[2.5]]


@pytest.mark.parametrize(
    "vectors, message",
    [
        ([*VECTORS[:3], [1.0, 2.0]], "row 4, column 'emb': [1.0, 2.0] has 2 value(s), but the"),
        ([*VECTORS[:3], [1.0, np.inf, 2.0]], "row 4, column 'emb': inf is infinite"),
        ([["a"]] * 4, "row 1, column 'emb': 'a' is not a number"),
        ([[0.5] * 10_001] * 4, "limit of 10,000 dense values"),
    ],
    ids=["shorter", "infinite", "words", "too long"],
)
def test_vectors_that_cannot_be_read(tmp_path, vectors, message):
    assert message in refusal(with_vectors(tmp_path, vectors), dense=["emb"])


@pytest.mark.parametrize("separator", ["^", ",", " ", ".", "\x02", "·"])
def test_another_list_separator(tmp_path, separator):
    lists = [["a", "b|c", "d"], [], ["e"]]
    rows = [["label", "x"], *([1, separator.join(values)] for values in lists)]
    text = write(tmp_path / "text", as_text(rows).replace(" ", "\xa0"))
    parquet = write_parquet(tmp_path / "parquet", {"label": [1, 1, 1], "x": lists})
    bags = [list(map(fnv, values)) for values in lists]
    assert read(text, parquet, list_separator=separator)["bags"] == bags * 2


def warnings_for(path, cells, **options):
    file = write_parquet(path / "log", {"label": [1] * len(cells), "x": cells})
    return list(ClickLog.discover([file], **options).warnings())


def combinations(mark):
    return [mark.join(c) for n in (1, 2, 3) for c in itertools.combinations(["ab", *"cdef"], n)]


@pytest.mark.parametrize(
    "cells, option",
    [
        (["a^b^c"], "--list-separator '^'"),
        (["1;2", "3", ""], "--list-separator ';'"),
        (["a\x02b"], r"--list-separator $'\x02'"),
        (combinations(", "), "--list-separator ,"),
        (combinations(" "), "--list-separator ' '"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_warning_names_the_option(tmp_path, cells, option):
    (warning,) = warnings_for(tmp_path, cells)
    assert "column 'x'" in warning
    assert warning.endswith(option)


@pytest.mark.parametrize(
    "cells", [VECTORS, ["0.5|0.25", "1.5|2"], ["[0.5, 0.25]"], [n / 7 for n in range(200)]]
)
def test_vectors_and_decimals_need_no_option(tmp_path, cells):
    file = write_parquet(tmp_path / "log", {"label": [1] * len(cells), "x": cells})
    log = ClickLog.discover([file])
    log.choose_roles()
    assert (log.schema.dense, list(log.warnings())) == (("x",), [])


def test_bars_are_noticed_under_another_separator(tmp_path):
    assert warnings_for(tmp_path, ["a^b"], list_separator="^") == []
    assert warnings_for(tmp_path, ["a|b"], list_separator="^")[0].endswith("'|'")


@pytest.mark.parametrize(
    "cells",
    [
        combinations("|"),
        [[1, 2], [3]],
        ["1|2|3", "4|5|6"],
        [3.5, 4.0, 4.5] * 100,
        [float(n) for n in range(200)],
        ["Paris, France", "Lyon, France", "Rome"],
        ["Mozilla/5.0 (X11; Linux x86_64)"],
        [f"2026-01-{day:02} {hour:02}:00" for day in range(1, 29) for hour in range(24)],
        [None, ""],
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_ordinary_categories_get_no_warning(tmp_path, cells):
    assert warnings_for(tmp_path, cells) == []


def test_the_sample_logs_get_no_warning(tmp_path):
    shop = write(tmp_path / "shop", as_text([HEADER, *shop_rows(1000)]))
    criteo = write(tmp_path / "criteo", as_text(criteo_rows(200)))
    assert not [*ClickLog.discover([shop], dense=DENSE).warnings()]
    assert not [*ClickLog.discover([criteo]).warnings()]


ITEMS = [f"item_{n}" for n in range(1, 35)]
OTHERS = ["item_id", "size", "size*", "v[0]", "v[1]"]


@pytest.mark.parametrize(
    "dense, ignore, wanted, categorical",
    [
        (["item_*"], [], [*ITEMS, "item_id"], OTHERS[1:]),
        (["item_*"], ["item_id"], ITEMS, OTHERS[1:]),
        (["item_?"], ["item_??", "v*"], ITEMS[:9], OTHERS[1:3]),
        (["item_2"], ["item_*"], ["item_2"], OTHERS[1:]),
        (["size*"], ["item*"], ["size*"], ["size", *OTHERS[3:]]),
        (["v[*]"], ["item*"], OTHERS[3:], OTHERS[1:3]),
        (["*e*"], [], [*ITEMS, *OTHERS[:3]], OTHERS[3:]),
    ],
)
def test_patterns_name_columns(tmp_path, dense, ignore, wanted, categorical):
    file = write(tmp_path / "log", as_text([["label", *OTHERS, *ITEMS], [1] * 40]))
    schema = ClickLog.discover([file], dense=dense, ignore=ignore).schema
    assert (schema.dense, schema.categorical) == (tuple(wanted), tuple(categorical))


def test_a_pattern_that_matches_nothing(tmp_path):
    assert "no column matches 'item_*'" in refusal(labelled(tmp_path, "1"), dense=["item_*"])


@pytest.mark.parametrize("separator, inside", [",|", ",;", "\t,", ";|"], ids=ascii)
@pytest.mark.parametrize("lists", [["a", "a b c d e f", "b c"], ["a b c d e"] * 3, ["a click b c"]])
@pytest.mark.parametrize("title", [[], [["Films", "", ""]]], ids=["bare", "title"])
def test_lists_do_not_hide_the_header(tmp_path, separator, inside, lists, title):
    rows = [*title, ["liked", "genres", "user"], *([1, c.replace(" ", inside), 7] for c in lists)]
    file = write(tmp_path / "log", as_text(rows, separator))
    assert refusal(file).endswith("is the label: 'liked', 'genres', 'user'")
    assert refusal(file, label="click").endswith("the columns are 'liked', 'genres', 'user'")
