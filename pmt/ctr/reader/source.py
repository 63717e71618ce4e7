"""What every file format gives the reader: named columns of cells, in blocks."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pmt.ctr.schema import LIST_SEPARATOR, LogError, Schema, quoted

MAX_COLUMNS = 10_000


class Form(NamedTuple):
    """What the user has said about some files, which they may not say themselves."""

    columns: tuple[str, ...] = ()  # for files without a header
    encoding: str | None = None
    western: bool = False  # if no encoding is given, any that is not Unicode is Windows-1252
    code_page: str | None = None  # or is this, which was given for the model's training files

    def for_model(self, schema: Schema) -> "Form":
        """Models of version 1 learnt their ids with no other code page, and must keep them."""
        return self._replace(western=self.western or schema.version == 1, code_page=schema.encoding)


UNSTATED = Form()


class LogColumn(NamedTuple):
    """One column of a block, which knows where each of its cells came from."""

    file: str
    name: str
    cells: pa.Array  # bytes from a text file, any type from Parquet or JSON
    rows: np.ndarray  # each cell's row in the file, counted from 1

    def error(self, index: int | np.integer, problem: str) -> LogError:
        try:
            value = self.cells[int(index)].as_py()
        except (ValueError, OverflowError):  # invalid UTF-8, or a date that Python cannot hold
            value = "\N{REPLACEMENT CHARACTER}"
        if isinstance(value, bytes):
            value = value.decode(errors="replace")
        cell = "an empty cell" if value in (None, "") else quoted(value)
        row = self.rows[index]
        return LogError(f"{self.file}, row {row}, column {self.name!r}: {cell} {problem}")

    def text(self, separator: str = LIST_SEPARATOR) -> pa.Array:
        """The cells as a CSV file would have them, without nulls or spaces around them."""
        if self.cells.type == pa.binary() and not self.cells.null_count:
            # Read as signed, the bytes of spaces and of all that is not ASCII are 32 or less.
            content = np.frombuffer(self.cells.buffers()[2] or b"", np.int8)
            if content.min(initial=127) > ord(" "):
                return self.cells.view(pa.string())
        try:
            strings = _as_strings(self.cells, separator).view(pa.binary())
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            raise self.error(0, f"has type {self.cells.type}, which cannot be read") from None
        try:
            return pc.utf8_trim_whitespace(strings.cast(pa.string()))  # the cast validates
        except pa.ArrowInvalid:
            valid = [cell.decode(errors="ignore").encode() == cell for cell in strings.to_pylist()]
            problem = "is not UTF-8, or is damaged; save the file as UTF-8, or give its --encoding"
            raise self._replace(cells=strings).error(valid.index(False), problem) from None


class Source(Protocol):
    """A file whose header has been read."""

    file: str
    names: list[str]  # as `plain_name` gives them; empty for a column without a name

    def blocks(self, names: Sequence[str]) -> Iterator[list[LogColumn]]:
        """Read these columns from the start, in blocks of bounded size and at least one row."""


def all_bytes(text: pa.Array) -> bytes:
    """All cells' bytes, concatenated. Searching them is far quicker than testing each cell."""
    data = text.buffers()[2]
    return b"" if data is None else data.to_pybytes()


def is_list(kind: pa.DataType) -> bool:
    return type(kind) in (pa.ListType, pa.LargeListType, pa.FixedSizeListType)  # a map is not one


def _as_strings(cells: pa.Array, separator: str) -> pa.Array:
    """The cells as strings, which may not be valid UTF-8."""
    kind = cells.type
    if is_list(kind):
        lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        values = _as_strings(cells.flatten(), separator)
        return pc.binary_join(pa.ListArray.from_arrays(offsets, values), separator)
    if pa.types.is_floating(kind):
        # pandas keeps whole numbers as floats once one is missing, and Arrow would write 1e+15.
        numbers = cells.cast(pa.float64())
        whole = pc.and_(pc.equal(pc.floor(numbers), numbers), pc.less(pc.abs(numbers), 2.0**63))
        digits = pc.if_else(whole, numbers, 0.0).cast(pa.int64()).cast(pa.string())
        others = pc.if_else(pc.is_nan(numbers), "", cells.cast(pa.string()))
        cells = pc.if_else(whole, digits, others)
    return cells.cast(pa.string(), safe=False).fill_null("")
