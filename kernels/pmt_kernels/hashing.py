"""Ids from text: 64-bit FNV-1a, xor-folded and reduced to a table's rows."""

import numpy as np

from pmt_kernels.compiler import inline, kernel

_FNV_BASIS, _FNV_PRIME = np.uint64(0xCBF29CE484222325), np.uint64(0x100000001B3)
_ONE, _TEN = np.uint64(1), np.uint64(10)  # Numba would mix a plain int and a uint64 as floats


@kernel
def hash_texts(data: np.ndarray, offsets: np.ndarray, rows: np.uint64) -> np.ndarray:
    """The n int64 ids of the bytes `data[offsets[i]:offsets[i + 1]]`."""
    ids = np.empty(len(offsets) - 1, np.int64)
    for i in range(len(ids)):
        ids[i] = _id_of(data, np.uint64(offsets[i]), np.uint64(offsets[i + 1]), rows)
    return ids


@kernel
def hash_integers(words: np.ndarray, signed: bool, rows: np.uint64) -> np.ndarray:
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
