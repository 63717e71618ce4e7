"""What runs on a shard: a local store, and its tables and pullbacks by key."""

from __future__ import annotations

import functools
import pickle
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pmt.errors import Error
from pmt.store import blocks
from pmt.store.base import Bags, Ids, Pullback, Rule, Spec, Stats, Store, Table, Update
from pmt.store.init import Init
from pmt.store.sharded.wire import Joined, Parcel, Unpacker

Call = tuple[Any, ...]
"""The name of a method of `Worker`, followed by its arguments."""


class Failure(NamedTuple):
    """Takes the place of a reply's results."""

    error: BaseException
    deferred: bool  # the failed call's sender has moved on, believing that it worked


class Worker:
    """Tensors in arguments are views of a channel's buffer, so what is kept must be copied."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._held: dict[int, Any] = {}

    def serve(self, header: bytes, buffer: Tensor) -> Parcel:
        """Run a message's deferred calls and then the others, whose results make the reply."""
        message = Unpacker(header, buffer, borrow=True)
        deferred = True
        try:
            self._run(message.load())
            deferred = False
            return Parcel(self._run(message.load()))
        except Exception as error:
            return Parcel(Failure(portable(error), deferred))

    def _run(self, calls: list[Call]) -> list[Any]:
        return [getattr(self, method)(*arguments) for method, *arguments in calls]

    def _all(self, keys: Sequence[int]) -> list[Any]:
        return [self._held[key] for key in keys]

    def create(self, key: int, spec: Spec, lazy: bool | None, beside: int | None) -> bool:
        neighbour = None if beside is None else self._held[beside]
        self._held[key] = table = self._store.create(spec, lazy=lazy, beside=neighbour)
        return table.lazy

    def check_room(self, spec: Spec, lazy: bool | None) -> None:
        self._store.create(spec, lazy=lazy)

    def alias(self, keys: Sequence[int], original: int) -> None:
        self._held.update(dict.fromkeys(keys, self._held[original]))

    def free(self, key: int) -> None:
        self._held.pop(key, None)  # the call that was to make it may have failed

    def read(self, key: int, ids: Ids) -> Tensor:
        return self._held[key].read(ids)

    def write(self, key: int, ids: Ids, rows: Tensor) -> None:
        self._held[key].write(ids, rows.to(self._store.device))

    def fill(self, key: int, init: Init, keep_written: bool) -> None:
        self._held[key].fill(init, keep_written=keep_written)

    def written(self, key: int) -> Ids:
        return self._held[key].written()

    def accumulate(self, key: int, other: int) -> None:
        self._held[key].accumulate(self._held[other])

    def join(self, key: int, weight: int) -> None:
        self._held[key].join(self._held[weight])

    def rename(self, key: int, label: str | None) -> None:
        self._held[key].rename(label)

    def pool(self, key: int, tables: Sequence[int], *bags: Any) -> Tensor:
        kept: Any = [part.clone() if isinstance(part, Tensor) else part for part in bags]
        output, self._held[key] = self._store.pool(self._all(tables), Bags(*kept))
        return output

    def pull_back(
        self, key: int, grad: Tensor, tables: Sequence[int], gradients: Sequence[int]
    ) -> None:
        results = self._held[key](grad.flatten(1).to(self._store.device), self._all(tables))
        self._held.update(zip(gradients, results, strict=True))

    def fetch(self, key: int, tables: Sequence[int], ids: Tensor, counts: list[int]) -> Joined:
        """Give the next `counts[t]` rows from each table in turn."""
        found = map(self._gather, self._all(tables), ids.clone().split(counts))
        rows, pullbacks = zip(*found, strict=True)
        self._held[key] = (tables, counts, pullbacks)
        return Joined(rows)

    def push(self, key: int, grad: Tensor, gradients: dict[int, int]) -> None:
        """Turn a gradient for each fetched row into gradients for some of the tables."""
        tables, counts, pullbacks = self._held[key]
        parts = grad.to(self._store.device).split(counts)
        for table, part, pullback in zip(tables, parts, pullbacks, strict=True):
            if table in gradients:
                [self._held[gradients[table]]] = pullback(part, [self._held[table]])

    def _gather(self, table: Table, ids: Tensor) -> tuple[Tensor, Pullback]:
        """Look up one row per bag, as that is how a store makes a gradient from rows."""
        return self._store.pool([table], Bags(ids, torch.arange(len(ids) + 1)))

    def reserve(self, rule: Rule, updates: Sequence[tuple[Sequence[int], int, int]]) -> None:
        self._store.prepare(rule, self._updates(updates))

    def update(self, rule: Rule, updates: Sequence[tuple[Sequence[int], int, int]]) -> None:
        self._store.update(rule, self._updates(updates))

    def _updates(self, updates: Sequence[tuple[Sequence[int], int, int]]) -> list[Update]:
        resolved = []
        for keys, step, seed in updates:
            table, gradient, *state = self._all(keys)
            resolved.append(Update(table, gradient, tuple(state), step, seed))
        return resolved

    def visit(self, task: Callable[..., Any], tables: Sequence[int], writes: Sequence[int]) -> Any:
        [result] = self._store.visit(task, self._all(tables), writes=self._all(writes))
        return result

    def stats(self, key: int, gradient: int | None) -> Stats:
        beside = None if gradient is None else self._held[gradient]
        [record] = self._store.stats(self._held[key], beside)
        return record

    def average(self, keys: Sequence[int], gradients: Sequence[int]) -> bool:
        """Hold the mean under each trainer's key, adding in rank order, and say if it is sparse."""
        parts, trainers = self._all(gradients), len(keys)
        if all(part.sparse for part in parts):
            total, *others = (self._divided(part, trainers) for part in parts)
            for other in others:
                total.accumulate(other)
        else:
            rows, dim = parts[0].spec[:2]
            blocks.check_walk("averaging this gradient", rows * dim, *parts)
            total = self._store.create(parts[0].spec, lazy=False, beside=parts[0])
            for ids in blocks.split(range(rows), dim):
                shares = (part.read(ids) / trainers for part in parts)
                total.write(ids, functools.reduce(Tensor.add_, shares))
        self._held.update(dict.fromkeys(keys, total))
        return total.sparse

    def _divided(self, gradient: Table, divisor: int) -> Table:
        rows, pullback = self._gather(gradient, blocks.as_tensor(gradient.written()))
        return pullback(rows.div_(divisor), [gradient])[0]

    def unshare(self, key: int, keep_rows: bool) -> None:
        """Give a trainer its own gradient in place of the mean, which other keys may still hold."""
        mean = self._held[key]
        rows, pullback = self._gather(mean, torch.arange(0))
        own = pullback(rows, [mean])[0] if mean.lazy else self._store.create(mean.spec, lazy=False)
        if keep_rows and mean.sparse:
            own.accumulate(mean)
        elif keep_rows:
            blocks.copy(own, mean)
        self._held[key] = own


def portable(error: BaseException) -> BaseException:
    """The error with its traceback as a note, or a stand-in if it would not survive pickling."""
    origin = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = Error(f"{type(error).__name__}: {error}")
    copy.add_note(f"Raised in another process, at:\n{origin}")
    return copy
