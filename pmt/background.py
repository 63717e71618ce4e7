"""The writes of this process that go on after their calls have returned.

Each has a thread, which the program waits for at its end. It begins when earlier ones are over.
"""

import contextlib
import ctypes
import logging
import os
import sys
import threading
import warnings
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import torch

from pmt.errors import Error
from pmt_kernels.signals import uninterrupted

T = TypeVar("T")

MAX_PENDING = 16
_NICENESS = 10

_set_openmp_threads = getattr(ctypes.CDLL(None), "omp_set_num_threads", None)


class _Write:
    def __init__(self, caller: int | None) -> None:
        self.caller = caller  # the thread that runs it, unless it has one of its own
        self.running = threading.Lock()

    def wait(self) -> None:
        with self.running:
            pass


_writes: list[_Write] = []
_unseen: list[weakref.finalize] = []  # each warns of a failure, unless it has been asked for


class _Outcome(Future[T]):
    """It cannot be cancelled, and warns of a failure that nobody asks for."""

    def __init__(self, title: str) -> None:
        super().__init__()
        self._title, self._pid = title, os.getpid()
        self._warning: weakref.finalize | None = None
        self.set_running_or_notify_cancel()

    def fail(self, error: BaseException) -> None:
        message = f"{self._title} failed in the background: {type(error).__name__}: {error}"
        logging.getLogger("pmt").error("%s", message)
        self._warning = weakref.finalize(self, _warn, message)  # which also runs at the exit
        _unseen.append(self._warning)
        self.set_exception(error)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if self._pid != os.getpid() and not self.done():
            raise Error(f"{self._title} goes on in the process from which this one was forked")
        error = super().exception(timeout)
        if self._warning:
            self._warning.detach()
        return error

    def result(self, timeout: float | None = None) -> T:
        self.exception(timeout)
        return super().result()


def _warn(message: str) -> None:
    try:
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    except RuntimeWarning as warning:  # raising it would stop the next save too
        warnings.showwarning(warning, RuntimeWarning, __file__, 0)


def start(title: str, write: Callable[[], T]) -> Future[T]:
    """Run a write in a thread, after all that have been started or run before it."""
    own, futures = _Write(None), [future := _Outcome[T](title)]
    earlier = [each for each in _writes.copy() if each.caller != threading.get_ident()]

    def finish(_: object = None) -> None:
        _writes.remove(own)
        own.running.release()

    def work() -> None:
        yield_to_training()
        for each in earlier:
            each.wait()
        try:
            result = write()
        except BaseException as error:
            futures.pop().fail(error)  # popped, since the traceback keeps this frame
        else:
            futures.pop().set_result(result)

    def begin() -> None:
        own.running.acquire()
        _writes.append(own)
        future.add_done_callback(finish)  # before the user's, which may then save or load
        try:
            threading.Thread(target=work, name="pmt-writer", daemon=False).start()
        except RuntimeError:
            finish()
            raise

    uninterrupted(begin)
    return future


def run(write: Callable[[], T], when_queued: Callable[[], None]) -> T:
    """Run a write in this thread, after those that have been started."""
    own = _Write(threading.get_ident())
    try:
        with own.running:
            earlier = _in_threads()
            _writes.append(own)
            when_queued()
            for each in earlier:
                each.wait()
            return write()
    finally:
        if own in _writes:
            _writes.remove(own)


def finished(title: str, write: Callable[[], T]) -> Future[T]:
    """Run a write now, for a caller that expects a future."""
    futures = [_Outcome[T](title)]
    try:
        futures[0].set_result(write())
    except Exception as error:
        futures[0].fail(error)
    return futures.pop()


def _in_threads() -> list[_Write]:
    return [each for each in _writes.copy() if each.caller is None]


def wait(leave: int = 0) -> None:
    """Wait for the writes that have been started, but for the last few."""
    writes = _in_threads()
    for each in writes[: max(0, len(writes) - leave)]:
        each.wait()


def is_idle() -> bool:
    return not _writes


def is_available() -> bool:
    """It is not in an exit handler, by when Python has stopped waiting for threads."""
    main = threading.main_thread()
    return threading.current_thread() is not main or main.is_alive()


def warn_of_failures() -> None:
    """Of those that nobody has asked for so far."""
    with contextlib.suppress(IndexError):
        while True:
            _unseen.pop(0)()


def yield_to_training() -> None:
    """Lower the priority of this thread, and of those that it starts. That cannot be undone."""
    if sys.platform == "linux":  # elsewhere it would be the whole process's
        with contextlib.suppress(OSError):
            os.nice(_NICENESS)
    use_one_core()


def use_one_core() -> None:
    """Keep torch's ops in this thread from starting a second team of threads."""
    if _set_openmp_threads and torch.get_num_threads() > 1:  # which first sets this thread up
        _set_openmp_threads(1)


def in_yielding_thread(action: Callable[[], T]) -> T:
    future: Future[Any] = Future()

    def work() -> None:
        yield_to_training()
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, name="pmt-writer").start()
    return future.result()


def _after_fork() -> None:
    _writes.clear()
    while _unseen:
        _unseen.pop().detach()


os.register_at_fork(after_in_child=_after_fork)
