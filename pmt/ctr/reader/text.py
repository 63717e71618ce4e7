"""What all text formats share: reading a file in blocks of whole rows."""

from collections.abc import Callable, Iterator

from pmt.ctr import terminal
from pmt.ctr.reader import stream
from pmt.ctr.reader.source import Form
from pmt.ctr.schema import LogError

MAX_ROW_BYTES = 4 << 20  # also the size of a block
HEAD_ROWS = 100  # the header must be among these


class TextFile:
    """Rows are numbered as a spreadsheet would number them, so titles and empty rows count."""

    def __init__(self, file: str, form: Form) -> None:
        self.file, self.form = file, form
        self._found: str | None = None  # the encoding, once a pass has met more than ASCII
        try:
            "".encode("utf-8" if form.encoding is None else form.encoding)
        except (LookupError, ValueError):
            raise LogError(f"--encoding {form.encoding!r} is not a known text encoding") from None
        self._reported = False

    def head(self) -> bytes:
        """The start of the file, with `HEAD_ROWS` lines unless they are very long."""
        chunks, head = self._chunks(), b""
        for size in stream.CHUNK, MAX_ROW_BYTES:
            if head.count(b"\n") < HEAD_ROWS:
                head = self._fill(head, chunks, size, 1)
                ended = len(head) < size
        if head.count(0, 0, 32) > 1 or head.startswith(b"PK\3\4"):
            raise LogError(
                f"{self.file}: this is not a CSV, TSV, JSON Lines or Parquet file, plain or "
                f"compressed with gzip, bzip2, xz or zstd{self._what_else(head)}"
            )
        return head + b"\n" if ended else head

    def _what_else(self, head: bytes) -> str:
        if head.startswith(b"PK\3\4"):
            return "; unpack a zip archive first, and save a workbook as CSV"
        return f", in the --encoding {self.form.encoding}" if self.form.encoding else ""

    def lines(self) -> Iterator[tuple[list[bytes], int]]:
        """All the lines in blocks, each block with the number of its first row."""
        row = 1
        for block in self.blocks(0, lambda: row, whole_lines):  # noqa: B023
            yield (lines := block.splitlines()), row
            row += len(lines)

    def blocks(
        self, start: int, next_row: Callable[[], int], cut: Callable[[bytes], int]
    ) -> Iterator[bytes]:
        """The text from byte `start` on, in blocks that end where `cut` says a row ends.

        `next_row` gives the row number for an error, since only the caller can count rows.
        """
        chunks = self._chunks()
        text = self._fill(b"", chunks, start, 1)[start:]
        while text := self._fill(text, chunks, MAX_ROW_BYTES + 1, next_row()):
            if len(text) <= MAX_ROW_BYTES and not text.endswith(b"\n"):
                text += b"\n"
            block = text[:MAX_ROW_BYTES]
            if not (size := cut(block)):
                raise self.too_long(next_row())
            yield block[:size]
            text = text[size:]

    def too_long(self, row: int) -> LogError:
        limit = MAX_ROW_BYTES >> 20
        return LogError(f"{self.file}, row {row}: the row is over the limit of {limit} MiB")

    def report(self, skipped: dict[str, int]) -> None:
        """Say, after the first pass only, how the file was decoded and what was skipped."""
        converted = self._found and not stream.is_utf8(self._found)
        notes = [f"read as {self._found} (--encoding overrules this)"] if converted else []
        notes += [f"skipped {count:,} {what}" for what, count in skipped.items() if count]
        for note in () if self._reported else notes:
            terminal.say(f"{self.file}: {note}")
        self._reported = True

    def _chunks(self) -> Iterator[bytes]:
        return stream.utf8(self.file, self.form.encoding, self._find_encoding)

    def _find_encoding(self, sample: bytes) -> str:
        if not self._found:
            self._found, known = stream.detect(sample, self.form.western), self.form.code_page
            if known and not stream.is_unicode(known) and not stream.is_unicode(self._found):
                self._found = known
        return self._found

    def _fill(self, text: bytes, chunks: Iterator[bytes], size: int, row: int) -> bytes:
        """Extend `text`, which starts at `row`, to at least `size` bytes or the end of the file."""
        parts, length = [text], len(text)
        try:
            while length < size and (chunk := next(chunks, None)) is not None:
                parts.append(chunk)
                length += len(chunk)
        except stream.Damaged as error:
            row += sum(part.count(b"\n") for part in parts)
            raise LogError(
                f"{self.file}, row {row}: the file is cut off or damaged here ({error})"
            ) from None
        except UnicodeError as error:  # as for UTF-16 without a byte-order mark
            raise LogError(f"{self.file}: it does not fit its --encoding ({error})") from None
        return b"".join(parts)


def whole_lines(text: bytes) -> int:
    """The length of the complete lines in `text`. A last CR may be half of a CRLF."""
    return max(text.rfind(b"\n"), text.rfind(b"\r", 0, -1)) + 1


def is_endless(text: bytes) -> bool:
    """Whether the first line of `text` fills a whole block."""
    return len(text.splitlines()[0]) >= MAX_ROW_BYTES - 1
