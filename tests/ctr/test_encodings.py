"""Compression and text encodings change nothing, and text that cannot be decoded is named."""

import bz2
import gzip
import lzma
from pathlib import Path

import pyarrow as pa
import pytest
from xopen import xopen

from pmt.ctr.reader import ClickLog, Form, stream
from pmt.ctr.schema import LogError
from tests.ctr.logs import as_text, fnv, read, refusal, shop_rows, write, write_parquet

WESTERN = ["Besançon", "Genève", "São", "é", "€5", "£", "½", "ÄÖÜ", "naïve “x”", "Œuvre™"]
OTHERS = ["日本語", "上", "Привет", "😊", "charset=windows-1252 é", "GenÃ¨ve"]
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


PACKERS = {
    "plain": bytes,
    "gzip": gzip.compress,
    "bzip2 -1": lambda content: bz2.compress(content, 1),
    "bzip2 -5": lambda content: bz2.compress(content, 5),
    "xz": lzma.compress,
    "zstd": zstd,
    "zstd in parts": lambda content: zstd(content[:9]) + zstd(content[9:]),
}


@pytest.mark.parametrize("name", ["log", "log.gz", "log.zst"])
@pytest.mark.parametrize("packer", PACKERS)
def test_the_content_tells_the_compression(tmp_path, packer, name):
    file = write(tmp_path / name, PACKERS[packer]("label,x\n1,São\n0,b\n".encode("cp1252")))
    assert read(file)["bags"] == [[fnv("São")], [fnv("b")]]


@pytest.mark.parametrize("ending", ["gz", "bz2", "xz", "zst"])
@pytest.mark.parametrize("fault", [b"", b"\xff" * 50], ids=["cut", "overwritten"])
def test_a_damaged_archive(tmp_path, ending, fault):
    with xopen(path := tmp_path / f"log.{ending}", "w", threads=0) as file:
        file.write(as_text([["label", *"abcde"], *shop_rows(300)]))
    assert "cut off or damaged" in refusal(write(path, path.read_bytes()[:500] + fault))


@pytest.mark.parametrize("value", WESTERN + OTHERS)
def test_a_value_has_one_id_in_every_encoding(tmp_path, value):
    for encoding in UNICODE + ["cp1252"] * (value in WESTERN):
        for header, rows in ("x", 1), ("xy", 1), ("x", 40), (value, 2):
            text = f"label,{header}" + f"\r\n1,{value}" * rows
            file = write(tmp_path / "log", text.encode(encoding))
            for western in [True] if encoding == "cp1252" else [True, False]:
                bags = read(file, form=Form(western=western))["bags"]
                assert bags == [[fnv(value)]] * rows, (encoding, text)


@pytest.mark.parametrize(
    "encoding, cities",
    [
        ("cp1250", "Łódź Poznań"),
        ("cp1250", "Plzeň Příbram Děčín"),
        ("cp1251", "Москва Казань"),
        ("cp1252", "Genève Besançon Orléans Nîmes"),
        ("cp1252", "München Köln"),
        ("cp1253", "Αθήνα Πάτρα"),
        ("cp1254", "İstanbul Eskişehir"),
        ("cp932", "東京 おおさか"),
        ("gbk", "北京 上海"),
        ("cp949", "서울 부산"),
    ],
)
def test_a_code_page_is_found_from_a_few_words_among_many_ids(tmp_path, encoding, cities):
    values = ["Paris"] * 300 + cities.split() * 100
    text = as_text([["label", "user", "city"], *([1, f"u{n}", v] for n, v in enumerate(values))])
    bags = read(write(tmp_path / "log", text.encode(encoding)), ignore=["user"])["bags"]
    assert bags == [[fnv(value)] for value in values]


@pytest.mark.parametrize("encoding", ["cp1252", "mac_roman", "cp500", "utf-16-be", "utf-8-sig"])
def test_a_given_encoding_is_used(tmp_path, capsys, encoding):
    file = write(tmp_path / "log", "label,x\n1,è\n".encode(encoding))
    assert read(file, form=Form(encoding=encoding))["bags"] == [[fnv("è")]]
    assert capsys.readouterr().err == ""


