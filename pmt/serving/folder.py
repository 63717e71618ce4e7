"""An export's folder: how one is put in place, mapped and described."""

from __future__ import annotations

import ctypes
import glob
import mmap
import os
import secrets
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pmt.checkpoint import tree
from pmt.checkpoint.commit import DATA_FOLDER, Draft, contents, data_folders, drafting
from pmt.checkpoint.description import Description, TableDescription
from pmt.checkpoint.manifest import Format, again_if_replaced, reading
from pmt.checkpoint.places import Directory, PathLike, Place, Unreachable, place_at
from pmt.checkpoint.places.lock import LOCK, locked
from pmt.errors import CheckpointError
from pmt.serving.banks import Array

FORMAT = Format("export", version=1, writer="export")

# Without this, Linux refuses a private mapping that is larger than memory. Python 3.13 names it.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def is_export(path: PathLike) -> bool:
    """Whether a folder holds an export. `describe` tells if it is still intact."""
    return place_at(path).has(FORMAT.manifest)


def files_of(folder: Place, manifest: Mapping[str, Any]) -> Place:
    """Where an export's files are: in a data folder if it was written to a bucket."""
    if "data" not in manifest:
        return folder
    if not DATA_FOLDER.fullmatch(manifest["data"]):
        raise ValueError(f"{manifest['data']!r} is not the name of a data folder")
    return folder / manifest["data"]


def replaceable(folder: Place) -> set[str]:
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
            f"{folder} holds something other than an export; export to a new or empty folder"
        )
    return names - {FORMAT.manifest}


def replacing(folder: Place) -> AbstractContextManager[Draft]:
    """On disk the files lie beside the manifest, where any runtime finds them by a fixed name."""
    if isinstance(folder, Directory):
        return _swapping(folder)
    return drafting(folder, FORMAT, replaceable)


@contextmanager
def _swapping(folder: Directory) -> Iterator[Draft]:
    """Lend a hidden folder, whose commit makes it take the place of `folder`."""
    parent, hidden = folder / "..", f".{folder.path.name}"
    staged = parent / f"{hidden}.pmt-{secrets.token_hex(8)}"

    def commit(fields: Mapping[str, Any]) -> int:
        digest = staged.write(FORMAT.manifest, [FORMAT.encode(fields)])
        staged.sync()
        replaceable(folder)
        if folder.path.exists():
            _exchange(staged.path, folder.path)
        else:
            staged.path.rename(folder.path)
        parent.sync()
        return digest["bytes"]

    parent.make()
    with locked(folder.path, FORMAT.writer, lock=parent.path / f"{hidden}{LOCK}"):
        left = parent.path.glob(glob.escape(f"{hidden}.pmt-") + "[0-9a-f]" * 16)
        parent.remove([path.name for path in left])  # by exports that were killed
        try:
            staged.path.mkdir()
            yield Draft(staged, ".", commit)
        finally:
            parent.remove([staged.path.name])


def _exchange(new: Path, old: Path) -> None:
    """Swap two folders, in one step where the system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    if rename is None or rename(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(old), _RENAME_EXCHANGE):
        aside = old.rename(f"{new}.old")
        new.rename(old)
        aside.rename(new)


def map_array(path: Path | None, array: Array) -> Tensor:
    """Map a file, which no write to the tensor can change. Without a path, map zeros."""
    size = array.nbytes
    if size == 0:
        return torch.empty(array.shape, dtype=array.dtype, device="cpu")
    flags = mmap.MAP_PRIVATE | _NO_RESERVE
    if path is None:
        data = mmap.mmap(-1, size, flags)
    else:
        with path.open("rb") as file:
            data = mmap.mmap(file.fileno(), size, flags)
    return torch.frombuffer(data, dtype=array.dtype).view(array.shape)


def describe(path: PathLike) -> Description:
    """Verify every byte of an export, and say what it holds."""
    return again_if_replaced(partial(_describe, place_at(path)))


def _describe(folder: Place) -> Description:
    manifest = FORMAT.read(folder)
    with FORMAT.following(folder, manifest), reading(folder, FORMAT.manifest):
        files_of(folder, manifest).verify(manifest["files"])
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
        size = folder.size(FORMAT.manifest) + sum(f["bytes"] for f in manifest["files"].values())
        extra = tree.decode(manifest["extra"])
    return Description(FORMAT.kind, manifest["version"], size, tables, details, extra)
