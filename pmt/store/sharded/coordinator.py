"""Keeping the trainers of one sharded store in step. They all run the same program.

To create, save or restore tables, they wait at a barrier, and rank 0 acts for all. To change a
shared table, as every step does, they run a two-phase commit on the shards. Each trainer proposes
the change, and each shard checks that the proposals agree and prepares it. If no shard has refused,
they commit.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import marshal
import sys
import threading
import warnings
import zlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import cloudpickle
import torch
from torch import Tensor

from pmt.errors import Error
from pmt.store.init import ZEROS
from pmt.store.sharded.cluster import connect
from pmt.store.sharded.group import watchdog
from pmt.store.sharded.group.barrier import TrainerGroup
from pmt.store.sharded.outcomes import result_or_error
from pmt.store.sharded.session import Handle, Links, Session, by_shard
from pmt.store.sharded.table import Change, ShardedTable
from pmt.store.sharded.traffic import Traffic
from pmt.store.sharded.voting import OutOfStep, Proposal, Voter

T = TypeVar("T")
Tables = Sequence[ShardedTable]

_WAITING = "still waiting for the other trainers; all of them must call pmt.save and pmt.load"


class Coordinator(TrainerGroup):
    same_node: bool  # whether the trainers and the shards all started on one node

    def open(
        self,
        settings: str,
        start: Callable[[], T],
        link: Callable[[T, int], Links],
        traffic: Traffic,
    ) -> Session:
        """Start one set of shards, and link every rank to them."""
        if self.size > 1:
            nodes = self.barrier(None, f"start {settings}", result_or_error(_find_nodes))
            if not set.intersection(*nodes):
                raise Error(
                    "the trainers are not on one Ray cluster; start them with pmt.launch or "
                    "Ray Train's TorchTrainer, or set RAY_ADDRESS for all of them"
                )
        shards = self.run_on_first(None, start)
        links = result_or_error(lambda: link(shards, self.rank))
        value = all(links.same_node) if isinstance(links, Links) else links
        same_node = self.barrier(None, "reach the shards", value)
        if not hasattr(self, "same_node"):  # it affects rounding, so new shards must not change it
            self.same_node = all(same_node)
        assert isinstance(links, Links)
        session = Session(links, self.rank, self.size, traffic)
        if self.size > 1:  # this also keeps the shards for the others, if rank 0 drops its storage
            self._session = session
        return session

    def leave(self, session: Session) -> None:
        """Wait until no trainer needs the shards any more."""
        # After an error, the others may never reach the barrier.
        if sys.exception() is None and watchdog.has_peers():
            self.barrier(session, "close the storage", despite_loss=True)
            self.destroy()

    def run_once(self, session: Session, purpose: str, action: Callable[[], T]) -> T:
        """Run `action` on rank 0, once the shards have run every trainer's earlier calls."""
        reminder = threading.Timer(self.timeout, warnings.warn, [_WAITING])
        reminder.start()
        try:
            self._flush_all(session, purpose, despite_loss=True)
        finally:
            reminder.cancel()
        return self.run_on_first(session, action)

    def share(
        self, session: Session, purpose: str, tables: Tables, action: Callable[[], None]
    ) -> None:
        """Run `action` on rank 0, and then make all trainers share rank 0's copy of `tables`."""
        if self.alone:
            return action()
        by_rank = [own or [] for own in self._flush_all(session, purpose, tables)]
        if len({tuple(name for _, name in own) for own in by_rank}) > 1:
            raise Error(f"the trainers want to {purpose} with different tables")

        def for_all() -> list[Any]:
            action()
            for table, *copies in zip(tables, *by_rank, strict=True):
                if table.name is None:
                    session.defer(table.shards, ("alias", [key for key, _ in copies], table.key))
            session.flush()
            return [(table.lazy, table.init) for table in tables]

        for table, form in zip(tables, self.run_on_first(session, for_all), strict=True):
            table.lazy, table.init = form
        _mark_shared(tables, next(session.sequence))

    def _flush_all(
        self, session: Session, purpose: str, tables: Tables = (), *, despite_loss: bool = False
    ) -> list[Any]:
        """Flush this trainer's calls, wait for all, and give their keys and names for `tables`."""

        def flushed() -> Any:
            try:
                session.flush()
            except Error:
                if session.loss is None:  # the barrier reports a lost shard to all
                    raise
            return [(table.key, table.name) for table in tables] or None

        return self.barrier(session, purpose, result_or_error(flushed), despite_loss=despite_loss)

    def apply(self, change: Change) -> list[Any]:
        """Make a change, and return the result of each of its calls."""
        session = (change.writes or change.reads)[0].handle.session
        if not self.shares(change.writes):
            return session.call(change.calls)
        # The trainers' private tables may match on one shard and differ on another, so a change
        # that reads any needs a second phase. Otherwise all shards decide alike and can commit now.
        one_phase = all(table.name is not None for table in change.reads)
        handle, sequence, replies = self._propose(session, change, one_phase)
        if not one_phase:
            replies = session.call([(shard, ("commit", handle.key)) for shard in session.shards])
        _mark_shared(change.writes, sequence)
        results = list(map(iter, replies))
        return [next(results[shard]) for shard, _ in change.calls]

    def prepare(self, change: Change) -> Callable[[], Any]:
        """Run a change's checks, and return a function that commits it."""
        session = change.writes[0].handle.session
        if not self.shares(change.writes):
            if change.checks:
                session.call(change.checks)
            return lambda: session.post(change.calls)
        handle, sequence, _ = self._propose(session, change, one_phase=False)

        def commit() -> None:
            # A shard applies the change at the first commit, so only one trainer sends its own now.
            call, shards = ("commit", handle.key), {shard for shard, _ in change.calls}
            session.defer([s for s in shards if s % self.size != self.rank], call)
            session.post([(s, call) for s in shards if s % self.size == self.rank])
            _mark_shared(change.writes, sequence)

        return commit

    def shares(self, tables: Tables) -> bool:
        """Whether all trainers must take part in a change to some tables."""
        return not self.alone and any(table.name is not None for table in tables)

    def _propose(
        self, session: Session, change: Change, one_phase: bool
    ) -> tuple[Handle, int, list[Any]]:
        """Have each shard prepare a change if the trainers agree, and commit it if `one_phase`."""
        handle = Handle(session, session.shards)
        checks, calls = (by_shard(() if self.rank else c) for c in (change.checks, change.calls))
        votes = [
            (proposal, checks.get(shard, []), calls.get(shard, []), one_phase)
            for shard, proposal in enumerate(_proposals(change, handle.key, session.shards))
        ]
        return handle, *self._vote(session, change.purpose, "prepare", votes)

    def _vote(
        self, session: Session, purpose: str, method: str, votes: Sequence[tuple[Any, ...]]
    ) -> tuple[int, list[Any]]:
        """Send each shard this trainer's vote, and return the sequence number and the replies."""
        with self._lock, watchdog.waiting(self._wait(purpose, in_session=True), self.timeout):
            self._votes += 1
            sequence = next(session.sequence)
            voter: Voter = sequence, self.rank, self.size, purpose
            calls = [(shard, (method, voter, *vote)) for shard, vote in enumerate(votes)]
            with contextlib.suppress(OutOfStep):
                return sequence, session.call(calls)
            self.barrier(session, purpose, sequence=sequence)  # raises, naming both purposes
        raise AssertionError("the trainers' purposes differ")

    def average(
        self, weights: Tables, gradients: Sequence[ShardedTable | None]
    ) -> list[ShardedTable | None]:
        """The trainers meet while the layers' gradients travel, so that none waits for a shard."""
        session = weights[0].handle.session
        digest = zlib.crc32(repr([weight.name for weight in weights]).encode())
        purpose = f"average the gradients of {len(weights)} tables (checksum {digest})"
        forms = "".join(["-" if g is None else "s" if g.sparse else "d" for g in gradients])
        by_rank = {*self.barrier(session, purpose, forms, expect_equal=True)}
        for gradient in gradients:
            if gradient is not None and gradient.row_changes:
                gradient.unshare()
        means = {
            number: own or weight.new_gradient()
            for number, (weight, own) in enumerate(zip(weights, gradients, strict=True))
            if any(forms[number] != "-" for forms in by_rank)
        }
        keys = session.keys_of(means.values())
        numbers: list[list[int]] = [[] for _ in session.shards]  # of the tables on each shard
        for number, mean in means.items():
            for shard in mean.handle.shards:
                numbers[shard].append(number)
        votes = [
            ([keys[means[n]] for n in own], [gradients[n] is not None for n in own])
            for own in numbers
        ]
        lazy = dict.fromkeys(means, True)
        if any("d" in forms for forms in by_rank):  # such a mean takes memory, and so can fail
            sequence, replies = self._vote(session, purpose, "average", votes)
            for own, reply in zip(numbers, replies, strict=True):
                lazy.update(zip(own, reply, strict=True))
        else:
            voter: Voter = (sequence := next(session.sequence)), self.rank, self.size, purpose
            session.post([(shard, ("average", voter, *vote)) for shard, vote in enumerate(votes)])
        for number, mean in means.items():
            mean.name, mean.is_mean, mean.trained = (sequence, number), True, True
            mean.lazy, mean.init = lazy[number], ZEROS
            mean.note_write()
        session.unread.update(means.values())
        return [means.get(number) for number in range(len(weights))]


