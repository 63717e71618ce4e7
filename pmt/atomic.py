"""All-or-nothing changes to tables and optimizers.

A change first reserves all that it needs, which may fail but changes no value. It then runs in
`commit`, which defers Ctrl-C. If it still stops halfway, the objects that it was changing are
inconsistent: any use of them raises an error until `pmt.load` rewrites them.
"""

import _signal  # type: ignore[import-not-found]  # the wrappers in `signal` take ten times as long
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from pmt.errors import Error

T = TypeVar("T")

_STOPS = _signal.SIGINT, _signal.SIGTERM, _signal.SIGUSR1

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


def uninterrupted(action: Callable[[], T]) -> T:
    """Defer Ctrl-C until an action has ended, unless it is pressed a second time.

    Handlers of SIGTERM and SIGUSR1 are deferred too, since they are likely to save the model.
    """
    if threading.get_ident() != threading.main_thread().ident:
        return action()
    handlers = {stop: own for stop in _STOPS if callable(own := _signal.getsignal(stop))}
    held: dict[int, Any] = {}
    holding = True

    def hold(number: int, frame: Any) -> None:
        if holding and (number not in held or number != _signal.SIGINT):
            held[number] = frame
        else:
            held.pop(number, None)
            handlers[number](number, frame)

    try:
        for number in handlers:
            _signal.signal(number, hold)
        return action()
    finally:
        holding = False
        for number, handler in handlers.items():
            _signal.signal(number, handler)
        while held:
            number, frame = held.popitem()
            handlers[number](number, frame)
