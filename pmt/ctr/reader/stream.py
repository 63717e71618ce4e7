"""The bytes of a file, whatever its compression and text encoding."""

import codecs
import contextlib
import io
import itertools
import math
import os
import re
from collections.abc import Callable, Iterator
from typing import cast

from charset_normalizer import from_bytes
from xopen import xopen

CHUNK = 1 << 18

# In order of preference. With more code pages to choose from, Genève would be read as Genčve.
_ENCODINGS = {
    "utf_32": "UTF-32",
    "utf_16": "UTF-16",
    "utf_8": "UTF-8",
    "cp1252": "Windows-1252",
    "utf_16_le": "UTF-16",
    "utf_16_be": "UTF-16",
}
# Up to the end of the first line that is not ASCII, but not into the middle of a UTF-16 emoji.
_SAMPLE = re.compile(rb"[\x01-\x7f]*+.*?[\r\n](?![\xdc-\xdf])", re.S)
_TABLE = re.compile(r"[^\0]*[,\t;|\r\n]")
_MAX_SAMPLE = 8 << 20

# What cannot be decoded becomes invalid UTF-8, which is reported later with its row and column.
codecs.register_error("pmt.mark", lambda error: ("\udcff", cast(UnicodeDecodeError, error).end))


class Damaged(Exception):
    """A file that is cut off or corrupt."""


@contextlib.contextmanager
def _opened(file: str) -> Iterator[io.BufferedIOBase]:
    # Given a descriptor, xopen goes by the content and not by the name, which is often wrong.
    with open(os.open(file, os.O_RDONLY), "rb") as raw, xopen(raw, "rb", threads=0) as stream:
        yield cast(io.BufferedIOBase, stream)


def decompressed(file: str) -> Iterator[bytes]:
    """A file's content in chunks. `Damaged` is raised after all that comes before the fault."""
    position, rest = 0, bytearray()
    try:
        with _opened(file) as stream:
            while chunk := stream.read1(CHUNK):
                position += len(chunk)
                yield chunk
    except Exception as error:  # each decompressor has error classes of its own
        # The failed read dropped its data, which is needed to name the row.
        with contextlib.suppress(Exception), _opened(file) as stream:
            stream.seek(position)
            while len(rest) < CHUNK and (byte := stream.read1(1)):
                rest += byte
        yield bytes(rest)
        raise Damaged(error) from None


def utf8(file: str, converting: Callable[[str], None]) -> Iterator[bytes]:
    """A text file in chunks of UTF-8. `converting` gets the name of any other encoding."""
    chunks, text = decompressed(file), b""
    for chunk in chunks:
        text += chunk
        if text.isascii() and b"\0" not in text[:4]:  # a log's first accent may come gigabytes in
            yield text
            text = b""
        elif _SAMPLE.match(text) or len(text) > _MAX_SAMPLE:
            break
    if not text:
        return
    encoding = _encoding(text)
    chunks = itertools.chain([text.removeprefix(codecs.BOM_UTF8)], chunks)
    if encoding != "utf_8":
        converting(_ENCODINGS[encoding])
        decoded = codecs.iterdecode(chunks, encoding, "pmt.mark")
        chunks = codecs.iterencode(decoded, "utf-8", "surrogateescape")
    yield from chunks


def _encoding(text: bytes) -> str:
    sample = next(_SAMPLE.finditer(text + b"\n"))[0]
    sample += (b"\0" if b"\0" in text[:4] else b" ") * (-len(sample) % 4)  # whole code units
    # The library ranks readings by how much they resemble prose, which ids do not: its best for a
    # UTF-8 "€5" is Windows-1252. So all are asked for, and the first that gives a table is taken.
    readings = from_bytes(
        sample, threshold=math.inf, cp_isolation=[*_ENCODINGS], preemptive_behaviour=False
    )
    fitting = [
        encoding
        for reading in readings
        for encoding in reading.could_be_from_charset
        if reading.bom or _TABLE.match(sample.decode(encoding))
    ]
    return min(fitting, key=[*_ENCODINGS].index, default="utf_8")
