"""Turns cells into dense values. A cell holds one number or a vector of them."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pmt.ctr.reader.numbers import NumberReader, is_missing, is_number, is_numeric
from pmt.ctr.reader.source import LogColumn, Source, is_list
from pmt.ctr.schema import MAX_DENSE, LogError, Schema

_BRACKETED = r"(?s)^\[\s*(.*?)\s*\]$"  # as pandas writes a list or an array into a CSV file


def read_dense(
    columns: Sequence[LogColumn], rows: int, schema: Schema, numbers: NumberReader
) -> np.ndarray:
    """Give float32 values of shape [rows, dense width], with 0 for a missing one."""
    vectors, flat, filled_rows = dict(schema.vectors), [], []
    for column in columns:
        filled: slice | np.ndarray = slice(None)
        if column.name in vectors or is_list(column.cells.type):
            column, filled = _elements(column, vectors.get(column.name, 1), schema.list_separator)
        flat.append(column)
        filled_rows.append(filled)
    dense, start = np.zeros((schema.dense_width, rows), np.float32), 0
    for column, filled, values in zip(flat, filled_rows, numbers.read(flat), strict=True):
        length = vectors.get(column.name, 1)
        dense[start : start + length, filled] = values.reshape(-1, length).T
        start += length
    dense[np.isnan(dense)] = 0
    return np.ascontiguousarray(dense.T)


def find_vectors(sources: Iterable[Source], schema: Schema) -> tuple[tuple[str, int], ...]:
    """The dense columns that hold vectors, each with the length of its first one."""
    lengths: dict[str, int] = {}
    pending = list(schema.dense)
    blocks = (block for source in sources for block in source.blocks(schema.dense))
    while pending and (block := next(blocks, None)):
        for column in block:
            if column.name not in pending:
                continue
            if length := vector_length(column, schema.list_separator):
                lengths[column.name] = length
                if sum(lengths.values()) - len(lengths) + len(schema.dense) > MAX_DENSE:
                    raise LogError(
                        f"{column.file}: with the {length:,} in column {column.name!r}, a row "
                        f"has more than the limit of {MAX_DENSE:,} dense values"
                    )
            if length or _has_a_number(column):
                pending.remove(column.name)
    return tuple(sorted(lengths.items()))


def _has_a_number(column: LogColumn) -> bool:
    """Empty cells leave open whether their column holds vectors."""
    if is_list(column.cells.type):
        return False
    text = column.text()
    return bool((~is_missing(text) & pc.not_equal(text, "[]").to_numpy(False)).any())


def vector_length(column: LogColumn, separator: str) -> int:
    """The length of the first cell that is not empty, or 0 if that is not a vector."""
    if is_list(column.cells.type):
        lengths = _lengths(column.cells)
        return int(lengths[(lengths > 0).argmax()])
    if is_numeric(column):
        return 0
    text = column.text()
    first = text.filter(~is_missing(text) & (pc.not_equal(text, "[]").to_numpy(False)))[:1]
    if not len(first) or is_number(first)[0]:
        return 0
    elements = pc.utf8_trim_whitespace(split_vectors(first, separator).flatten())
    return len(elements) if (is_number(elements) | is_missing(elements)).all() else 0


def _elements(column: LogColumn, length: int, separator: str) -> tuple[LogColumn, np.ndarray]:
    """The numbers of all vectors as one column, and which cells have a vector."""
    lists = column.cells if is_list(column.cells.type) else split_vectors(column.text(), separator)
    lengths = _lengths(lists)
    if (bad := (lengths != 0) & (lengths != length)).any():
        problem = f"has {lengths[bad][0]:,} value(s), but the column's vectors have {length:,}"
        raise column.error(bad.argmax(), problem)
    elements = column._replace(cells=lists.flatten(), rows=np.repeat(column.rows, lengths))
    return elements, lengths > 0


def split_vectors(text: pa.Array, separator: str) -> pa.Array:
    inside = pc.replace_substring_regex(text, _BRACKETED, r"\1")
    lists = pc.if_else(
        pc.equal(inside, text),
        pc.split_pattern(text, separator),
        pc.split_pattern_regex(inside, r"\s*,\s*|\s+"),
    )
    return pc.if_else(is_missing(inside), None, lists)


def _lengths(lists: pa.Array) -> np.ndarray:
    return pc.list_value_length(lists).fill_null(0).to_numpy()
