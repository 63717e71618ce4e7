"""One table's part of the rows of a `CachedIndex`: a column in its slots, a field in its log."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from pmt.atomic import holding
from pmt.errors import Error
from pmt.store.base import Ids, Spec
from pmt.store.blocks import as_tensor, bytes_of
from pmt.store.cache.index import CachedIndex
from pmt.store.host import GrowingRam
from pmt.store.init import ZEROS, Init
from pmt.store.local.columns import LazyColumn, initial_rows
from pmt.store.log.log import Reading
from pmt.store.log.records import HEADER, Field


class CachedColumn(LazyColumn):
    """Reading and writing it never evicts a row, so a pass over the table leaves the cache be."""

    index: CachedIndex

    def __init__(self, spec: Spec, init: Init, index: CachedIndex, default: Init = ZEROS) -> None:
        stride = spec.dim * spec.dtype.itemsize
        self.field = Field(stride, functools.partial(_initial_bytes, spec, default))
        index.before_new_column(stride)
        super().__init__(spec, init, GrowingRam, index, default)

    def beside(self, spec: Spec, init: Init, default: Init) -> CachedColumn:
        return CachedColumn(spec, init, self.index, default)

    def resize(self, slots: int) -> None:
        """Also to fewer slots, if the others are vacant."""
        self.grow(slots)
        assert self.memory is not None
        self.changing(functools.partial(self.memory.grow, slots * self.stride))

    def as_bytes(self) -> np.ndarray:
        return bytes_of(self.matrix(self.index.capacity))

    def before_write(self) -> None:
        self.index.log.before_write()

    def reader(self) -> Callable[[Ids], Tensor]:
        return self.read  # which keeps this column in the records, although its table may drop it

    def read(self, ids: Ids) -> Tensor:
        """It does not hold up a step while it waits for the disk, unless the log moves under it."""
        read = functools.partial(self._read_if_intact, as_tensor(ids).contiguous())
        if (rows := read()) is None:
            rows = holding(self.index.steady, read)
        assert rows is not None
        return rows

    def _read_if_intact(self, ids: Tensor) -> Tensor | None:
        steady, log = self.index.steady, self.index.log
        rows = torch.empty(len(ids), self.spec.dim, dtype=self.spec.dtype, device="cpu")
        out = bytes_of(rows)
        logged, reading = holding(steady, functools.partial(self._locate, ids, out))
        if not len(logged):
            return rows

        def is_intact() -> bool:
            return bool(holding(steady, lambda: log.is_intact(reading)).all())

        try:
            out[logged] = reading.run((self.field,))[:, HEADER:]
        except Error:
            if is_intact():
                raise
        return rows if is_intact() else None

    def _locate(self, ids: Tensor, out: np.ndarray) -> tuple[np.ndarray, Reading]:
        """Fill in the rows that need no disk. Give the others' positions, and where they are."""
        slots, own, log = self.index.find(ids).numpy(), ids.numpy(), self.index.log
        cached, away = np.flatnonzero(slots >= 0), np.flatnonzero(slots < 0)
        if len(cached):
            out[cached] = self.as_bytes()[slots[cached]]
        is_logged = log.has(own[away])
        if len(unwritten := away[~is_logged]):
            out[unwritten] = _initial_bytes(self.spec, self.init, own[unwritten])
        return away[is_logged], log.locate(own[away[is_logged]])

    def write(self, ids: Tensor, slots: Tensor, rows: Tensor) -> None:
        self.index.before_change(ids)
        self.index.note(ids, slots)
        self.assign(ids, rows)

    def assign(self, ids: Tensor, rows: Tensor) -> None:
        rows, slots = rows.detach().cpu(), self.index.find(ids)
        if (away := slots < 0).all():
            return self.index.store(ids, self, rows)
        if away.any():  # first, since only this can fail
            self.index.store(ids[away], self, rows[away])
            ids, slots, rows = ids[~away], slots[~away], rows[~away]
        self.index.outdate(ids)
        self.put(slots, rows)


def _initial_bytes(spec: Spec, init: Init, ids: np.ndarray) -> np.ndarray:
    return bytes_of(initial_rows(spec, init, torch.from_numpy(ids)))
