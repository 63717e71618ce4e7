"""A checkpoint's folder: how one is committed, and how it is opened with its chain of bases."""

from __future__ import annotations

import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from pmt.checkpoint import files, tensor_file, tree
from pmt.checkpoint.chunks import Chunk, SavedTable
from pmt.checkpoint.files import Format, PathLike
from pmt.errors import CheckpointError
from pmt.store.base import Spec
from pmt.store.init import Init

FORMAT = Format("checkpoint", version=1)
DATA_FOLDER = re.compile(r"data-[0-9a-f]{16}")


def is_checkpoint(path: PathLike) -> bool:
    """Whether a save to this folder has been completed. `describe` tells if it is still intact."""
    return os.path.isfile(Path(path, FORMAT.manifest))


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """Lend a new data folder inside `folder`. Unless it gets committed, it is removed again."""
    existed = folder.exists()
    if existed:
        _check_replaceable(folder)
    files.make_folder(folder)
    with files.locked(folder):
        data = folder / f"data-{secrets.token_hex(8)}"
        try:
            _remove_unused_data(folder)
            files.make_folder(data)
            yield data
        finally:
            _remove_unused_data(folder)
            if not existed and not any(folder.iterdir()):
                folder.rmdir()


def commit(data: Path, fields: Mapping[str, Any]) -> None:
    """Switch the checkpoint over to a filled data folder, with a single rename."""
    FORMAT.write(data, {"data": data.name, **fields})
    files.sync(data)
    os.replace(data / FORMAT.manifest, data.parent / FORMAT.manifest)
    files.sync(data.parent)


def _check_replaceable(folder: Path) -> None:
    if folder.is_dir():
        names = {path.name for path in folder.iterdir()}
        others = {name for name in names if not DATA_FOLDER.fullmatch(name)}
        if not others or (FORMAT.manifest in names and others != names):
            return
    raise CheckpointError(
        f"{folder} holds something other than a checkpoint; save to a new or empty folder"
    )


def _remove_unused_data(folder: Path) -> None:
    """Remove what earlier and unfinished saves left, unless a damaged manifest may refer to it."""
    with suppress(CheckpointError):
        used = FORMAT.read(folder).get("data") if is_checkpoint(folder) else None
        for path in folder.iterdir():
            if DATA_FOLDER.fullmatch(path.name) and path.name != used:
                shutil.rmtree(path, ignore_errors=True)


class Checkpoint(NamedTuple):
    """A verified checkpoint. In its trees a table is a `SavedTable`, and a tensor is mapped."""

    folders: list[Path]  # the chain of bases, and then its own
    manifest: dict[str, Any]
    tables: dict[str, SavedTable]
    model: dict[str, Any]
    optimizers: list[dict[str, Any]]
    extra: Any


def open_checkpoint(folder: Path) -> Checkpoint:
    """Verify every byte of a checkpoint and of its bases."""
    links = [(folder, FORMAT.read(folder))]
    while base := _base_of(*links[0]):
        links.insert(0, base)
    tables: dict[str, SavedTable] = {}
    for folder, manifest in links:
        with files.reading(folder / FORMAT.manifest):
            files.verify(folder, manifest["files"])
            tables = {name: _table(folder, manifest, name, tables) for name in manifest["tables"]}
    with files.reading(folder / FORMAT.manifest):
        tensors = tensor_file.read(_listed(folder, manifest, manifest["tensors"]))

        def decode(part: str) -> Any:
            return tree.decode(manifest[part], tensor=tensors.__getitem__, table=tables.__getitem__)

        return Checkpoint(
            folders=[folder for folder, _ in links],
            manifest=manifest,
            tables=tables,
            model=decode("model"),
            optimizers=decode("optimizers"),
            extra=tree.decode(manifest["extra"], tensor=lambda name: tensors[name].clone()),
        )


def _base_of(folder: Path, manifest: dict[str, Any]) -> tuple[Path, dict[str, Any]] | None:
    with files.reading(folder / FORMAT.manifest):
        if manifest["base"] is None:
            return None
        base = Path(os.path.realpath(folder / manifest["base"]["path"]))
        checksum = manifest["base"]["checksum"]
    broken = f"{folder} holds only what changed since its base {base}"
    try:
        found = FORMAT.read(base)
    except CheckpointError as error:
        raise CheckpointError(f"{broken}, but {error}") from error
    if found["checksum"] != checksum:
        raise CheckpointError(f"{broken}, but another checkpoint has taken that one's place")
    return base, found


def _listed(folder: Path, manifest: dict[str, Any], name: str) -> Path:
    return files.locate(folder, name, manifest["files"][name]["bytes"])


def _table(
    folder: Path, manifest: dict[str, Any], name: str, base: dict[str, SavedTable]
) -> SavedTable:
    entry = manifest["tables"][name]
    spec = Spec(entry["rows"], entry["dim"], tree.dtype_named(entry["dtype"]))
    init = Init(**tree.decode(entry["init"])) if entry["init"] else None
    chunks = tuple(
        Chunk(_listed(folder, manifest, c["file"]), c["start"], c["stop"], c["step"], c["held"])
        for c in entry["chunks"]
    )
    for chunk in chunks:
        chunk.check(spec)
    if entry["delta"]:
        if (base[name].spec, base[name].init) != (spec, init):
            raise ValueError(f"table '{name}' does not continue its base")
        chunks = base[name].chunks + chunks
    elif init is None and sum(chunk.held for chunk in chunks) != spec.rows:
        raise ValueError(f"table '{name}' lacks rows")
    return SavedTable(name, spec, init, chunks)
