"""Changing tables that several trainers share, each change once and with no reader meanwhile."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

from pmt.atomic import check_whole
from pmt.errors import Error
from pmt.store.base import Store, Table
from pmt.store.sharded.session import Handle, Session
from pmt.store.sharded.trainers import Trainers, attempt

T = TypeVar("T")

Role = Literal["own", "batch", "shared", "mean"]
"""Whose a table is, which matters only with several trainers.

"own": one trainer's, like any tensor. "batch": the same, and made from that trainer's batch.
"shared": every trainer's, changed once for all, as weights and optimizer state are.
"mean": a shared gradient, which a trainer leaves for one of its own by clearing it or adding to it.
"""

Act = Callable[[Callable[[], Any]], Any]
"""Runs an action on which the trainers have agreed, and gives its result."""


class SharedStore(Store):
    """A store on shards, as the trainers that share it see it."""

    @property
    @abstractmethod
    def trainers(self) -> Trainers: ...

    @property
    @abstractmethod
    def session(self) -> Session: ...


class SharedTable(Table):
    """A table that each trainer knows by a key of its own."""

    store: SharedStore
    handle: Handle
    shards: range
    role: Role
    name: int | None = None  # what all trainers call it, once they share it

    @property
    def key(self) -> int:
        """What the shards call it. Asking proves that they still have it, and that it is whole."""
        self.handle.session.check()
        check_whole([self])
        return self.handle.key

    @property
    def shared(self) -> bool:
        return self.role in ("shared", "mean")


def agree_to_change(purpose: str, tables: Sequence[SharedTable], terms: Any = None) -> Act:
    """Get ready to write `tables`: once for all trainers, if they share any of them."""
    if any(table.shared for table in tables):
        return agree(tables[0].store, purpose, tables, terms)
    return _at_once


def change(
    purpose: str, tables: Sequence[SharedTable], action: Callable[[], T], terms: Any = None
) -> T:
    result: T = agree_to_change(purpose, tables, terms)(action)
    return result


def agree(
    store: SharedStore, purpose: str, tables: Sequence[SharedTable], terms: Any = None
) -> Act:
    """Get ready to act in the first trainer, whose version of `tables` becomes everyone's.

    Trainers that have `terms` must have equal ones. An exception as terms is raised by all.
    """
    trainers, session = store.trainers, store.session
    if trainers.alone:
        return _at_once

    def prepare() -> tuple[Any, ...]:
        if isinstance(terms, Exception):
            raise terms
        return [table.key for table in tables], [table.name for table in tables], terms

    keys, names, all_terms = zip(*arrive(store, purpose, prepare), strict=True)
    if names.count(names[0]) < len(names) or len({t for t in all_terms if t}) > 1:
        raise Error(
            f"the trainers want to {purpose} with different tables or values, "
            "but they share one copy of each table"
        )

    def for_all(action: Callable[[], T]) -> tuple[T, list[Any]]:
        result = action()
        for table, original, *others in zip(tables, *keys, strict=True):
            if not table.shared:
                session.defer(table.shards, ("alias", others, original))
        session.flush()
        return result, [(table.lazy, table.init) for table in tables]

    def act(action: Callable[[], T]) -> T:
        result, forms = trainers.first(session, lambda: for_all(action))
        for table, name, form in zip(tables, keys[0], forms, strict=True):
            table.lazy, table.init = form
            if not table.shared:
                table.role, table.name = "shared", name
        return result

    return act


def _at_once(action: Callable[[], T]) -> T:
    return action()


def average(
    store: SharedStore, means: Sequence[SharedTable], gradients: Sequence[SharedTable | None]
) -> list[SharedTable | None]:
    """Make each of `means` the trainers' mean gradient, or give None where none of them has one."""
    session = store.session

    def prepare() -> tuple[Any, ...]:
        return [mean.key for mean in means], [g and g.key for g in gradients]

    targets, sources = zip(*arrive(store, "average gradients", prepare), strict=True)
    given = [[key for key in keys if key is not None] for keys in zip(*sources, strict=True)]
    work = [job for job in zip(means, zip(*targets, strict=True), given, strict=True) if job[2]]
    calls = [(shard, ("average", *job)) for mean, *job in work for shard in mean.shards]
    sparse = store.trainers.first(session, lambda: session.call(calls))
    sparse_by_keys = {call[1]: answer for (_, call), answer in zip(calls, sparse, strict=True)}
    for mean, keys, _ in work:
        mean.lazy, mean.role, mean.name = sparse_by_keys[keys], "mean", keys[0]
    return [mean if mean.role == "mean" else None for mean in means]


def arrive(
    store: SharedStore, purpose: str, prepare: Callable[[], Any], *, despite_loss: bool = False
) -> list[Any]:
    """Meet the other trainers once the shards have caught up with this one, and swap notes."""
    session = store.session
    note = attempt(lambda: _caught_up(session, prepare))
    return store.trainers.meet(session, purpose, note, despite_loss=despite_loss)


def _caught_up(session: Session, prepare: Callable[[], Any]) -> Any:
    try:
        session.flush()
    except Error:
        if session.loss is None:  # the meeting itself spreads the news of a loss
            raise
    return prepare()
