"""A record is its id and then a field for each column: a row together with its optimizer state.

Columns come and go, so a record may have been written with other fields than a reader wants.
"""

import itertools
from collections.abc import Callable

import numpy as np

HEADER = 8  # bytes, which hold the id plus one, so that zeros are no record

_numbers = itertools.count()


class Field:
    """`default` gives the bytes [n, size] of ids whose records are older than this field."""

    def __init__(self, size: int, default: Callable[[np.ndarray], np.ndarray]) -> None:
        self.size, self.default, self.number = size, default, next(_numbers)


Fields = tuple[Field, ...]


def size_of(fields: Fields) -> int:
    return HEADER + sum([field.size for field in fields])


def span_of(field: Field, fields: Fields) -> slice:
    start = size_of(fields[: fields.index(field)])
    return slice(start, start + field.size)


def blank(ids: np.ndarray, fields: Fields) -> np.ndarray:
    """Records, as [n, size] bytes, whose fields the caller has yet to fill."""
    records = np.empty((len(ids), size_of(fields)), np.uint8)
    records[:, :HEADER].view(np.int64)[:, 0] = ids + 1
    return records


def ids_of(records: np.ndarray) -> np.ndarray:
    return records[:, :HEADER].view(np.int64)[:, 0] - 1


def converted(records: np.ndarray, old: Fields, new: Fields) -> np.ndarray:
    if old == new:
        return records
    result = blank(ids := ids_of(records), new)
    for field in new:
        own = records[:, span_of(field, old)] if field in old else field.default(ids)
        result[:, span_of(field, new)] = own
    return result
