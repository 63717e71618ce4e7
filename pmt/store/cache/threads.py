"""The threads that work ahead for the caches. Ctrl-C waits, since it can break a future's lock."""

import concurrent.futures
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from pmt.background import use_one_core
from pmt_kernels.signals import uninterrupted

_pools: dict[bool, ThreadPoolExecutor] = {}
os.register_at_fork(after_in_child=_pools.clear)


class Ahead:
    """Work that another thread has started, and that its owner can do without."""

    def __init__(self, task: Callable[[], object], *, locks: bool = False) -> None:
        """A task that `locks` tables has a thread apart, since their users wait for the others."""
        self._owner = os.getpid()
        if locks not in _pools:
            pool = ThreadPoolExecutor(1 if locks else 3, "pmt-cache", use_one_core)
            _pools.setdefault(locks, pool)
        try:
            self._future = uninterrupted(lambda: _pools[locks].submit(task))
        except RuntimeError as error:  # the program is ending, or may have no more threads
            self._future = Future()
            self._future.set_exception(error)

    def wait(self, seconds: float | None) -> bool:
        """Whether it has ended within that time."""
        if self._owner != os.getpid():
            return True
        return bool(uninterrupted(lambda: concurrent.futures.wait([self._future], seconds)).done)

    def result(self) -> Any:
        """Wait for it. The result is None if it failed, so the owner will meet the error itself."""
        if self._owner != os.getpid() or uninterrupted(self._future.exception):
            return None
        return uninterrupted(self._future.result)
