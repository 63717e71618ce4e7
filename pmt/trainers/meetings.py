"""Barriers among the trainers, which are the ranks of torch.distributed or just this process.

A meeting is one small all-reduce. It shows whether the trainers all came for the same purpose, with
no error and no value (a note) to share. Only if not do they also gather pickled objects.
"""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from pmt.errors import Error, ShardError
from pmt.store.sharded.session import Session
from pmt.store.sharded.worker import portable

T = TypeVar("T")

# Long, since one trainer may save or evaluate meanwhile. A trainer that dies ends the wait at once.
_PATIENCE = timedelta(days=1)
_SUSPICION = timedelta(seconds=1)  # a longer wait suggests that the others are in a poll


class Meetings:
    # Set while rank 0 acts for all. The others are waiting, so a meeting on any store would hang.
    _acting = False

    def __init__(self) -> None:
        several = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if several else (0, 1)
        # The default group may be NCCL's, and is busy with dense gradients during backward.
        self._group = dist.new_group(backend="gloo", timeout=_PATIENCE) if several else None

    @property
    def alone(self) -> bool:
        return self.size == 1 or Meetings._acting

    def meet(
        self,
        session: Session | None,
        purpose: str,
        note: Any = None,
        *,
        despite_loss: bool = False,
        turn: int | None = None,
    ) -> list[Any]:
        """Wait for all trainers, and return their notes. If a note is an exception, all raise it.

        If any trainer has lost a shard, all raise `ShardError`, except those that came with
        `despite_loss`. Those keep waiting until the others have caught the error and joined them.
        """
        if self.alone:
            return [_raise_or_return(note)]
        if turn is None and session is not None:
            turn = next(session.turns)
        while True:
            records = self._gather(session, turn, purpose, note, despite_loss)
            if records is None:
                return [None] * self.size
            purposes, notes, losses, persistent = zip(*records, strict=True)
            if session is not None and any(losses):
                session.loss = next(filter(None, losses))
                if not despite_loss:
                    raise ShardError(session.loss)
                if not all(persistent):
                    continue
            _raise_or_return(note)
            for other in notes:
                _raise_or_return(other)
            for rank, other in enumerate(purposes):
                if other != purposes[0]:
                    raise Error(
                        f"trainer 0 wants to {purposes[0]}, but trainer {rank} wants to {other}; "
                        "all trainers must make and change sharded tables in the same way and order"
                    )
            return list(notes)

    def _gather(
        self, session: Session | None, turn: int | None, purpose: str, note: Any, persistent: bool
    ) -> list[Any] | None:
        """Every trainer's record, or None if they all have the same purpose and no news."""
        loss, digest = session and session.loss, zlib.crc32(purpose.encode())
        signs = torch.tensor([digest, -digest, bool(loss) or note is not None], device="cpu")
        records: list[Any] = [None] * self.size
        try:
            work = dist.all_reduce(signs, dist.ReduceOp.MAX, self._group, async_op=True)
            with contextlib.suppress(RuntimeError):  # a real failure is raised again below
                work.wait(_SUSPICION)
            if session is not None and not work.is_completed():
                session.links.tell(("absent", (turn, self.rank, self.size, None)))
            work.wait()
            if signs.tolist() == [digest, -digest, 0]:
                return None
            shown = portable(note) if isinstance(note, BaseException) else note
            dist.all_gather_object(records, (purpose, shown, loss, persistent), self._group)
        except RuntimeError as error:
            raise ShardError(f"another trainer is lost, as this one came to {purpose}") from error
        return records

    def first(self, session: Session | None, action: Callable[[], T]) -> T:
        """Run `action` in the first trainer, and give its result or its exception to all."""
        if self.alone:
            return action()
        outcome: Any = None
        if self.rank == 0:
            Meetings._acting = True
            try:
                outcome = attempt(action)
            finally:
                Meetings._acting = False
        result: T = self.meet(session, "share a result", outcome, despite_loss=True)[0]
        return result

    def end(self, session: Session) -> None:
        if self._group is not None and dist.is_initialized():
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
