"""Lookups that are started one after another travel in one message, and so do their gradients.

A lookup is sent when something waits for it, or before any other call to the shards, so it reads
the rows as they were at its start. Those that are alike become one lookup with all their features.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pmt.errors import Error
from pmt.store.bags import Bags, one_per_bag
from pmt.store.base import CPU, Table
from pmt.store.lookup import Forward
from pmt.store.sharded.batch import Batch
from pmt.store.sharded.reservations import Reserving
from pmt.store.sharded.routes import Gradients, Routed
from pmt.store.sharded.session import Session, by_shard
from pmt.store.sharded.table import ShardedTable
from pmt.store.sharded.worker import Call
from pmt.store.transfer import moved

_MAX_JOINED = 1 << 24  # ids; copying more would cost more than joining them saves
_split: Any = torch.split_with_sizes_copy


@contextlib.contextmanager
def _usual_modes() -> Iterator[None]:
    """Any later call may send or complete a lookup, so that call's modes must not affect it."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield


class QueuedLookup(Forward[Table]):
    _joined: _Joined | BaseException  # once it has been sent, or has failed to be
    _number: int  # its position there

    def __init__(
        self,
        session: Session,
        tables: Sequence[Any],
        bags: Bags,
        device: torch.device,
        same_node: bool,
    ) -> None:
        """`same_node` says whether the trainers and the shards are all on one node."""
        session.keys_of(tables)  # a lost shard is raised by the call that meets it
        self._session, self._device, self._same_node = session, device, same_node
        self._tables, self._bags = tables, bags
        self._trains = [table for table in tables if table.will_train]
        size = (bags.offsets.numel() - 1) // len(tables)
        form = size, tables[0].spec.dtype, bags.mode, bags.weights is None, bool(self._trains)
        self._kind = *form, threading.get_ident()  # since joining may change how sums round
        session.enqueue(self, _send)

    def _sent(self) -> _Joined:
        self._session.send_queue()
        if isinstance(self._joined, BaseException):
            raise self._joined
        return self._joined

    def wait(self) -> list[Tensor]:
        return [moved(self._sent().output(self._number), self._device)]

    def backward(self, gradients: Sequence[Any], tables: Sequence[Any]) -> dict[Any, Any]:
        """A deferred lookup may get its gradient before anything has waited for it."""
        return self._sent().backward(self._number, moved(gradients[0], CPU), tables)


def _send(lookups: Sequence[QueuedLookup]) -> None:
    """An error is kept for the lookups that it concerns, since any call may have led here."""
    try:
        with _usual_modes():
            groups = [_Joined(group) for group in _alike(lookups)]
        replies = functools.cache(lookups[0]._session.start([c for g in groups for c in g.calls]))
        start = 0
        for group in groups:
            start = group.expect(replies, start)
    except BaseException as error:
        stopped = Error(f"this lookup was stopped by {error!r}")
        for lookup in lookups:
            lookup._joined = error if isinstance(error, Exception) else stopped
        if not isinstance(error, Exception):
            raise


