"""Moving rows between tables and chunks, in the processes that hold them where possible."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from pmt.checkpoint.chunks import EXTENT, Chunk, SavedTable
from pmt.checkpoint.folder import BaseCheckpoint
from pmt.files import Digest, Location, tensor_file, tree
from pmt.files.commit import Draft
from pmt.files.parallel import in_parallel
from pmt.files.tensor_file import Stream
from pmt.snapshot import Blocks, Snapshot, mark_of, on_shards
from pmt.store.base import Ids, Spec, Table
from pmt.store.blocks import as_tensor, split
from pmt.store.host import Host
from pmt.store.init import Init

TABLES_AT_ONCE = 8  # so that shards with different tables are all busy
CHUNK_BYTES = 1 << 28
CHUNK_ROWS = 1 << 20  # bounds the memory that a chunk's ids take


def write_table(
    draft: Draft, base: BaseCheckpoint | None, stem: str, name: str, table: Table
) -> tuple[dict[str, Any], dict[str, Digest]]:
    """Write a table, or only what has changed since `base`. Gives its manifest entry and files."""
    init, old = table.init if table.lazy else None, base.tables.get(name) if base else None
    if old and (old.spec, old.init) != (table.spec, init):
        old = None
    compared = old if old and not table.remembers(old.mark) else None
    if base and compared:
        base.verify(compared)
    entry: dict[str, Any] = {
        "rows": table.spec.rows,
        "dim": table.spec.dim,
        "dtype": tree.dtype_name(table.spec.dtype),
        "init": init and tree.encode(init._asdict(), name),
        "delta": old is not None,
        "chunks": [],
        "removed": [],
    }
    write, files = partial(_write_shard, draft.data, stem, mark_of(draft.name, name), old), {}
    for chunks in on_shards(table, partial(_sees, compared, draft.data), write):
        for chunk, digest in chunks.items():
            files[path := f"{draft.name}/{chunk.file}"] = digest
            extent = {field: getattr(chunk, field) for field in EXTENT}
            entry["removed" if chunk.removes else "chunks"].append({"file": path, **extent})
    return entry, files


def read_tables(
    pairs: Sequence[tuple[Table, SavedTable | Tensor]], layouts: Mapping[Table, Callable[[], None]]
) -> None:
    """Overwrite each table, as far as the saved one has rows.

    Those in `layouts` come last. Their function runs once they are empty and the others are read.
    """
    in_parallel(_clear, pairs, TABLES_AT_ONCE)
    in_parallel(_read_table, [pair for pair in pairs if pair[0] not in layouts], TABLES_AT_ONCE)
    later = [pair for pair in pairs if pair[0] in layouts]
    for table, _ in later:
        layouts[table]()
    in_parallel(_read_table, later, TABLES_AT_ONCE)
    for table, saved in pairs:  # after all of them, since some share one journal
        if isinstance(saved, SavedTable) and (saved.spec, saved.init) == (table.spec, table.init):
            table.mark(saved.mark)


def _clear(table: Table, saved: SavedTable | Tensor) -> None:
    if not isinstance(saved, SavedTable) or saved.init is None:
        return
    if table.spec.rows <= saved.spec.rows:
        return table.fill(saved.init)
    table.store.visit(partial(_clear_below, saved.spec.rows, saved.init), [table], writes=[table])
    table.fill(saved.init, keep_written=True)


def _clear_below(rows: int, init: Init, shard: Table) -> None:
    own = shard.spec.rows_below(rows)
    if shard.lazy:
        held = as_tensor(shard.written())
        shard.remove(held[held < own])
    else:
        for ids, values in _initial_rows(shard.spec._replace(rows=own), init):
            shard.write(ids, values)


def _initial_rows(spec: Spec, init: Init) -> Blocks:
    # Read from a table, since `initial_rows` can differ from the kernels in the last bit.
    unwritten = Host().create(spec, lazy=True)
    unwritten.fill(init)
    return ((ids, unwritten.read(ids)) for ids in split(range(spec.rows), spec.dim))


def _read_table(table: Table, saved: SavedTable | Tensor) -> None:
    if isinstance(saved, Tensor):
        for ids in split(range(min(table.spec.rows, len(saved))), table.spec.dim):
            table.write(ids, saved[as_tensor(ids)])
        return
    on_shards(table, partial(_sees, saved, None), partial(_read_shard, saved), writes=[table])


def read_tensor(tensor: Tensor, saved: SavedTable) -> Tensor:
    """Overwrite a plain matrix, as far as the saved table has rows."""
    spec = saved.spec._replace(rows=min(len(tensor), saved.spec.rows))
    unwritten = () if saved.init is None else _initial_rows(spec, saved.init)
    for ids, rows in chain(unwritten, saved.scan(spec)(spec.rows)):
        tensor[as_tensor(ids)] = rows.to(tensor.device)
    return tensor


def _sees(source: SavedTable | None, target: Location | None, shard: Table) -> bool:
    files: dict[Location, list[str]] = {}
    for chunk in source.chunks if source else ():
        files.setdefault(chunk.folder, []).append(chunk.file)
    readable = all(folder.can_read(names) for folder, names in files.items())
    return readable and (target is None or target.can_write())


def _read_shard(saved: SavedTable, shard: Table) -> None:
    for ids, rows in saved.scan(shard.spec)(shard.spec.rows):
        shard.write(ids, rows.contiguous())


def _write_shard(
    data: Location, stem: str, mark: str, base: SavedTable | None, shard: Table
) -> dict[Chunk, Digest]:
    _, dim, dtype, *split_as = shard.spec
    snapshot, chunks = Snapshot(shard, mark, base), {}

    def write(ids: Ids, removes: bool) -> None:
        first = int(shard.spec.global_ids(as_tensor(ids[:1])))
        file = f"{stem}-{'removed-' * removes}{first}.safetensors"
        chunk = Chunk(data, file, removes, int(ids[0]), int(ids[-1]) + 1, 1, len(ids), *split_as)
        streams = {}
        if not removes:
            streams["rows"] = Stream(dtype, (len(ids), dim), (r for _, r in snapshot.blocks(ids)))
        if removes or len(ids) != len(chunk.span):
            streams["ids"] = Stream.of(as_tensor(ids))
        chunks[chunk] = tensor_file.write(data, file, streams)

    size = max(1, min(CHUNK_ROWS, CHUNK_BYTES // max(1, dim * dtype.itemsize)))
    for ids in _regroup(snapshot.written(), size):
        write(ids, removes=False)
    for ids in _regroup([snapshot.removed()], CHUNK_ROWS):
        write(ids, removes=True)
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
