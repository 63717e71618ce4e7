"""A poll is a barrier on a shard, which waits for every trainer's vote and then acts once.

Trainers count their *turns*: the points at which all of them must be doing the same thing. Most
are a poll on every shard. The others are meetings, which are barriers among the trainers.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from pmt.errors import Error, ShardError
from pmt.store import blocks
from pmt.store.base import Table

T = TypeVar("T")

Seat = tuple[int, int, int, str | None]
"""(turn, rank, number of trainers, purpose). The purpose is None for a trainer in a meeting."""

# Trainers on different kinds of CPU may round a number such as a clipping factor differently.
_TOLERANCE = 1e-5

DIFFERENT = (
    "the trainers share one copy of each table, but want to change it with different tables or "
    "values. Give them all the same settings. If this is a step, wrap the model in "
    "pmt.DistributedDataParallel, and run the last backward before it outside no_sync()"
)


class OutOfStep(Error):
    """The trainers came to a turn with different purposes."""


class Ballot(NamedTuple):
    """One trainer's description of a change to shared tables. Its keys are this shard's."""

    key: int  # by which the trainer will commit the change
    outline: bytes  # a hash of the change without its floats, which must be equal for all
    numbers: Tensor | None  # those floats, which must be close
    reads: Sequence[int]  # the trainer's private tables that it reads, which must be close too
    writes: Sequence[int]  # the trainer's private tables that it turns into shared ones


class _Poll:
    def __init__(self) -> None:
        self.purposes: set[str | None] = set()
        self.votes: dict[int, Any] = {}
        self.decide: Callable[[], Any] | None = None


class Polls:
    """A shard's open polls. Callers hold `lock`, which is released while they wait."""

    def __init__(self, lock: threading.Lock) -> None:
        self._changed = threading.Condition(lock)
        self._open: dict[int, _Poll] = {}
        self._abandoned: str | None = None

    def vote(self, seat: Seat, vote: Any, decide: Callable[[list[Any]], T]) -> T:
        """Wait for every trainer's vote. Then `decide` gets them in rank order, once for all."""
        poll, size = self.enter(seat, vote), seat[2]
        self._changed.wait_for(lambda: len(poll.votes) == size or self._abandoned)
        if len(poll.votes) < size:
            raise ShardError(self._abandoned)
        if len(poll.purposes) > 1:
            raise OutOfStep()
        if poll.decide is None:
            poll.decide = Once(lambda votes=poll.votes: decide([votes[r] for r in range(size)]))  # type: ignore[misc]
        result: T = poll.decide()
        return result

    def enter(self, seat: Seat, vote: Any = None) -> _Poll:
        turn, rank, size, purpose = seat
        poll = self._open.setdefault(turn, _Poll())
        poll.purposes.add(purpose)
        poll.votes[rank] = vote
        if len(poll.votes) == size:
            self._open = {later: other for later, other in self._open.items() if later > turn}
            self._changed.notify_all()
        return poll

    def abandon(self, cause: str) -> None:
        """Fail every poll from now on, since some trainer will not come."""
        self._abandoned = self._abandoned or cause
        self._changed.notify_all()


class Once:
    """An action whose first call runs it. All calls get its result or its error."""

    def __init__(self, action: Callable[[], Any]) -> None:
        self._action: Callable[[], Any] | None = action
        self._result: Any = None
        self._error: Exception | None = None

    def __call__(self) -> Any:
        action, self._action = self._action, None
        if action is not None:
            try:
                self._result = action()
            except Exception as error:
                self._error = error
        if self._error is not None:
            raise self._error
        return self._result


def check_agreement(ballots: Sequence[Ballot], tables: dict[int, Table]) -> None:
    first, *others = ballots
    for other in others:
        if other.outline != first.outline or not _close(first.numbers, other.numbers):
            raise Error(DIFFERENT)
        for ours, theirs in zip(first.reads, other.reads, strict=True):
            if not _alike(tables[ours], tables[theirs]):
                raise Error(DIFFERENT)


def _close(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None:
        return a is b
    return torch.equal(a, b) or torch.allclose(a.double(), b.double(), _TOLERANCE, 0, True)


def _alike(a: Table, b: Table) -> bool:
    """Whether two tables hold close rows. Equal outlines imply equal specs and initialisers."""
    ours, theirs = a.written(), b.written()
    if len(ours) != len(theirs):
        return False
    for ids, other in zip(*(blocks.split(x, a.spec.dim) for x in (ours, theirs)), strict=True):
        same_rows = torch.equal(blocks.as_tensor(ids), blocks.as_tensor(other))
        if not same_rows or not _close(a.read(ids), b.read(ids)):
            return False
    return True
