"""An export's folder: how one is put in place, mapped and described."""

from __future__ import annotations

import ctypes
import glob
import math
import mmap
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from torch import Tensor

from pmt.checkpoint import files, tree
from pmt.checkpoint.description import Description, TableDescription
from pmt.checkpoint.files import Format, PathLike
from pmt.errors import CheckpointError
from pmt.serving.banks import Array

FORMAT = Format("export", version=1)

# Without this, Linux refuses a private mapping that is larger than memory. Python 3.13 names it.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def is_export(path: PathLike) -> bool:
    """Whether a folder holds an export. `describe` tells if it is still intact."""
    return os.path.isfile(Path(path, FORMAT.manifest))


def check_replaceable(folder: Path) -> None:
    """An export replaces its folder whole, so that may hold nothing but an earlier export."""
    if os.path.ismount(folder) or folder == Path.cwd():
        raise CheckpointError(
            f"{folder} is a mount point or the working directory, which an export cannot replace; "
            "export to a folder inside it"
        )
    ours = set()
    with suppress(CheckpointError):
        ours = {FORMAT.manifest, *FORMAT.read(folder)["files"]}
    if folder.exists() and not (folder.is_dir() and ours.issuperset(os.listdir(folder))):
        raise CheckpointError(
            f"{folder} holds something other than an export; export to a new or empty folder"
        )


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Lend a hidden folder, which takes the place of `folder` if all goes well."""
    files.make_folder(folder.parent)
    for left in folder.parent.glob(glob.escape(f".{folder.name}.pmt-") + "[0-9a-f]" * 16):
        with suppress(CheckpointError, OSError), files.locked(left):  # by an export that was killed
            shutil.rmtree(left)
    staged = folder.with_name(f".{folder.name}.pmt-{secrets.token_hex(8)}")
    staged.mkdir()
    try:
        with files.locked(staged):
            yield staged
            files.sync(staged)
            check_replaceable(folder)
            if folder.exists():
                _exchange(staged, folder)
            else:
                staged.rename(folder)
        files.sync(folder.parent)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def _exchange(new: Path, old: Path) -> None:
    """Swap two folders, in one step where the system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    if rename is None or rename(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(old), _RENAME_EXCHANGE):
        aside = old.rename(f"{new}.old")
        new.rename(old)
        aside.rename(new)


def map_array(path: Path | None, array: Array) -> Tensor:
    """Map a file, which no write to the tensor can change. Without a path, map zeros."""
    size = math.prod(array.shape) * array.dtype.itemsize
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
    folder = Path(os.path.realpath(path))
    manifest = FORMAT.read(folder)
    with files.reading(folder / FORMAT.manifest):
        files.verify(folder, manifest["files"])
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
        size = sum((folder / name).stat().st_size for name in [FORMAT.manifest, *manifest["files"]])
        extra = tree.decode(manifest["extra"])
    return Description(FORMAT.kind, manifest["version"], size, tables, details, extra)
