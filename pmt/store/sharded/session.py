"""One trainer's calls to one set of shards, from their start until they are lost or closed."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import torch

from pmt.atomic import check_consistent
from pmt.errors import Error, ShardError
from pmt.progress import Peer
from pmt.store.locks import Lockable, locked
from pmt.store.sharded.traffic import Traffic
from pmt.store.sharded.wire import Joined, Message, Shared, Unpacker
from pmt.store.sharded.worker import Call, Failure
from pmt_kernels.signals import uninterrupted

T = TypeVar("T")

logger = logging.getLogger("pmt.shards")

Calls = Sequence[tuple[int, Call]]
"""Calls, each with the number of the shard that is to run it."""

Deferred = Call | Callable[[int], list[Call]]
"""A call, or what gives a shard's calls once a message is about to leave for it."""

Inbox = dict[int, Any]
"""Replies that have been received, by shard."""

LOST = "The tables cannot be used until pmt.load restores them from a checkpoint"
_MAX_POSTS = 64  # in a row; only a reply tells which blocks of shared memory are free again


class Links(ABC):
    """The transport to each shard's `Worker`. Each link awaits at most one reply at a time.

    Messages that are posted get none, so any number of those may be on their way. A method that
    cannot reach a shard raises `ShardError`.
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
    def peer(self, shard: int, traffic: Traffic, lose: Callable[[str], None]) -> Peer:
        """A way into a shard's process beside its link. It pickles, so other shards can use it.

        It calls `lose` if it finds the shard lost.
        """

    @abstractmethod
    def close(self) -> None:
        """Disconnect from the shards, and kill them if this trainer started them."""


class Session:
    """Sends each shard its calls in order and exactly once, or else refuses all further calls."""

    def __init__(self, links: Links, rank: int, trainers: int, traffic: Traffic) -> None:
        self.links, self._traffic = links, traffic
        self.shards = range(len(links.nodes))
        lose = partial(_lose, weakref.ref(self))  # a cycle would keep the shards running
        self.peers = [links.peer(shard, traffic, lose) for shard in self.shards]
        self.keys = itertools.count(rank, trainers)  # no two trainers draw the same key
        self.sequence = itertools.count()  # numbers the barriers and the rounds of voting
        self.loss: str | None = None
        self.remedy = LOST  # what the message of a loss tells the user to do
        self.freed: list[list[int]] = [[] for _ in self.shards]  # keys, for the next message
        self._deferred: list[list[Deferred]] = [[] for _ in self.shards]
        self._posts = [0 for _ in self.shards]  # since the last message that asked for a reply
        self._queue: list[Any] = []  # lookups that have been started and not sent
        self._queue_lock = threading.RLock()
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
        return {
            t: t.handle.key if t.handle.session is self and not t.row_changes else t.key
            for t in tables
        }

    def lose(self, cause: object) -> None:
        if self.loss is None:
            self.loss = f"{cause}. {self.remedy}"
            logger.warning("%s", self.loss)
            self.links.notify(("abort", self.loss))  # other trainers may be waiting for this one

    def close(self, reason: str) -> None:
        self.loss = reason
        if self._pid == os.getpid():
            self.links.close()

    def enqueue(self, lookup: T, send: Callable[[Sequence[T]], None]) -> None:
        """Keep a lookup until any call is made. Then `send` gets all that were kept."""
        with self._queue_lock:
            self._queue.append(lookup)
            self._send_lookups = send

    def send_queue(self) -> None:
        if self._pid == os.getpid():  # a fork may have inherited the lock while it was held
            with self._queue_lock:
                queue, self._queue = self._queue, []
                if queue:
                    self._send_lookups(queue)

    def defer(self, shards: Iterable[int], call: Deferred) -> None:
        """Keep a call for each shard's next message."""
        self.send_queue()
        for shard in shards:
            self._deferred[shard].append(call)
        self.epoch += 1

    def defer_all(self, calls: Calls) -> None:
        for shard, call in calls:
            self.defer([shard], call)

    def post(self, calls: Calls, also: Iterable[int] = ()) -> None:
        """Send calls whose results nobody needs, and what has been deferred for `also` some shards.

        A failure is raised by the next call that waits.
        """
        self.send_queue()
        if grouped := {shard: list[Call]() for shard in also} | by_shard(calls):
            with contextlib.suppress(ShardError):
                self._holding(grouped, lambda: self._send(grouped, posted=True))

    def call(self, calls: Calls, *, flush: bool = False) -> list[Any]:
        """Run calls on their shards in parallel. `flush` also waits for all the earlier ones."""
        self.send_queue()
        grouped = by_shard(calls)
        if flush:
            behind = (
                s for s in self.shards if self._deferred[s] or self.freed[s] or self._posts[s]
            )
            grouped = {shard: [] for shard in behind} | grouped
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
            deferred = [c for each in taken for c in (each(shard) if callable(each) else [each])]
            deferred.append(("free", freed))
            asks = not posted or self._posts[shard] >= _MAX_POSTS
            message = Message(asks, deferred + own, []) if posted else Message(asks, deferred, own)
            packed[shard] = message, asks, len(taken), len(freed)

        def send() -> None:
            for shard, (message, asks, taken, freed) in packed.items():
                self.links.send(shard, message)
                self._traffic.messages += 1
                self._traffic.bytes_sent += len(message.header) + message.size
                self._posts[shard] = 0 if asks else self._posts[shard] + 1
                if asks:
                    self._unanswered[shard] = inbox
                del self._deferred[shard][:taken], self.freed[shard][:freed]

        self._indivisibly(send)

    def _collect(self, shards: Iterable[int]) -> dict[int, Iterator[Any]]:
        self.check()
        expected = [shard for shard in shards if shard in self._unanswered]
        if not expected:
            return {}
        self._traffic.waits += 1
        try:
            self.links.wait(expected)
        except ShardError as error:
            self.lose(error)
            raise ShardError(self.loss) from error.__cause__
        return _results(self._indivisibly(lambda: self._receive(expected)))

    def _receive(self, shards: list[int]) -> Inbox:
        """Put replies in their inboxes, and give those that the caller has to deal with."""
        messages = {shard: self.links.receive(shard) for shard in shards}
        self._traffic.bytes_received += sum([message.nbytes for message in messages.values()])
        replies = {shard: message.load() for shard, message in messages.items()}
        for shard, reply in list(replies.items()):
            if isinstance(reply, Failure):
                where = self.links.describe(shard)
                reply.error.add_note(f"That process is {where}.")
                if isinstance(reply.error, ShardError):  # from another trainer
                    self.loss = self.loss or str(reply.error)
                elif reply.deferred:
                    self.lose(f"{where} fell out of step through {reply.error!r}")
                    replies[shard] = reply._replace(error=ShardError(self.loss))
                    replies[shard].error.__cause__ = reply.error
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


def _lose(session: weakref.ref[Session], cause: str) -> None:
    if own := session():
        own.lose(cause)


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
