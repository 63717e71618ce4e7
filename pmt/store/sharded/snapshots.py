"""Snapshots on shards, and the handles by which any process reaches them.

A snapshot is taken in the order of a trainer's calls. All later work on it goes through a `Peer`,
which uses neither that trainer's link nor the worker's lock, so training goes on meanwhile.
"""

import contextlib
import dataclasses
import secrets
import threading
from collections.abc import Callable, Sequence
from functools import partial
from operator import methodcaller
from typing import Any, TypeVar

from torch import Tensor

from pmt import background
from pmt.errors import Error, ShardError
from pmt.progress import Peer
from pmt.store.base import Ids, Marks, Snapshot, Spec

T = TypeVar("T")

# Those of this process, by keys that no other has. Each comes with the thread that took it.
_held: dict[str, tuple[Snapshot, int]] = {}


@dataclasses.dataclass(eq=False)
class RemoteSnapshot(Snapshot):
    """If it is sent to the shard that holds the snapshot, it arrives as that snapshot itself."""

    peer: Peer
    key: str
    spec: Spec
    held: int
    nbytes: int
    journaled: bool
    process: int
    is_closed = False

    def __reduce__(self) -> Any:
        return _arrive, tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    def run(self, task: Callable[[Any], T]) -> T:
        return self.peer(partial(_run, self.key, task))

    def written(self) -> Ids:
        return self.run(methodcaller("written"))

    def removed(self) -> Tensor:
        return self.run(methodcaller("removed"))

    def select(self, written: Ids, removed: Tensor) -> None:
        self.run(methodcaller("select", written, removed))

    def read(self, ids: Ids) -> Tensor:
        # The pickle of a slice would hold all that it was cut from.
        return self.run(methodcaller("read", ids if isinstance(ids, range) else ids.clone()))

    def release(self, below: int) -> None:
        self.run(methodcaller("release", below))

    def close(self) -> None:
        if not self.is_closed:
            with contextlib.suppress(ShardError):
                self.peer(partial(close, [self.key]))
            self.is_closed = True


def take(session: Any, tables: Sequence[Any], marks: Sequence[Marks], in_background: bool) -> Any:
    """A trainer's side of `Store.snapshot`, which sends one message to each shard."""
    name, numbers = secrets.token_hex(8), dict[int, list[int]]()
    for number, table in enumerate(tables):
        for shard in table.shards:
            numbers.setdefault(shard, []).append(number)
    keys = {shard: [f"{name}/{shard}/{n}" for n in own] for shard, own in numbers.items()}
    calls = []
    for shard, own in numbers.items():
        arguments = [tables[n].key for n in own], [marks[n] for n in own], in_background
        calls.append((shard, ("snapshot", keys[shard], *arguments)))
    try:
        replies = session.call(calls)
    except BaseException:  # a snapshot that nobody reads would stop training at its cap
        session.post([(shard, ("close_snapshots", own)) for shard, own in keys.items()])
        raise
    found: list[list[Snapshot]] = [[] for _ in tables]
    for (shard, own), reply in sorted(zip(numbers.items(), replies, strict=True)):
        peer = session.peers[shard]
        for number, key, facts in zip(own, keys[shard], reply, strict=True):
            spec, held, nbytes, journaled = facts
            found[number].append(RemoteSnapshot(peer, key, spec, held, nbytes, journaled, id(peer)))
    return found


def hold(key: str, snapshot: Snapshot) -> tuple[Any, ...]:
    """Keep a new snapshot on this shard, and give what its handle knows of it."""
    _held[key] = snapshot, threading.get_ident()
    return snapshot.spec, snapshot.held, snapshot.nbytes, snapshot.journaled


def close(keys: Sequence[str]) -> None:
    for key in keys:
        if entry := _held.pop(key, None):
            entry[0].close()


def abandon() -> None:
    """Close those of the trainer that this thread has served, which is gone."""
    close([key for key, (_, thread) in _held.copy().items() if thread == threading.get_ident()])


def _arrive(peer: Peer, key: str, *facts: Any) -> Snapshot:
    entry = _held.get(key)
    return entry[0] if entry else RemoteSnapshot(peer, key, *facts)


def _run(key: str, task: Callable[[Snapshot], T]) -> T:
    if (entry := _held.get(key)) is None:
        raise Error("this save or export has been stopped")
    action = partial(task, entry[0])
    return background.in_yielding_thread(action) if entry[0].in_background else action()
