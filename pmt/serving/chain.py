"""The rows of an export and of its bases, from which a server moves to another export."""

from __future__ import annotations

import os
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from pmt.serving.stored import StoredBank

Arrays = Mapping[str, Sequence[Tensor]]
"""For each bank, by the name of its file of rows, the contents of its files."""

_MIN_ARCHIVE_BYTES = 1 << 30


class _Archive:
    """The deltas of one full export, by checksum. An overlay forgets the rows that it replaces.

    They are in one temporary file, so a long chain costs neither memory nor open files. A delta
    that finds no room is left out, and is read from its folder if it is needed again.
    """

    def __init__(self, limit: int) -> None:
        self._limit, self._end = limit, 0
        self._layouts: dict[str, dict[str, list[tuple[int, torch.Size, torch.dtype]]]] = {}

    def __contains__(self, checksum: str) -> bool:
        return checksum in self._layouts

    @cached_property
    def _file(self) -> int:
        descriptor, name = tempfile.mkstemp(prefix="pmt-")
        weakref.finalize(self, os.close, descriptor)
        os.unlink(name)
        return descriptor

    def add(self, checksum: str, arrays: Arrays) -> None:
        size = sum(array.nbytes for own in arrays.values() for array in own)
        if checksum not in self and self._end + size <= self._limit:
            with suppress(OSError):
                layout = {bank: list(map(self._append, own)) for bank, own in arrays.items()}
                self._layouts[checksum] = layout

    def _append(self, array: Tensor) -> tuple[int, torch.Size, torch.dtype]:
        start, rest = self._end, _memory_of(array)
        while rest:
            written = os.pwrite(self._file, rest, self._end)
            rest, self._end = rest[written:], self._end + written
        return start, array.shape, array.dtype

    def __getitem__(self, checksum: str) -> Arrays:
        layout = self._layouts[checksum]
        return {bank: [self._read(*each) for each in own] for bank, own in layout.items()}

    def _read(self, start: int, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        rest = _memory_of(array := torch.empty(shape, dtype=dtype, device="cpu"))
        while rest:
            if not (count := os.preadv(self._file, [rest], start)):
                raise OSError("the temporary file with the earlier deltas has been cut short")
            rest, start = rest[count:], start + count
        return array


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
        banks = {bank: self.banks[bank].changed(*own) for bank, own in delta.items()}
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
        chain = replace(self, checksums=self.checksums[:1], banks=self._full)
        for each in self.checksums[1 : self.checksums.index(checksum) + 1]:
            chain = chain.after(each, self._archive[each])
        return chain
