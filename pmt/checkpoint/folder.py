"""A checkpoint's folder: how one is committed, and how it is opened with its chain of bases."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from pmt.checkpoint.chunks import Chunk, SavedTable
from pmt.errors import CheckpointError
from pmt.files import Location, PathLike, location_of, schema, tensor_file, tree
from pmt.files.commit import Draft, contents, data_folders, drafting
from pmt.files.manifest import Format, Link, reading
from pmt.files.parallel import in_parallel
from pmt.store.base import Spec

_CHUNKS = [{"file": str, "start": int, "stop": int, "step": int, "held": int}]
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

FORMAT = Format("checkpoint", version=2, writer="save", fields=_FIELDS)
CHECKS_AT_ONCE = 4


def is_checkpoint(path: PathLike) -> bool:
    """Whether a save to this folder has been completed. `describe` tells if it is still intact."""
    return location_of(path).has(FORMAT.manifest)


def staging(folder: Location) -> AbstractContextManager[Draft]:
    return drafting(folder, FORMAT, _replaceable)


def _replaceable(folder: Location) -> set[str]:
    """Other files may lie beside a checkpoint, and stay. Without one, they are not ours to join."""
    names = contents(folder)
    data = data_folders(names)
    if names != data and not (FORMAT.manifest in names and data):
        raise CheckpointError(
            f"{folder} holds something other than a checkpoint; save to a new or empty folder"
        )
    return data


class Checkpoint(NamedTuple):
    """A verified checkpoint. In its trees a table is a `SavedTable`, and a tensor is mapped."""

    folders: list[Location]  # the chain of bases, and then its own
    manifest: dict[str, Any]
    tables: dict[str, SavedTable]
    model: dict[str, Any]
    optimizers: list[dict[str, Any]]
    extra: Any


class Chain(NamedTuple):
    """What the manifests of a checkpoint and its bases say. No other file has been read."""

    links: list[Link]  # the bases first
    tables: dict[str, SavedTable]

    def check_sizes(self) -> None:
        for folder, manifest in self.links:
            with reading(folder, FORMAT.manifest):
                in_parallel(folder.check_size, manifest["files"].items(), CHECKS_AT_ONCE)

    def verify(self, table: SavedTable) -> None:
        """Verify every byte of one table."""
        for folder, manifest in self.links:
            own = [chunk for chunk in table.chunks if chunk.folder == folder]
            with reading(folder, FORMAT.manifest):
                folder.verify({chunk.file: manifest["files"][chunk.file] for chunk in own})
                in_parallel(lambda chunk: chunk.check(table.spec), zip(own), CHECKS_AT_ONCE)


def read_chain(folder: Location, manifest: dict[str, Any]) -> Chain:
    links = FORMAT.chain(folder, manifest)
    tables: dict[str, SavedTable] = {}
    for folder, manifest in links:
        with reading(folder, FORMAT.manifest):
            tables = {name: _table(folder, manifest, name, tables) for name in manifest["tables"]}
    return Chain(links, tables)


def mark_of(data: str, table: str) -> str:
    """A data folder's name is random, and so it stands for one state of the table."""
    return f"{data}/{table}"


def open_checkpoint(folder: Location) -> Checkpoint:
    """Verify every byte of a checkpoint and of its bases."""
    manifest = FORMAT.read(folder)
    with FORMAT.following(folder, manifest):
        return _open_chain(*read_chain(folder, manifest))


def _open_chain(links: list[Link], tables: dict[str, SavedTable]) -> Checkpoint:
    for folder, manifest in links:
        with reading(folder, FORMAT.manifest):
            folder.verify(manifest["files"])
            own = [(c, t.spec) for t in tables.values() for c in t.chunks if c.folder == folder]
            in_parallel(Chunk.check, own, CHECKS_AT_ONCE)
    with reading(folder, FORMAT.manifest):
        file = manifest["tensors"]
        with folder.on_disk({file: manifest["files"][file]}) as local:
            tensors = tensor_file.map_all(local / file)

        def decode(part: str) -> Any:
            return tree.decode(manifest[part], tensor=tensors.__getitem__, table=tables.__getitem__)

        return Checkpoint(
            folders=[folder for folder, _ in links],
            manifest=manifest,
            tables=tables,
            model=schema.checked(decode("model"), {str: object}, "model"),
            optimizers=schema.checked(decode("optimizers"), [_OPTIMIZER], "optimizers"),
            extra=tree.decode(manifest["extra"], tensor=lambda name: tensors[name].clone()),
        )


def _table(
    folder: Location, manifest: dict[str, Any], name: str, base: dict[str, SavedTable]
) -> SavedTable:
    entry = manifest["tables"][name]
    spec = Spec(entry["rows"], entry["dim"], tree.dtype_named(entry["dtype"]))
    init = None if entry["init"] is None else schema.decode_init(entry["init"])
    chunks = tuple(
        Chunk(folder, c["file"], c["start"], c["stop"], c["step"], c["held"], key == "removed")
        for key in ("removed", "chunks")
        for c in (entry[key] if key == "chunks" or manifest["version"] > 1 else ())
    )
    if any(chunk.file not in manifest["files"] for chunk in chunks):
        raise ValueError(f"table '{name}' has a chunk without a checksum")
    if init is None and any(chunk.removes for chunk in chunks):
        raise ValueError(f"table '{name}' is dense, and so cannot lose rows")
    if entry["delta"]:
        if (base[name].spec, base[name].init) != (spec, init):
            raise ValueError(f"table '{name}' does not continue its base")
        chunks = base[name].chunks + chunks
    elif init is None and sum(chunk.held for chunk in chunks) != spec.rows:
        raise ValueError(f"table '{name}' lacks rows")
    return SavedTable(name, spec, init, chunks, mark_of(manifest["data"], name))
