"""A shard's side of a round of voting: it waits for every trainer's vote, and then acts once.

Rounds average gradients, and are the first phase of a commit. A trainer gives each round and each
barrier the next sequence number, so equal numbers must mean the same thing on all trainers.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from pmt.errors import Error, ShardError
from pmt.store import blocks
from pmt.store.base import Table
from pmt.store.sharded.outcomes import memoised

T = TypeVar("T")

Voter = tuple[int, int, int, str | None]
"""(sequence number, rank, number of trainers, purpose). The purpose is None at a barrier."""

# Trainers on different kinds of CPU may round a number such as a clipping factor differently.
_TOLERANCE = 1e-5

_DIFFERENT = (
    "the trainers share one copy of each table, but want to change it with different tables or "
    "values. Give them all the same settings. If this is a step, wrap the model in "
    "pmt.DistributedDataParallel, and run the last backward before it outside no_sync()"
)


class OutOfStep(Error):
    """The trainers have different purposes for one sequence number."""


class Proposal(NamedTuple):
    """One trainer's description of a change to shared tables. Its keys are this shard's."""

    key: int  # by which the trainer will commit the change
    digest: bytes  # a hash of the change without its floats, which must be equal for all
    numbers: Tensor | None  # those floats, which must be close
    reads: Sequence[int]  # the trainer's private tables that it reads, which must be close too
    writes: Sequence[int]  # the trainer's private tables that it turns into shared ones


class _Round:
    def __init__(self) -> None:
        self.purposes: set[str | None] = set()
        self.votes: dict[int, Any] = {}
        self.decide: Callable[[], Any] | None = None


class Rounds:
    """A shard's open rounds. Callers hold `lock`, which is released while they wait."""

    def __init__(self, lock: threading.Lock) -> None:
        self._changed = threading.Condition(lock)
        self._open: dict[int, _Round] = {}
        self._aborted: str | None = None  # the cause

    def vote(self, voter: Voter, vote: Any, decide: Callable[[list[Any]], T]) -> T:
        """Wait for every trainer's vote. Then `decide` gets them in rank order, once for all."""
        current, size = self.enter(voter, vote), voter[2]
        votes = current.votes
        self._changed.wait_for(lambda: len(votes) == size or self._aborted)
        if len(votes) < size:
            raise ShardError(self._aborted)
        if len(current.purposes) > 1:
            raise OutOfStep()
        if current.decide is None:
            current.decide = memoised(lambda: decide([votes[rank] for rank in range(size)]))
        return current.decide()

    def enter(self, voter: Voter, vote: Any = None) -> _Round:
        """Record a vote, or that a trainer is at a barrier, which fails a round of that number."""
        sequence, rank, size, purpose = voter
        current = self._open.setdefault(sequence, _Round())
        current.purposes.add(purpose)
        current.votes[rank] = vote
        if len(current.votes) == size:
            del self._open[sequence]
            if current.purposes != {None}:  # a notice of a barrier may overtake an earlier vote
                self._open = {n: other for n, other in self._open.items() if n > sequence}
            self._changed.notify_all()
        return current

    def abort(self, cause: str) -> None:
        """Fail every round from now on, since some trainer will never vote."""
        self._aborted = self._aborted or cause
        self._changed.notify_all()


def check_agreement(proposals: Sequence[Proposal], tables: dict[int, Table]) -> None:
    first, *others = proposals
    for other in others:
        if other.digest != first.digest or not _close(first.numbers, other.numbers):
            raise Error(_DIFFERENT)
        for ours, theirs in zip(first.reads, other.reads, strict=True):
            if not _close_tables(tables[ours], tables[theirs]):
                raise Error(_DIFFERENT)


def _close(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None:
        return a is b
    return torch.equal(a, b) or torch.allclose(a.double(), b.double(), _TOLERANCE, 0, True)


def _close_tables(a: Table, b: Table) -> bool:
    """Whether two tables hold close rows. Equal digests imply equal specs and initialisers."""
    ours, theirs = a.written(), b.written()
    if len(ours) != len(theirs):
        return False
    for ids, other in zip(*(blocks.split(x, a.spec.dim) for x in (ours, theirs)), strict=True):
        same_rows = torch.equal(blocks.as_tensor(ids), blocks.as_tensor(other))
        if not same_rows or not _close(a.read(ids), b.read(ids)):
            return False
    return True
