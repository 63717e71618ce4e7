"""Making written files durable, at once or at the end of a block.

A file stays open until its fsync, since the system may not tell a later opener of a failed write.
"""

import os
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_MAX_UNSYNCED = 32  # files that one thread keeps open

_unsynced: dict[int, deque[int]] = {}  # descriptors, by thread


def make_durable(descriptor: int) -> None:
    if (own := _unsynced.get(threading.get_ident())) is None:
        return os.fsync(descriptor)
    own.append(os.dup(descriptor))
    _sync(own, leave=_MAX_UNSYNCED)


@contextmanager
def syncing_later() -> Iterator[None]:
    """The files that this thread writes in the block are durable only once that has ended."""
    thread = threading.get_ident()
    try:
        _unsynced[thread] = deque()
        yield
        _sync(_unsynced[thread], leave=0)
    finally:
        _abandon(thread)


def _sync(descriptors: deque[int], leave: int) -> None:
    while len(descriptors) > leave:
        os.fsync(descriptors[0])
        os.close(descriptors.popleft())


def _abandon(thread: int) -> None:
    for descriptor in _unsynced.pop(thread, ()):
        with suppress(OSError):
            os.close(descriptor)


def _after_fork() -> None:
    """A data loader's worker would keep the files on the disk long after they are deleted."""
    for thread in list(_unsynced):
        _abandon(thread)


os.register_at_fork(after_in_child=_after_fork)
