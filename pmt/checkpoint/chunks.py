"""A table as a checkpoint holds it: chunks of rows, which any number of shards can read."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pmt.errors import CheckpointError
from pmt.files import Digest, Location, tensor_file
from pmt.files.tensor_file import Stored
from pmt.snapshot import Blocks, Scan
from pmt.store.base import Ids, Spec
from pmt.store.blocks import as_tensor, split
from pmt.store.init import Init

EXTENT = "start", "stop", "step", "held", "shard", "shards"  # a chunk's numbers in a manifest


class Chunk(NamedTuple):
    """A file with `held` of the rows in range(start, stop, step). If not all, it has their ids.

    They are the local ids of the shard that wrote it. A chunk that `removes` rows of earlier ones
    has nothing but their ids.
    """

    folder: Location
    file: str
    removes: bool
    start: int
    stop: int
    step: int
    held: int
    shard: int = 0
    shards: int = 1
    size: int = 0  # of its file, once that is in a manifest
    crc32: int = 0

    @property
    def digest(self) -> Digest:
        return Digest(bytes=self.size, crc32=self.crc32)

    def writer(self, spec: Spec) -> Spec:
        """What turns its ids into global ones."""
        return spec._replace(shard=self.shard, shards=self.shards)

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
            and 0 <= self.shard < self.shards < 2**31
            and 0 <= self.start < self.stop <= self.writer(spec).rows_below(spec.rows)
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


class SavedTable(NamedTuple):
    """A table's rows: those of `init`, changed by each chunk in turn, a base's first."""

    name: str
    spec: Spec
    init: Init | None  # None if the chunks hold every row
    chunks: tuple[Chunk, ...]
    mark: str  # that the live table got when the two were equal

    @property
    def shape(self) -> tuple[int, int]:
        return self.spec.rows, self.spec.dim

    @property
    def dtype(self) -> torch.dtype:
        return self.spec.dtype

    @property
    def nbytes(self) -> int:
        return sum(chunk.size for chunk in self.chunks)

    def is_readable(self, *_: object) -> bool:
        """Whether this process, which may be a shard elsewhere, sees the chunks."""
        files: dict[Location, list[str]] = {}
        for chunk in self.chunks:
            files.setdefault(chunk.folder, []).append(chunk.file)
        return all(folder.can_read(names) for folder, names in files.items())

    def scan(self, spec: Spec) -> Scan:
        """Start to read the rows that `spec` stands for, by its own ids."""
        return _Scanner(self, spec).up_to


class _Scanner:
    """Reads one local shard's rows of a saved table in order, opening each chunk once.

    It leaves out the rows that a later chunk removes, so that its caller never has to remove any.
    """

    def __init__(self, table: SavedTable, shard: Spec) -> None:
        self.chunks, self.shard = table.chunks, shard
        self.next = 0  # the first local id that has not been read
        self.open: dict[Chunk, tuple[Stored, Ids]] = {}  # their rows and ids
        self.removed, self.removed_by = _last_removals(table.chunks, shard)

    def up_to(self, row: int) -> Blocks:
        """The shard's rows below `row` that have not been read yet."""
        wanted, self.next = range(self.next, row), row
        for number, chunk in enumerate(self.chunks):
            # The chunk's own ids for the blocks of rows that the wanted ones are from.
            start = wanted.start * self.shard.shards // chunk.shards
            stop = -(-wanted.stop * self.shard.shards // chunk.shards)
            is_anothers = chunk.shards == self.shard.shards and chunk.shard != self.shard.shard
            if not (chunk.removes or is_anothers) and start < chunk.stop and chunk.start < stop:
                yield from self._surviving(number, self._select(chunk, start, stop, wanted))
            if self.open and chunk.stop < stop:
                self.open.pop(chunk, None)

    def _select(self, chunk: Chunk, start: int, stop: int, wanted: range) -> Blocks:
        """The `wanted` rows, by local ids, among those that the chunk numbers `start` to `stop`."""
        if chunk not in self.open:
            tensors = tensor_file.index(chunk.folder, chunk.file)
            listed = tensors["ids"].read(0, chunk.held) if "ids" in tensors else chunk.span
            self.open[chunk] = tensors["rows"], listed
        (rows, listed), shard = self.open[chunk], self.shard
        sequence: Any = listed if isinstance(listed, range) else listed.numpy()
        for block in split(range(*(bisect_left(sequence, x) for x in (start, stop))), shard.dim):
            first, end = int(block[0]), int(block[-1]) + 1
            if chunk.shards == shard.shards:
                yield listed[first:end], rows.read(first, end)
                continue
            # The block is read together with the other shards' rows that lie between its own.
            ours, ids = shard.local_ids(
                chunk.writer(shard).global_ids(as_tensor(listed[first:end]))
            )
            if (within := (ids >= wanted.start) & (ids < wanted.stop)).any():
                yield ids[within], rows.read(first, end)[ours.nonzero()[within, 0]]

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
            found.append(shard.local_ids(chunk.writer(shard).global_ids(ids))[1])
            numbers.append(torch.full_like(found[-1], number))
    ids, inverse = torch.cat(found).unique(return_inverse=True)
    return ids, torch.zeros_like(ids).scatter_reduce_(0, inverse, torch.cat(numbers), "amax")
