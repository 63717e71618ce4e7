"""Barriers among the trainers, which are the ranks of torch.distributed or just this process.

At a barrier each trainer sends every other one number. It shows whether all came for the same
purpose, with no error or value for the others. If not, they also exchange `messages`.
"""

import contextlib
import hashlib
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from pmt.errors import Error, ShardError
from pmt.store.sharded.group import messages, rendezvous, watchdog
from pmt.store.sharded.outcomes import raise_or_return, result_or_error
from pmt.store.sharded.session import Session

T = TypeVar("T")

TIMEOUT = 60.0

# Long, since one trainer may save or evaluate meanwhile. A trainer that dies ends the wait at once,
# and the watchdog ends it if one is blocked.
_GLOO_TIMEOUT = timedelta(days=1)
_NOTIFY_SECONDS = 1  # a longer wait suggests that the others are voting on the shards instead


class TrainerGroup:
    """All trainers make one together, and then call its methods in the same order.

    A `purpose` completes "trainer 0 wants to" in errors. A barrier that is given a `session` takes
    its next sequence number, and spreads the news of a lost shard.
    """

    # Set while rank 0 acts for all. The others are waiting, so a barrier in any group would hang.
    _acting = False

    def __init__(self, timeout: float, purpose: str = "start shards") -> None:
        several = watchdog.has_peers()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if several else (0, 1)
        self.timeout = timeout
        self._notify_after = timedelta(seconds=max(0.01, min(_NOTIFY_SECONDS, timeout / 4)))
        self._session: Session | None = None  # the latest, for a barrier that the watchdog joins
        self._lock = threading.RLock()
        self._barriers = self._votes = 0  # those begun; votes count from the latest barrier
        self._group = None
        if several:
            self._number = rendezvous.wait_for_all(purpose, timeout)
            # The default group may be NCCL's, and is busy with dense gradients during backward.
            self._group = dist.new_group(backend="gloo", timeout=_GLOO_TIMEOUT)
            watchdog.handlers[self._number] = self._join_with_error

    @property
    def alone(self) -> bool:
        return self.size == 1 or TrainerGroup._acting

    def barrier(
        self,
        session: Session | None,
        purpose: str,
        value: Any = None,
        *,
        despite_loss: bool = False,
        sequence: int | None = None,
        expect_equal: bool = False,
    ) -> list[Any]:
        """Wait for all trainers, and return their values. If one is an exception, all raise it.

        If any trainer has lost a shard, all raise `ShardError`, except those that came with
        `despite_loss`. Those keep waiting until the others have caught the error and joined them.

        With `expect_equal`, the value is a string, and is sent only if the trainers' differ.
        """
        if self.alone:
            return [raise_or_return(value)]
        usual = value if expect_equal else None
        with self._lock:
            if sequence is None and session is not None:
                sequence = next(session.sequence)
            while True:
                records = self._gather(session, sequence, purpose, value, despite_loss, usual)
                if records is None:
                    return [usual] * self.size
                purposes, values, losses, staying = zip(*records, strict=True)
                if session is None or not any(losses):
                    break
                session.loss = next(filter(None, losses))
                if not despite_loss:
                    raise ShardError(session.loss)
                if all(staying):
                    break
        for each in (value, *values):
            raise_or_return(each)
        for rank, other in enumerate(purposes):
            if other != purposes[0]:
                raise Error(
                    f"trainer 0 wants to {purposes[0]}, but trainer {rank} wants to {other}; "
                    f"{watchdog.RULE}, and in the same way"
                )
        return list(values)

    def _gather(
        self,
        session: Session | None,
        sequence: int | None,
        purpose: str,
        value: Any,
        stays: bool,
        usual: str | None,
    ) -> list[Any] | None:
        """Every trainer's record, or None if all have the same purpose and nothing to report."""
        loss, hashed = session and session.loss, hashlib.blake2b(f"{purpose}{usual}".encode())
        digest = -1 if loss or value is not usual else int.from_bytes(hashed.digest()[:7])
        ours, theirs = torch.full((2, self.size), digest, device="cpu")
        wait = self._wait(purpose, in_session=session is not None)
        self._barriers, self._votes = self._barriers + 1, 0
        with rendezvous.as_lost_trainer(purpose), watchdog.waiting(wait, self.timeout):
            # An all-reduce would take two hops for each trainer, one after another.
            work = dist.all_to_all_single(theirs, ours, group=self._group, async_op=True)
            with contextlib.suppress(RuntimeError):  # a real failure is raised again below
                work.wait(self._notify_after)
            if session is not None and not work.is_completed():
                session.links.notify(("enter", (sequence, self.rank, self.size, None)))
            work.wait()
        if digest >= 0 and set(theirs.tolist()) == {digest}:
            return None
        own = purpose, value, loss, stays
        if isinstance(message := result_or_error(lambda: messages.encode(own)), Exception):
            own = purpose, message, loss, stays
            message = messages.encode(own)
        with rendezvous.as_lost_trainer(purpose):
            received = self._exchange(message)
        return [own if r == self.rank else messages.decode(m) for r, m in enumerate(received)]

    def _exchange(self, message: torch.Tensor) -> list[torch.Tensor]:
        sizes = torch.zeros(self.size, 1, dtype=torch.int64, device="cpu")
        dist.all_gather(list(sizes), sizes.new_tensor([len(message)]), self._group)
        # Each fills its own slice of the zeros. An all-gather would pad all to the longest.
        joined = message.new_zeros(int(sizes.sum()))
        received = list(joined.split(sizes.flatten().tolist()))
        received[self.rank].copy_(message)
        dist.all_reduce(joined, dist.ReduceOp.SUM, self._group)
        return received

    def _wait(self, purpose: str, in_session: bool) -> watchdog.Wait:
        return watchdog.Wait(self._number, [self._barriers, self._votes], in_session, purpose)

    def _join_with_error(self, wait: watchdog.Wait, error: Error) -> None:
        """Enter a barrier on behalf of this blocked trainer, with an error for those that wait.

        They raise it, and all trainers' sequence numbers still match.
        """
        if not self._lock.acquire(blocking=False):
            return
        try:
            if wait.position == [self._barriers, self._votes]:
                session = self._session if wait.in_session else None
                with contextlib.suppress(Exception):
                    self.barrier(session, wait.purpose, error, despite_loss=True)
        finally:
            self._lock.release()

    def run_on_first(self, session: Session | None, action: Callable[[], T]) -> T:
        """Run `action` on rank 0, and give its result or its exception to all."""
        if self.alone:
            return action()
        outcome: Any = None
        if self.rank == 0:
            TrainerGroup._acting = True
            try:
                outcome = result_or_error(action)
            finally:
                TrainerGroup._acting = False
        return self.barrier(session, "share a result", outcome, despite_loss=True)[0]

    def destroy(self) -> None:
        """Free the process group. All trainers have left their last barrier, or are about to."""
        if self._group is not None and dist.is_initialized():
            del watchdog.handlers[self._number]
            dist.destroy_process_group(self._group)
