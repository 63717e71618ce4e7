"""The store that spreads tables over shards."""

import contextlib
import dataclasses
import functools
import logging
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self, TypeVar

import torch
from torch import Tensor

from pmt import background
from pmt.errors import Error
from pmt.progress import Peer
from pmt.store.bags import Bags
from pmt.store.base import CPU, Marks, RowOp, Rule, Snapshot, Spec, Stats, Store, Table
from pmt.store.blocks import as_tensor
from pmt.store.host import ALWAYS_FITS, Host
from pmt.store.init import ZEROS
from pmt.store.local.store import LocalStore
from pmt.store.sharded import placement, snapshots
from pmt.store.sharded.cluster import connect
from pmt.store.sharded.coordinator import Coordinator
from pmt.store.sharded.group import watchdog
from pmt.store.sharded.group.barrier import TIMEOUT
from pmt.store.sharded.lookups import QueuedLookup
from pmt.store.sharded.norms import Norms
from pmt.store.sharded.reservations import NO_ROWS, Reservation, is_reserved
from pmt.store.sharded.session import Handle, Links, Session
from pmt.store.sharded.table import Change, ShardedTable, Unsettled, keys_by_shard, settle, sharded
from pmt.store.sharded.traffic import Traffic
from pmt.store.sharded.wire import Task
from pmt.store.sharded.worker import Call
from pmt_kernels.signals import uninterrupted

T = TypeVar("T")

logger = logging.getLogger("pmt.shards")

_CLOSED = "this Sharded storage has been closed, and its tables ended with it"
_REPLACED = (
    "this table was lost with its shards, and pmt.load did not restore it; "
    "if it is a gradient, call zero_grad()"
)


