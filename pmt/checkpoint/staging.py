"""Downloading a bucket's chunks to a local disk while they are verified, so that they come once.

Each process that will read rows stages the chunks that it needs. Those on one node share a folder.
A chunk for which there is no room is only verified, and is downloaded again when it is read.
"""

import errno
import fcntl
import hashlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from pmt.checkpoint.chunks import Chunk, SavedTable
from pmt.errors import CheckpointError, Error
from pmt.files import Bucket, Directory
from pmt.files.manifest import reading
from pmt.snapshot import on_shards
from pmt.store import host
from pmt.store.base import Spec, Table


class Staging:
    """One rank's staged chunks for one load."""

    def __init__(self) -> None:
        self.name = f"pmt-load-{secrets.token_hex(8)}"
        self._done: set[tuple[str, int]] = set()
        self._on_shards: list[Table] = []

    def fetch(self, saved: SavedTable, target: Table | None) -> None:
        """Verify a table's chunks where the target's rows are, or here for a plain tensor."""
        remote = target is not None and target.store.remote
        if not is_in_bucket(saved) or (key := (saved.name, id(target) * remote)) in self._done:
            return
        if target is None or not remote:
            _fetch(self.name, saved, saved.spec)
        else:  # through an empty table on the same shards, since the target may have been lost
            stand_in = target.store.create(target.spec, lazy=True, colocate_with=target)
            self._on_shards.append(stand_in)
            on_shards(stand_in, saved.is_readable, partial(_fetch_own, self.name, saved))
        self._done.add(key)

    def close(self) -> None:
        _remove(self.name)
        for table in self._on_shards:
            with suppress(Error):
                table.store.visit(partial(_remove, self.name), [table])


def is_in_bucket(saved: SavedTable) -> bool:
    return any(isinstance(chunk.folder, Bucket) for chunk in saved.chunks)


def verify(saved: SavedTable, chunks: Sequence[Chunk]) -> None:
    """Verify some chunks where they are."""
    for chunk in chunks:
        chunk.folder.verify({chunk.file: chunk.digest})
        with reading(chunk.folder, chunk.file):
            chunk.check(saved.spec)


def staged(name: str, saved: SavedTable, shard: Spec) -> SavedTable:
    """A table as one shard reads it: from the copies that this node has."""
    if not is_in_bucket(saved):
        return saved
    copies = ((chunk, _copy_of(name, chunk)) for chunk in _needed(saved, shard))
    return saved._replace(chunks=tuple(x if x.folder.has(x.file) else own for own, x in copies))


def _needed(saved: SavedTable, shard: Spec) -> list[Chunk]:
    count = shard.shards
    return [c for c in saved.chunks if c.shards != count or c.shard % count == shard.shard]


def _folder(name: str) -> Path:
    return Path(os.path.realpath(tempfile.gettempdir()), name)


def _copy_of(name: str, chunk: Chunk) -> Chunk:
    file = hashlib.sha256(f"{chunk.folder}/{chunk.file}".encode()).hexdigest()
    return chunk._replace(folder=Directory(_folder(name)), file=file)


def _fetch_own(name: str, saved: SavedTable, shard: Table) -> None:
    _fetch(name, saved, shard.spec)


def _fetch(name: str, saved: SavedTable, shard: Spec) -> None:
    for chunk in _needed(saved, shard):
        try:
            _download(chunk, _folder(name) / (copy := _copy_of(name, chunk)).file)
        except OSError:
            verify(saved, [chunk])
            continue
        try:
            with reading(chunk.folder, chunk.file):
                copy.check(saved.spec)
        except CheckpointError:
            verify(saved, [chunk])  # whose error has the file's own name
            raise


def _download(chunk: Chunk, path: Path) -> None:
    assert isinstance(chunk.folder, Bucket)
    path.parent.mkdir(0o700, exist_ok=True)
    with path.with_suffix(".lock").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if path.exists():  # another shard needs it too
            return
        if not has_room(path.parent, chunk.size):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        part = path.with_suffix(".part")
        try:
            chunk.folder.download({chunk.file: chunk.digest}, lambda _: part)
            part.rename(path)
        finally:
            part.unlink(missing_ok=True)


def has_room(folder: Path, size: int) -> bool:
    """Staging takes at most half of the free space, since tables on `Disk` may need the rest."""
    taken = size
    for entry in os.scandir(folder):
        with suppress(FileNotFoundError):
            taken += entry.stat().st_size
    if _is_memory(folder) and not host.has_ample_memory(2 * taken):
        return False
    return taken <= shutil.disk_usage(folder).free - size


def _is_memory(folder: Path) -> bool:
    device = folder.stat().st_dev
    with suppress(OSError):
        mounts = Path("/proc/self/mountinfo").read_text().splitlines()
        number = f"{os.major(device)}:{os.minor(device)}"
        return any(line.split()[2] == number and " - tmpfs " in line for line in mounts)
    return False


def _remove(name: str, *_: Table) -> None:
    with suppress(OSError):
        shutil.rmtree(_folder(name), ignore_errors=True)
