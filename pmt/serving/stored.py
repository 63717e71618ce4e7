"""An export's tables, stacked into banks so that one lookup can serve many of them.

A bank has tables of one width, dtype and kind of initialiser. The key of a row is its id plus the
rows of the tables before its own. A dense bank is one matrix, indexed by key. A lazy bank holds the
written rows and their sorted keys, and then a last row whose key is above all others. In a
delta, every bank holds its changed rows in that form.

A bank is served from the mapped arrays of a full export. All later deltas make up one overlay, so
a request searches twice at most. A delta gives a new bank, which shares the old one's memory.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pmt_kernels import keys as hashed
from pmt_kernels.records import Packed
from pmt_kernels.serving import gather

LAST_KEY = 2**63 - 1
MAX_KEYS = hashed.MAX_KEYS
_MAX_BUFFERS = 256


class Array(NamedTuple):
    """A matrix or vector in a file of raw values, which the program takes as an input."""

    file: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Packing(NamedTuple):
    """One of FBGEMM's fused row-wise formats: a row's codes, then its scale and its bias."""

    per_byte: int  # codes; the even column is in the low bits
    scale: torch.dtype

    def width(self, dim: int) -> int:
        """The bytes in a packed row."""
        return -(-dim // self.per_byte) + 2 * self.scale.itemsize


PACKINGS = {"int8": Packing(1, torch.float32), "int4": Packing(2, torch.float16)}


class Keys:
    """Ascending, distinct keys, of which the last is `LAST_KEY`."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values

    def find(self, keys: np.ndarray) -> np.ndarray:
        """The position of each key, or -1."""
        positions = np.searchsorted(self.values, keys)
        return np.where(self.values[positions] == keys, positions, -1)

    @property
    def index(self) -> int:
        """The address of a KEYS record, which lasts as long as this object."""
        return self._index[0].address

    @cached_property
    def _index(self) -> tuple[Packed, np.ndarray]:
        size, line = hashed.buckets_for(len(self.values)), hashed.BUCKET_BYTES
        memory = np.zeros((size + 1) * line, np.uint8)
        start = memory.ctypes.data + -memory.ctypes.data % line
        record = Packed(hashed.pack_keys(buckets=start, size=size))
        hashed.enter(record.address, self.values.ctypes.data, len(self.values))
        return record, memory


@dataclass(frozen=True)
class DeltaRows:
    keys: Keys
    addresses: np.ndarray  # of each key's row, or 0 if that has been removed
    buffers: list[np.ndarray]  # the rows at those addresses, among others that have been replaced


@dataclass(frozen=True)
class StoredBank:
    rows: Tensor
    keys: Keys | None  # None if the bank is dense
    overlay: DeltaRows | None = None

    @classmethod
    def of(cls, rows: Tensor, keys: Tensor | None = None) -> StoredBank:
        return cls(rows, None if keys is None else Keys(keys.numpy()))

    @property
    def stride(self) -> int:
        return self.rows.shape[1] * self.rows.itemsize

    def changed(self, rows: Tensor, keys: Tensor, removed: Tensor) -> StoredBank:
        """The bank after a delta. Its rows are copied, so a long chain keeps no files open."""
        if len(keys) == 1 and not len(removed):
            return self
        buffers = [rows.view(torch.uint8).numpy().copy()]
        gone = removed.numpy()
        layers = [(keys.numpy(), _addresses_in(buffers[0])), (gone, np.zeros_like(gone))]
        if self.overlay:
            buffers += self.overlay.buffers
            layers.append((self.overlay.keys.values, self.overlay.addresses))
        merged, addresses = map(np.concatenate, zip(*layers, strict=True))
        merged, newest = np.unique(merged, return_index=True)
        addresses = addresses[newest]

        needed = addresses != 0  # a removal matters only where it hides a row of the full export
        live = np.count_nonzero(needed)
        if len(buffers) > _MAX_BUFFERS or sum(map(len, buffers)) > 2 * live:
            packed = self._gather(addresses[needed])
            buffers, addresses[needed] = [packed], _addresses_in(packed)
        if self.keys:
            needed[~needed] = self.keys.find(merged[~needed]) >= 0
        overlay = DeltaRows(Keys(merged[needed]), addresses[needed], buffers)
        return replace(self, overlay=overlay)

    def read(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of some keys have a row, and the bytes of those rows or else zeros."""
        positions = self.keys.find(keys) if self.keys else keys
        addresses = np.where(positions >= 0, self.rows.data_ptr() + positions * self.stride, 0)
        if self.overlay:
            newer = self.overlay.keys.find(keys)
            addresses = np.where(newer >= 0, self.overlay.addresses[newer], addresses)
        return addresses != 0, self._gather(addresses)

    def _gather(self, addresses: np.ndarray) -> np.ndarray:
        rows = np.zeros((len(addresses), self.stride), np.uint8)
        gather(addresses, rows)
        return rows


def _addresses_in(rows: np.ndarray) -> np.ndarray:
    return rows.ctypes.data + np.arange(len(rows)) * rows.shape[1]
