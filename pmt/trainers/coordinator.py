"""Keeping the trainers of one sharded store in step.

They run the same program. To create, save or restore tables, they wait at a barrier (a meeting),
and rank 0 acts for all. To average gradients or change a table, as every step does, each one sends
its request to the shards, which act once when they have every trainer's (a poll).
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from pmt.errors import Error
from pmt.store.base import Store, Table
from pmt.store.init import ZEROS
from pmt.store.sharded import Sharded, connect
from pmt.store.sharded.polls import OutOfStep, Seat
from pmt.store.sharded.session import Handle, Links, Session, by_shard
from pmt.store.sharded.store import TIMEOUT
from pmt.store.sharded.table import ShardedTable, sharded
from pmt.store.sharded.team import Change, SharedTable, Team
from pmt.trainers import watchdog
from pmt.trainers.ballots import ballots
from pmt.trainers.meetings import Meetings, attempt

T = TypeVar("T")

_WAITING = "still waiting for the other trainers; all of them must call pmt.save and pmt.load"


class Coordinator(Meetings, Team):
    @staticmethod
    def expect() -> None:
        watchdog.start()

    def open(
        self, settings: str, start: Callable[[], Any], reach: Callable[[Any, int], Links]
    ) -> Session:
        if self.size > 1:
            nodes = self.meet(None, f"start {settings}", attempt(_find_nodes))
            if not set.intersection(*nodes):
                raise Error(
                    "the trainers are not on one Ray cluster; start them with pmt.launch or "
                    "Ray Train's TorchTrainer, or set RAY_ADDRESS for all of them"
                )
        fleet = self.first(None, start)
        links = attempt(lambda: reach(fleet, self.rank))
        note = all(links.same_node) if isinstance(links, Links) else links
        same_node = self.meet(None, "reach the shards", note)
        vars(self).setdefault(
            "same_node", all(same_node)
        )  # set only once, since it affects rounding
        assert isinstance(links, Links)
        session = Session(links, self.rank, self.size)
        if self.size > 1:  # this also keeps the shards for the others, if rank 0 drops its storage
            self._session = session
        return session

    def part(self, session: Session) -> None:
        # After an error, the others may never reach the barrier.
        if sys.exception() is None and watchdog.has_peers():
            self.meet(session, "close the storage", despite_loss=True)
            self.end()

    def create(self, settings: str, table: SharedTable, allocate: Callable[[], None]) -> None:
        session, purpose = table.handle.session, f"make a table of {settings}"
        table.handle.shards = self.meet(session, purpose, table.shards)[0]
        self.share(session, purpose, [table], allocate)

    def share(
        self,
        session: Session,
        purpose: str,
        tables: Sequence[SharedTable],
        action: Callable[[], None] = lambda: None,
    ) -> None:
        """Run `action` on rank 0, and then make all trainers share rank 0's copy of `tables`."""
        if self.alone:
            return action()
        notes = self.arrive(session, purpose, lambda: [(t.key, t.name) for t in tables])
        if len({tuple(name for _, name in note) for note in notes}) > 1:
            raise Error(f"the trainers want to {purpose} with different tables")

        def for_all() -> list[Any]:
            action()
            for table, *own in zip(tables, *notes, strict=True):
                if table.name is None:
                    session.defer(table.shards, ("alias", [key for key, _ in own], table.key))
            session.flush()
            return [(table.lazy, table.init) for table in tables]

        for table, form in zip(tables, self.first(session, for_all), strict=True):
            table.lazy, table.init = form
        _mark_shared(tables, next(session.turns))

    def arrive(
        self,
        session: Session,
        purpose: str,
        note: Callable[[], Any] = lambda: None,
        *,
        despite_loss: bool = False,
    ) -> list[Any]:
        """Flush this trainer's pending calls, wait for all trainers, and return their notes."""

        def caught_up() -> Any:
            try:
                session.flush()
            except Error:
                if session.loss is None:  # a lost shard is reported to all by the meeting
                    raise
            return note()

        return self.meet(session, purpose, attempt(caught_up), despite_loss=despite_loss)

    def apply(self, change: Change) -> list[Any]:
        session = (change.writes or change.reads)[0].handle.session
        if not self._concerns_all(change):
            return session.call(change.calls)
        # The trainers' private tables may match on one shard and differ on another, so a change
        # that reads any needs a second phase. Otherwise all shards decide alike and can commit now.
        at_once = all(table.name is not None for table in change.reads)
        handle, turn, replies = self._propose(session, change, at_once)
        if not at_once:
            replies = session.call([(shard, ("commit", handle.key)) for shard in session.shards])
        _mark_shared(change.writes, turn)
        results = list(map(iter, replies))
        return [next(results[shard]) for shard, _ in change.calls]

    def prepare(self, change: Change) -> Callable[[], Any]:
        session = change.writes[0].handle.session
        if not self._concerns_all(change):
            if change.checks:
                session.call(change.checks)
            return lambda: session.call(change.calls)
        handle, turn, _ = self._propose(session, change, at_once=False)

        def commit() -> None:
            # A shard applies the change at the first commit, so only one trainer sends its own now.
            call, shards = ("commit", handle.key), {shard for shard, _ in change.calls}
            session.defer([s for s in shards if s % self.size != self.rank], call)
            session.post([(s, call) for s in shards if s % self.size == self.rank])
            _mark_shared(change.writes, turn)

        return commit

    def _concerns_all(self, change: Change) -> bool:
        return not self.alone and any(table.name is not None for table in change.writes)

    def _propose(
        self, session: Session, change: Change, at_once: bool
    ) -> tuple[Handle, int, list[Any]]:
        """Have each shard check that the trainers agree. It commits only if `at_once`."""
        handle = Handle(session, session.shards)
        checks, calls = (by_shard(() if self.rank else c) for c in (change.checks, change.calls))
        votes = [
            (ballot, checks.get(shard, []), calls.get(shard, []), at_once)
            for shard, ballot in enumerate(ballots(change, handle.key, session.shards))
        ]
        return handle, *self._poll(session, change.purpose, "propose", votes)

    def _poll(
        self, session: Session, purpose: str, method: str, votes: Sequence[tuple[Any, ...]]
    ) -> tuple[int, list[Any]]:
        """Send each shard this trainer's vote, and return the turn's number and the answers."""
        with self.polling(purpose):
            turn = next(session.turns)
            seat: Seat = turn, self.rank, self.size, purpose
            calls = [(shard, (method, seat, *vote)) for shard, vote in enumerate(votes)]
            with contextlib.suppress(OutOfStep):
                return turn, session.call(calls)
            self.meet(session, purpose, turn=turn)  # raises an error that names both purposes
        raise AssertionError("the trainers' purposes differ")

    def average(
        self, weights: Sequence[ShardedTable], gradients: Sequence[ShardedTable | None]
    ) -> list[ShardedTable | None]:
        """Turn each gradient into the mean over all trainers, which is None if none has one."""
        session = weights[0].handle.session
        means = [own or w.new_gradient() for w, own in zip(weights, gradients, strict=True)]
        keys = session.keys_of(means)
        numbers: list[list[int]] = [[] for _ in session.shards]
        for number, mean in enumerate(means):
            for shard in mean.handle.shards:
                numbers[shard].append(number)
        votes = [
            ([keys[means[n]] for n in own], [gradients[n] is not None for n in own])
            for own in numbers
        ]
        digest = zlib.crc32(repr([weight.name for weight in weights]).encode())
        purpose = f"average the gradients of {len(weights)} tables (checksum {digest})"
        turn, replies = self._poll(session, purpose, "average", votes)
        results: list[ShardedTable | None] = [None] * len(means)
        for own, reply in zip(numbers, replies, strict=True):
            for number, lazy in zip(own, reply, strict=True):
                if lazy is not None:
                    mean = results[number] = means[number]
                    mean.role, mean.name, mean.trained = "mean", (turn, number), True
                    mean.lazy, mean.init = lazy, ZEROS
        return results


