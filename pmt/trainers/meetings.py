"""Barriers among the trainers, which are the ranks of torch.distributed or just this process.

A meeting is one small all-reduce. It shows whether the trainers all came for the same purpose, with
no error and no value (a note) to share. Only if not do they also exchange `messages`.
"""

from __future__ import annotations

import contextlib
import threading
import zlib
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from pmt.errors import Error, ShardError
from pmt.store.sharded.session import Session
from pmt.trainers import gate, messages, watchdog

T = TypeVar("T")

# Long, since one trainer may save or evaluate meanwhile. A trainer that dies ends the wait at once,
# and the watchdog ends it if one is blocked.
_PATIENCE = timedelta(days=1)
_SUSPICION_SECONDS = 1  # a longer wait suggests that the others are in a poll


class Meetings:
    # Set while rank 0 acts for all. The others are waiting, so a meeting on any store would hang.
    _acting = False

    def __init__(self, timeout: float, purpose: str = "start shards") -> None:
        several = watchdog.has_peers()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if several else (0, 1)
        self.timeout = timeout
        self._suspicion = timedelta(seconds=max(0.01, min(_SUSPICION_SECONDS, timeout / 4)))
        self._session: Session | None = None  # the latest, in which the watchdog may take a turn
        self._turn_lock = threading.RLock()
        self._meetings = self._polls = 0  # those begun; polls count from the latest meeting
        self._group = None
        if several:
            self._number = gate.assemble(purpose, timeout)
            # The default group may be NCCL's, and is busy with dense gradients during backward.
            self._group = dist.new_group(backend="gloo", timeout=_PATIENCE)
            watchdog.answers[self._number] = self._stand_in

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
        with self._turn_lock:
            if turn is None and session is not None:
                turn = next(session.turns)
            while True:
                records = self._gather(session, turn, purpose, note, despite_loss)
                if records is None:
                    return [None] * self.size
                purposes, notes, losses, persistent = zip(*records, strict=True)
                if session is None or not any(losses):
                    break
                session.loss = next(filter(None, losses))
                if not despite_loss:
                    raise ShardError(session.loss)
                if all(persistent):
                    break
        for each in (note, *notes):
            _raise_or_return(each)
        for rank, other in enumerate(purposes):
            if other != purposes[0]:
                raise Error(
                    f"trainer 0 wants to {purposes[0]}, but trainer {rank} wants to {other}; "
                    f"{watchdog.RULE}, and in the same way"
                )
        return list(notes)

    def _gather(
        self, session: Session | None, turn: int | None, purpose: str, note: Any, persistent: bool
    ) -> list[Any] | None:
        """Every trainer's record, or None if they all have the same purpose and no news."""
        loss, digest = session and session.loss, zlib.crc32(purpose.encode())
        signs = torch.tensor([digest, -digest, bool(loss) or note is not None], device="cpu")
        wait = self._wait(purpose, has_turn=session is not None)
        self._meetings, self._polls = self._meetings + 1, 0
        with _losing_a_trainer(purpose), watchdog.waiting(wait, self.timeout):
            work = dist.all_reduce(signs, dist.ReduceOp.MAX, self._group, async_op=True)
            with contextlib.suppress(RuntimeError):  # a real failure is raised again below
                work.wait(self._suspicion)
            if session is not None and not work.is_completed():
                session.links.tell(("absent", (turn, self.rank, self.size, None)))
            work.wait()
        if signs.tolist() == [digest, -digest, 0]:
            return None
        own = purpose, note, loss, persistent
        if isinstance(message := attempt(lambda: messages.encode(own)), Exception):
            own = purpose, message, loss, persistent
            message = messages.encode(own)
        with _losing_a_trainer(purpose):
            received = self._exchange(message)
        return [own if r == self.rank else messages.decode(m) for r, m in enumerate(received)]

    def _exchange(self, message: torch.Tensor) -> list[torch.Tensor]:
        sizes = torch.zeros(self.size, 1, dtype=torch.int64, device="cpu")
        dist.all_gather(list(sizes), sizes.new_tensor([len(message)]), self._group)
        # Each fills its own stretch of zeros. An all-gather would pad all to the longest.
        joined = message.new_zeros(int(sizes.sum()))
        received = list(joined.split(sizes.flatten().tolist()))
        received[self.rank].copy_(message)
        dist.all_reduce(joined, dist.ReduceOp.SUM, self._group)
        return received

    @contextlib.contextmanager
    def polling(self, purpose: str) -> Iterator[None]:
        """Mark a turn in which this trainer waits for the others on the shards."""
        if self.size == 1:
            yield
            return
        with self._turn_lock:
            wait = self._wait(purpose, has_turn=True)
            self._polls += 1
            with watchdog.waiting(wait, self.timeout):
                yield

    def _wait(self, purpose: str, has_turn: bool) -> watchdog.Wait:
        return watchdog.Wait(self._number, [self._meetings, self._polls], has_turn, purpose)

    def _stand_in(self, wait: watchdog.Wait, error: Error) -> None:
        """Take the turn that this blocked trainer has missed, and bring an error to it.

        So the trainers that wait raise it, and all have still taken the same number of turns.
        """
        if not self._turn_lock.acquire(blocking=False):
            return
        try:
            if wait.position == [self._meetings, self._polls]:
                session = self._session if wait.has_turn else None
                attempt(lambda: self.meet(session, wait.purpose, error, despite_loss=True))
        finally:
            self._turn_lock.release()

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

    def end(self) -> None:
        """Free the group. All trainers have left their last meeting, or are about to."""
        if self._group is not None and dist.is_initialized():
            del watchdog.answers[self._number]
            dist.destroy_process_group(self._group)


@contextlib.contextmanager
def _losing_a_trainer(purpose: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ShardError(f"another trainer is lost, as this one came to {purpose}") from error


def attempt(action: Callable[[], T]) -> T | Exception:
    try:
        return action()
    except Exception as error:
        return error


def _raise_or_return(note: Any) -> Any:
    if isinstance(note, BaseException):
        raise note
    return note
