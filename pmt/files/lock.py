"""Keeping a second writer out of a directory, on this machine or on another that mounts it."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from pmt.errors import CheckpointError
from pmt.files.directory import Directory

LOCK = ".pmt-lock"


def is_lock(name: str) -> bool:
    """Whether a name is the lock file's. NFS renames a deleted file to .nfs* while it is open."""
    return name == LOCK or name.startswith(".nfs")


@contextmanager
def locked(folder: Path, writer: str, lock: Path | None = None) -> Iterator[None]:
    """Lock a folder, so that a second writer is refused before it starts.

    A missing folder is made, and removed again if it stays empty.

    The lock is on a temporary file and not on the folder, because NFS passes a lock to its server
    only for a regular file that is open for writing. A killed writer's file is unlocked and reused.

    Raises:
        pmt.CheckpointError: Another writer has the lock. `writer` is its name in the message.
    """
    lock = lock or folder / LOCK
    existed = lock.parent.is_dir()
    Directory(lock.parent).make()
    try:
        with lock.open("ab") as file:
            if not _acquire(file, lock):
                raise CheckpointError(f"another {writer} is writing to {folder}")
            try:
                yield
            finally:
                with suppress(OSError):
                    lock.unlink()
    finally:
        if not existed:
            with suppress(OSError):  # refused unless it is empty
                lock.parent.rmdir()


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
