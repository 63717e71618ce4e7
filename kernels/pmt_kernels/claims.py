"""Claims on the files of the cache, by which processes avoid compiling the same code at once.

A claim only saves work. Where files cannot be locked, every process gets the claim.
"""

import contextlib
import fcntl
import time
from collections.abc import Iterator
from pathlib import Path

PATIENCE = 60.0  # seconds to wait for another process, which may have been stopped
_POLL = 0.02


@contextlib.contextmanager
def attempt(file: Path) -> Iterator[bool]:
    """Claim a file unless it is claimed already, and tell which. A claim ends with its process."""
    with contextlib.ExitStack() as stack:
        path, free = file.with_suffix(".lock"), True
        try:
            lock = stack.enter_context(path.open("ab"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            free = not isinstance(error, BlockingIOError)
        else:
            stack.callback(_release, path, lock.fileno())
        yield free


def _release(path: Path, descriptor: int) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing would leave it to a forked child


def is_taken(file: Path) -> bool:
    with attempt(file) as free:
        return not free


@contextlib.contextmanager
def turn(file: Path) -> Iterator[None]:
    """Wait for the claim on a file, but not for ever."""
    deadline = time.monotonic() + PATIENCE
    while True:
        with attempt(file) as free:
            if free or time.monotonic() > deadline:
                yield
                return
        time.sleep(_POLL)