def _alike(lookups: Sequence[QueuedLookup]) -> list[list[QueuedLookup]]:
    """Groups in which no two lookups share a table, so that each has gradients of its own."""
    groups: dict[Any, list[QueuedLookup]] = defaultdict(list)
    uses, ids = Counter[Any](), 0
    for lookup in lookups:
        keys = [(lookup._kind, table) for table in lookup._tables]
        turn = max([uses[key] for key in keys])
        for key in keys:
            uses[key] = turn + 1
        ids += lookup._bags.ids.numel()
        groups[lookup._kind, turn, ids // _MAX_JOINED].append(lookup)
    return list(groups.values())


def _concatenated(parts: Sequence[Bags]) -> Bags:
    if len(parts) == 1:
        return parts[0]
    ids = torch.cat([part.ids for part in parts])
    if all(part.offsets is one_per_bag(part.ids.numel()) for part in parts):
        offsets = one_per_bag(len(ids))
    else:
        lengths = np.concatenate([[0], *(np.diff(part.offsets.numpy()) for part in parts)])
        offsets = torch.from_numpy(lengths.cumsum())
    scales: Any = [part.weights for part in parts]
    weights = None if scales[0] is None else torch.cat(scales)
    return Bags(ids, offsets, weights, parts[0].mode)


class _Joined:
    """One or more lookups, as one that has all their features. It does not keep them alive."""

    def __init__(self, lookups: Sequence[QueuedLookup]) -> None:
        self._session = session = lookups[0]._session
        tables = [table for lookup in lookups for table in lookup._tables]
        batch = Batch(tables, _concatenated([lookup._bags for lookup in lookups]))
        firsts = itertools.accumulate([len(lookup._tables) for lookup in lookups], initial=0)
        self._widths = np.diff([batch.columns[feature] for feature in firsts]).tolist()
        self._routed = Routed(session, batch, lookups[0]._same_node)
        self._reserving = Reserving([table for lookup in lookups for table in lookup._trains])
        self._count = len(calls := self._routed.request())
        self.calls = [*calls, *self._reserving.request(calls)]
        self._outputs: dict[int, Tensor] | None = None
        self._gradient: _Gradient | None = None
        self._lock = threading.RLock()
        for number, lookup in enumerate(lookups):
            lookup._joined, lookup._number = self, number
            del lookup._bags
        for table in tables:
            table.will_train = False

    def expect(self, replies: Callable[[], list[Any]], start: int) -> int:
        """Note that the replies to its calls are those from `start` on, and give their end."""
        stop = start + len(self.calls)
        self._replies = lambda: replies()[start:stop]
        del self.calls
        return stop

    def _assembled(self) -> dict[int, Tensor]:
        with self._lock:
            if self._outputs is None:
                with _usual_modes():
                    replies = self._replies()
                    self._reserving.check(replies[self._count :])
                    parts = [output := self._routed.assemble(replies[: self._count])]
                    if len(self._widths) > 1:
                        parts = _split(output, self._widths, 1)
                self._outputs = dict(enumerate(parts))
                del self._replies
            return self._outputs

    def output(self, number: int) -> Tensor:
        return self._assembled().pop(number)

    def backward(self, number: int, grad: Tensor, tables: Sequence[ShardedTable]) -> Any:
        session, count = self._session, len(self._widths)
        if any(table.handle.session is not session for table in tables):  # on new shards
            session.check()
        if self._outputs is None:
            self._assembled()
        results = {table: table.new_gradient() for table in tables}
        self._reserving.cover(results)
        keys = {table: gradient.handle.key for table, gradient in results.items()}
        if count == 1:
            with _usual_modes():
                session.defer_all(self._routed.backward(grad, keys))
        else:
            with self._lock:
                if not (self._gradient and self._gradient.add(number, grad, keys)):
                    new = _Gradient(self._routed, grad, self._widths)
                    new.add(number, grad, keys)
                    session.defer(self._routed.shards, new.calls)
                    self._gradient = new
                count -= len(self._gradient.numbers) - 1
        session.unread.update(results.values())
        if count == 1:  # it is complete, and can cross the network while backward goes on
            session.post([], [s for s in self._routed.shards if not session.links.same_node[s]])
        return results


class _Gradient:
    """The gradient of joined lookups. It takes one after another, until a message needs it."""

    def __init__(self, routed: Routed, like: Tensor, widths: list[int]) -> None:
        # Not `new_zeros`: a gradient that cannot be sent must fail in `add`, not in every message.
        self._grad = torch.zeros(len(like), sum(widths), dtype=like.dtype, device=CPU)
        self._routed = routed
        self._columns = self._grad.split_with_sizes(widths, 1)
        self._keys: Gradients = {}
        self._calls: dict[int, list[Call]] | None = None
        self._lock = threading.Lock()
        self.numbers: set[int] = set()

    def add(self, number: int, grad: Tensor, keys: Gradients) -> bool:
        with self._lock:
            if self._calls is not None or number in self.numbers:
                return False
            self._columns[number].copy_(grad)
            self._keys |= keys
            self.numbers.add(number)
            return True

    def calls(self, shard: int) -> list[Call]:
        with self._lock:
            if self._calls is None:
                with _usual_modes():
                    self._calls = by_shard(self._routed.backward(self._grad, self._keys))
                del self._grad, self._columns
            return self._calls.get(shard, [])
