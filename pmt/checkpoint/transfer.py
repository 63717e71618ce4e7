"""Moving rows between tables and chunks, in the processes that hold them where possible."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor

from pmt.checkpoint.chunks import Chunk, Reader, SavedTable
from pmt.checkpoint.differences import differences
from pmt.files import Digest, Location, parallel, tensor_file
from pmt.files.tensor_file import Stream
from pmt.store.base import Ids, Spec, Table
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
    table: Table, data: Location, stem: str, base: SavedTable | None, mark: str
) -> dict[Chunk, Digest]:
    """Write the rows that a table holds, or only what has changed since `base`."""
    recorded = base is not None and table.remembers(base.mark)
    task = partial(_write_piece, data, stem, base, mark)
    pieces = _where_visible(partial(_sees, None if recorded else base, data), task, table)
    return {chunk: digest for piece in pieces for chunk, digest in piece.items()}


def read_tables(
    pairs: Sequence[tuple[Table, SavedTable | Tensor]], layouts: Mapping[Table, Callable[[], Any]]
) -> None:
    """Overwrite each table, as far as the saved one has rows.

    Those that have a layout come last. It runs while they are empty and the others are read.
    """
    in_parallel(_clear, pairs)
    in_parallel(_read_table, [pair for pair in pairs if pair[0] not in layouts])
    later = [pair for pair in pairs if pair[0] in layouts]
    for table, _ in later:
        layouts[table]()
    in_parallel(_read_table, later)
    for table, saved in pairs:  # after all of them, since some share one record of changes
        if isinstance(saved, SavedTable) and (saved.spec, saved.init) == (table.spec, table.init):
            table.mark(saved.mark)


def _clear(table: Table, saved: SavedTable | Tensor) -> None:
    if not isinstance(saved, SavedTable) or saved.init is None:
        return
    if table.spec.rows <= saved.spec.rows:
        return table.fill(saved.init)
    table.store.visit(partial(_clear_below, saved.spec.rows, saved.init), [table], writes=[table])
    table.fill(saved.init, keep_written=True)


def _clear_below(rows: int, init: Init, piece: Table) -> None:
    own = len(range(piece.spec.first, rows, piece.spec.step))
    if piece.lazy:
        held = as_tensor(piece.written())
        piece.remove(held[held < own])
    else:
        for ids, values in _initial_rows(piece.spec._replace(rows=own), init):
            piece.write(ids, values)


def _initial_rows(spec: Spec, init: Init) -> Iterator[tuple[Ids, Tensor]]:
    # A table gives its unwritten rows to the last bit, which `initial_rows` does not.
    unwritten = Host().create(spec, lazy=True)
    unwritten.fill(init)
    return ((ids, unwritten.read(ids)) for ids in split(range(spec.rows), spec.dim))


def _read_table(table: Table, saved: SavedTable | Tensor) -> None:
    if isinstance(saved, Tensor):
        for ids in split(range(min(table.spec.rows, len(saved))), table.spec.dim):
            table.write(ids, saved[as_tensor(ids)])
        return
    _where_visible(partial(_sees, saved, None), partial(_read_piece, saved), table, writes=[table])


def read_tensor(tensor: Tensor, saved: SavedTable) -> Tensor:
    """Overwrite a plain matrix, as far as the saved table has rows."""
    spec = saved.spec._replace(rows=min(len(tensor), saved.spec.rows))
    unwritten = () if saved.init is None else _initial_rows(spec, saved.init)
    for ids, rows in chain(unwritten, Reader(saved, spec).up_to(spec.rows)):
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


def _sees(source: SavedTable | None, target: Location | None, piece: Table) -> bool:
    files: dict[Location, list[str]] = {}
    for chunk in source.chunks if source else ():
        files.setdefault(chunk.folder, []).append(chunk.file)
    readable = all(folder.can_read(names) for folder, names in files.items())
    return readable and (target is None or target.can_write())


def _read_piece(saved: SavedTable, piece: Table) -> None:
    for ids, rows in Reader(saved, piece.spec).up_to(piece.spec.rows):
        piece.write(ids, rows.contiguous())


def _write_piece(
    data: Location, stem: str, base: SavedTable | None, mark: str, piece: Table
) -> dict[Chunk, Digest]:
    _, dim, dtype, first, step = piece.spec
    written, removed = differences(piece, base, mark)
    size = max(1, min(CHUNK_ROWS, CHUNK_BYTES // max(1, dim * dtype.itemsize)))
    chunks = {}
    for removes, groups in enumerate((_regroup(written, size), _regroup(removed, CHUNK_ROWS))):
        for ids in groups:
            start, stop = first + int(ids[0]) * step, first + int(ids[-1]) * step + 1
            file = f"{stem}-{'removed-' * removes}{start}.safetensors"
            chunk, streams = Chunk(data, file, start, stop, step, len(ids), bool(removes)), {}
            if not removes:
                streams["rows"] = Stream(dtype, (len(ids), dim), map(piece.read, split(ids, dim)))
            if removes or len(ids) != len(chunk.span):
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
