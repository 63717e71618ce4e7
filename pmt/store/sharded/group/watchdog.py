"""Ending a wait for a trainer that can never come, as after `if rank == 0: pmt.save(...)`.

A time limit cannot tell such a trainer from one that evaluates for an hour. So each rank has a
thread. When its rank has waited long, the thread posts a notice in torch.distributed's store. The
thread of another rank reads it, and answers if its own rank is blocked: in a collective that the
waiting rank has not joined, in another of pmt's waits, or because its program has ended.
"""

import atexit
import contextlib
import json
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch.distributed as dist

from pmt.errors import Error
from pmt.internals import default_store, process_groups, unfinished_groups

_TICK_SECONDS = 0.25
_NOTICE = "pmt/notice"

RULE = (
    "every rank must call pmt.save, pmt.load and pmt.evict, and make and change sharded tables, "
    "at the same point of the program"
)


class Wait(NamedTuple):
    group: int  # the key of its handler
    position: list[int]  # how far the group had come, which tells a stale notice from a live one
    in_session: bool  # whether it has a sequence number in the group's session
    purpose: str


handlers: dict[int, Callable[[Wait, Error], None]] = {}
"""For each group, what ends another rank's wait with an error. It runs in the watchdog's thread."""

finished = threading.Event()
"""Set when this rank's program has ended although its process lives on."""

# For each of a rank's process groups, by name: its size; the collectives, sends and receives that
# the rank has begun in it; and whether one of those collectives still waits.
_Progress = dict[str, tuple[int, int, bool]]

_waits: dict[int, tuple[Wait, float]] = {}  # by thread, with the time at which each is overdue
_thread: threading.Thread | None = None


def has_peers() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def start() -> None:
    """Watch over this rank until torch.distributed or the program ends."""
    global _thread
    if not has_peers():
        return
    default_store().set(f"pmt/watched/{dist.get_rank()}", "")
    if _thread is None or not _thread.is_alive():
        stop = threading.Event()
        _thread = threading.Thread(target=_watch, args=[stop], name="pmt-watchdog", daemon=True)
        _thread.start()
        atexit.register(_thread.join, 4 * _TICK_SECONDS)  # it must not be inside torch at the exit
        atexit.register(stop.set)


def is_watched(rank: int) -> bool:
    return bool(default_store().check([f"pmt/watched/{rank}"]))


@contextlib.contextmanager
def waiting(wait: Wait, timeout: float) -> Iterator[None]:
    """Mark a wait for the other ranks. If one of them is blocked, it ends within `timeout`."""
    thread = threading.get_ident()
    try:
        _waits[thread] = wait, time.monotonic() + timeout / 4
        yield
    finally:
        _waits.pop(thread, None)


def _watch(stop: threading.Event) -> None:
    # The store ends with torch.distributed, or with the first rank.
    with contextlib.suppress(RuntimeError, ValueError):
        last = _notice()  # the store may have outlived an earlier run
        while not stop.wait(_TICK_SECONDS) and has_peers():
            now = time.monotonic()
            overdue = [wait for wait, due in list(_waits.values()) if due < now]
            last = _exchange_notices(overdue, last)


def _notice() -> bytes | None:
    store = default_store()
    return store.get(_NOTICE) if store.check([_NOTICE]) else None


def _exchange_notices(overdue: list[Wait], last: bytes | None) -> bytes | None:
    """Answer the latest notice unless it is the `last` one, and post this rank's own."""
    store, rank, text = default_store(), dist.get_rank(), _notice()
    if text is not None and text != last:
        waiter, _, fields, progress = json.loads(text)
        wait = Wait(*fields)
        handler = handlers.get(wait.group)
        if waiter != rank and handler and (obstacle := _obstacle(wait, progress, overdue)):
            problem = f"trainer {waiter} wants to {wait.purpose}, but trainer {rank} {obstacle}"
            handler(wait, Error(f"{problem}; {RULE}"))
    for wait in overdue[:1]:
        store.set(_NOTICE, json.dumps([rank, time.monotonic(), wait, _progress()]))
    return text


def _obstacle(wait: Wait, theirs: _Progress, overdue: list[Wait]) -> str | None:
    """Why this rank can never join another's wait, or None if it still may."""
    if finished.is_set():
        return "has finished"
    if overdue:
        return None if overdue[0].group == wait.group else f"wants to {overdue[0].purpose}"
    ours = _progress()
    for name in ours.keys() & theirs.keys():
        (size, begun, unfinished), (_, they_began, they_wait) = ours[name], theirs[name]
        # Sends and receives show only in the count, which in a larger group may differ anyway.
        if (size == 2 and begun > they_began) or (unfinished and not they_wait):
            return "waits for it in a collective of torch.distributed, such as barrier()"
    return None


def _progress() -> _Progress:
    unfinished = unfinished_groups()
    return {name: (*counts, name in unfinished) for name, counts in process_groups().items()}
