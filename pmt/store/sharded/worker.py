"""What runs on a shard: a local store, and its tables and backward functions by key."""

import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pmt.store import host
from pmt.store.bags import Bags
from pmt.store.base import Ids, Marks, RowOp, Rule, Spec, Stats, Update
from pmt.store.init import Init
from pmt.store.local.backward import Backward
from pmt.store.local.store import LocalStore
from pmt.store.local.table import DenseTable
from pmt.store.sharded import means, snapshots
from pmt.store.sharded.outcomes import memoised, picklable
from pmt.store.sharded.reservations import Expected
from pmt.store.sharded.voting import Proposal, Rounds, Voter, check_agreement
from pmt.store.sharded.wire import Message, Unpacker

Call = tuple[Any, ...]
"""The name of a method of `Worker`, followed by its arguments."""

Work = tuple[int, int, Sequence[int], int, int, Sequence[int]]
"""An `Update`, with keys in place of its tables."""


class Failure(NamedTuple):
    """Takes the place of a reply's results."""

    error: BaseException
    deferred: bool  # the sender did not wait for the failed call, and assumes that it worked


class Worker:
    """Serves one message at a time, but lets others run while one waits for votes."""

    def __init__(self, store: LocalStore) -> None:
        self._store = store
        self._held: dict[int, Any] = {}
        self._lock = threading.Lock()
        self._prepared: dict[int, tuple[Any, Callable[[], None]]] = {}  # by the first gradient
        self._rounds = Rounds(self._lock)
        self._ids: dict[int, list[tuple[int, Tensor, int, int]]] = {}  # by lookup: table, ids, span
        self._expected = Expected()
        self._broken: Failure | None = None

    def serve(self, message: Unpacker) -> Message | None:
        """Run a message's deferred calls and then the others, whose results make the reply.

        The sender assumes that the deferred ones have worked, so once one fails, all later do.
        """
        wants_reply, deferred = message.load(), True
        with self._lock:
            try:
                if self._broken is None:
                    self._run(message.load())
                    deferred = False
                    return Message(self._run(message.load())) if wants_reply else None
            except Exception as error:
                if not deferred:
                    return Message(Failure(picklable(error), deferred))
                self._broken = Failure(picklable(error), deferred)
                self._rounds.abort(f"a shard fell out of step through {error!r}")
            return Message(self._broken) if wants_reply else None

    def notify(self, call: Call) -> None:
        """Run a method of `Rounds`, whose call arrived out of band through `Links.notify`."""
        with self._lock:
            getattr(self._rounds, call[0])(*call[1:])

    def _run(self, calls: list[Call]) -> list[Any]:
        return [getattr(self, method)(*arguments) for method, *arguments in calls]

    def _all(self, keys: Iterable[int]) -> tuple[Any, ...]:
        return tuple([self._held[key] for key in keys])

    def create(self, key: int, spec: Spec, lazy: bool | None, colocate_with: int | None) -> bool:
        neighbour = None if colocate_with is None else self._held[colocate_with]
        self._held[key] = table = self._store.create(spec, lazy=lazy, colocate_with=neighbour)
        if isinstance(table, DenseTable):
            table.has_journal = self._store.journals_updates
        return table.lazy

    def check_capacity(self, spec: Spec) -> None:
        host.check_capacity(f"a table of {spec.rows:,} x {spec.dim}", spec.nbytes)

    def hold(self, key: int, make: Callable[..., Any], *arguments: Any) -> None:
        """Make any other object, whose methods `ask` calls."""
        self._held[key] = make(*arguments)

    def alias(self, keys: Sequence[int], original: int) -> None:
        self._held.update(dict.fromkeys(keys, self._held[original]))

    def free(self, keys: Sequence[int]) -> None:
        for key in keys:
            self._held.pop(key, None)  # the call that was to make it may have failed
            self._prepared.pop(key, None)
            self._ids.pop(key, None)
            self._expected.forget(key)

    def ask(self, key: int, method: str, *arguments: Any) -> Any:
        """Call a table's method whose arguments need no translation."""
        return getattr(self._held[key], method)(*arguments)

    def write(self, key: int, ids: Ids, rows: Tensor) -> None:
        self._held[key].write(ids, rows.to(self._store.device))

    def fill(self, key: int, init: Init, keep_written: bool) -> Init:
        self._held[key].fill(init, keep_written=keep_written)
        return init

    def accumulate(self, key: int, other: int) -> None:
        self._held[key].accumulate(self._held[other])

    def join(self, key: int, weight: int) -> None:
        self._held[key].join(self._held[weight])

    def pool(
        self, key: int, tables: dict[int, int], dims: list[int], out: Tensor | None, *input: Any
    ) -> Tensor | None:
        """Pool the features that `tables` has a key for: into `out`, or else into the reply."""
        bags, reply = Bags(*input), None
        features = [self._held[tables[f]] if f in tables else dim for f, dim in enumerate(dims)]
        if out is None:
            shape = (len(bags.offsets) - 1) // len(dims), sum(dims)
            out = reply = torch.empty(shape, dtype=self._held[tables[0]].spec.dtype)
        self._held[key] = self._store.pool_into(out, features, bags)
        starts = bags.starts(len(dims))
        self._ids[key] = [
            (table, bags.ids, starts[f], starts[f + 1]) for f, table in tables.items()
        ]
        return reply

    def backward(self, key: int, grad: Tensor, gradients: dict[int, int]) -> None:
        """Make a gradient for some of a lookup's tables. Both are given by their keys."""
        results = self._held[key].backward([grad.flatten(1)], self._all(gradients))
        self._held.update(zip(gradients.values(), results.values(), strict=True))

    def fetch(self, key: int, tables: Sequence[int], ids: Tensor, counts: list[int]) -> Tensor:
        """Give the next `counts[t]` rows from each table in turn."""
        _, dim, dtype, _, _ = self._held[tables[0]].spec
        rows, offsets = torch.empty(len(ids), dim, dtype=dtype), torch.arange(max(counts) + 1)
        self._held[key] = fetched = dict(zip(tables, ids.split(counts), strict=True))
        self._ids[key] = [(table, own, 0, len(own)) for table, own in fetched.items()]
        for (table, own), out in zip(fetched.items(), rows.split(counts), strict=True):
            self._store.pool_into(out, [self._held[table]], Bags(own, offsets[: len(own) + 1]))
        return rows

    def push(self, key: int, grad: Tensor, gradients: dict[int, int]) -> None:
        """Turn a gradient for each fetched row into gradients for some of the tables."""
        fetched = self._held[key]
        parts = grad.to(self._store.device).split([len(ids) for ids in fetched.values()])
        for (table, ids), rows in zip(fetched.items(), parts, strict=True):
            if table in gradients:
                part = Backward.of_rows(ids, rows), 0
                self._held[gradients[table]] = self._store.gradient_of(self._held[table], (part,))

    def reserve_ahead(self, lookups: Sequence[int], growing: dict[int, list[int]]) -> bool:
        """Make room for some lookups' ids in each weight, and in the tables that grow with it."""
        features = [each for own in lookups for each in self._ids[own] if each[0] in growing]
        return all(
            self._held.keys() >= {*growing[key]}  # its optimizer may be gone
            and self._expected.reserve(key, self._all(growing[key]), ids, start, stop)
            for key, ids, start, stop in features
        )

    def prefetch(self, keys: Sequence[int], ids: Sequence[Tensor]) -> None:
        self._store.prefetch(self._all(keys), ids)

    def reserve(self, rule: tuple[Any, ...], updates: Sequence[Work]) -> None:
        self._prepared.pop(key := updates[0][1], None)  # of a step that failed elsewhere
        launch = self._store.prepare(Rule(*rule), self._updates(updates))
        self._prepared[key] = (rule, updates), launch

    def update(self, rule: tuple[Any, ...], updates: Sequence[Work]) -> None:
        step, launch = self._prepared.pop(updates[0][1], (None, None))
        for update in updates:
            self._expected.forget(update[0])
        if launch is None or step != (rule, updates):
            launch = self._store.prepare(Rule(*rule), self._updates(updates))
        launch()

    def _updates(self, updates: Sequence[Work]) -> list[Update]:
        held = self._held
        return [
            Update(held[table], held[gradient], self._all(state), step, seed, self._all(usage))
            for table, gradient, state, step, seed, usage in updates
        ]

    def norms(self, keys: Sequence[int], order: float) -> list[float]:
        return self._store.norms(self._all(keys), order).tolist()

    def change_rows(self, keys: Sequence[int], op: RowOp, value: float) -> None:
        self._store.change_rows(self._all(keys), op, value)

    def visit(self, task: Callable[..., Any], tables: Sequence[int], writes: Sequence[int]) -> Any:
        return self._store.visit(task, self._all(tables), writes=self._all(writes))[0]

    def snapshot(
        self, keys: list[str], tables: list[int], marks: list[Marks], in_background: bool
    ) -> list[tuple[Any, ...]]:
        taken = self._store.snapshot(self._all(tables), marks, in_background)
        return [snapshots.hold(key, own) for key, [own] in zip(keys, taken, strict=True)]

    close_snapshots = staticmethod(snapshots.close)

    def stats(self, key: int, gradient: int | None) -> Stats:
        grad = None if gradient is None else self._held[gradient]
        return self._store.stats(self._held[key], grad)[0]

    def average(self, voter: Voter, keys: list[int], given: list[bool]) -> list[bool]:
        """Put the mean of each table's gradients under every trainer's key, and say if it is lazy.

        `given` says for which keys this trainer has a gradient. Some trainer has one for each.
        """

        def decide(votes: list[Any]) -> list[bool]:
            by_table = list(zip(*[zip(*vote, strict=True) for vote in votes], strict=True))
            gradients = [[self._held[key] for key, has in own if has] for own in by_table]
            results = list(means.average(self._store, gradients, len(votes)))
            for own, mean in zip(by_table, results, strict=True):
                for key, _ in own:
                    self._held[key] = mean
            return [mean.lazy for mean in results]

        return self._rounds.vote(voter, (keys, given), decide)

    def change_means(self, keys: Sequence[int], changes: means.RowChanges) -> None:
        means.change(self._store, self._all(keys), changes)

    def copy_mean(self, key: int, mean: int, keep_rows: bool, changes: means.RowChanges) -> None:
        self._held[key] = means.private_copy(self._store, self._held[mean], keep_rows, changes)

    def prepare(
        self, voter: Voter, proposal: Proposal, checks: list[Call], calls: list[Call], commit: bool
    ) -> list[Any]:
        """Check that all trainers want the same change, and keep rank 0's ready for `commit`."""
        self._rounds.vote(voter, (proposal, checks, calls), self._agree)
        return self.commit(proposal.key) if commit else []

    def _agree(self, votes: list[Any]) -> None:
        proposals, (_, checks, calls) = [proposal for proposal, _, _ in votes], votes[0]
        check_agreement(proposals, self._held)
        self._run(checks)
        copies = zip(*[proposal.writes for proposal in proposals], strict=True)
        sharing = [("alias", keys, keys[0]) for keys in copies]
        change = memoised(functools.partial(self._run, calls + sharing))
        self._held.update((proposal.key, change) for proposal in proposals)

    def commit(self, key: int) -> list[Any]:
        """Make a prepared change, unless another trainer's message has made it already."""
        return self._held[key]()
