"""However a log was saved, it reads as the same labels, dense values and ids."""

import bz2
import codecs
import csv
import gzip
import lzma
import unicodedata
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pmt.ctr.reader import ClickLog, stream
from pmt.ctr.reader import text as text_file
from pmt.ctr.schema import CRITEO_DENSE, CRITEO_FEATURES, Schema
from tests.ctr.logs import (
    CRITEO_HEADER,
    DENSE,
    HEADER,
    as_text,
    contents,
    criteo_rows,
    fnv,
    read,
    shop_rows,
    write,
)

SHOP, CRITEO = shop_rows(), criteo_rows()


def expected(rows, dense, categorical):
    """What `rows` mean, worked out without the reader."""
    return {
        "labels": [float(row[0]) for row in rows],
        "dense": [[float(row[i] or 0) for i in dense] for row in rows],
        "bags": [[fnv(v) for v in row[i].split("|") if v] for i in categorical for row in rows],
    }


SHOP_READ = expected(SHOP, dense=[5, 4], categorical=[2, 3, 1])  # in order of name
CRITEO_READ = expected(CRITEO, dense=range(1, 14), categorical=range(14, 40))


def respelled(rows, columns, spell):
    return [[spell(c) if c and i in columns else c for i, c in enumerate(row)] for row in rows]


def padded(rows, *titles):
    return [title + [""] * (len(rows[0]) - len(title)) for title in titles] + rows


