"""An export's folder: how one is put in place, found and described."""

from __future__ import annotations

import ctypes
import glob
import os
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from pmt.checkpoint.description import Description, TableDescription
from pmt.errors import CheckpointError
from pmt.files import Directory, Location, Missing, PathLike, Unreachable, location_of, schema, tree
from pmt.files.commit import DATA_FOLDER, Draft, contents, data_folders, drafting, overtaken
from pmt.files.lock import LOCK, locked
from pmt.files.manifest import Format, again_if_replaced, reading

_SIZE = int, {"symbol": str, "times": int, "plus": int, "min": int, "max": (int, schema.NULL)}
_SIGNATURE = {
    "positional": [str],
    "defaults": dict,
    "constants": dict,
    "inputs": [
        {"name": str, "dtype": str, "shape": [_SIZE], "example?": [int], "multiplied?": bool}
    ],
    "conditions?": [list],
    "output": object,
    "squeezed?": [{"output": int, "rank": int, "dims": [int]}],
}
_TABLE = {
    **dict.fromkeys(["rows", "dim", "first_key", "stored_rows", "removed_rows?", "bytes"], int),
    "dtype": str,
    "lazy": bool,
    "init?": (schema.NULL, dict),
    "files": [str],
    "max_error": schema.NUMBER,
}
_FIELDS = {
    "data?": str,
    "base?": schema.BASE,
    "mark?": str,
    "target": str,
    "torch": str,
    "signature": _SIGNATURE,
    "arrays": [{"file": str, "dtype": str, "shape": [int]}],
    "tables": {str: _TABLE},
    "quantize": (schema.NULL, "int8", "int4"),
    "max_error": schema.NUMBER,
    "files": schema.FILES,
}

FORMAT = Format("export", version=2, writer="export", fields=_FIELDS)

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_SWAP_SECONDS = 2  # the longest that a reader waits for a swap that takes several steps


def is_export(path: PathLike) -> bool:
    """Whether a folder holds an export. `describe` tells if it is still intact."""
    return location_of(path).has(FORMAT.manifest)


def read_manifest(folder: Location) -> dict[str, Any]:
    """Where folders are swapped in steps, there is none for a moment."""
    deadline = time.monotonic() + _SWAP_SECONDS
    while True:
        try:
            return FORMAT.read(folder)
        except Missing:
            if time.monotonic() > deadline or not (_is_aside(folder) or is_export(folder)):
                raise
        time.sleep(0.001)


def _is_aside(folder: Location) -> bool:
    return isinstance(folder, Directory) and bool(_staged_for(folder, ".old"))


def _staged_for(folder: Directory, ending: str = "") -> list[Path]:
    pattern = glob.escape(f".{folder.path.name}.pmt-") + "[0-9a-f]" * 16 + ending
    return list(folder.path.parent.glob(pattern))


def files_of(folder: Location, manifest: Mapping[str, Any]) -> Location:
    """Where an export's files are: in a data folder if it was written to a bucket."""
    if "data" not in manifest:
        return folder
    if not DATA_FOLDER.fullmatch(manifest["data"]):
        raise ValueError(f"{manifest['data']!r} is not the name of a data folder")
    return folder / manifest["data"]


def replaceable(folder: Location) -> set[str]:
    """An export replaces its folder whole, so that may hold nothing but an earlier export."""
    if isinstance(folder, Directory) and (
        os.path.ismount(folder.path) or folder.path == Path.cwd()
    ):
        raise CheckpointError(
            f"{folder} is a mount point or the working directory, which an export cannot replace; "
            "export to a folder inside it"
        )
    names = contents(folder)
    ours = data_folders(names)
    if FORMAT.manifest in names:
        try:
            ours |= {FORMAT.manifest, *FORMAT.read(folder)["files"]}
        except Unreachable:
            raise
        except CheckpointError:
            pass
    if names - ours:
        raise CheckpointError(
            f"{folder} holds something other than an export, such as '{min(names - ours)}'; "
            "export to a new or empty folder"
        )
    return names - {FORMAT.manifest}


