"""The rows of an export and of its bases, from which a server moves to another export."""

from __future__ import annotations

import os
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pmt.serving.stored import StoredBank

Arrays = Mapping[str, Sequence[Tensor]]
"""For each bank, by the name of its file of rows, the contents of its files."""

_MIN_ARCHIVE_BYTES = 1 << 30
_BYTES_AT_ONCE = 64 << 20  # of the deltas that a rollback merges into one


class _Stored(NamedTuple):
    descriptor: int
    start: int
    shape: torch.Size
    dtype: torch.dtype

    def read(self) -> Tensor:
        rest = _memory_of(array := torch.empty(self.shape, dtype=self.dtype, device="cpu"))
        while rest:
            start = self.start + array.nbytes - len(rest)
            if not (count := os.preadv(self.descriptor, [rest], start)):
                raise OSError("the temporary file with the earlier deltas has been cut short")
            rest = rest[count:]
        return array


class _Archive:
    """The deltas of one full export, by checksum. An overlay forgets the rows that it replaces.

    They are in one temporary file, so a long chain costs neither memory nor open files. A delta
    that finds no room is left out, and is read from its folder if it is needed again.
    """

    def __init__(self, limit: int) -> None:
        self._limit, self._end = limit, 0
        self._writer = self._descriptor = -1  # a process, and the file that it appends to
        self._deltas: dict[str, dict[str, list[_Stored]]] = {}

    def __contains__(self, checksum: str) -> bool:
        return checksum in self._deltas

    def add(self, checksum: str, delta: Arrays) -> None:
        if checksum not in self and self._end + _size_of(delta) <= self._limit:
            with suppress(OSError):
                self._deltas[checksum] = {x: [*map(self._append, own)] for x, own in delta.items()}

    def _append(self, array: Tensor) -> _Stored:
        if self._writer != os.getpid():  # forked servers would overwrite one another's deltas
            self._descriptor, name = tempfile.mkstemp(prefix="pmt-")
            weakref.finalize(self, os.close, self._descriptor)
            os.unlink(name)
            self._writer = os.getpid()
        start, rest = self._end, _memory_of(array)
        while rest:
            written = os.pwrite(self._descriptor, rest, self._end)
            rest, self._end = rest[written:], self._end + written
        return _Stored(self._descriptor, start, array.shape, array.dtype)

    def merged(self, checksums: Sequence[str]) -> Iterator[Arrays]:
        """Fewer deltas with the same effect, since applying each costs as much as the overlay."""
        batch, size = list[Arrays](), 0
        for checksum in checksums:
            stored = self._deltas[checksum]
            batch.append({bank: [each.read() for each in own] for bank, own in stored.items()})
            size += _size_of(batch[-1])
            if size >= _BYTES_AT_ONCE or checksum == checksums[-1]:
                yield {bank: _merge([delta[bank] for delta in batch]) for bank in stored}
                batch, size = [], 0


def _merge(deltas: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """The rows, keys and removed keys that some deltas of a bank leave, applied in this order."""
    keys, places, start = [], [], 0
    for _, own, removed in deltas:
        keys += [removed.numpy(), own.numpy()]
        places += [np.full(len(removed), -1), start + np.arange(len(own))]
        start += len(own)
    distinct, newest = np.unique(np.concatenate(keys[::-1]), return_index=True)
    place = np.concatenate(places[::-1])[newest]
    rows = np.concatenate([own.view(torch.uint8).numpy() for own, _, _ in deltas])
    stays = place >= 0
    return [*map(torch.from_numpy, (rows[place[stays]], distinct[stays], distinct[~stays]))]


def _size_of(arrays: Arrays) -> int:
    return sum(array.nbytes for own in arrays.values() for array in own)


def _memory_of(array: Tensor) -> memoryview:
    return array.view(-1).view(torch.uint8).numpy().data if array.numel() else memoryview(b"")


@dataclass(frozen=True)
class Chain:
    """It never changes. Each step gives a new one, which shares the old one's memory."""

    checksums: tuple[str, ...]  # of the full export, and then of each delta
    banks: dict[str, StoredBank]
    _full: dict[str, StoredBank]
    _archive: _Archive

    @classmethod
    def of(cls, checksum: str, arrays: Arrays) -> Chain:
        banks = {bank: StoredBank.of(*own) for bank, own in arrays.items()}
        size = sum(bank.rows.nbytes for bank in banks.values())
        return cls((checksum,), banks, banks, _Archive(max(size, _MIN_ARCHIVE_BYTES)))

    def after(self, checksum: str, delta: Arrays) -> Chain:
        """`delta` must have been verified."""
        banks = _changed(self.banks, delta)
        if len(self.checksums) == 1 or self.checksums[-1] in self._archive:
            self._archive.add(checksum, delta)
        return replace(self, checksums=(*self.checksums, checksum), banks=banks)

    def links(self) -> set[str]:
        """The checksums that `back_to` takes."""
        kept = (each for each in self.checksums if each in self._archive)
        return {self.checksums[0], *kept, self.checksums[-1]}

    def back_to(self, checksum: str) -> Chain:
        if checksum == self.checksums[-1]:
            return self
        checksums, banks = self.checksums[: self.checksums.index(checksum) + 1], self._full
        for delta in self._archive.merged(checksums[1:]):
            banks = _changed(banks, delta)
        return replace(self, checksums=checksums, banks=banks)


def _changed(banks: Mapping[str, StoredBank], delta: Arrays) -> dict[str, StoredBank]:
    return {bank: banks[bank].changed(*own) for bank, own in delta.items()}
