"""A checkpoint's folder: the fields of its manifest, and reading it with its chain of bases."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from pmt import progress
from pmt.checkpoint.chunks import EXTENT, Chunk, SavedTable
from pmt.files import Bucket, Location, PathLike, location_of, schema, tensor_file, tree
from pmt.files.manifest import Description, FolderFormat, Link, Summary, TableDescription, reading
from pmt.files.parallel import in_parallel
from pmt.snapshot import mark_of
from pmt.store.base import Spec

_CHUNK = {"file": str, "start": int, "stop": int, "step": int, "held": int}
_CHUNKS = [_CHUNK | {"shard?": int, "shards?": int}]
_TABLE = {
    "rows": int,
    "dim": int,
    "dtype": str,
    "init": (schema.NULL, dict),
    "delta": bool,
    "chunks": _CHUNKS,
    "removed?": _CHUNKS,
}
_FIELDS = {
    "data": str,
    "base": schema.BASE,
    "files": schema.FILES,
    "tensors": str,
    "tables": {str: _TABLE},
}
_OPTIMIZER = {"type": str, "state": {str: dict}, "param_groups": [{"params": [str]}]}

FORMAT = FolderFormat("checkpoint", version=3, writer="save", fields=_FIELDS)
CHECKS_AT_ONCE = 4


def is_checkpoint(path: PathLike) -> bool:
    """Whether a save to a folder or URL was completed. `describe` tells whether it is intact.

    Raises:
        pmt.CheckpointError: The bucket cannot be reached.

    Example:
        >>> pmt.checkpoint.is_checkpoint("nothing-here")
        False
    """
    return location_of(path).has(FORMAT.manifest)


def describe(path: PathLike) -> Description:
    """Verify every byte of the checkpoint at a folder or URL, and of its bases, and list it.

    Raises:
        pmt.CheckpointError: The checkpoint or a base is missing or damaged.

    Example:
        >>> pmt.save("checkpoint", pmt.Embedding(100, 8))
        >>> pmt.checkpoint.describe("checkpoint").tables[0].stored_rows
        100
    """
    return FORMAT.describe(location_of(path), _summarize)


def _summarize(links: list[Link]) -> Summary:
    manifest, _, optimizers, extra, _ = _decode(links)
    tables = [
        TableDescription(
            name=name.removeprefix("model."),
            rows=entry["rows"],
            dim=entry["dim"],
            dtype=entry["dtype"],
            lazy=entry["init"] is not None,
            stored_rows=sum(chunk["held"] for chunk in entry["chunks"]),
            bytes=sum(manifest["files"][chunk["file"]]["bytes"] for chunk in entry["chunks"]),
        )
        for name, entry in manifest["tables"].items()
    ]
    kinds = ", ".join(state["type"] for state in optimizers)
    base = str(links[-2][0]) if len(links) > 1 else "none"
    return tables, {"optimizer": kinds or "none", "base": base}, extra


class Checkpoint(NamedTuple):
    """A verified checkpoint. In its trees a table is a `SavedTable`, and a tensor is mapped."""

    manifest: dict[str, Any]
    model: dict[str, Any]
    optimizers: list[dict[str, Any]]
    extra: Any
    unverified: list[SavedTable]  # those in a bucket, whose readers verify what they download


def open_checkpoint(folder: Location) -> Checkpoint:
    """Verify every byte of a checkpoint and of its bases, but for its `unverified` tables."""
    with FORMAT.opened(folder) as links:
        if not isinstance(folder, Bucket):
            total = sum(each["bytes"] for _, own in links for each in own["files"].values())
            with progress.showing(f"verifying {folder}", "verified", total):
                FORMAT.verify(links)
            return _decode(links)
        later = {(chunk.folder, chunk.file) for t in _tables(links).values() for chunk in t.chunks}
        later.add((folder, links[-1][1]["tensors"]))
        for each, own in links:
            each.verify({x: digest for x, digest in own["files"].items() if (each, x) not in later})
        return _decode(links, is_verified=False)


def _decode(links: list[Link], is_verified: bool = True) -> Checkpoint:
    tables, (folder, manifest) = _tables(links), links[-1]
    if is_verified:
        _check_chunks(links, tables.values())
    with reading(folder, FORMAT.manifest):
        file = manifest["tensors"]
        with folder.on_disk({file: manifest["files"][file]}) as local:
            tensors = tensor_file.map_all(local / file)

        def decode(part: str) -> Any:
            return tree.decode(manifest[part], tensor=tensors.__getitem__, table=tables.__getitem__)

        model = schema.check(decode("model"), {str: object}, "model")
        optimizers = schema.check(decode("optimizers"), [_OPTIMIZER], "optimizers")
        extra = tree.decode(manifest["extra"], tensor=lambda name: tensors[name].clone())
    return Checkpoint(manifest, model, optimizers, extra, [] if is_verified else [*tables.values()])


class BaseCheckpoint:
    """The base of a delta. Opening it reads only the manifests, and the sizes of the files."""

    def __init__(self, links: list[Link]) -> None:
        self._links, self.tables = links, _tables(links)
        for folder, manifest in links:
            with reading(folder, FORMAT.manifest):
                in_parallel(folder.check_size, manifest["files"].items(), CHECKS_AT_ONCE)

    def verify(self, table: SavedTable) -> None:
        """Verify every byte of one table, before its rows are compared."""
        for folder, manifest in self._links:
            files = [chunk.file for chunk in table.chunks if chunk.folder == folder]
            folder.verify({file: manifest["files"][file] for file in files})
        _check_chunks(self._links, [table])


def _check_chunks(links: list[Link], tables: Iterable[SavedTable]) -> None:
    chunks = [(chunk, table.spec) for table in tables for chunk in table.chunks]
    for folder, _ in links:
        with reading(folder, FORMAT.manifest):
            in_parallel(Chunk.check, [c for c in chunks if c[0].folder == folder], CHECKS_AT_ONCE)


def _tables(links: list[Link]) -> dict[str, SavedTable]:
    tables: dict[str, SavedTable] = {}
    for folder, manifest in links:
        with reading(folder, FORMAT.manifest):
            tables = {name: _table(folder, manifest, name, tables) for name in manifest["tables"]}
    return tables


def _table(
    folder: Location, manifest: dict[str, Any], name: str, base: dict[str, SavedTable]
) -> SavedTable:
    entry = manifest["tables"][name]
    spec = Spec(entry["rows"], entry["dim"], tree.dtype_named(entry["dtype"]))
    init = None if entry["init"] is None else schema.decode_init(entry["init"])
    chunks = tuple(
        Chunk(folder, c["file"], key == "removed", **{f: c[f] for f in EXTENT if f in c})
        for key in ("removed", "chunks")
        for c in (entry[key] if key == "chunks" or manifest["version"] > 1 else ())
    )
    if any(chunk.file not in manifest["files"] for chunk in chunks):
        raise ValueError(f"table '{name}' has a chunk without a checksum")
    digests = (manifest["files"][chunk.file] for chunk in chunks)
    pairs = zip(chunks, digests, strict=True)
    chunks = tuple(chunk._replace(size=own["bytes"], crc32=own["crc32"]) for chunk, own in pairs)
    if init is None and any(chunk.removes for chunk in chunks):
        raise ValueError(f"table '{name}' is dense, and so cannot lose rows")
    if entry["delta"]:
        if (base[name].spec, base[name].init) != (spec, init):
            raise ValueError(f"table '{name}' does not continue its base")
        chunks = base[name].chunks + chunks
    elif init is None and sum(chunk.held for chunk in chunks) != spec.rows:
        raise ValueError(f"table '{name}' lacks rows")
    return SavedTable(name, spec, init, chunks, mark_of(manifest["data"], name))
