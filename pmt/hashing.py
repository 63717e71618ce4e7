"""Turning strings and raw integers into the ids of a table. Stored models depend on the result."""

from __future__ import annotations

import operator
import sys
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from pmt_kernels.compiler import inline, kernel

if TYPE_CHECKING:
    import pyarrow as pa

_FNV_BASIS, _FNV_PRIME = np.uint64(0xCBF29CE484222325), np.uint64(0x100000001B3)
_ONE, _TEN = np.uint64(1), np.uint64(10)  # Numba would mix a plain int and a uint64 as floats
_NULLS = "hash_ids cannot hash a null; drop the missing values, or replace them with a string"


def hash_ids(values: object, rows: int) -> Tensor:
    """Hash strings or 64-bit integers to ids for a table of `rows` rows.

    The id is `(h ^ h >> 40) % rows`, where h is the 64-bit FNV-1a hash of the UTF-8 bytes, and
    that never changes. A string is hashed as it is given, and an integer as its decimal text.

    Args:
        values: A list, a NumPy array, an Arrow array or a tensor, of any shape.
        rows: From 1 to 2**63. `pmt train` uses 2**40.

    Returns:
        Int64 ids in the shape of `values`, on its device if it is a tensor.

    Raises:
        TypeError: A value is neither a string nor an integer. Floats are refused, since they may
            have lost digits.
        ValueError: A value is null or needs more than 64 bits, or `rows` is out of range.

    Example:
        >>> pmt.hash_ids(["a", "7", 7], rows=1000)
        tensor([856, 892, 892])
    """
    if not 1 <= operator.index(rows) <= 2**63:
        raise ValueError(f"rows must be from 1 to 2**63, not {rows}")
    ids = torch.from_numpy(_hash(values, np.uint64(rows)))
    return ids.to(values.device) if isinstance(values, Tensor) else ids


def _hash(values: object, rows: np.uint64) -> np.ndarray:
    arrow = sys.modules.get("pyarrow")  # if it is not loaded, the values cannot be Arrow's
    if arrow and isinstance(values, arrow.Array | arrow.ChunkedArray):
        return _hash_arrow(values, rows)
    if isinstance(values, Tensor):
        values = values.numpy(force=True)
    if np.ma.is_masked(values):
        raise ValueError(_NULLS)
    # Left to choose a list's dtype, NumPy would turn [-1, 2**63] into floats.
    array = np.asarray(values, None if hasattr(values, "__array__") else object)
    if array.dtype.kind in "iu":
        words = array.astype(np.uint64).ravel()
        return _hash_integers(words, array.dtype.kind == "i", rows).reshape(array.shape)
    if array.dtype.kind not in "OUT":
        raise TypeError(f"hash_ids takes strings and integers, not {array.dtype}")
    texts = [_as_text(value).encode() for value in array.ravel().tolist()]
    data, offsets = np.frombuffer(b"".join(texts), np.uint8), np.cumsum([0, *map(len, texts)])
    return _hash_texts(data, offsets, rows).reshape(array.shape)


def _hash_arrow(values: pa.Array | pa.ChunkedArray, rows: np.uint64) -> np.ndarray:
    import pyarrow as pa

    if values.null_count:
        raise ValueError(_NULLS)
    if not len(values):
        return np.empty(0, np.int64)
    if isinstance(values, pa.ChunkedArray):
        return np.concatenate([_hash_arrow(chunk, rows) for chunk in values.chunks if len(chunk)])
    if pa.types.is_dictionary(values.type):
        return _hash_arrow(values.dictionary_decode(), rows)
    if (large := pa.types.is_large_string(values.type)) or pa.types.is_string(values.type):
        _, ends, data = values.buffers()
        dtype = np.dtype(np.int64 if large else np.int32)
        offsets = np.frombuffer(ends, dtype, len(values) + 1, values.offset * dtype.itemsize)
        return _hash_texts(np.frombuffer(data or b"", np.uint8), offsets, rows)
    return _hash(values.to_numpy() if pa.types.is_integer(values.type) else values.tolist(), rows)


def _as_text(value: object) -> str:
    if isinstance(value, str):
        return value
    if value is None:
        raise ValueError(_NULLS)
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"hash_ids takes strings and integers, not {value!r:.40}")
    if not -(2**63) <= int(value) < 2**64:
        raise ValueError("hash_ids takes integers of up to 64 bits; pass larger ones as strings")
    return str(int(value))


@kernel
def _hash_texts(data: np.ndarray, offsets: np.ndarray, rows: np.uint64) -> np.ndarray:
    """The n int64 ids of the bytes `data[offsets[i]:offsets[i + 1]]`."""
    ids = np.empty(len(offsets) - 1, np.int64)
    for i in range(len(ids)):
        ids[i] = _id_of(data, np.uint64(offsets[i]), np.uint64(offsets[i + 1]), rows)
    return ids


@kernel
def _hash_integers(words: np.ndarray, signed: bool, rows: np.uint64) -> np.ndarray:
    """The n int64 ids of n uint64 `words`, which hold two's complements if they are `signed`."""
    ids, text = np.empty(len(words), np.int64), np.empty(20, np.uint8)
    for i, word in enumerate(words):
        negative = signed and np.int64(word) < 0
        rest, start = ~word + _ONE if negative else word, len(text)
        while rest or start == len(text):  # the digits, from the last one back
            start -= 1
            text[start], rest = ord("0") + np.uint8(rest % _TEN), rest // _TEN
        if negative:
            start -= 1
            text[start] = ord("-")
        ids[i] = _id_of(text, np.uint64(start), np.uint64(len(text)), rows)
    return ids


@inline
def _id_of(data: np.ndarray, start: np.uint64, stop: np.uint64, rows: np.uint64) -> np.uint64:
    h = _FNV_BASIS
    for position in range(start, stop):
        h = (h ^ np.uint64(data[position])) * _FNV_PRIME
    h ^= h >> np.uint64(40)
    return h % rows if rows & (rows - _ONE) else h & (rows - _ONE)  # a mask saves the division
