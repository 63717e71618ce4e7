"""Ending a wait for a trainer that can never come, as after `if rank == 0: pmt.save(...)`.

A time limit cannot tell such a trainer from one that evaluates for an hour. So each rank has a
thread. When its rank has waited long, the thread posts a notice in torch.distributed's store. The
thread of another rank reads it, and answers if its own rank is blocked: in a collective that the
waiting rank has not joined, in another of pmt's waits, or because its program has ended.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch.distributed as dist

from pmt.errors import Error
from pmt.internals import default_store
from pmt.trainers import collectives

_TICK_SECONDS = 0.25
_NOTICE = "pmt/notice"

RULE = (
    "every rank must call pmt.save, pmt.load and pmt.evict, and make and change sharded tables, "
    "at the same point of the program"
)


class Wait(NamedTuple):
    team: int  # the key of its answer
    position: list[int]  # how far the team had come, which tells a stale notice from a live one
    has_turn: bool
    purpose: str


Answer = Callable[[Wait, Error], None]

answers: dict[int, Answer] = {}
"""For each team, what ends another rank's wait with an error. It runs in the watchdog's thread."""

finished = threading.Event()
"""Set when this rank's program has ended although its process lives on."""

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
        theirs = {name: collectives.Progress(*each) for name, each in progress.items()}
        answer = answers.get(wait.team)
        if waiter != rank and answer and (obstacle := _obstacle(wait, theirs, overdue)):
            problem = f"trainer {waiter} wants to {wait.purpose}, but trainer {rank} {obstacle}"
            answer(wait, Error(f"{problem}; {RULE}"))
    for wait in overdue[:1]:
        store.set(_NOTICE, json.dumps([rank, time.monotonic(), wait, collectives.progress()]))
    return text


def _obstacle(
    wait: Wait, theirs: dict[str, collectives.Progress], overdue: list[Wait]
) -> str | None:
    if finished.is_set():
        return "has finished"
    if overdue:
        return None if overdue[0].team == wait.team else f"wants to {overdue[0].purpose}"
    if collectives.waits_for(theirs):
        return "waits for it in a collective of torch.distributed, such as barrier()"
    return None