def replacing(folder: Location) -> AbstractContextManager[Draft]:
    """On disk the files lie beside the manifest, where any runtime finds them by a fixed name."""
    if isinstance(folder, Directory):
        return _swapping(folder)
    return drafting(folder, FORMAT, replaceable)


@contextmanager
def _swapping(folder: Directory) -> Iterator[Draft]:
    """Lend a hidden folder, whose commit makes it take the place of `folder`."""
    parent, hidden = folder / "..", f".{folder.path.name}"
    staged = parent / f"{hidden}.pmt-{secrets.token_hex(8)}"
    committed = False

    def commit(fields: Mapping[str, Any]) -> int:
        nonlocal committed
        digest = staged.write(FORMAT.manifest, [FORMAT.encode(fields)])
        staged.sync()
        replaceable(folder)
        if folder.path.exists():
            _exchange(staged.path, folder.path)
        else:
            staged.path.rename(folder.path)
        committed = True
        parent.sync()
        return digest["bytes"]

    parent.make()
    with locked(folder.path, FORMAT.writer, lock=parent.path / f"{hidden}{LOCK}"):
        _remove_staged(folder)
        # An export that was killed within a swap has left the only whole one aside.
        replaced = [*(path.name for path in _staged_for(folder, ".old")), f"{staged.path.name}.old"]
        staged.path.mkdir()
        try:
            yield Draft(staged, ".", commit)
        except Exception as error:
            if not committed and not staged.path.exists():
                raise overtaken(folder, FORMAT) from error
            raise
        finally:
            parent.remove([staged.path.name, *(replaced if committed else [])])


def _remove_staged(folder: Directory) -> None:
    """Remove what killed exports have left.

    Without locks, such a folder may be a live export's. It is renamed first, so that its owner
    either commits all of it or fails.
    """
    parent, stuck = folder / "..", {}
    for path in _staged_for(folder):
        try:
            path.rename(f"{path}.unused")
        except FileNotFoundError:
            pass
        except OSError as error:
            stuck[path.name] = str(error)
    unused = [path.name for path in _staged_for(folder, ".unused")]
    parent.warn_of_leftovers(stuck | parent.try_remove(unused))


def _exchange(new: Path, old: Path) -> None:
    """Swap two folders in one step where the system can. Otherwise `old` goes to `new` + ".old"."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    if rename is None or rename(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(old), _RENAME_EXCHANGE):
        aside = Path(f"{new}.old")
        try:
            old.rename(aside)
            new.rename(old)
        except BaseException:
            with suppress(OSError):  # refused if a whole export is there
                aside.rename(old)
            raise


def describe(path: PathLike) -> Description:
    """Verify every byte of an export and its bases, and say what it holds."""
    return again_if_replaced(partial(_describe, location_of(path)))


def _describe(folder: Location) -> Description:
    manifest = read_manifest(folder)
    with FORMAT.following(folder, manifest), reading(folder, FORMAT.manifest):
        links = FORMAT.chain(folder, manifest)
        for place, each in links:
            files_of(place, each).verify(each["files"])
        tables = [
            TableDescription(name, *(entry[field] for field in TableDescription._fields[1:]))
            for name, entry in manifest["tables"].items()
        ]
        details = {
            "target": manifest["target"],
            "inputs": ", ".join(entry["name"] for entry in manifest["signature"]["inputs"]),
            "quantize": manifest["quantize"] or "none",
        }
        if manifest["quantize"]:
            details["largest error"] = f"{manifest['max_error']:.3g}"
        if len(links) > 1:
            details["base"] = str(links[-2][0])
            removed = sum(entry["removed_rows"] for entry in manifest["tables"].values())
            details["removed rows"] = f"{removed:,}"
        size = folder.size(FORMAT.manifest) + sum(f["bytes"] for f in manifest["files"].values())
        extra = tree.decode(manifest["extra"])
    return Description(FORMAT.kind, manifest["version"], size, tables, details, extra)
