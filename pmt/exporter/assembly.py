"""Writing a bank's rows and keys from snapshots, in the processes that hold them.

A file has its rows in the order of their ids, and shards hold them by a hash. So each shard encodes
its own rows, and the shards exchange those. In a directory each then writes whole stripes of the
file. An object in a bucket has only one writer, which is one of the shards.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pmt.errors import CheckpointError
from pmt.exporter.quantize import Encoder
from pmt.files import Digest, Directory, Location
from pmt.files.parallel import in_parallel
from pmt.serving.stored import Array
from pmt.store import blocks
from pmt.store.base import Snapshot
from pmt.store.blocks import as_tensor
from pmt.store.local.snapshots import between

PIECES_IN_STRIPE = 8
_MAX_BLOCKS = 8  # in a piece, however many shards there are
_EDGE_BYTES = 64

Errors = dict[str, float]
"""The most that quantising has moved a value, by table."""


class Piece(NamedTuple):
    """A few blocks of a table's stored rows: those with some local ids, on all its shards."""

    shards: Sequence[Snapshot]
    encoder: Encoder
    first_key: int
    span: range
    rows: int


def cut(shards: Sequence[Snapshot], encoder: Encoder, first_key: int) -> list[Piece]:
    """At least one piece. Local ids number blocks of ids, so the pieces' keys rise."""
    count, end = len(shards), max(shard.spec.rows for shard in shards)
    step = max(1, blocks.BLOCK_ELEMENTS * min(count, _MAX_BLOCKS) // count // shards[0].spec.dim)
    fences = np.sort(np.concatenate(on_each(shards, partial(_every, step))))[count::count]
    bounds = [0, *np.unique(fences).tolist(), end]
    below = sum(on_each(shards, partial(_count_below, np.array(bounds))))
    spans = (range(start, stop) for start, stop in pairwise(bounds))
    sizes = zip(spans, np.diff(below).tolist(), strict=True)
    return [Piece(shards, encoder, first_key, *each) for each in sizes]


def on_each(shards: Sequence[Snapshot], task: Callable[[Snapshot], Any]) -> list[Any]:
    return in_parallel(lambda shard: shard.run(task), zip(shards), _MAX_BLOCKS)


def _every(step: int, shard: Snapshot) -> np.ndarray:
    return as_tensor(shard.written()[::step]).numpy().copy()


def _count_below(bounds: np.ndarray, shard: Snapshot) -> np.ndarray:
    ids = shard.written()
    return bounds.clip(max=len(ids)) if isinstance(ids, range) else ids.numpy().searchsorted(bounds)


class ArrayFile(NamedTuple):
    """One file: the rows or the keys of some tables, and then a `tail`."""

    folder: Location
    array: Array
    is_keys: bool
    tail: bytes

    def write(self, tables: Sequence[Sequence[Piece]]) -> tuple[Digest, Errors]:
        shards = {shard.process: shard for pieces in tables for shard in pieces[0].shards}
        if isinstance(self.folder, Directory) and any(shards):
            self.folder.allocate(self.array.file, self.array.nbytes)
            return self._write_stripes(tables, self._writers([*shards.values()]))
        task = partial(self._stream, [*chain(*tables)])
        writers = [] if 0 in shards else self._writers([*shards.values()])
        return shards[writers[0]].run(task) if writers else task(None)

    def _writers(self, shards: list[Snapshot]) -> list[int]:
        """The processes that can write the file."""
        able = on_each(shards, self._can_write)
        return [shard.process for shard, can in zip(shards, able, strict=True) if can]

    def _can_write(self, _: object) -> bool:
        if isinstance(self.folder, Directory):
            return os.access(self.folder.path / self.array.file, os.W_OK)
        return self.folder.can_write()

    def _stream(self, pieces: Sequence[Piece], _: object) -> tuple[Digest, Errors]:
        errors: Errors = {}
        data = chain(self._merged(pieces, True, errors), [self.tail])
        return self.folder.write(self.array.file, data, self.array.nbytes), errors

    def _merged(self, pieces: Sequence[Piece], in_order: bool, errors: Errors) -> Iterator[Any]:
        """Each piece's bytes. If they are read `in_order`, the shards can release them at once."""
        for piece in pieces:
            task = partial(_encode, piece._replace(shards=()), self.is_keys, in_order)
            keys, parts, moved = zip(*on_each(piece.shards, task), strict=True)
            errors[piece.encoder.table] = max(errors.get(piece.encoder.table, 0.0), *moved)
            data = parts[0]
            if len(parts) > 1:
                ranks = np.empty(piece.rows, np.int64)
                ranks[np.concatenate(keys).argsort(kind="stable")] = np.arange(piece.rows)
                data = np.empty(piece.rows, data.dtype)
                ends = np.cumsum([len(part) for part in parts])[:-1]
                for own, part in zip(np.split(ranks, ends), parts, strict=True):
                    data[own] = part
            yield data.view(np.uint8).data

    def _write_stripes(
        self, tables: Sequence[Sequence[Piece]], processes: list[int]
    ) -> tuple[Digest, Errors]:
        width = self.array.nbytes // max(1, self.array.shape[0])

        def write_table(pieces: Sequence[Piece], first: int) -> list[_Stripe]:
            starts = [width * x for x in accumulate([p.rows for p in pieces], initial=first)]
            writers = [shard for shard in pieces[0].shards if shard.process in processes]
            if len(writers) < 2:
                task = partial(self._write_stripe, pieces, starts[0], True)
                return [writers[0].run(task) if writers else task(None)]

            def write(writer: Snapshot, at: int) -> _Stripe:
                own = pieces[at : at + PIECES_IN_STRIPE]
                return writer.run(partial(self._write_stripe, own, starts[at], False))

            stripes, size = [], len(writers) * PIECES_IN_STRIPE
            for start in range(0, len(pieces), size):
                stop = min(start + size, len(pieces))
                calls = zip(writers, range(start, stop, PIECES_IN_STRIPE), strict=False)
                stripes += in_parallel(write, calls, len(writers))
                if not self.is_keys:
                    on_each(pieces[0].shards, partial(_release, pieces[stop - 1].span.stop))
            return stripes

        *firsts, end = accumulate([sum(p.rows for p in pieces) for pieces in tables], initial=0)
        at_once = len(processes) // max(len(pieces[0].shards) for pieces in tables)
        found = in_parallel(write_table, zip(tables, firsts, strict=True), max(1, at_once))
        return self._joined([*chain(*found), self._put(width * end, iter([self.tail]), {})])

    def _write_stripe(
        self, pieces: Sequence[Piece], start: int, in_order: bool, _: object
    ) -> "_Stripe":
        errors: Errors = {}
        return self._put(start, self._merged(pieces, in_order, errors), errors)

    def _put(self, start: int, data: Iterator[Any], errors: Errors) -> "_Stripe":
        assert isinstance(self.folder, Directory)
        edges = [b"", b""]

        def noted() -> Iterator[Any]:
            for block in filter(len, data):
                edges[:] = edges[0] or bytes(block[:_EDGE_BYTES]), bytes(block[-_EDGE_BYTES:])
                yield block

        digest = self.folder.write_at(self.array.file, start, noted())
        return _Stripe(start, digest, edges[0], edges[1], errors)

    def _joined(self, stripes: Sequence["_Stripe"]) -> tuple[Digest, Errors]:
        """A file system on which each node has its own copy of a file would lose some stripes."""
        from zlib_ng.zlib_ng import crc32_combine

        whole, errors = Digest(bytes=0, crc32=0), Errors()
        for start, digest, head, tail, own in stripes:
            for at, edge in (start, head), (start + digest["bytes"] - len(tail), tail):
                if self.folder.read_range(self.array.file, at, at + len(edge)) != edge:
                    raise CheckpointError(
                        f"the file system of {self.folder} has lost rows that several shards wrote "
                        "to one file; export to a bucket, or to a folder that only this node sees"
                    )
            whole["crc32"] = crc32_combine(whole["crc32"], digest["crc32"], digest["bytes"])
            whole["bytes"] += digest["bytes"]
            errors |= {name: max(error, errors.get(name, 0.0)) for name, error in own.items()}
        return whole, errors


class _Stripe(NamedTuple):
    start: int
    digest: Digest
    head: bytes  # its first few
    tail: bytes
    errors: Errors


def _encode(piece: Piece, is_keys: bool, release: bool, shard: Snapshot) -> tuple[Any, Any, float]:
    """One shard's share of a piece: its keys, an item for each, and the error of quantising."""
    ids = between(shard.written(), piece.span)
    keys = shard.spec.global_ids(as_tensor(ids)) + piece.first_key
    if is_keys:
        return keys.numpy(), keys.numpy(), 0.0
    rows, error = piece.encoder(shard.spec, ids, shard.read(ids))
    if release:
        shard.release(piece.span.stop)
    return keys.numpy(), _as_items(rows), error


def _as_items(rows: Tensor) -> np.ndarray:
    size = rows.shape[1] * rows.itemsize
    data = rows.reshape(-1).view(torch.uint8).numpy() if len(rows) else np.empty(0, np.uint8)
    return data.view(f"V{size}")


def _release(below: int, shard: Snapshot) -> None:
    shard.release(below)
