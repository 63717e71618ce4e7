"""Keeping a second writer out of a directory, on this machine or on another that mounts it."""

from __future__ import annotations

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from pmt.errors import CheckpointError

LOCK = ".pmt-lock"


def is_lock(name: str) -> bool:
    """NFS gives a removed file a name of its own for as long as it is open."""
    return name == LOCK or name.startswith(".nfs")


@contextmanager
def locked(folder: Path, writer: str, lock: Path | None = None) -> Iterator[None]:
    """Claim a folder, so that no other writer takes its files for leftovers and removes them.

    NFS passes a lock to its server only for a regular file that is open for writing, so one
    exists for the while. One that a killed writer has left is no longer locked, and is taken over.
    """
    lock = lock or folder / LOCK
    with lock.open("ab") as file:
        if not _acquire(file, lock):
            raise CheckpointError(f"another {writer} is writing to {folder}")
        try:
            yield
        finally:
            with suppress(OSError):
                lock.unlink()


def _acquire(file: BinaryIO, path: Path) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # Any other error comes from a file system that has no locks, where a save must still work.
        return error.errno not in (errno.EWOULDBLOCK, errno.EACCES, errno.ESTALE)
    # The last holder may have removed the file since it was opened here. NFS can answer `stat`
    # from a cache, but `open` asks the server.
    with suppress(OSError), path.open("rb") as current:
        return os.path.sameopenfile(file.fileno(), current.fileno())
    return False
