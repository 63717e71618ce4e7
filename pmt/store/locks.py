"""Locking the tables in use. A lazy table moves its rows when it grows, so readers lock too.

Calls queue up, and each waits for the earlier ones that use any of its tables. That takes one lock
for a call, however many tables it has, and Ctrl-C cannot leave that lock held.
"""

import functools
import itertools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from pmt.atomic import check_consistent

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Any])


class Lockable:
    """A table, or the link to a shard."""

    def shared(self) -> object:
        """An object, such as an index, that is locked with it. Others that share it must wait."""
        return self


class _Queued(NamedTuple):
    running: threading.Lock  # held until the call is over
    thread: int
    tables: Sequence[Lockable] | None  # None for all of them


_queue: list[_Queued] = []
_actions = itertools.count()


def locked(tables: Sequence[Lockable], action: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Run an action while no other thread uses `tables`.

    Within it, further calls lock nothing, so that no two threads can wait for each other. They may
    use only those tables, and new ones.
    """
    call = _Queued(threading.Lock(), threading.get_ident(), tables)
    try:
        with call.running:
            _queue.append(call)
            if len(_queue) > 1:
                _wait(call)
            check_consistent(tables)
            next(_actions)
            return action(*args, **kwargs)
    finally:
        _leave(call)


def watch() -> Callable[[], bool]:
    """Call this last in a locked action, and its result first in a later one.

    That tells whether another action began between them, and so may have changed a table.
    """
    expected = next(_actions) + 2
    return lambda: next(_actions) != expected


def locking(method: Method) -> Method:
    """Lock a table for one of its methods."""

    @functools.wraps(method)
    def call(table: Lockable, *args: Any, **kwargs: Any) -> Any:
        return locked((table,), method, table, *args, **kwargs)

    return cast(Method, call)


def _wait(call: _Queued) -> None:
    queue = _queue.copy()
    earlier = [other for other in queue[: queue.index(call)] if other.running.locked()]
    if any(other.thread == call.thread for other in earlier):
        _leave(call)
        return
    # In this order, because an earlier call may change what a table shares.
    for other in earlier:
        if _overlap(call.tables, other.tables):
            with other.running:
                pass


def _overlap(ours: Sequence[Lockable] | None, theirs: Sequence[Lockable] | None) -> bool:
    if ours is None or theirs is None:
        return True
    used = {*ours, *(table.shared() for table in ours)}
    return any(table in used or table.shared() in used for table in theirs)


def _leave(call: _Queued) -> None:
    if call in _queue:
        _queue.remove(call)


def _before_fork() -> None:
    """Wait for all calls, so that the child gets no table in the middle of one."""
    _forks.call = call = _Queued(threading.Lock(), threading.get_ident(), None)
    call.running.acquire()
    _queue.append(call)
    _wait(call)


def _after_fork() -> None:
    _leave(_forks.call)
    _forks.call.running.release()


_forks = threading.local()
os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_queue.clear)
