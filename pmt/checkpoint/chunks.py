"""A table as a checkpoint holds it: chunks of rows, which any number of shards can read."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pmt.errors import CheckpointError
from pmt.files import Location, tensor_file
from pmt.files.tensor_file import Stored
from pmt.snapshot import Blocks, Scan
from pmt.store.base import Spec
from pmt.store.blocks import as_tensor, split
from pmt.store.init import Init


class Chunk(NamedTuple):
    """A file with `held` of the rows in range(start, stop, step). If not all, it has their ids.

    One that `removes` rows of earlier chunks has nothing but their ids.
    """

    folder: Location
    file: str
    start: int
    stop: int
    step: int
    held: int
    removes: bool = False

    @property
    def span(self) -> range:
        return range(self.start, self.stop, self.step)

    def check(self, spec: Spec) -> None:
        """Stores trust their ids, and a file can be wrong although its checksum is right."""
        tensors = tensor_file.index(self.folder, self.file)
        expected: dict[str, object] = {}
        if not self.removes:
            expected["rows"] = (self.held, spec.dim), spec.dtype
        if self.removes or self.held != len(self.span):
            expected["ids"] = ((self.held,), torch.int64)
        valid = (
            {name: (t.shape, t.dtype) for name, t in tensors.items()} == expected
            and 0 <= self.start < self.stop <= spec.rows
            and min(self.held, self.step) > 0
        )
        if valid and not self.removes:
            tensors["rows"].read(self.held - 1, self.held)  # the file is as long as it says
        if valid and "ids" in tensors:
            ids = tensors["ids"].read(0, self.held)
            inside = (ids >= self.start) & (ids < self.stop) & ((ids - self.start) % self.step == 0)
            valid = bool(inside.all() and (ids[1:] > ids[:-1]).all())
        if not valid:
            raise CheckpointError(
                f"{self.folder}/{self.file} does not hold the rows that its manifest lists"
            )


def _intersect(a: range, b: range) -> range:
    step = math.lcm(a.step, b.step)
    a = a[max(0, -((a.start - b.start) // a.step)) :]
    start = next((i for i in a[: step // a.step] if i in b), None)
    return range(0) if start is None else range(start, min(a.stop, b.stop), step)


def _positions(ids: range, first: int, step: int) -> range:
    """Where ids come in the sequence first, first + step, ..., which has them all."""
    return range((ids[0] - first) // step, (ids[-1] - first) // step + 1, ids.step // step)


class SavedTable(NamedTuple):
    """A table's rows: those of `init`, changed by each chunk in turn, a base's first."""

    name: str
    spec: Spec
    init: Init | None  # None if the chunks hold every row
    chunks: tuple[Chunk, ...]
    mark: str  # with `scan`, this makes it a snapshot's `Base`

    @property
    def shape(self) -> tuple[int, int]:
        return self.spec.rows, self.spec.dim

    @property
    def dtype(self) -> torch.dtype:
        return self.spec.dtype

    def scan(self, spec: Spec) -> Scan:
        return _Scanner(self, spec).up_to


class _Scanner:
    """Reads one local shard's rows of a saved table in order, opening each chunk once.

    It leaves out the rows that a later chunk removes, so that its caller never has to remove any.
    """

    def __init__(self, table: SavedTable, shard: Spec) -> None:
        self.chunks, self.shard = table.chunks, shard
        self.next = shard.first  # the first id that has not been read
        self.open: dict[Chunk, tuple[Stored, Tensor | None]] = {}  # their rows and ids
        self.removed, self.removed_by = _last_removals(table.chunks, shard)

    def up_to(self, row: int) -> Blocks:
        """The shard's rows below `row` that have not been read yet."""
        stop = self.shard.first + row * self.shard.step
        wanted, self.next = range(self.next, stop, self.shard.step), stop
        for number, chunk in enumerate(self.chunks):
            if not chunk.removes and (common := _intersect(chunk.span, wanted)):
                yield from self._surviving(number, self._select(chunk, common))
            if self.open and chunk.stop <= stop:
                self.open.pop(chunk, None)

    def _select(self, chunk: Chunk, common: range) -> Blocks:
        """The rows in `common`, a range that both the chunk and the shard cover, by local ids."""
        if chunk not in self.open:
            tensors = tensor_file.index(chunk.folder, chunk.file)
            ids = tensors["ids"].read(0, chunk.held) if "ids" in tensors else None
            self.open[chunk] = tensors["rows"], ids
        (rows, ids), shard = self.open[chunk], self.shard
        if ids is None:
            # A block is read together with the other shards' rows that lie between its own.
            for block in split(common, shard.dim * (common.step // chunk.step)):
                assert isinstance(block, range)
                at = _positions(block, chunk.start, chunk.step)
                own = _positions(block, shard.first, shard.step)
                yield own, rows.read(at.start, at.stop)[:: at.step]
            return
        first, last = torch.searchsorted(ids, torch.tensor([common[0], common[-1] + 1])).tolist()
        for block in split(range(first, last), shard.dim):
            start, stop = int(block[0]), int(block[-1]) + 1
            offsets = ids[start:stop] - shard.first
            ours = offsets % shard.step == 0
            if ours.any():
                yield offsets[ours] // shard.step, rows.read(start, stop)[ours]

    def _surviving(self, number: int, blocks: Blocks) -> Blocks:
        for ids, rows in blocks:
            if len(self.removed):
                ids = as_tensor(ids)
                at = torch.searchsorted(self.removed, ids).clamp_(max=len(self.removed) - 1)
                stays = (self.removed[at] != ids) | (self.removed_by[at] < number)
                ids, rows = ids[stays], rows[stays]
            if len(ids):
                yield ids, rows


def _last_removals(chunks: Sequence[Chunk], shard: Spec) -> tuple[Tensor, Tensor]:
    """The ascending local ids that any chunk removes, and for each the last chunk that does."""
    found, numbers = [as_tensor(range(0))], [as_tensor(range(0))]
    for number, chunk in enumerate(chunks):
        if chunk.removes:
            ids = tensor_file.index(chunk.folder, chunk.file)["ids"].read(0, chunk.held)
            offsets = ids - shard.first
            found.append(offsets[offsets % shard.step == 0] // shard.step)
            numbers.append(torch.full_like(found[-1], number))
    ids, inverse = torch.cat(found).unique(return_inverse=True)
    return ids, torch.zeros_like(ids).scatter_reduce_(0, inverse, torch.cat(numbers), "amax")
