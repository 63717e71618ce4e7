"""Working on several files or tables at once.

Ctrl-C can leave `concurrent.futures` and `threading.Thread` with a lock held, and so hang the
program. Only plain locks are used here.
"""

import _thread
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from pmt.internals import current_streams

T = TypeVar("T")


def in_parallel(
    function: Callable[..., T], calls: Iterable[tuple[Any, ...]], threads: int
) -> list[T]:
    """Give the result of each call. After an error, calls that have not begun are dropped.

    All calls put their GPU work on the caller's streams. So it follows what the caller has queued,
    and comes before what the caller queues next.
    """
    streams = current_streams()
    pending = deque(enumerate(calls))
    results: dict[int, T] = {}
    errors: list[BaseException] = []

    def work() -> None:
        while not errors:
            try:
                number, arguments = pending.popleft()
            except IndexError:
                return
            results[number] = function(*arguments)

    def assist(busy: _thread.LockType) -> None:
        with busy:
            try:
                for stream in streams:  # a new thread starts on the default ones
                    torch.accelerator.set_stream(stream)
                work()
            except BaseException as error:
                errors.append(error)

    helpers = [_thread.allocate_lock() for _ in range(min(threads, len(pending)) - 1)]
    try:
        for busy in helpers:
            _thread.start_new_thread(assist, (busy,))
        work()
    finally:
        pending.clear()
        for busy in helpers:
            with busy:
                pass
    if errors:
        raise errors[0]
    return [results[number] for number in sorted(results)]