FORMS = {
    "clean": as_text,
    "gzip": lambda r, s: gzip.compress(as_text(r, s).encode()),
    "gzip in parts": lambda r, s: b"".join(gzip.compress(as_text([x], s).encode()) for x in r),
    "bzip2": lambda r, s: bz2.compress(as_text(r, s).encode()),
    "xz": lambda r, s: lzma.compress(as_text(r, s).encode()),
    "BOM": lambda r, s: as_text(r, s).encode("utf-8-sig"),
    "BOM and quotes": lambda r, s: as_text(r, s, quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "UTF-16": lambda r, s: as_text(r, s).encode("utf-16"),
    "UTF-16 big-endian": lambda r, s: codecs.BOM_UTF16_BE + as_text(r, s).encode("utf-16-be"),
    "UTF-16 without BOM": lambda r, s: as_text(r, s).encode("utf-16-le"),
    "UTF-16 gzipped": lambda r, s: gzip.compress(as_text(r, s).encode("utf-16")),
    "UTF-32": lambda r, s: as_text(r, s).encode("utf-32"),
    "decomposed accents": lambda r, s: unicodedata.normalize("NFD", as_text(r, s)),
    "no-break spaces": lambda r, s: as_text(r, s).replace(" ", "\xa0"),
    "CRLF": lambda r, s: as_text(r, s, lineterminator="\r\n"),
    "CR": lambda r, s: as_text(r, s, lineterminator="\r"),
    "no last line end": lambda r, s: as_text(r, s)[:-1],
    "commas": lambda r, s: as_text(r, ","),
    "tabs": lambda r, s: as_text(r, "\t"),
    "semicolons": lambda r, s: as_text(r, ";"),
    "bars": lambda r, s: as_text(r, "|"),
    "sep= line": lambda r, s: "sep=;\n" + as_text(r, ";"),
    "all quoted": lambda r, s: as_text(r, s, quoting=csv.QUOTE_ALL),
    "spaces around cells": lambda r, s: as_text([[f" {c} " for c in row] for row in r], s),
    "spaces before quotes": lambda r, s: as_text(r, "\0", quoting=1).replace("\0", s + " "),
    "empty rows": lambda r, s: "\n" + as_text(r, s).replace("\n", "\n\n  \n"),
    "rows of separators": lambda r, s: as_text([*r[:5], [""] * 3, *r[5:], [""] * len(r[0])], s),
    "title": lambda r, s: "Clicks, by day\n\n" + as_text(r, s),
    "padded title": lambda r, s: as_text(padded(r, ["Clicks"], ["Rows", "30"], []), s),
    "trailing separator": lambda r, s: as_text([[*row, ""] for row in r], s),
    "trailing separator in data": lambda r, s: as_text([*r[:1], *([*x, ""] for x in r[1:])], s),
    "true and false": lambda r, s: as_text(
        respelled(r, [0], lambda c: {"0": "False", "1": "TRUE"}.get(c, c)), s
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_csv_with_a_header(tmp_path, form):
    file = write(tmp_path / "log", FORMS[form]([HEADER, *SHOP], ","))
    assert read(file, dense=DENSE) == SHOP_READ


@pytest.mark.parametrize("header", [[], [CRITEO_HEADER]], ids=["bare", "header"])
@pytest.mark.parametrize("form", FORMS)
def test_criteo(tmp_path, form, header):
    if form == "trailing separator in data" and not header:
        form = "trailing separator"
    assert read(write(tmp_path / "log", FORMS[form](header + CRITEO, "\t"))) == CRITEO_READ


def test_criteo_with_an_id_column_and_points(tmp_path):
    rows = respelled(CRITEO, range(14), lambda cell: cell + ".0")
    rows = [["Id", *CRITEO_HEADER], *([str(n), *row] for n, row in enumerate(rows))]
    assert read(write(tmp_path / "log", as_text(rows))) == CRITEO_READ


@pytest.mark.parametrize("first", [0, 1], ids=["labelled", "unlabelled"])
def test_criteo_to_predict(tmp_path, first):
    file = write(tmp_path / "log", as_text([row[first:] for row in CRITEO], "\t"))
    found = contents(ClickLog([file], Schema(None, CRITEO_DENSE, CRITEO_FEATURES[13:])))
    assert found == {**CRITEO_READ, "labels": [0] * len(CRITEO)}


def commas(cell):
    return cell.replace(".", ",")


def grouped(cell):
    return f"{float(cell):,}"


@pytest.mark.parametrize(
    "rows",
    [
        [[f" {name.upper()} " for name in HEADER], *SHOP],
        [row[::-1] for row in [HEADER, *SHOP]],
        [["", *HEADER], *([str(n), *row] for n, row in enumerate(SHOP))],
        [[*HEADER, ""], *SHOP],
        [HEADER, *respelled(SHOP, [0, 1, 5], lambda cell: cell + ".0")],
        [HEADER, *respelled(SHOP, [0, 1, 4, 5], lambda cell: commas(str(float(cell))))],
        [HEADER, *respelled(SHOP, [4], lambda cell: f"{float(cell):+E}")],
        [HEADER, *respelled(SHOP, [4], grouped)],
        [HEADER, *respelled(SHOP, [4], lambda c: grouped(c).translate({44: ".", 46: ","}))],
        [HEADER, *respelled(SHOP, [4], lambda c: commas(grouped(c).replace(",", "\u202f")))],
        [HEADER, *respelled(SHOP, [4], lambda cell: cell.replace("-", "\u2212"))],
        [HEADER, *respelled(SHOP, [3], lambda cell: cell.replace("|", " | ") + "|")],
        [HEADER, *([*row[:4], row[4] or "NA", row[5]] for row in SHOP)],
        [HEADER, *([*row[:4], row[4] or "NaN", row[5]] for row in SHOP)],
    ],
    ids=[
        "header-case",
        "column-order",
        "unnamed-index",
        "header-separator",
        "points",
        "decimal-commas",
        "exponents",
        "thousands-commas",
        "thousands-points",
        "thousands-spaces",
        "minus-sign",
        "spaced-bars",
        "NA",
        "NaN",
    ],
)
def test_spellings(tmp_path, rows):
    assert read(write(tmp_path / "log", as_text(rows, ";")), dense=DENSE) == SHOP_READ


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("size", [90, 97, 131])
def test_a_block_may_end_anywhere(tmp_path, monkeypatch, capsys, line_end, size):
    rows = [[*HEADER, "note"], *([*row, f'two{line_end}"lines"'] for row in SHOP)]
    file = write(tmp_path / "log", as_text(rows, lineterminator=line_end))
    log = ClickLog.discover([file], dense=DENSE, ignore=["note"])
    monkeypatch.setattr(stream, "CHUNK", 7)
    monkeypatch.setattr(text_file, "MAX_ROW_BYTES", size)
    assert contents(log) == SHOP_READ
    assert capsys.readouterr().err == ""


def shop_table():
    clicked, user, item, tags, price, age = zip(*SHOP, strict=True)
    return pa.table(
        {
            "Clicked": [cell == "1" for cell in clicked],
            "user": [float(cell) for cell in user],
            "item": pa.array([cell or None for cell in item]).dictionary_encode(),
            "tags": [cell.split("|") if cell else None for cell in tags],
            "price": [float(cell) if cell else None for cell in price],
            "age": pa.array(map(int, age), pa.uint8()),
            "__index_level_0__": range(len(SHOP)),
        }
    )


@pytest.mark.parametrize("wrap", [bytes, gzip.compress], ids=["plain", "gzipped"])
def test_parquet(tmp_path, wrap):
    pq.write_table(shop_table(), tmp_path / "log", row_group_size=8)
    file = write(tmp_path / "log", wrap((tmp_path / "log").read_bytes()))
    assert read(file, dense=DENSE) == SHOP_READ


def test_parquet_values_hash_as_their_text(tmp_path):
    columns = {"label": [0, 1], "a": [1e15, float("nan")], "b": [True, None], "c": [[7, 8], []]}
    pq.write_table(pa.table(columns), tmp_path / "typed")
    text = write(tmp_path / "text", "label,a,b,c\n0,1000000000000000,True,7|8\n1,,,\n")
    assert read(str(tmp_path / "typed")) == read(text)


def test_many_files_in_different_forms(tmp_path):
    first = write(tmp_path / "a", as_text([HEADER, *SHOP[:9]]))
    none = write(tmp_path / "b", as_text([HEADER]))
    second = write(tmp_path / "c", as_text([r[::-1] for r in [HEADER, *SHOP[9:20]]], ";"))
    pq.write_table(shop_table()[20:], tmp_path / "d")
    assert read(first, none, second, str(tmp_path / "d"), dense=DENSE) == SHOP_READ


def test_values_that_only_look_alike_stay_apart(tmp_path):
    values = ["7", "007", "1.1", "1.10", "a", "A", "NA", "1e3", "1000"]
    file = write(tmp_path / "log", as_text([["label", "x"], *(["1", v] for v in values)]))
    assert read(file)["bags"] == [[fnv(value)] for value in values]


def test_a_value_that_is_a_label_name_is_not_the_header(tmp_path):
    file = write(tmp_path / "log", ",label,event\n0,1,click\n1,0,view\n")
    assert read(file)["labels"] == [1, 0]


def test_skipped_rows_are_reported_once(tmp_path, capsys):
    log = ClickLog.discover([write(tmp_path / "log", "Clicks\nlabel,x\n1,a\n\n,\n0,b\n")])
    assert log.survey().rows == log.survey().rows == 2
    assert capsys.readouterr().err.splitlines() == [
        f"pmt: {Path(tmp_path, 'log')}: skipped {what}"
        for what in ("1 title row(s)", "2 empty row(s)")
    ]
