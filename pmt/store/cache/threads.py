"""The threads that work ahead for the caches. Their tasks take no lock, and change no table."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


def _restart() -> None:
    global _pool
    _pool = ThreadPoolExecutor(3, "pmt-cache")


_pool: ThreadPoolExecutor
_restart()
os.register_at_fork(after_in_child=_restart)


class Ahead:
    """Work that another thread has started, and that its owner can do without."""

    def __init__(self, task: Callable[[], object]) -> None:
        self._owner = os.getpid()
        try:
            self._future = _pool.submit(task)
        except RuntimeError as error:  # the program is ending, or may have no more threads
            self._future = Future()
            self._future.set_exception(error)

    def is_done(self) -> bool:
        return self._owner != os.getpid() or self._future.done()

    def result(self) -> Any:
        """Wait for it. The result is None if it failed, so the owner will meet the error itself."""
        if self._owner != os.getpid() or self._future.exception():
            return None
        return self._future.result()
