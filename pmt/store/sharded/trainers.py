"""The trainers that share a store: the ranks of torch.distributed, or just this process.

All of them run the same program. Where it would change what they share, they meet, check that they
agree, and let the first one do it while the others wait.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from pmt.errors import Error, ShardError
from pmt.store.sharded.session import Session
from pmt.store.sharded.worker import portable

T = TypeVar("T")

# The others wait while one saves or evaluates. A trainer that dies ends the wait at once.
_PATIENCE = timedelta(days=1)


class Trainers:
    # While the first trainer acts for all, it must not try to meet them, for any store.
    _acting = False

    def __init__(self) -> None:
        several = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if several else (0, 1)
        # The default group may be NCCL's, and is busy with dense gradients during backward.
        self._group = dist.new_group(backend="gloo", timeout=_PATIENCE) if several else None

    @property
    def alone(self) -> bool:
        return self.size == 1 or Trainers._acting

    def meet(
        self,
        session: Session | None,
        purpose: str,
        note: Any = None,
        *,
        despite_loss: bool = False,
    ) -> list[Any]:
        """Wait for all trainers, and return their notes. An exception as a note is raised by all.

        A loss that one of them has seen becomes known to all. A trainer that comes `despite_loss`
        then waits on, until the others have had their `ShardError` and followed it.
        """
        if self.alone:
            return [_raise_or_return(note)]
        shown = portable(note) if isinstance(note, BaseException) else note
        while True:
            records: list[Any] = [None] * self.size
            own = (purpose, shown, session and session.loss, despite_loss)
            dist.all_gather_object(records, own, self._group)
            purposes, notes, losses, persistent = zip(*records, strict=True)
            if session is not None and any(losses):
                session.loss = next(filter(None, losses))
                if not despite_loss:
                    raise ShardError(session.loss)
                if not all(persistent):
                    continue
            _raise_or_return(note)
            for rank, other in enumerate(purposes):
                if other != purposes[0]:
                    raise Error(
                        f"trainer 0 wants to {purposes[0]}, but trainer {rank} wants to {other}; "
                        "all trainers must make and change sharded tables in the same way and order"
                    )
            return [_raise_or_return(other) for other in notes]

    def first(self, session: Session | None, action: Callable[[], T]) -> T:
        """Run `action` in the first trainer, and give its result or its exception to all."""
        if self.alone:
            return action()
        outcome: Any = None
        if self.rank == 0:
            Trainers._acting = True
            try:
                outcome = attempt(action)
            finally:
                Trainers._acting = False
        return self.meet(session, "share a result", outcome, despite_loss=True)[0]

    def part(self, session: Session) -> None:
        """Wait until no trainer needs the shards. One that is failing cannot count on the rest."""
        if self._group is not None and dist.is_initialized() and sys.exception() is None:
            self.meet(session, "close the storage", despite_loss=True)
            dist.destroy_process_group(self._group)


def attempt(action: Callable[[], T]) -> T | Exception:
    try:
        return action()
    except Exception as error:
        return error


def _raise_or_return(note: Any) -> Any:
    if isinstance(note, BaseException):
        raise note
    return note
