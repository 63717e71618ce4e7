"""A barrier in torch.distributed's store, which needs no process group and can be aborted.

The ranks pass it before they make a group. Torch's `new_group` cannot be aborted, and one rank's
extra call would pair up with the others' next one.
"""

import contextlib
import itertools
import math
import time
from collections.abc import Iterator

import torch.distributed as dist

from pmt.errors import Error, ShardError
from pmt.internals import default_store
from pmt.store.sharded.group import watchdog
from pmt.store.sharded.group.watchdog import Wait

_NO_GROUP = -1
_PASSED = "passed"


def wait_for_all(purpose: str, timeout: float) -> int:
    """Wait for all ranks, and return the number of the group that they are about to make."""
    number = dist.get_pg_count()
    with as_lost_trainer(purpose, dist.DistError):
        watchdog.start()
        attempts = (Wait(_NO_GROUP, [number, n], False, purpose) for n in itertools.count())
        wait = next(each for each in attempts if _outcome(each) in (None, _PASSED))
        try:
            _wait(wait, timeout)
        except KeyboardInterrupt:
            _decide(wait, f"trainer {dist.get_rank()} was interrupted as it came to {purpose}")
            raise
        outcome = _outcome(wait)
    if outcome != _PASSED:
        raise Error(outcome)
    return number


@contextlib.contextmanager
def as_lost_trainer(purpose: str, failure: type[Exception] = RuntimeError) -> Iterator[None]:
    try:
        yield
    except failure as error:
        raise ShardError(f"another trainer is lost, as this one came to {purpose}") from error


def _wait(wait: Wait, timeout: float) -> None:
    if default_store().add(_key(wait, "present"), 1) >= dist.get_world_size():
        _decide(wait, _PASSED)
    deadline, pause = time.monotonic() + 0.9 * timeout, 0.001
    with watchdog.waiting(wait, timeout):
        while _outcome(wait) is None:
            time.sleep(pause := min(2 * pause, 0.05))
            if time.monotonic() > deadline:
                deadline = math.inf
                _give_up_on_unwatched(wait)


def _give_up_on_unwatched(wait: Wait) -> None:
    """A rank that has no watchdog yet cannot say whether it is blocked, so it gets a time limit.

    The first rank is exempt, since it is the one that works alone, as in preparing data.
    """
    if late := [rank for rank in range(1, dist.get_world_size()) if not watchdog.is_watched(rank)]:
        _decide(
            wait,
            f"trainer {dist.get_rank()} wants to {wait.purpose}, but trainer {late[0]} did not "
            f"come in time; {watchdog.RULE}. If it is only slow, call dist.barrier() first",
        )


def _key(wait: Wait, name: str) -> str:
    number, attempt = wait.position
    return f"pmt/rendezvous/{number}/{attempt}/{name}"


def _outcome(wait: Wait) -> str | None:
    store, key = default_store(), _key(wait, "outcome")
    return store.get(key).decode() if store.check([key]) else None


def _decide(wait: Wait, outcome: object) -> None:
    """End an attempt. Only its first outcome counts, so all ranks get the same."""
    default_store().compare_set(_key(wait, "outcome"), "", str(outcome))


watchdog.handlers[_NO_GROUP] = _decide
