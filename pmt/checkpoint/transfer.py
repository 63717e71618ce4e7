"""Moving rows between tables and chunks, in the processes that hold them where possible."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from pmt.checkpoint import parallel, tensor_file
from pmt.checkpoint.chunks import Chunk, Reader, SavedTable
from pmt.checkpoint.places import Digest, Place
from pmt.checkpoint.tensor_file import Stream
from pmt.store.base import Ids, Table
from pmt.store.blocks import as_tensor, split
from pmt.store.host import Host
from pmt.store.init import Init

T = TypeVar("T")

TABLES_AT_ONCE = 8
CHUNK_BYTES = 1 << 28
CHUNK_ROWS = 1 << 20  # bounds the memory that a chunk's ids take


def in_parallel(function: Callable[..., T], calls: Iterable[tuple[Any, ...]]) -> list[T]:
    """Work on several tables at once, so that shards with different tables are all busy."""
    return parallel.in_parallel(function, calls, TABLES_AT_ONCE)


def init_of(table: Table) -> Init | None:
    return table.init if table.lazy else None


def write_table(
    table: Table, data: Place, stem: str, base: SavedTable | None
) -> dict[Chunk, Digest]:
    """Write the rows that a table holds, or only those that differ from `base`."""
    task = partial(_write_piece, data, stem, base)
    pieces = _where_visible(partial(_sees, base, data), task, table)
    return {chunk: digest for piece in pieces for chunk, digest in piece.items()}


def read_tables(
    pairs: Sequence[tuple[Table, SavedTable | Tensor]], weights: Mapping[Table, Table]
) -> None:
    """Overwrite every row of each table. Those in `weights` are the state of another."""
    inits = [(table, saved.init) for table, saved in pairs if isinstance(saved, SavedTable)]
    in_parallel(lambda table, init: init and table.fill(init), inits)
    for table, _ in pairs:
        if table in weights:  # while it is empty, which spares the next step from moving its rows
            table.join(weights[table])
    in_parallel(_read_table, pairs)


def _read_table(table: Table, saved: SavedTable | Tensor) -> None:
    if isinstance(saved, Tensor):
        for ids in split(range(table.spec.rows), table.spec.dim):
            table.write(ids, saved[as_tensor(ids)])
        return
    _where_visible(partial(_sees, saved, None), partial(_read_piece, saved), table, writes=[table])


def read_tensor(tensor: Tensor, saved: SavedTable) -> Tensor:
    """Overwrite every row of a plain matrix."""
    if saved.init is not None:
        # A table gives its unwritten rows to the last bit, which `initial_rows` does not.
        unwritten = Host().create(saved.spec, lazy=True)
        unwritten.fill(saved.init)
        for ids in split(range(saved.spec.rows), saved.spec.dim):
            tensor[as_tensor(ids)] = unwritten.read(ids).to(tensor.device)
    for ids, rows in Reader(saved, saved.spec).up_to(saved.spec.rows):
        tensor[as_tensor(ids)] = rows.to(tensor.device)
    return tensor


def _where_visible(
    sees: Callable[[Table], bool],
    task: Callable[[Table], T],
    table: Table,
    writes: Sequence[Table] = (),
) -> list[T]:
    """Run a task on each piece of a table, or here on all of it if a shard lacks a file.

    Each file's path has a random name in it, so a shard cannot mistake a folder of its own for it.
    """
    if all(table.store.visit(sees, [table])):
        return table.store.visit(task, [table], writes=writes)
    return [task(table)]


def _sees(source: SavedTable | None, target: Place | None, piece: Table) -> bool:
    files: dict[Place, list[str]] = {}
    for chunk in source.chunks if source else ():
        files.setdefault(chunk.folder, []).append(chunk.file)
    readable = all(folder.can_read(names) for folder, names in files.items())
    return readable and (target is None or target.can_write())


def _read_piece(saved: SavedTable, piece: Table) -> None:
    for ids, rows in Reader(saved, piece.spec).up_to(piece.spec.rows):
        piece.write(ids, rows.contiguous())


def _write_piece(
    data: Place, stem: str, base: SavedTable | None, piece: Table
) -> dict[Chunk, Digest]:
    _, dim, dtype, first, step = piece.spec
    size = max(1, min(CHUNK_ROWS, CHUNK_BYTES // max(1, dim * dtype.itemsize)))
    chunks = {}
    for ids in _regroup(_changed(piece, base) if base else [piece.written()], size):
        start, stop = first + int(ids[0]) * step, first + int(ids[-1]) * step + 1
        chunk = Chunk(data, f"{stem}-{start}.safetensors", start, stop, step, len(ids))
        streams = {"rows": Stream(dtype, (len(ids), dim), map(piece.read, split(ids, dim)))}
        if len(ids) != len(chunk.span):
            streams["ids"] = Stream.of(as_tensor(ids) * step + first)
        chunks[chunk] = tensor_file.write(data, chunk.file, streams)
    return chunks


def _regroup(groups: Iterable[Ids], size: int) -> Iterator[Ids]:
    """Cut and join groups of ids so that each but the last has `size` of them."""
    rest: Ids = range(0)
    for ids in filter(len, groups):
        rest = torch.cat([as_tensor(rest), as_tensor(ids)]) if len(rest) else ids
        while len(rest) >= size:
            yield rest[:size]
            rest = rest[size:]
    if len(rest):
        yield rest


def _changed(piece: Table, base: SavedTable) -> Iterator[Ids]:
    """The rows whose bits differ from the base's, in rising order.

    Comparing is exact whatever happened since, and costs training nothing.
    """
    reader = Reader(base, piece.spec)
    for ids in split(piece.written(), piece.spec.dim):
        yield _changed_below(piece, reader, ids, int(ids[-1]) + 1)
    yield _changed_below(piece, reader, range(0), piece.spec.rows)


def _changed_below(piece: Table, base: Reader, ids: Ids, high: int) -> Tensor:
    """Compare the base's next rows, up to `high`, of which the piece holds `ids`."""
    bits = _bits(piece.read(ids).cpu())
    ids = as_tensor(ids)
    ends = torch.cat([ids, torch.tensor([high])])
    changed = torch.ones(len(ids), dtype=torch.bool)
    # A lazy table that was reset no longer holds some of the base's rows. They must be overwritten.
    forgotten = []
    for old_ids, old_rows in base.up_to(high):
        old_ids, old_bits = as_tensor(old_ids), _bits(old_rows)
        at = torch.searchsorted(ids, old_ids)
        held = ends[at] == old_ids
        if not held.all():
            forgotten.append(old_ids[~held])
            at, old_bits = at[held], old_bits[held]
        changed[at] = (bits.index_select(0, at) != old_bits).any(1)
    return torch.cat([ids[changed], *forgotten]).unique()


def _bits(rows: Tensor) -> Tensor:
    """As integers, NaN equals itself and -0 differs from 0."""
    return rows.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[rows.itemsize])