class Sharded(Store):
    """A storage that spreads its tables, with their gradients and optimizer state, over Ray actors.

    These shards start on first use, and end with `close()`, a `with` block or the program. If
    torch.distributed is initialised by then, its ranks share them. If a shard is lost, the tables
    raise `ShardError` until `pmt.load` restores them.

    Args:
        num_shards: The number of actors.
        on: The local storage in which each shard keeps its rows. Default: `pmt.Host()`.
        by: "row" splits every table, "table" keeps each whole, and "auto" splits those over 64 MiB.
        timeout: The seconds after which a shard that answers no ping counts as lost.
        resources: What Ray reserves for each shard, such as `{"CPU": 8}`. With `on=pmt.Gpu()` or
            `pmt.Uvm()`, that includes one "GPU" unless it says otherwise.

    Raises:
        ValueError: If `num_shards`, `by` or `timeout` is invalid.
        TypeError: If `on` is not a local storage.

    Example:
        >>> with pmt.Sharded(2, on=pmt.Host(lazy=True)) as storage:  # doctest: +SKIP
        ...     bags = pmt.EmbeddingBag(2**40, 16, storage=storage)
    """

    remote = True

    def __init__(
        self,
        num_shards: int,
        on: Store | None = None,
        by: Literal["row", "table", "auto"] = "auto",
        timeout: float = TIMEOUT,
        *,
        resources: Mapping[str, float] | None = None,
    ) -> None:
        if not isinstance(num_shards, int) or num_shards < 1:
            raise ValueError(f"num_shards must be a positive integer, not {num_shards!r}")
        if on is not None and not isinstance(on, LocalStore):
            raise TypeError(f"on must be a local storage such as pmt.Host(), not {on!r}")
        if by not in ("row", "table", "auto"):
            raise ValueError(f"by must be 'row', 'table' or 'auto', not {by!r}")
        if not 0 < timeout < 1e9:
            raise ValueError(f"timeout must be a positive, finite number of seconds, not {timeout}")
        self.num_shards, self.on, self.by, self.timeout = num_shards, on or Host(), by, timeout
        gpus = {"GPU": 1.0} if self.on.device.type == "cuda" else {}
        self.resources = gpus | dict(resources or {})
        self.prefetches = self.on.prefetches
        self._session: Session | None = None
        self._closed = False
        self._starting = threading.RLock()
        self._placed: weakref.WeakSet[ShardedTable] = weakref.WeakSet()
        self._norms, self._traffic = Norms(), Traffic()
        self._expected: set[Any] = set()  # the widths and dtypes whose updates have been compiled
        watchdog.start()  # so that this rank can already tell the others if it is blocked

    def __repr__(self) -> str:
        return f"Sharded({self.num_shards}, on={self.on!r}, by={self.by!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        make = functools.partial(type(self), resources=self.resources)
        return make, (self.num_shards, self.on, self.by, self.timeout)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __enter__(self) -> Self:
        self.session.check()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """End the shards and all their tables, after any pending writes and the other trainers."""
        session, self._session, self._closed = self._session, None, True
        if session is None:
            return
        try:
            background.wait()
            if sys.exception() is None:
                with contextlib.suppress(Error):  # a loss is logged, and the tables end anyway
                    session.flush()
            self.coordinator.leave(session)
        finally:
            session.close(_CLOSED)
            logger.info("closed %d shards", self.num_shards)

    def traffic(self) -> Traffic:
        """Count what this trainer has exchanged with the shards so far.

        Returns:
            A record of the `messages` sent, the `waits` for replies, `bytes_sent` and
            `bytes_received`. Tensors that a shard on this node reads or writes in place add no
            bytes. Subtract an earlier record to get the traffic in between.

        Example:
            >>> before = storage.traffic()  # doctest: +SKIP
            >>> bags(torch.tensor([[3, 7]]))  # doctest: +SKIP
            >>> (storage.traffic() - before).waits  # doctest: +SKIP
            1
        """
        return dataclasses.replace(self._traffic)

    @functools.cached_property
    def coordinator(self) -> Coordinator:
        return Coordinator(self.timeout)

    @property
    def session(self) -> Session:
        with self._starting:
            if self._closed:
                raise Error(_CLOSED)
            if self._session is None:
                self._session = self._open()
            return self._session

    def _open(self) -> Session:
        on = f"{type(self.on).__name__}({'lazy=True' * getattr(self.on, 'lazy', False)})"
        settings = f"{self.num_shards} shards on {on}"
        session = self.coordinator.open(settings, self._start, self._link, self._traffic)
        where = ", ".join(map(session.links.describe, session.shards))
        logger.info("%s started: %s", settings, where)
        return session

    def revive(self) -> Session:
        """The session, on new and empty shards if one has been lost. For a lone process."""
        with self._starting:
            (session := self.session).ping()
            return session if session.loss is None else self._replace(session, session.loss)

    def _replace(self, session: Session, reason: str) -> Session:
        logger.info("replacing all %d shards, to restore their tables", self.num_shards)
        session.close(reason)
        self._session = self._open()
        return self._session

    def _start(self) -> Any:
        from pmt.store.sharded import actors

        connect()
        return actors.start(self.num_shards, self.on, self.resources, self.timeout)

    def _link(self, shards: Any, rank: int) -> Links:
        from pmt.store.sharded.links import RayLinks

        return RayLinks(shards, rank, self.timeout)

    def create(
        self, spec: Spec, *, lazy: bool | None = None, colocate_with: Table | None = None
    ) -> Table:
        session, coordinator = self.session, self.coordinator
        if isinstance(other := colocate_with, ShardedTable) and other.store is self:
            table = ShardedTable(self, coordinator.apply, Handle(session, other.shards), spec)
            alive = other.handle.session is session and other.spec.rows == spec.rows
            if (
                alive and lazy and other.is_gradient
            ):  # as when autograd adds two; it takes no memory
                table.is_gradient, table.covered_by = True, NO_ROWS
                session.check()
                for shard, own in placement.local_specs(spec, table.shards).items():
                    session.defer(
                        [shard], ("create", table.handle.key, own, lazy, other.handle.key)
                    )
            else:
                self._allocate(table, lazy, other.handle.key if alive else None)
            table.label = other.label
            return table
        placed = [(table.spec, table.shards) for table in self._placed]
        shards = placement.choose(spec, self.by, self.num_shards, placed)
        purpose = f"make a table of {spec.rows} x {spec.dim} in {spec.dtype}, by={self.by!r}"
        shards = coordinator.barrier(session, purpose, shards)[0]  # rank 0's choice counts
        table = ShardedTable(self, coordinator.apply, Handle(session, shards), spec)
        coordinator.share(session, purpose, [table], lambda: self._allocate(table, lazy))
        self._placed.add(table)
        return table

    def _allocate(self, table: ShardedTable, lazy: bool | None, like: int | None = None) -> None:
        """Put a table of zeros on its shards, colocated with the one whose key is `like`."""
        session, specs = self.session, placement.local_specs(table.spec, table.shards)
        calls: list[tuple[int, Call]] = []
        if isinstance(self.on, Host) and not (self.on.lazy if lazy is None else lazy):
            if table.spec.nbytes >= ALWAYS_FITS:
                session.flush()  # one shard may need the memory that another has yet to free
            # Linux only promises RAM at first, so shards on one node would each count on all of it.
            for node in {session.links.nodes[shard] for shard in specs}:
                on_node = [shard for shard in specs if session.links.nodes[shard] == node]
                if len(on_node) > 1:
                    together = table.spec._replace(rows=sum(specs[s].rows for s in on_node))
                    calls.append((on_node[0], ("check_capacity", together)))
        calls += [(s, ("create", table.key, spec, lazy, like)) for s, spec in specs.items()]
        table.lazy = session.call(calls, flush=True)[-1]  # dropped tables are freed first

    def pool(self, tables: Sequence[Any], bags: Bags, device: torch.device) -> QueuedLookup:
        return QueuedLookup(self.session, tables, bags, device, self.coordinator.same_node)

    def prefetch(self, tables: Sequence[Any], ids: Sequence[Tensor]) -> None:
        wanted: dict[int, tuple[list[int], list[Tensor]]] = defaultdict(lambda: ([], []))
        with contextlib.suppress(Error):  # the lookup will raise it
            keys = self.session.keys_of(tables)
            for table, each in zip(tables, ids, strict=True):
                for shard, _, own in placement.route(each, table.shards):
                    wanted[shard][0].append(keys[table])
                    wanted[shard][1].append(as_tensor(own))
            self.session.post([(shard, ("prefetch", *own)) for shard, own in wanted.items()])

    def expect_update(self, tables: Sequence[Any]) -> None:
        for table in tables:
            table.will_train = True
            if table.spec[1:3] not in self._expected and any(self.session.links.same_node):
                self._expected.update(each.spec[1:3] for each in tables)
                self.on.expect_update(tables)  # such a shard reads this node's cache of kernels

    def prepare(self, rule: Rule, updates: Sequence[Any]) -> Callable[[], None]:
        writes = [table for update in updates for table in update.changed]
        reads = [update.gradient for update in updates]
        shared = self.coordinator.shares(writes)
        unsettled = Unsettled(reads if shared else [])
        keys = self.session.keys_of([t for t in writes + reads if t not in unsettled.tables])
        keys |= {mean: mean.own_key for mean in unsettled.tables}
        by_shard: dict[int, list[Any]] = {}
        for table, gradient, state, step, seed, usage in updates:
            table.trained = True
            state_keys, usage_keys = [keys[t] for t in state], [keys[t] for t in usage]
            work = keys[table], keys[gradient], state_keys, step, seed, usage_keys
            for shard in table.handle.shards:
                by_shard.setdefault(shard, []).append(work)
        calls = [(shard, ("update", tuple(rule), own)) for shard, own in by_shard.items()]
        # Dense tables have all their memory, but a GPU's kernels need scratch memory.
        growing = [update for update in updates if update.grows]
        can_fail = self.on.device != CPU or not all(is_reserved(rule, u) for u in growing)
        checks = [(shard, ("reserve", *call[1:])) for shard, call in calls if can_fail]
        terms = [update.step for update in updates], unsettled.terms
        change = Change(f"step by {rule}", calls, writes, reads, terms, unsettled.calls + checks)
        launch = self.coordinator.prepare(change)
        unsettled.done()

        def commit() -> None:
            launch()
            for update in updates:
                update.table.note_write()
            for update in () if shared else growing:  # several trainers vote on each step anyway
                update.table.reservation = Reservation(rule, update)

        return commit

    def norms(self, tables: Sequence[Any], order: float) -> Tensor:
        return self._norms.of(self.session, tables, order)

    def change_rows(self, tables: Sequence[Any], op: RowOp, value: float) -> None:
        session, others = self.session, defaultdict(list)
        for table in tables:
            if table.is_mean:
                table.row_changes += ((op, value),)
            else:  # in one change with shared tables, every private one would become rank 0's
                others[table.name is None, table.is_gradient].append(table)
        for kind, own in others.items():
            known = session.keys_of(own)
            by_shard = keys_by_shard((table, known[table]) for table in own)  # one may come twice
            calls = [(shard, ("change_rows", keys, op, value)) for shard, keys in by_shard.items()]
            if all(kind):
                uninterrupted(functools.partial(session.defer_all, calls))
            else:
                self.coordinator.apply(Change(f"{op} some tables", calls, own, own, value))

    def visit(
        self, task: Callable[..., T], tables: Sequence[Table], *, writes: Sequence[Table] = ()
    ) -> list[T]:
        visited, changed = [sharded(t) for t in tables], [sharded(t) for t in writes]
        if self.coordinator.shares(changed):
            settle(visited)
        for table in changed:
            table.note_write()
        keys = [table.key for table in visited], [table.key for table in changed]
        calls = visited[0].for_each_shard(("visit", Task(task), *keys))
        return self.coordinator.apply(Change("change a table", calls, changed, visited, task))

    def snapshot(
        self, tables: Sequence[Table], marks: Sequence[Marks], in_background: bool = False
    ) -> list[list[Snapshot]]:
        return snapshots.take(self.session, tables, marks, in_background)

    @property
    def peers(self) -> Sequence[Peer]:
        return self.session.peers

    def stats(self, table: Table, gradient: Table | None) -> list[Stats]:
        shards, session = sharded(table).shards, self.session
        call = ("stats", sharded(table).key, None if gradient is None else sharded(gradient).key)
        records = session.call([(shard, call) for shard in shards], flush=True)
        nodes = [session.links.nodes[shard] for shard in shards]
        return [record._replace(node=node) for record, node in zip(records, nodes, strict=True)]

    @property
    def trainers(self) -> int:
        return self.coordinator.size

    def barrier(self, purpose: str, value: Any = None) -> list[Any]:
        return self.coordinator.barrier(self.session, purpose, value)

    def run_once(self, action: Callable[[], T], purpose: str) -> T:
        if self.coordinator.alone:
            return action()
        return self.coordinator.run_once(self.session, purpose, action)

    def share(self, weights: Sequence[Table]) -> None:
        tables = [sharded(weight) for weight in weights]
        self.coordinator.share(self.session, "share a model", tables, lambda: None)
        for weight in weights:
            weight.trained = True

    def average(self, weights: Sequence[Any], gradients: Sequence[Any]) -> Sequence[Table | None]:
        return self.coordinator.average(weights, gradients) if self.trainers > 1 else gradients

    def unshare(self, gradient: Table) -> None:
        sharded(gradient).unshare()

    def restore(self, tables: Sequence[Table], rewrite: Callable[[], None]) -> None:
        if self.coordinator.alone and self.trainers > 1:
            raise Error("with several trainers, pmt.load cannot run inside a save or another load")
        session, purpose = self.session, "load a checkpoint"
        session.ping()
        self.coordinator.barrier(session, purpose, despite_loss=True)
        if session.loss is not None:  # the surviving shards may have applied half a step
            session = self._replace(session, _REPLACED)
        restored = [sharded(table) for table in tables]
        lost = {table: table.handle for table in restored if table.handle.session is not session}

        def allocate_and_rewrite() -> None:
            for table in lost:
                self._allocate(table, table.lazy)
                table.rename(table.label)
            rewrite()

        try:
            for table in lost:
                table.handle, table.init = Handle(session, table.shards), ZEROS
                table.name, table.is_mean = None, False
                table.note_write()
            self.coordinator.share(session, purpose, restored, allocate_and_rewrite)
        except BaseException:
            for table, handle in lost.items():
                table.handle = handle
            raise
