"""Changing tables that several trainers share, each change once and with no reader meanwhile."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from pmt.errors import Error
from pmt.store.sharded.session import Session
from pmt.store.sharded.trainers import attempt

if TYPE_CHECKING:
    from pmt.store.sharded.store import Sharded
    from pmt.store.sharded.table import ShardedTable

T = TypeVar("T")


def change(
    purpose: str, tables: Sequence[ShardedTable], action: Callable[[], T], terms: Any = None
) -> T:
    """Run an action that writes `tables`: once for all trainers, if they share any of them."""
    if any(table.shared for table in tables):
        return share(tables[0].store, purpose, tables, action, terms)
    return action()


def share(
    store: Sharded,
    purpose: str,
    tables: Sequence[ShardedTable],
    action: Callable[[], T],
    terms: Any = None,
) -> T:
    """Run an action in the first trainer, whose version of `tables` becomes everyone's.

    Trainers that have `terms` must have equal ones. An exception as terms is raised by all.
    """
    trainers, session = store.trainers, store.session
    if trainers.alone:
        return action()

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

    def act() -> tuple[T, list[Any]]:
        result = action()
        for table, original, *others in zip(tables, *keys, strict=True):
            if not table.shared:
                session.defer(table.shards, ("alias", others, original))
        session.flush()
        return result, [(table.lazy, table.init) for table in tables]

    result, forms = trainers.first(session, act)
    for table, name, form in zip(tables, keys[0], forms, strict=True):
        table.lazy, table.init = form
        if not table.shared:
            table.role, table.name = "shared", name
    return result


def average(
    store: Sharded, means: Sequence[ShardedTable], gradients: Sequence[ShardedTable | None]
) -> list[ShardedTable | None]:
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
    store: Sharded, purpose: str, prepare: Callable[[], Any], *, despite_loss: bool = False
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
