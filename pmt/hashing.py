"""Turning strings and raw integers into the ids of a table. Stored models depend on the result."""

from __future__ import annotations

import operator
import sys
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from pmt.internals import eager
from pmt_kernels.hashing import hash_integers, hash_texts

if TYPE_CHECKING:
    import pyarrow as pa

_NULLS = "hash_ids cannot hash a null; drop the missing values, or replace them with a string"


@eager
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
        return hash_integers(words, array.dtype.kind == "i", rows).reshape(array.shape)
    if array.dtype.kind not in "OUT":
        raise TypeError(f"hash_ids takes strings and integers, not {array.dtype}")
    texts = [_as_text(value).encode() for value in array.ravel().tolist()]
    data, offsets = np.frombuffer(b"".join(texts), np.uint8), np.cumsum([0, *map(len, texts)])
    return hash_texts(data, offsets, rows).reshape(array.shape)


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
        return hash_texts(np.frombuffer(data or b"", np.uint8), offsets, rows)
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