def _find_nodes() -> set[str]:
    from pmt.store.sharded.nodes import cores_by_node

    connect()
    return set(cores_by_node())


def _mark_shared(tables: Sequence[SharedTable], turn: int) -> None:
    for number, table in enumerate(tables):
        if table.name is None:
            table.role, table.name = "shared", (turn, number)


def coordinator_of(store: Sharded) -> Coordinator:
    assert isinstance(store.team, Coordinator)
    return store.team


def once(stores: Sequence[Store], action: Callable[[], T], purpose: str = "act once for all") -> T:
    """Run an action in one of the trainers that share any of the stores. All get its outcome.

    Its result must be of the types that `messages` knows.
    """
    for store in stores:
        if isinstance(store, Sharded):
            action = functools.partial(_once, store, action, purpose)
    return action()


def _once(store: Sharded, action: Callable[[], T], purpose: str) -> T:
    team = coordinator_of(store)
    if team.alone:
        return action()
    reminder = threading.Timer(store.timeout, warnings.warn, [_WAITING])
    reminder.start()
    try:
        team.arrive(store.session, purpose, despite_loss=True)
    finally:
        reminder.cancel()
    return team.first(store.session, action)


@contextlib.contextmanager
def all_ranks(
    stores: Sequence[Store], purpose: str
) -> Iterator[Callable[[Callable[[], Any]], Any]]:
    """Enter a block with all ranks, or raise. It gives a `once` that needs no sharded store."""
    if any(isinstance(store, Sharded) for store in stores):
        once(stores, lambda: None, purpose)
        yield functools.partial(once, stores, purpose=purpose)
        return
    team = Meetings(TIMEOUT, purpose)
    try:
        team.meet(None, purpose)
        yield functools.partial(team.first, None)
    finally:
        team.end()


def restore(store: Store, tables: Sequence[Table], action: Callable[[], None]) -> None:
    """Replace any lost shards, and then run `once` an action that rewrites all of `tables`."""
    if not isinstance(store, Sharded):
        return action()
    team = coordinator_of(store)
    if team.alone and team.size > 1:
        raise Error("with several trainers, a restore cannot run inside another, or in `once`")
    store.session.ping()
    team.meet(store.session, "load a checkpoint", despite_loss=True)
    if store.session.loss is not None:
        store.replace_shards()  # the survivors may have applied half a step
    session, restored = store.session, [sharded(table) for table in tables]
    lost = {table: table.handle for table in restored if table.handle.session is not session}

    def rewrite() -> None:
        for table in lost:
            store.allocate(table, table.lazy)
            table.rename(table.label)
        action()

    try:
        for table in lost:
            table.handle, table.init = Handle(session, table.shards), ZEROS
            table.role, table.name = "own", None
        team.share(session, "load a checkpoint", restored, rewrite)
    except BaseException:
        for table, handle in lost.items():
            table.handle = handle
        raise
