"""What a sharded store needs from the trainers that share it. `pmt.trainers` provides it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from pmt.atomic import check_whole
from pmt.store.base import Table
from pmt.store.sharded.session import Calls, Handle, Links, Session

Name = tuple[int, int]
"""The turn in which the trainers came to share a table, and its number among those of that turn."""

Role = Literal["own", "shared", "mean"]
"""Whose a table is, which matters only with several trainers.

"own": one trainer's, like any tensor. "shared": every trainer's and changed once for all, as
weights and optimizer state are. "mean": a shared gradient, which a trainer leaves for one of its
own by clearing it or adding to it.
"""


class SharedTable(Table):
    """A table that each trainer knows by a key of its own."""

    handle: Handle
    role: Role = "own"
    name: Name | None = None  # unless it is this trainer's own

    @property
    def shards(self) -> range:
        return self.handle.shards

    @property
    def key(self) -> int:
        """What the shards call it. Asking proves that they still have it, and that it is whole."""
        self.handle.session.check()
        check_whole([self])
        return self.handle.key


class Change(NamedTuple):
    """Calls that write tables. If the trainers share any of those, all must ask for the same."""

    purpose: str  # completes "trainer 0 wants to"
    calls: Calls
    writes: Sequence[SharedTable]
    reads: Sequence[SharedTable] = ()
    terms: Any = None  # what else the result depends on
    checks: Calls = ()  # which change no value, and after which `calls` cannot fail


class Team(ABC):
    """The trainers of one store. They all call these methods in the same order."""

    near: bool  # whether they and the shards all started on one node

    @abstractmethod
    def open(
        self, settings: str, start: Callable[[], Any], reach: Callable[[Any, int], Links]
    ) -> Session:
        """Start one set of shards, and reach them from every rank."""

    @abstractmethod
    def create(self, settings: str, table: SharedTable, allocate: Callable[[], None]) -> None:
        """Put a table on its shards, once for all."""

    @abstractmethod
    def apply(self, change: Change) -> list[Any]:
        """Make a change, and give the result of each call."""

    @abstractmethod
    def prepare(self, change: Change) -> Callable[[], Any]:
        """Run a change's checks, and give a function that makes it."""

    @abstractmethod
    def part(self, session: Session) -> None:
        """Wait until no trainer needs the shards any more."""
