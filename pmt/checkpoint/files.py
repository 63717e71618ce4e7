"""Durable, checksummed files and the manifest that lists them, for checkpoints and exports."""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor
from zlib_ng.zlib_ng import crc32  # zlib's checksum, at ten times its speed

from pmt.checkpoint.parallel import in_parallel
from pmt.errors import CheckpointError

PathLike = str | os.PathLike[str]


class Digest(TypedDict):
    bytes: int
    crc32: int


def write_file(path: Path, blocks: Iterable[bytes | Tensor]) -> Digest:
    """Write a new file through to the disk, holding one block at a time."""
    size = crc = 0
    with path.open("xb") as file:
        for block in blocks:
            data = memoryview(block) if isinstance(block, bytes) else _bytes_of(block)
            crc = crc32(data, crc)
            file.write(data)
            if hasattr(os, "posix_fadvise"):
                # On Linux this starts the disk's work now, so it overlaps with the next block's.
                os.posix_fadvise(file.fileno(), size, len(data), os.POSIX_FADV_DONTNEED)
            size += len(data)
        file.flush()
        os.fsync(file.fileno())
    return {"bytes": size, "crc32": crc}


def _bytes_of(tensor: Tensor) -> memoryview:
    if tensor.numel() == 0:
        return memoryview(b"")
    flat = tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1])
    return flat.view(torch.uint8).numpy().data


def digest(path: Path) -> Digest:
    size = crc = 0
    with path.open("rb", buffering=0) as file:
        while data := file.read(1 << 20):
            size, crc = size + len(data), crc32(data, crc)
    return {"bytes": size, "crc32": crc}


def sync(path: Path) -> None:
    """Make a file's contents, or a folder's list of names, durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(path: Path) -> None:
    """Make a folder and its parents, durably."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(exist_ok=True)
        sync(path.parent)


@contextmanager
def locked(folder: Path, writer: str = "save") -> Iterator[None]:
    """Claim a folder, so that no other writer takes its files for leftovers and removes them."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CheckpointError(f"another {writer} is writing to {folder}") from None
        except OSError:
            pass  # Some network file systems cannot lock a folder.
        yield
    finally:
        os.close(descriptor)


def locate(folder: Path, name: str, size: int | None = None) -> Path:
    """The path of a file that a manifest names, which must lie inside the (resolved) folder."""
    path = Path(os.path.realpath(folder / name))
    if not path.is_relative_to(folder):
        raise CheckpointError(f"'{name}' leads out of {folder}; pmt reads only files inside it")
    if not path.is_file():
        raise CheckpointError(f"{path} is missing")
    if size is not None and (found := path.stat().st_size) != size:
        raise CheckpointError(f"{path} is damaged: it has {found:,} bytes instead of {size:,}")
    return path


def verify(folder: Path, files: Mapping[str, Digest]) -> None:
    """Read every byte of the files, and compare them with their digests."""
    paths = [locate(folder, name, expected["bytes"]) for name, expected in files.items()]
    digests = in_parallel(digest, zip(paths), torch.get_num_threads())
    for path, found, expected in zip(paths, digests, files.values(), strict=True):
        if found != expected:
            raise CheckpointError(f"{path} is damaged: its checksum does not match")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Blame a file for whatever goes wrong in making sense of it."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"{path} is damaged: {type(error).__name__}: {error}") from error


class Format(NamedTuple):
    """A kind of folder, known by its manifest: JSON with a version and a checksum of itself."""

    kind: str
    version: int  # the newest; every earlier one must stay readable

    @property
    def manifest(self) -> str:
        return f"{self.kind}.json"

    def write(self, folder: Path, fields: Mapping[str, Any]) -> None:
        manifest = {"format": f"pmt.{self.kind}", "version": self.version, **fields}
        text = json.dumps({**manifest, "checksum": _checksum(manifest)}, allow_nan=False)
        write_file(folder / self.manifest, [text.encode(), b"\n"])

    def read(self, folder: Path) -> dict[str, Any]:
        path = folder / self.manifest
        with reading(path):
            if not path.exists():
                raise CheckpointError(f"there is no {self.kind} at {folder}: {path} is missing")
            manifest = json.loads(locate(folder, self.manifest).read_bytes())
            if not isinstance(manifest, dict) or manifest.get("format") != f"pmt.{self.kind}":
                raise CheckpointError(f"{path} is not the manifest of a pmt {self.kind}")
            if manifest["version"] > self.version:
                raise CheckpointError(
                    f"{path} has format version {manifest['version']}, which is newer than this "
                    f"pmt's {self.version}; upgrade pmt to read it"
                )
            if manifest["checksum"] != _checksum(manifest):
                raise CheckpointError(f"{path} is damaged: its checksum does not match")
        return manifest


def _checksum(manifest: Mapping[str, Any]) -> str:
    fields = {key: value for key, value in manifest.items() if key != "checksum"}
    text = json.dumps(fields, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()
