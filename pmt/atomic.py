"""All-or-nothing changes to tables and optimizers.

A change first reserves all that it needs, which may fail but changes no value. It then runs in
`commit`, which defers Ctrl-C. If it still stops halfway, the objects that it was changing are
inconsistent: any use of them raises an error until `pmt.load` rewrites them.
"""

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from pmt.errors import Error
from pmt_kernels.signals import uninterrupted

T = TypeVar("T")

_inconsistent = weakref.WeakKeyDictionary[object, str]()  # each with its cause
_running: dict[int, tuple[str, Sequence[object]]] = {}  # by thread


def commit(what: str, objects: Sequence[object], change: Callable[[], T]) -> T:
    """Run a change of some tables and optimizers, which are inconsistent if it stops early."""
    thread = threading.get_ident()

    def guarded() -> T:
        try:
            _running[thread] = what, objects
            return change()
        except BaseException as error:
            _inconsistent.update(dict.fromkeys(objects, f"{what} was stopped halfway by {error!r}"))
            raise
        finally:
            _running.pop(thread, None)

    return uninterrupted(guarded)


def check_consistent(objects: Iterable[object]) -> None:
    if _inconsistent.data:  # type: ignore[attr-defined]  # its own `__len__` is slow
        for each in objects:
            if cause := _inconsistent.get(each):
                raise Error(
                    f"{cause}, so the model is partly old and partly new; "
                    "restore it and its optimizer from a checkpoint with pmt.load"
                )


def mark_consistent(objects: Iterable[object]) -> None:
    """Allow the use of some tables and optimizers again, since the caller will rewrite them."""
    for each in objects:
        _inconsistent.pop(each, None)


def _after_fork() -> None:
    """Other threads do not survive a fork, so the changes that they were making never finish."""
    for thread in _running.keys() - {threading.get_ident()}:
        what, objects = _running.pop(thread)
        _inconsistent.update(dict.fromkeys(objects, f"this process was forked during {what}"))


os.register_at_fork(after_in_child=_after_fork)


def holding(lock: AbstractContextManager[Any], action: Callable[[], T]) -> T:
    """Run an action under a lock that the threads of a save in a signal's handler would need."""

    def run() -> T:
        with lock:
            return action()

    return uninterrupted(run)
