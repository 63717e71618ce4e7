"""The bytes of a file, whatever its compression and text encoding."""

import codecs
import contextlib
import io
import itertools
import os
import re
from collections.abc import Callable, Iterator
from typing import cast

import chardet
from xopen import xopen

CHUNK = 1 << 18
SAMPLE = 1 << 20  # the bytes that tell the encoding, from the first chunk that is not ASCII

_WESTERN = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
_CELL_END = re.compile(rb'[,;\t"\r\n]')  # no encoding has these inside a character, but UTF-16/32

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


def utf8(file: str, encoding: str | None, find: Callable[[bytes], str]) -> Iterator[bytes]:
    """A text file in chunks of UTF-8. Without an `encoding`, `find` gives it for a sample."""
    chunks = decompressed(file)
    if encoding is None:
        for chunk in chunks:
            if not chunk.isascii() or b"\0" in chunk[:4]:
                break
            yield chunk  # a log's first accent may come gigabytes in
        else:
            return
        sample = bytearray(chunk)
        try:
            while len(sample) < SAMPLE and (more := next(chunks, None)) is not None:
                sample += more
        except Damaged:
            yield bytes(sample)  # its lines tell the row of the fault
            raise
        encoding, chunks = find(bytes(sample)), itertools.chain([bytes(sample)], chunks)
    if not is_utf8(encoding):
        decoded = codecs.iterdecode(chunks, encoding, "pmt.mark")
        chunks = codecs.iterencode(decoded, "utf-8", "surrogateescape")
    yield next(chunks, b"").removeprefix(codecs.BOM_UTF8)
    yield from chunks


def is_utf8(encoding: str) -> bool:
    return codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")


def is_unicode(encoding: str) -> bool:
    return codecs.lookup(encoding).name.startswith("utf-")


def detect(sample: bytes, western: bool) -> str:
    """The likeliest encoding of `sample`; if `western`, among Unicode's and Windows-1252 only."""
    found = chardet.detect(
        _telling(sample),
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        include_encodings=_WESTERN if western else None,
        prefer_superset=True,
    )
    return found["encoding"] or "utf-8"


def _telling(sample: bytes) -> bytes:
    """The part of a sample to show chardet, which expects prose that is free of faults."""
    if sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return sample[:4]
    if sample.count(0, 0, 64) > 1:  # UTF-16 or UTF-32
        return sample
    # Ids and repeats would outweigh the few words, so only cells that are not ASCII count, once.
    cells = [cell for cell in dict.fromkeys(_CELL_END.split(sample)) if not cell.isascii()]
    # One damaged cell would change the ids of all the others. It gets an error of its own instead.
    whole = [cell for cell in cells if cell.decode(errors="ignore").encode() == cell]
    return b"\n".join([b"", *(whole if 2 * len(whole) >= len(cells) else cells), b""])
