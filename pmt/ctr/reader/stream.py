"""The bytes of a file, whatever its compression and text encoding."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import itertools
import lzma
import zlib
from collections.abc import Callable, Iterator

CHUNK = 1 << 18

DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, UnicodeError)
"""What reading a cut-off or corrupt stream raises."""

_COMPRESSIONS: dict[bytes, Callable[[str], io.BufferedIOBase]] = {
    b"\x1f\x8b": gzip.GzipFile,
    b"BZh9": bz2.BZ2File,
    b"\xfd7zXZ": lzma.LZMAFile,
}


def decompressed(file: str) -> Iterator[bytes]:
    """A file's content in chunks. Its first bytes tell the compression, since names often lie."""
    with open(file, "rb") as raw:
        start = raw.peek(8)
        opener = next((o for magic, o in _COMPRESSIONS.items() if start.startswith(magic)), None)
        with opener(file) if opener else raw as stream:
            # Unlike `read`, `read1` hands over all that precedes a fault, so a row can be named.
            while chunk := stream.read1(CHUNK):
                yield chunk


def utf8(file: str) -> Iterator[bytes]:
    """A text file's content in chunks of UTF-8, without a byte-order mark."""
    chunks = decompressed(file)
    first = next(chunks, b"")
    encoding = _wide_encoding(first)
    chunks = itertools.chain([first.removeprefix(codecs.BOM_UTF8)], chunks)
    if encoding:
        chunks = codecs.iterencode(codecs.iterdecode(chunks, encoding), "utf-8")
    yield from chunks


def _wide_encoding(start: bytes) -> str | None:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    zeros = [byte == 0 for byte in start[:4]]
    if zeros == [False, True, False, True]:
        return "utf-16-le"
    return "utf-16-be" if zeros == [True, False, True, False] else None
