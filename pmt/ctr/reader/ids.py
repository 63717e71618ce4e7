"""Turns categorical cells into bags of ids.

An export is only right for ids made as they were in training, so a change to the result for any
text needs a new `HASH` name.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import pmt
from pmt.ctr.reader.numbers import NumberReader, is_missing
from pmt.ctr.reader.source import LogColumn, all_bytes
from pmt.ctr.schema import Schema

HASH = "fnv1a-64-folded-to-40"
ID_BITS = 40
MAX_VALUES = 100_000  # in one cell


def read_feature(
    column: LogColumn, schema: Schema, numbers: NumberReader
) -> tuple[np.ndarray, np.ndarray]:
    """As `read_bags`, but a column that is dense too has the ids of its numbers, as read."""
    if column.name in schema.dense:
        cells = pa.array(numbers.read([column])[0], mask=is_missing(column.text()))
        column = column._replace(cells=cells)
    return read_bags(column, schema.list_separator)


def read_bags(column: LogColumn, separator: str) -> tuple[np.ndarray, np.ndarray]:
    """Give the ids of all cells, and how many each cell has. An empty value has no id."""
    values = column.text(separator)
    content = all_bytes(values)
    if separator == " " and not content.isascii():
        values = pc.replace_substring_regex(values, r"\pZ", " ")
    elif separator.encode() not in content:
        return _hash_non_empty(_normalise(values, content))
    counts = pc.count_substring(values, separator).to_numpy() + 1
    if counts.max() > MAX_VALUES:
        raise column.error(counts.argmax(), f"has more than the limit of {MAX_VALUES:,} values")
    values = pc.utf8_trim_whitespace(pc.split_pattern(values, separator).flatten())
    ids, present = _hash_non_empty(_normalise(values, content))
    return ids, np.add.reduceat(present, np.cumsum(counts) - counts)


def _normalise(values: pa.Array, content: bytes) -> pa.Array:
    """Undo what programs change as they save, such as 3 to 3.0. `content` is the values' bytes."""
    if not content.isascii():
        values = pc.replace_substring_regex(pc.utf8_normalize(values, "NFC"), r"\pZ", " ")
    if b"." in content or b"," in content:
        values = pc.replace_substring_regex(values, r"^(-?\d+)(\.0+|,00?)$", r"\1")
    if b"T" in content or b"F" in content:
        truths = pc.is_in(values, pa.array(["True", "TRUE", "False", "FALSE"]))
        values = pc.if_else(truths, pc.ascii_lower(values), values)
    return values


def _hash_non_empty(values: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The ids of the values that are not empty, and a mask of those values."""
    ends = np.frombuffer(values.buffers()[1], np.int32, len(values) + 1, 4 * values.offset)
    ids, present = pmt.hash_ids(values, 2**ID_BITS).numpy(), ends[1:] > ends[:-1]
    return ids if present.all() else ids.compress(present), present
