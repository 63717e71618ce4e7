"""A table as a checkpoint holds it: chunks of rows, which know nothing of shards."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from pmt.checkpoint import tensor_file
from pmt.errors import CheckpointError
from pmt.store.base import Ids, Spec
from pmt.store.blocks import split
from pmt.store.init import Init


class Chunk(NamedTuple):
    """A file with `held` of the rows in range(start, stop, step). If not all, it has their ids."""

    path: Path
    start: int
    stop: int
    step: int
    held: int

    @property
    def span(self) -> range:
        return range(self.start, self.stop, self.step)

    def place(self) -> dict[str, int]:
        return {"start": self.start, "stop": self.stop, "step": self.step, "held": self.held}

    def check(self, spec: Spec) -> None:
        """Stores trust their ids, and a file can be wrong although its checksum is right."""
        tensors = tensor_file.read(self.path)
        expected: dict[str, object] = {"rows": ((self.held, spec.dim), spec.dtype)}
        if self.held != len(self.span):
            expected["ids"] = ((self.held,), torch.int64)
        sound = (
            {name: (t.shape, t.dtype) for name, t in tensors.items()} == expected
            and 0 <= self.start < self.stop <= spec.rows
            and min(self.held, self.step) > 0
        )
        if sound and (ids := tensors.get("ids")) is not None:
            inside = (ids >= self.start) & (ids < self.stop) & ((ids - self.start) % self.step == 0)
            sound = bool(inside.all() and (ids[1:] > ids[:-1]).all())
        if not sound:
            raise CheckpointError(f"{self.path} does not hold the rows that its manifest lists")

    def select(self, piece: Spec, low: int, high: int) -> Iterator[tuple[Ids, Tensor]]:
        """Yield (ids, rows) for this chunk's share of a piece's own rows low to high."""
        wanted = range(piece.first, piece.first + piece.rows * piece.step, piece.step)[low:high]
        common = _intersect(self.span, wanted)
        if not common:
            return
        tensors = tensor_file.read(self.path)
        rows, ids = tensors["rows"], tensors.get("ids")
        if ids is None:
            for block in split(common, piece.dim):
                assert isinstance(block, range)
                at = _positions(block, self.start, self.step)
                yield _positions(block, piece.first, piece.step), rows[at.start : at.stop : at.step]
            return
        first, last = torch.searchsorted(ids, torch.tensor([common[0], common[-1] + 1])).tolist()
        for block in split(range(first, last), piece.dim):
            part = slice(int(block[0]), int(block[-1]) + 1)
            offsets = ids[part] - piece.first
            ours = offsets % piece.step == 0
            if ours.any():
                yield offsets[ours] // piece.step, rows[part][ours]


def _intersect(a: range, b: range) -> range:
    step = math.lcm(a.step, b.step)
    a = a[max(0, -((a.start - b.start) // a.step)) :]
    start = next((i for i in a[: step // a.step] if i in b), None)
    return range(0) if start is None else range(start, min(a.stop, b.stop), step)


def _positions(ids: range, first: int, step: int) -> range:
    """Where ids come in the sequence first, first + step, ..., which has them all."""
    return range((ids[0] - first) // step, (ids[-1] - first) // step + 1, ids.step // step)


class SavedTable(NamedTuple):
    """A table's rows: those of `init`, overwritten by each chunk in turn, a base's first."""

    name: str
    spec: Spec
    init: Init | None  # None if the chunks hold every row
    chunks: tuple[Chunk, ...]

    @property
    def shape(self) -> tuple[int, int]:
        return self.spec.rows, self.spec.dim

    @property
    def dtype(self) -> torch.dtype:
        return self.spec.dtype

    def select(self, piece: Spec, low: int, high: int) -> Iterator[tuple[Ids, Tensor]]:
        for chunk in self.chunks:
            yield from chunk.select(piece, low, high)
