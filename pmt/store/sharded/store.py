"""The store that spreads tables over shards."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal, Self, TypeVar

import torch

from pmt.errors import Error
from pmt.store.bags import Bags
from pmt.store.base import CPU, Rule, Spec, Stats, Store, Table
from pmt.store.host import ALWAYS_FITS, Host
from pmt.store.local.store import LocalStore
from pmt.store.sharded import placement
from pmt.store.sharded.batch import Batch
from pmt.store.sharded.cluster import connect
from pmt.store.sharded.routes import Routed
from pmt.store.sharded.session import Handle, Links, Session
from pmt.store.sharded.table import ShardedTable, sharded
from pmt.store.sharded.team import Change, Team
from pmt.store.sharded.wire import Task
from pmt.store.sharded.worker import Call

T = TypeVar("T")

TIMEOUT = 60.0

_CLOSED = "this Sharded storage has been closed, and its tables ended with it"
_REPLACED = (
    "this table was lost with its shards, and pmt.load did not restore it; "
    "if it is a gradient, call zero_grad()"
)


class Sharded(Store):
    """Tables on `num_shards` Ray actors, each of which keeps its rows in a store like `on`.

    `by` splits every table by "row", keeps each "table" whole, or with "auto" splits the large
    ones. A shard that gives no sign of life for `timeout` seconds is lost. `resources` is what Ray
    is to reserve for each shard, such as `{"CPU": 8}`. With `on=pmt.Gpu()` or `pmt.Uvm()`, that
    includes one "GPU" unless it says otherwise.

    The shards start on first use, and end with `close()` or the program. If torch.distributed is
    initialised by then, its ranks share them.
    """

    team_type: ClassVar[type[Team]]  # set by `pmt.trainers`, which is a layer above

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
        self._session: Session | None = None
        self._closed = False
        self._starting = threading.RLock()
        self._placed: weakref.WeakSet[ShardedTable] = weakref.WeakSet()
        Sharded.team_type.expect()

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
            self.team.part(session)
        finally:
            session.close(_CLOSED)

    @functools.cached_property
    def team(self) -> Team:
        return Sharded.team_type(self.timeout)

    @property
    def session(self) -> Session:
        with self._starting:
            if self._closed:
                raise Error(_CLOSED)
            if self._session is None:
                self._session = self._open()
            return self._session

    def replace_shards(self) -> None:
        """Start again with empty shards. All trainers call this together."""
        self.session.close(_REPLACED)
        self._session = self._open()

    def _open(self) -> Session:
        on = f"{type(self.on).__name__}({'lazy=True' * getattr(self.on, 'lazy', False)})"
        return self.team.open(f"{self.num_shards} shards on {on}", self._start, self._reach)

    def _start(self) -> Any:
        from pmt.store.sharded import actors

        connect()
        return actors.start(self.num_shards, self.on, self.resources, self.timeout)

    def _reach(self, fleet: Any, rank: int) -> Links:
        from pmt.store.sharded.links import RayLinks

        return RayLinks(fleet, rank, self.timeout)

    def create(
        self, spec: Spec, *, lazy: bool | None = None, colocate_with: Table | None = None
    ) -> Table:
        session = self.session
        if isinstance(colocate_with, ShardedTable) and colocate_with.store is self:
            table = ShardedTable(
                self, self.team, Handle(session, colocate_with.shards), spec, False
            )
            alive = colocate_with.handle.session is session and colocate_with.spec.rows == spec.rows
            self.allocate(table, lazy, colocate_with.handle.key if alive else None)
            table.label = colocate_with.label
            return table
        placed = [(table.spec, table.shards) for table in self._placed]
        shards = placement.choose(spec, self.by, self.num_shards, placed)
        table = ShardedTable(self, self.team, Handle(session, shards), spec, False)
        settings = f"{spec.rows} x {spec.dim} in {spec.dtype}, by={self.by!r}"
        self.team.create(settings, table, lambda: self.allocate(table, lazy))
        self._placed.add(table)
        return table

    def allocate(
        self, table: ShardedTable, lazy: bool | None, colocate_with: int | None = None
    ) -> None:
        """Put a table of zeros on its shards."""
        session, n = self.session, len(table.shards)
        pieces = {shard: placement.piece(table.spec, i, n) for i, shard in enumerate(table.shards)}
        calls: list[tuple[int, Call]] = []
        if isinstance(self.on, Host):
            size = table.spec.rows * table.spec.dim * table.spec.dtype.itemsize
            if size >= ALWAYS_FITS and not (self.on.lazy if lazy is None else lazy):
                session.flush()  # one shard may need the room that another has yet to free
            # RAM is promised, not taken, so shards that share a node would each count on all of it.
            for node in {session.links.nodes[shard] for shard in pieces}:
                crowd = [shard for shard in pieces if session.links.nodes[shard] == node]
                together = table.spec._replace(rows=sum(pieces[shard].rows for shard in crowd))
                calls += [(crowd[0], ("check_capacity", together, lazy))] * (len(crowd) > 1)
        calls += [
            (s, ("create", table.key, piece, lazy, colocate_with)) for s, piece in pieces.items()
        ]
        table.lazy = session.call(calls, flush=True)[-1]  # what was freed makes room first

    def pool(self, tables: Sequence[Any], bags: Bags, device: torch.device) -> Routed:
        return Routed(self.session, Batch(tables, bags), self.team.same_node, device)

    def prepare(self, rule: Rule, updates: Sequence[Any]) -> Callable[[], None]:
        writes = [table for update in updates for table in update.changed]
        reads = [update.gradient for update in updates]
        keys = self.session.keys_of(writes + reads)
        by_shard: dict[int, list[Any]] = {}
        for table, gradient, state, step, seed, usage in updates:
            table.trained = True
            work = (
                [keys[each] for each in (table, gradient, *state, *usage)],
                step,
                seed,
                len(state),
            )
            for shard in table.handle.shards:
                by_shard.setdefault(shard, []).append(work)
        calls = [(shard, ("update", tuple(rule), own)) for shard, own in by_shard.items()]
        # Dense tables have all their room, but a GPU's kernels need scratch memory.
        can_fail = self.on.device != CPU or any(update.grows for update in updates)
        checks = [(shard, ("reserve", *call[1:])) for shard, call in calls if can_fail]
        steps = [update.step for update in updates]
        return self.team.prepare(Change(f"step by {rule}", calls, writes, reads, steps, checks))

    def visit(
        self, task: Callable[..., T], tables: Sequence[Table], *, writes: Sequence[Table] = ()
    ) -> list[T]:
        visited, changed = [sharded(t) for t in tables], [sharded(t) for t in writes]
        keys = [table.key for table in visited], [table.key for table in changed]
        calls = visited[0].to_all(("visit", Task(task), *keys))
        return self.team.apply(Change("change a table", calls, changed, visited, task))

    def stats(self, table: Table, gradient: Table | None) -> list[Stats]:
        shards, session = sharded(table).shards, self.session
        call = ("stats", sharded(table).key, None if gradient is None else sharded(gradient).key)
        records = session.call([(shard, call) for shard in shards], flush=True)
        nodes = [session.links.nodes[shard] for shard in shards]
        return [record._replace(node=node) for record, node in zip(records, nodes, strict=True)]
