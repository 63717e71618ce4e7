"""Round trips to the shards, which the requests of several threads share."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from pmt.errors import ShardError
from pmt.store.sharded.outcomes import raise_or_return
from pmt.store.sharded.session import LOST, Session
from pmt.store.sharded.worker import Call

REMEDY = "The export cannot be served until update() loads it on new shards"


@dataclass(eq=False)
class _Request:
    calls: Sequence[Call]
    answers: list[Any] | None = None


class Trips:
    """A link awaits one reply at a time. Requests that come meanwhile all leave with the next trip.

    So none waits for more than the rest of the present trip and its own, however many threads call.
    """

    def __init__(self, session: Session) -> None:
        self.session, self._changed = session, threading.Condition()
        self._waiting: list[_Request] = []
        self._leader: _Request | None = None

    @contextmanager
    def explaining_loss(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # after a loss, an update may close the links under a request
            if (loss := self.session.loss) is None and not isinstance(error, ShardError):
                raise
            raise ShardError((loss or str(error)).replace(LOST, REMEDY)) from error.__cause__

    def call(self, calls: Sequence[Call]) -> list[Any]:
        """Run one call on each shard."""
        request = _Request(calls)
        try:
            if batch := self._board(request):
                self._travel(batch)
        finally:
            with self._changed:
                self._waiting.remove(request)
                if self._leader is request:  # if it has failed, the others try for themselves
                    self._leader = None
                    self._changed.notify_all()
        assert request.answers is not None
        return list(map(raise_or_return, request.answers))

    def _board(self, request: _Request) -> list[_Request]:
        """Wait until another thread has brought the answers, or else give what is to be sent."""
        with self._changed:
            self._waiting.append(request)
            self._changed.wait_for(lambda: request.answers is not None or self._leader is None)
            if request.answers is not None:
                return []
            self._leader = request
            return [each for each in self._waiting if each.answers is None]

    def _travel(self, batch: list[_Request]) -> None:
        with self.explaining_loss():
            answers = self.session.call([pair for each in batch for pair in enumerate(each.calls)])
        count = len(self.session.shards)
        for number, each in enumerate(batch):
            each.answers = answers[number * count : (number + 1) * count]