def _find_nodes() -> set[str]:
    from pmt.store.sharded.nodes import cores_by_node

    connect()
    return set(cores_by_node())


def _mark_shared(tables: Tables, sequence: int) -> None:
    for number, table in enumerate(tables):
        if table.name is None:
            table.name = sequence, number


def _proposals(change: Change, key: int, shards: range) -> list[Proposal]:
    """Describe a change to each shard, so that it can see whether all trainers want the same.

    Until a table has had a gradient, values are not compared and rank 0's are used, as they are for
    the layers in DistributedDataParallel. From then on, all trainers must give the same values.
    """
    writes = [table for table in change.writes if table.name is None]
    reads: list[ShardedTable] = []
    hasher = _Hasher([table.name for table in (*change.writes, *change.reads)])
    if any(table.trained for table in change.writes):
        reads = [table for table in change.reads if table.name is None and table not in writes]
        hasher.dump(change.terms)
        if own := [(table.spec, table.lazy, table.init) for table in writes + reads]:
            hasher.dump(own)
    digest, numbers = hasher.result()
    return [Proposal(key, digest, numbers, _keys_on(s, reads), _keys_on(s, writes)) for s in shards]


def _keys_on(shard: int, tables: Tables) -> list[int]:
    return [table.key for table in tables if shard in table.shards]


class _Hasher(cloudpickle.Pickler):
    """Hashes some objects, but collects their floats apart, to be compared with a tolerance."""

    def __init__(self, names: list[Any]) -> None:
        self._stream = io.BytesIO()
        # Equal values must give equal bytes, whether or not they are the same object. So neither
        # serialiser may write back-references: hence marshal's version 2, and pickle's fast mode.
        self._stream.write(marshal.dumps(names, 2))
        super().__init__(self._stream)
        self.fast = True
        self._numbers: list[float] = []

    def persistent_id(self, item: Any) -> Any:
        if type(item) is float:
            self._numbers.append(item)
            return "float"
        if isinstance(item, Tensor) and not item.is_floating_point():
            return hashlib.blake2b(item.cpu().contiguous().numpy().tobytes()).hexdigest()
        if isinstance(item, Tensor):
            self._numbers += item.flatten().tolist()
            return f"{item.dtype}{list(item.shape)}"
        return None

    def result(self) -> tuple[bytes, Tensor | None]:
        digest = hashlib.blake2b(self._stream.getvalue(), digest_size=16).digest()
        numbers = self._numbers
        return digest, torch.tensor(numbers, dtype=torch.float64, device="cpu") if numbers else None
