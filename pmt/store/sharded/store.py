"""The store that spreads tables over shards."""

from __future__ import annotations

import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self, TypeVar

from torch import Tensor

from pmt.errors import Error
from pmt.store.base import Bags, Pullback, Rule, Spec, Stats, Store, Table, Update
from pmt.store.host import Host
from pmt.store.init import ZEROS
from pmt.store.sharded import placement, sharing
from pmt.store.sharded.launch import connect
from pmt.store.sharded.lookup import Lookup
from pmt.store.sharded.session import Handle, Links, Session
from pmt.store.sharded.table import NOT_AVERAGED, ShardedTable, sharded
from pmt.store.sharded.trainers import Trainers, attempt
from pmt.store.sharded.worker import Call

T = TypeVar("T")

_CLOSED = "this Sharded storage has been closed, and its tables ended with it"
_WAITING = "still waiting for the other trainers; all of them must call pmt.save and pmt.load"
_REPLACED = (
    "this table was lost with its shards, and pmt.load did not restore it; "
    "if it is a gradient, call zero_grad()"
)


class Sharded(sharing.SharedStore):
    """Tables on `num_shards` Ray actors, each of which keeps its rows in a store like `on`.

    `by` splits every table by "row", keeps each "table" whole, or with "auto" splits the large
    ones. A shard that gives no sign of life for `timeout` seconds is lost. `resources` is what Ray
    is to reserve for each shard, such as `{"CPU": 8}`.

    The shards start on first use, and end with `close()` or the program. If torch.distributed is
    initialised by then, its ranks share them.
    """

    def __init__(
        self,
        num_shards: int,
        on: Store | None = None,
        by: Literal["row", "table", "auto"] = "auto",
        timeout: float = 60.0,
        *,
        resources: Mapping[str, float] | None = None,
    ) -> None:
        if not isinstance(num_shards, int) or num_shards < 1:
            raise ValueError(f"num_shards must be a positive integer, not {num_shards!r}")
        if on is not None and (not isinstance(on, Store) or isinstance(on, Sharded)):
            raise TypeError(f"on must be a local storage such as pmt.Host(), not {on!r}")
        if by not in ("row", "table", "auto"):
            raise ValueError(f"by must be 'row', 'table' or 'auto', not {by!r}")
        if not 0 < timeout < 1e9:
            raise ValueError(f"timeout must be a positive, finite number of seconds, not {timeout}")
        self.num_shards, self.on, self.by, self.timeout = num_shards, on or Host(), by, timeout
        self.resources = dict(resources or {})
        self._session: Session | None = None
        self._closed = False
        self._starting = threading.RLock()
        self._placed: weakref.WeakSet[ShardedTable] = weakref.WeakSet()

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
        """End the shards, and with them all their tables."""
        session, self._session, self._closed = self._session, None, True
        if session is None:
            return
        try:
            self.trainers.part(session)
        finally:
            session.close(_CLOSED)

    @functools.cached_property
    def trainers(self) -> Trainers:
        return Trainers()

    @property
    def session(self) -> Session:
        with self._starting:
            if self._closed:
                raise Error(_CLOSED)
            if self._session is None:
                self._session = self._open()
            return self._session

    def _open(self) -> Session:
        return Session(self._start(), self.trainers.rank, self.trainers.size)

    def _start(self) -> Links:
        from pmt.store.sharded import actors
        from pmt.store.sharded.links import RayLinks

        def start() -> actors.Fleet:
            return actors.start(self.num_shards, self.on, self.resources, self.timeout)

        def find_nodes() -> set[str]:
            connect()
            return set(actors.cores_by_node())

        nodes = self.trainers.meet(None, f"start {self.num_shards} shards", attempt(find_nodes))
        if not set.intersection(*nodes):
            raise Error(
                "the trainers are not on one Ray cluster; start them with pmt.launch or "
                "Ray Train's TorchTrainer, or set RAY_ADDRESS for all of them"
            )
        fleet = self.trainers.first(None, start)
        links = attempt(lambda: RayLinks(fleet, self.trainers.rank, self.timeout))
        self.trainers.meet(None, "reach the shards", links if isinstance(links, Exception) else 0)
        assert isinstance(links, Links)
        return links

    def create(self, spec: Spec, *, lazy: bool | None = None, beside: Table | None = None) -> Table:
        session = self.session
        if isinstance(beside, ShardedTable) and beside.store is self:
            table = ShardedTable(self, Handle(session, beside.shards), spec, False)
            alive = beside.handle.session is session and beside.spec.rows == spec.rows
            table.lazy = self._allocate(table, lazy, beside.handle.key if alive else None)
            table.label = beside.label
            return table
        purpose = f"make a table of {spec.rows} x {spec.dim}"
        placed = [(table.spec, table.shards) for table in self._placed]
        choice = placement.choose(spec, self.by, self.num_shards, placed)
        shards = self.trainers.meet(session, purpose, choice)[0]
        table = ShardedTable(self, Handle(session, shards), spec, False)
        table.lazy = sharing.agree(self, purpose, [table])(lambda: self._allocate(table, lazy))
        self._placed.add(table)
        return table

    def _allocate(self, table: ShardedTable, lazy: bool | None, beside: int | None = None) -> bool:
        session, n = self.session, len(table.shards)
        pieces = {shard: placement.piece(table.spec, i, n) for i, shard in enumerate(table.shards)}
        calls: list[tuple[int, Call]] = []
        if isinstance(self.on, Host):
            # RAM is promised, not taken, so shards that share a node would each count on all of it.
            for node in {session.links.nodes[shard] for shard in pieces}:
                crowd = [shard for shard in pieces if session.links.nodes[shard] == node]
                together = table.spec._replace(rows=sum(pieces[shard].rows for shard in crowd))
                calls += [(crowd[0], ("check_room", together, lazy))] * (len(crowd) > 1)
        calls += [(s, ("create", table.key, piece, lazy, beside)) for s, piece in pieces.items()]
        return session.call(calls, flush=True)[-1]  # what was freed makes room first

    def pool(self, tables: Sequence[Table], bags: Bags) -> tuple[Tensor, Pullback]:
        lookup = Lookup(self.session, [sharded(table) for table in tables], bags)
        return lookup.take_output(), lookup

    def prepare(self, rule: Rule, updates: Sequence[Update]) -> Callable[[], None]:
        changed = [sharded(table) for update in updates for table in (update.table, *update.state)]
        averaged = all(sharded(update.gradient).role == "mean" for update in updates)
        terms = rule if averaged else Error(NOT_AVERAGED)
        act = sharing.agree_to_change("step the optimizer", changed, terms)
        by_shard: dict[int, list[Any]] = {}
        for table, gradient, state, step, seed in updates:
            keys = [sharded(each).key for each in (table, gradient, *state)]
            for shard in sharded(table).shards:
                by_shard.setdefault(shard, []).append((keys, step, seed))

        def everywhere(method: str) -> None:
            act(
                lambda: self.session.call([(s, (method, rule, own)) for s, own in by_shard.items()])
            )

        if any(update.grows for update in updates):  # dense ones have all their room
            everywhere("reserve")
        return functools.partial(everywhere, "update")

    def visit(
        self, task: Callable[..., T], tables: Sequence[Table], *, writes: Sequence[Table] = ()
    ) -> list[T]:
        visited, changed = [sharded(t) for t in tables], [sharded(t) for t in writes]

        def run() -> list[Any]:
            keys = [table.key for table in visited], [table.key for table in changed]
            return visited[0].everywhere(("visit", task, *keys))

        objection = next(filter(None, (table.objection for table in visited)), None)
        results = sharing.change("change a table", changed, run, objection)
        for table in changed:
            table.note_change()
            if objection:
                table.role = "batch"
        return results

    def stats(self, table: Table, gradient: Table | None) -> list[Stats]:
        shards, session = sharded(table).shards, self.session
        call = ("stats", sharded(table).key, None if gradient is None else sharded(gradient).key)
        records = session.call([(shard, call) for shard in shards], flush=True)
        nodes = [session.links.nodes[shard] for shard in shards]
        return [record._replace(node=node) for record, node in zip(records, nodes, strict=True)]

    def once(self, action: Callable[[], T]) -> T:
        if self.trainers.alone:
            return action()
        reminder = threading.Timer(self.timeout, warnings.warn, [_WAITING])
        reminder.start()
        try:
            sharing.arrive(self, "act once for all", lambda: None, despite_loss=True)
        finally:
            reminder.cancel()
        return self.trainers.first(self.session, action)

    def restore(self, tables: Sequence[Table], action: Callable[[], None]) -> None:
        if self.trainers.alone and self.trainers.size > 1:
            raise Error("with several trainers, a restore cannot run inside another, or in `once`")
        session = self.session
        session.ping()
        self.trainers.meet(session, "load a checkpoint", despite_loss=True)
        if session.loss is not None:
            # The survivors may have applied half a step, so they hold nothing worth keeping.
            session.close(_REPLACED)
            session = self._session = self._open()
        restored = [sharded(table) for table in tables]
        lost = {table: table.handle for table in restored if table.handle.session is not session}

        def rewrite() -> None:
            for table in lost:
                self._allocate(table, table.lazy)
                table.rename(table.label)
            action()

        try:
            for table in lost:
                table.handle, table.init = Handle(session, table.shards), ZEROS
                table.role, table.name = "own", None
            sharing.agree(self, "load a checkpoint", restored)(rewrite)
        except BaseException:
            for table, handle in lost.items():
                table.handle = handle
            raise

    def adopt(self, tables: Sequence[Table]) -> None:
        """Make sure that all trainers mean the same tables, taking the first one's of any copy."""
        adopted = [sharded(table) for table in tables]
        sharing.agree(self, "share a model", adopted)(lambda: None)
        for table in adopted:
            table.trained = True

    def average(
        self, tables: Sequence[Table], gradients: Sequence[Table | None]
    ) -> Sequence[Table | None]:
        """The mean over all trainers of each table's gradient, or None where none has one."""
        handles = [Handle(self.session, sharded(table).shards) for table in tables]
        means = [ShardedTable(self, h, t.spec, True) for h, t in zip(handles, tables, strict=True)]
        return sharing.average(self, means, [None if g is None else sharded(g) for g in gradients])
