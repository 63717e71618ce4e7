"""Moving rows between tables and chunks, in the processes that hold them where possible."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor

from pmt import progress
from pmt.capture import Capture, TableSnapshot
from pmt.checkpoint.chunks import EXTENT, Chunk, SavedTable
from pmt.checkpoint.folder import BaseCheckpoint
from pmt.checkpoint.staging import staged
from pmt.files import Digest, Directory, Location, tensor_file, tree
from pmt.files.commit import Draft
from pmt.files.parallel import in_parallel
from pmt.files.syncing import syncing_later
from pmt.files.tensor_file import Stream
from pmt.snapshot import Blocks, compare, on_shards
from pmt.store.base import Ids, Snapshot, Spec, Table
from pmt.store.blocks import as_tensor, split
from pmt.store.host import Host
from pmt.store.init import Init

TABLES_AT_ONCE = 8  # so that shards with different tables are all busy
CHUNK_BYTES = 1 << 28
CHUNK_ROWS = 1 << 20  # bounds the memory that a chunk's ids take
_MIN_WIDTH = 32  # narrower rows get no larger blocks, since the work on their ids would dominate


class _Job(NamedTuple):
    """One local shard of a table that is to be written."""

    stem: str  # of its files' names
    base: SavedTable | None  # if given, only the rows that a comparison finds to differ are written
    shard: Snapshot


def continued(base: BaseCheckpoint | None, name: str, table: Table) -> SavedTable | None:
    """The table of a base against which a delta can be written, if there is one."""
    old = base.tables.get(name) if base else None
    return old if old and _is_like(old, table) else None


def _is_like(saved: SavedTable, table: Table) -> bool:
    return (saved.spec, saved.init) == (table.spec, table.init if table.lazy else None)


def write_tables(
    capture: Capture,
    draft: Draft,
    tables: Mapping[str, TableSnapshot],
    olds: Mapping[str, SavedTable | None],
    base: BaseCheckpoint | None,
) -> tuple[dict[str, Any], dict[str, Digest]]:
    """Write each table, or what has changed since its old one. Gives their entries and files."""
    stems = {name: f"table{number}" for number, name in enumerate(tables)}
    by_process: dict[int, list[_Job]] = {}
    # A finished table costs training nothing more, and the call may be waiting for the lent ones.
    for name in sorted(
        tables, key=lambda name: (not tables[name].is_lent, tables[name].spec.nbytes)
    ):
        if base and (old := olds[name]) and not all(x.journaled for x in tables[name].shards):
            base.verify(old)
        for shard in tables[name].shards:
            job = _Job(stems[name], None if shard.journaled else olds[name], shard)
            by_process.setdefault(shard.process, []).append(job)
    chunks: dict[Snapshot, dict[Chunk, Digest]] = {}

    @capture.stopping_all
    def write(*jobs: _Job) -> None:
        first = jobs[0].shard
        found = first.run(partial(_write_if_seen, draft.data, jobs)) if first.process else None
        for job, own in zip(jobs, found or _write_shards(draft.data, jobs), strict=True):
            chunks[job.shard] = own
            job.shard.close()

    # In the background, one thread in each process is all that training has to share a core with.
    # For a bucket, it would spend most of its time waiting.
    if capture.in_background and isinstance(draft.data, Directory):
        calls = [(write, [own], 1) for own in by_process.values()]
    else:
        calls = [(write, [[job] for job in own], TABLES_AT_ONCE) for own in by_process.values()]
    in_parallel(in_parallel, calls, len(by_process))

    entries, files = {}, {}
    for name, table in tables.items():
        entry: dict[str, Any] = {
            "rows": table.spec.rows,
            "dim": table.spec.dim,
            "dtype": tree.dtype_name(table.spec.dtype),
            "init": table.init and tree.encode(table.init._asdict(), name),
            "delta": olds[name] is not None,
            "chunks": [],
            "removed": [],
        }
        for chunk, digest in chain.from_iterable(chunks[shard].items() for shard in table.shards):
            files[path := f"{draft.name}/{chunk.file}"] = digest
            extent = {field: getattr(chunk, field) for field in EXTENT}
            entry["removed" if chunk.removes else "chunks"].append({"file": path, **extent})
        entries[name] = entry
    return entries, files


def read_tables(
    pairs: Sequence[tuple[Table, SavedTable | Tensor]],
    layouts: Mapping[Table, Callable[[], None]],
    staging: str,
) -> None:
    """Overwrite each table, as far as the saved one has rows.

    Those in `layouts` come last. Their function runs once they are empty and the others are read.
    """
    read = partial(_read_table, staging)
    in_parallel(_clear, pairs, TABLES_AT_ONCE)
    in_parallel(read, [pair for pair in pairs if pair[0] not in layouts], TABLES_AT_ONCE)
    later = [pair for pair in pairs if pair[0] in layouts]
    for table, _ in later:
        layouts[table]()
    in_parallel(read, later, TABLES_AT_ONCE)
    for table, saved in pairs:  # after all of them, since some share one journal
        if isinstance(saved, SavedTable) and _is_like(saved, table):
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


def _read_table(staging: str, table: Table, saved: SavedTable | Tensor) -> None:
    if isinstance(saved, Tensor):
        for ids in split(range(min(table.spec.rows, len(saved))), table.spec.dim):
            table.write(ids, saved[as_tensor(ids)])
        return
    on_shards(table, saved.is_readable, partial(_read_shard, staging, saved), writes=[table])


def read_tensor(tensor: Tensor, saved: SavedTable, staging: str) -> Tensor:
    """Overwrite a plain matrix, as far as the saved table has rows."""
    spec = saved.spec._replace(rows=min(len(tensor), saved.spec.rows))
    unwritten = () if saved.init is None else _initial_rows(spec, saved.init)
    for ids, rows in chain(unwritten, _saved_rows(staging, saved, spec)):
        tensor[as_tensor(ids)] = rows.to(tensor.device)
    return tensor


def _saved_rows(staging: str, saved: SavedTable, spec: Spec) -> Blocks:
    for ids, rows in staged(staging, saved, spec).scan(spec)(spec.rows):
        progress.advance("loaded", rows.nbytes)
        yield ids, rows


def _read_shard(staging: str, saved: SavedTable, shard: Table) -> None:
    for ids, rows in _saved_rows(staging, saved, shard.spec):
        shard.write(ids, rows.contiguous())


def _write_if_seen(
    data: Location, jobs: Sequence[_Job], _: Snapshot
) -> list[dict[Chunk, Digest]] | None:
    sees = all(job.base.is_readable() for job in jobs if job.base) and data.can_write()
    return _write_shards(data, jobs) if sees else None


def _write_shards(data: Location, jobs: Sequence[_Job]) -> list[dict[Chunk, Digest]]:
    """Training pays for a snapshot until it is closed, so the wait for the disk comes last."""
    with syncing_later() if jobs[0].shard.in_background else nullcontext():
        return [_write_shard(data, *job) for job in jobs]


def _write_shard(
    data: Location, stem: str, base: SavedTable | None, shard: Snapshot
) -> dict[Chunk, Digest]:
    _, dim, dtype, *split_as = shard.spec
    chunks = {}

    def rows(ids: Ids) -> Iterator[Tensor]:
        for block in split(ids, max(dim, _MIN_WIDTH)):
            values = shard.read(block)
            shard.release(int(block[-1]) + 1)
            yield values

    def write(ids: Ids, removes: bool) -> None:
        first = int(shard.spec.global_ids(as_tensor(ids[:1])))
        file = f"{stem}-{'removed-' * removes}{first}.safetensors"
        chunk = Chunk(data, file, removes, int(ids[0]), int(ids[-1]) + 1, 1, len(ids), *split_as)
        streams = {} if removes else {"rows": Stream(dtype, (len(ids), dim), rows(ids))}
        if removes or len(ids) != len(chunk.span):
            streams["ids"] = Stream.of(as_tensor(ids))
        chunks[chunk] = tensor_file.write(data, file, streams)

    if base:
        compare(shard, base.scan(shard.spec))
    rows_in_chunk = max(1, min(CHUNK_ROWS, CHUNK_BYTES // max(1, dim * dtype.itemsize)))
    lists = (shard.written(), rows_in_chunk, False), (shard.removed(), CHUNK_ROWS, True)
    for ids, size, removes in lists:
        for start in range(0, len(ids), size):
            write(ids[start : start + size], removes)
    shard.close()
    return chunks
