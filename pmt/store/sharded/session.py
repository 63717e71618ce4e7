"""One trainer's calls to one set of shards, from their start until they are lost or closed."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from pmt.atomic import check_consistent, uninterrupted
from pmt.errors import Error, ShardError
from pmt.store.locks import Lockable, locked
from pmt.store.sharded.wire import Joined, Message, Shared, Unpacker
from pmt.store.sharded.worker import Call, Failure

T = TypeVar("T")

logger = logging.getLogger("pmt.shards")

Calls = Sequence[tuple[int, Call]]
"""Calls, each with the number of the shard that is to run it."""

Inbox = dict[int, Any]
"""Replies that have been received, by shard."""

_LOST = "The tables cannot be used until pmt.load restores them from a checkpoint"


class Links(ABC):
    """The transport to each shard's `Worker`. Each link has at most one unanswered message.

    A method that cannot reach a shard raises `ShardError`.
    """

    nodes: Sequence[str]
    same_node: Sequence[bool]  # whether a shard shares memory with this trainer

    @abstractmethod
    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Shared:
        """Allocate a non-empty tensor in the memory that is shared with shards on this node."""

    def share(self, values: Joined) -> Shared | Joined:
        """Copy values to shared memory, where all shards on this node can read them."""
        if 0 in (shape := values.shape):
            return values
        shared = self.empty(shape, values.parts[0].dtype)
        values.write(shared.tensor)
        return shared

    def describe(self, shard: int) -> str:
        return f"shard {shard} on node {self.nodes[shard]}"

    @abstractmethod
    def send(self, shard: int, message: Message) -> None:
        """Hand over a message, without waiting for the shard."""

    @abstractmethod
    def wait(self, shards: Sequence[int]) -> None:
        """Return once these shards have replied. This may be interrupted, and called again."""

    @abstractmethod
    def receive(self, shard: int) -> Unpacker: ...

    @abstractmethod
    def notify(self, call: Call) -> None:
        """Send a call to every live shard out of band, so that it overtakes a blocked message."""

    @abstractmethod
    def close(self) -> None:
        """Disconnect from the shards, and kill them if this trainer started them."""


class Session:
    """Sends each shard its calls in order and exactly once, or else refuses all further calls."""

    def __init__(self, links: Links, rank: int, trainers: int) -> None:
        self.links = links
        self.shards = range(len(links.nodes))
        self.keys = itertools.count(rank, trainers)  # no two trainers draw the same key
        self.sequence = itertools.count()  # numbers the barriers and the rounds of voting
        self.loss: str | None = None
        self.freed: list[list[int]] = [[] for _ in self.shards]  # keys, for the next message
        self._deferred: list[list[Call]] = [[] for _ in self.shards]
        self._locks = [Lockable() for _ in self.shards]
        # The shards that owe a reply. One to a call from `start` is kept in that call's inbox.
        self._unanswered: dict[int, Inbox | None] = {}
        self._pid = os.getpid()
        self.epoch = 0  # it rises whenever a call is sent or queued, which may change a table
        self.unread: weakref.WeakSet[Any] = weakref.WeakSet()  # gradients with no norm taken yet

    def check(self) -> None:
        if self.loss is not None:
            raise ShardError(self.loss)
        if self._pid != os.getpid():
            raise Error("sharded tables cannot be used in a forked process")

    def keys_of(self, tables: Collection[Any]) -> dict[Any, int]:
        """Each table's `key`, but faster, since the checks run once for all of them."""
        self.check()
        check_consistent(tables)
        return {t: t.handle.key if t.handle.session is self else t.key for t in tables}

    def lose(self, cause: object) -> None:
        if self.loss is None:
            self.loss = f"{cause}. {_LOST}"
            logger.warning("%s", self.loss)
            self.links.notify(("abort", self.loss))  # other trainers may be waiting for this one

    def close(self, reason: str) -> None:
        self.loss = reason
        if self._pid == os.getpid():
            self.links.close()

    def defer(self, shards: Iterable[int], call: Call) -> None:
        """Queue a call, to be sent with each shard's next message."""
        for shard in shards:
            self._deferred[shard].append(call)
        self.epoch += 1

    def deliver(self, calls: Calls) -> None:
        """Send calls without waiting. Those whose tensors are in shared memory are deferred."""
        remote = []
        for shard, call in calls:
            if any(type(argument) is Shared for argument in call):
                self.defer([shard], call)
            else:
                remote.append((shard, call))
        if remote:
            self.post(remote)

    def post(self, calls: Calls) -> None:
        """Send calls whose results nobody needs. A loss is raised by the next call that waits."""
        grouped = by_shard(calls)
        with contextlib.suppress(ShardError):
            self._holding(grouped, lambda: self._send(grouped, posted=True))

    def call(self, calls: Calls, *, flush: bool = False) -> list[Any]:
        """Run calls on their shards in parallel. `flush` also sends all shards' queued calls."""
        grouped = by_shard(calls)
        if flush:
            grouped = {s: [] for s in self.shards if self._deferred[s] or self.freed[s]} | grouped
        shards = self.shards if flush else grouped

        def converse() -> list[Any]:
            self._send(grouped)
            replies = self._collect(shards)
            return [next(replies[shard]) for shard, _ in calls]

        return self._holding(shards, converse)

    def start(self, calls: Calls) -> Callable[[], list[Any]]:
        """Send calls, and return what waits for their results. Other calls may come between."""
        grouped, order, inbox = by_shard(calls), [shard for shard, _ in calls], Inbox()
        self._holding(grouped, lambda: self._send(grouped, inbox))

        def wait() -> list[Any]:
            self._holding(set(order), lambda: self._collect(set(order) - inbox.keys()))
            replies = _results(inbox)
            return [next(replies[shard]) for shard in order]

        return wait

    def flush(self) -> None:
        """Wait until the shards have run all that was deferred or posted."""
        self.call([], flush=True)

    def ping(self) -> None:
        """Find out whether a shard has been lost since it last answered."""
        with contextlib.suppress(ShardError):
            self.call([(shard, ("free", ())) for shard in self.shards])

    def _holding(self, shards: Iterable[int], action: Callable[[], T]) -> T:
        self.check()
        return locked([self._locks[shard] for shard in shards], action)

    def _send(
        self, calls: dict[int, list[Call]], inbox: Inbox | None = None, *, posted: bool = False
    ) -> None:
        self.epoch += 1
        self._collect(calls)
        # Pickle every message first, so that if one cannot be pickled, no shard gets its own.
        packed = {}
        for shard, own in calls.items():
            freed = self.freed[shard][:]  # copied first, so no call that uses a key is missed
            taken = self._deferred[shard][:]
            deferred = [*taken, ("free", freed)]
            message = Message(deferred + own, []) if posted else Message(deferred, own)
            packed[shard] = message, len(taken), len(freed)

        def send() -> None:
            for shard, (message, taken, freed) in packed.items():
                self.links.send(shard, message)
                self._unanswered[shard] = inbox
                del self._deferred[shard][:taken], self.freed[shard][:freed]

        self._indivisibly(send)

    def _collect(self, shards: Iterable[int]) -> dict[int, Iterator[Any]]:
        self.check()
        expected = [shard for shard in shards if shard in self._unanswered]
        if not expected:
            return {}
        try:
            self.links.wait(expected)
        except ShardError as error:
            self.lose(error)
            raise ShardError(self.loss) from error.__cause__
        return _results(self._indivisibly(lambda: self._receive(expected)))

    def _receive(self, shards: list[int]) -> Inbox:
        """Put replies in their inboxes, and give those that the caller has to deal with."""
        replies = {shard: self.links.receive(shard).load() for shard in shards}
        for shard, reply in replies.items():
            if isinstance(reply, Failure):
                where = self.links.describe(shard)
                reply.error.add_note(f"That process is {where}.")
                if isinstance(reply.error, ShardError):  # from another trainer
                    self.loss = self.loss or str(reply.error)
                elif reply.deferred:
                    self.lose(f"{where} fell out of step through {reply.error!r}")
        for shard in shards:
            if (inbox := self._unanswered.pop(shard)) is not None:
                inbox[shard] = replies[shard] if self.loss else replies.pop(shard)
        return replies

    def _indivisibly(self, action: Callable[[], T]) -> T:
        """Run something that would leave the shards out of step if it ended halfway."""

        def guarded() -> T:
            try:
                return action()
            except ShardError as error:
                self.lose(error)
                raise ShardError(self.loss) from error.__cause__
            except BaseException as error:
                self.lose(f"a message between trainer and shards was cut short by {error!r}")
                raise

        return uninterrupted(guarded)


class Handle:
    """Stands for an object that some shards hold under `key`, for as long as the handle lives."""

    def __init__(self, session: Session, shards: range) -> None:
        self.session, self.shards, self.key = session, shards, next(session.keys)

    def __del__(self) -> None:
        for shard in self.shards:
            self.session.freed[shard].append(self.key)


def _results(replies: Inbox) -> dict[int, Iterator[Any]]:
    for reply in replies.values():
        if isinstance(reply, Failure):
            raise reply.error
    return {shard: iter(reply) for shard, reply in replies.items()}


def by_shard(calls: Calls) -> dict[int, list[Call]]:
    grouped: dict[int, list[Call]] = {}
    for shard, call in calls:
        grouped.setdefault(shard, []).append(call)
    return grouped