def test_a_wrong_encoding(tmp_path):
    file = write(tmp_path / "log", "label,x\n1,è\n".encode("cp1252"))
    for name in "utf-8", "ascii":
        assert refusal(file, form=Form(encoding=name)).startswith(", row 2, column 'x'")
    assert "--encoding" in refusal(file, form=Form(encoding="utf-16"))
    for name in "klingon", "base64", "":
        with pytest.raises(LogError, match="is not a known text encoding"):
            read(file, form=Form(encoding=name))


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize("chunk", range(9, 14))
def test_the_first_accent_may_come_late(tmp_path, monkeypatch, encoding, chunk):
    monkeypatch.setattr(stream, "CHUNK", chunk)
    text = "label,x\n" + "0,a\n" * 200 + "1,Genève€\n0,São\n"
    bags = read(write(tmp_path / "log", text.encode(encoding)))["bags"]
    assert bags[-2:] == [[fnv("Genève€")], [fnv("São")]]


@pytest.mark.parametrize("encoding, name", [("cp1252", "Windows-1252"), ("utf-16", "UTF-16")])
def test_the_encoding_is_named_once(tmp_path, capsys, encoding, name):
    log = ClickLog.discover([write(tmp_path / "log", "label,x\n1,São\n".encode(encoding))])
    assert log.survey().checksum == log.survey().checksum
    note = f"read as {name} (--encoding overrules this)"
    assert capsys.readouterr().err == f"pmt: {Path(tmp_path, 'log')}: {note}\n"


@pytest.mark.parametrize(
    "content",
    [
        "label,x\n1,é\n0,".encode() + b"\xe9\n",
        b"label,x\n1,\xe9\n0,a\x81\n",
        b"label,x\n1,a\n0,\x81\x8d\n",
        "label,x\n1,a\n0,\ud800b\n".encode("utf-16", "surrogatepass"),
        "label,x\n1,a\n0,bc".encode("utf-16")[:-1],
    ],
    ids=["two encodings", "not in Windows-1252", "in no encoding", "half a pair", "half a unit"],
)
def test_text_that_cannot_be_decoded(tmp_path, content):
    message = refusal(write(tmp_path / "log", content), form=Form(western=True))
    assert message.startswith(", row 3, column 'x': ")
    assert "is not UTF-8" in message


def test_a_damaged_cell_does_not_change_how_the_others_are_read(tmp_path):
    file = write(tmp_path / "log", "label,x,note\n1,Łódź,a\n0,Köln,".encode() + b"caf\xe9\n")
    assert read(file, ignore=["note"])["bags"] == [[fnv("Łódź")], [fnv("Köln")]]
    assert refusal(file).startswith(", row 3, column 'note'")


BAD = pa.array([b"1", b"1", b"a\xffb"])


@pytest.mark.parametrize(
    "cells",
    [
        BAD,
        BAD.view(pa.string()),
        BAD.cast(pa.large_binary()).view(pa.large_string()),
        pa.ListArray.from_arrays([0, 1, 2, 3], BAD.view(pa.string())),
    ],
    ids=lambda cells: str(cells.type),
)
@pytest.mark.parametrize("options", [{}, {"dense": ["x"]}, {"label": "x"}], ids=str)
def test_invalid_utf8_in_parquet(tmp_path, cells, options):
    file = write_parquet(tmp_path / "log", {"label": [0, 1, 0], "x": cells, "y": [*"abc"]})
    assert refusal(file, **options).startswith(", row 3, column 'x': 'a\ufffdb' is not UTF-8")


def test_invalid_utf8_among_a_parquet_columns_categories(tmp_path):
    cells = pa.DictionaryArray.from_arrays([0, 1, 2], BAD.view(pa.string()))
    message = refusal(write_parquet(tmp_path / "log", {"label": [0, 1, 0], "x": cells}))
    assert message.startswith(", rows 1 to 3, column 'x': ")
    assert "UTF8" in message
