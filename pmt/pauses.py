"""Keeping other threads from changing a model, for as long as it takes to fix its state.

A change registers itself and then looks for pauses, and a pause does the same the other way round.
So one always sees the other, and a change that meets no pause takes no lock.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")

Subject = Callable[[], object]
"""Gives what a change writes to, or None once the change is over."""

POLL_SECONDS = 0.001

pending: list["Pause"] = []
_changes: dict[object, tuple[int, Subject]] = {}  # each with its thread


class Pause:
    """One thread's hold on the changes whose subjects it `concerns`."""

    def __init__(self, concerns: Callable[[object], bool]) -> None:
        self.concerns, self.thread = concerns, threading.get_ident()
        self.due: set[int] = set()  # the threads that are to stop at their next `stopping_point`
        self.stopped: set[int] = set()
        self.enforced = False
        self.lasting = threading.Lock()

    @contextmanager
    def requested(self) -> Iterator[None]:
        try:
            with self.lasting:
                pending.append(self)
                try:
                    yield
                finally:
                    self.enforced = False
                    self.due.clear()
        finally:
            if self in pending:
                pending.remove(self)

    def enforce(self) -> None:
        """Make new changes wait, and wait for those that are running."""
        self.enforced = True
        while self.changes().keys() - {self.thread}:
            time.sleep(POLL_SECONDS)

    def changes(self) -> dict[int, list[object]]:
        """The subjects of the running changes that it concerns, by thread."""
        found: dict[int, list[object]] = {}
        for thread, subject in _changes.copy().values():
            if self.concerns(own := subject()):
                found.setdefault(thread, []).append(own)
        return found

    def wait(self) -> None:
        with self.lasting:
            pass


def stopping_point() -> None:
    """The caller is between two iterations, if any pause is due and it is not within a change."""
    thread = threading.get_ident()
    for pause in pending.copy():
        if thread in pause.due and thread not in pause.changes():
            try:
                pause.stopped.add(thread)
                pause.wait()
            finally:
                pause.stopped.discard(thread)


def changing(subject: object, action: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Run an action that no pause may see halfway."""

    def key() -> object:
        return subject

    try:
        begin(key, key)
        return action(*args, **kwargs)
    finally:
        _changes.pop(key, None)


def begin(key: object, subject: Subject) -> None:
    """Register a change, once no pause is in its way."""
    _changes[key] = change = threading.get_ident(), subject
    while pending and (pause := _in_the_way(*change)):
        del _changes[key]
        pause.wait()
        _changes[key] = change


def end(key: object) -> None:
    _changes.pop(key, None)


def _in_the_way(thread: int, subject: Subject) -> Pause | None:
    for pause in pending.copy():
        applies = pause.enforced and pause.thread != thread and pause.concerns(subject())
        # Within another of this thread's changes, the pause is still waiting for that one.
        if applies and len(pause.changes().get(thread, ())) < 2:
            return pause
    return None


def _after_fork() -> None:
    pending.clear()
    _changes.clear()


os.register_at_fork(after_in_child=_after_fork)
