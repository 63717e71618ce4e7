"""What a sharded store needs from the trainers that share it. `pmt.trainers` provides it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from pmt.atomic import check_consistent
from pmt.store.base import Table
from pmt.store.sharded.session import Calls, Handle, Links, Session

Name = tuple[int, int]
"""A shared table's name on all trainers: the turn that shared it, and its number in that turn."""

Role = Literal["own", "shared", "mean"]
"""Who owns a table, which matters only with several trainers.

"own": private to one trainer, like any tensor.
"shared": common to all trainers and changed once for all, as weights and optimizer state are.
"mean": a shared, averaged gradient. A trainer that clears it or adds to it gets a private copy.
"""


class SharedTable(Table):
    """A table that each trainer knows by a key of its own."""

    handle: Handle
    role: Role = "own"
    name: Name | None = None  # None while the table is private

    @property
    def shards(self) -> range:
        return self.handle.shards

    @property
    def key(self) -> int:
        """The table's key on the shards. Raises if they are lost or the table is torn."""
        self.handle.session.check()
        check_consistent([self])
        return self.handle.key


class Change(NamedTuple):
    """Calls that write tables. If the trainers share any of those, all must ask for the same."""

    purpose: str  # completes "trainer 0 wants to"
    calls: Calls
    writes: Sequence[SharedTable]
    reads: Sequence[SharedTable] = ()
    terms: Any = None  # what else the result depends on
    checks: Calls = ()  # run first and change no value; if they pass, `calls` cannot fail


class Fleet(NamedTuple):
    """Running shards, as the trainer that started them describes them to the others."""

    names: list[str]  # by which Ray finds the actors
    node_ids: list[str]
    addresses: list[str]


class Team(ABC):
    """The trainers of one store. They all call these methods in the same order."""

    same_node: bool  # whether they and the shards all started on one node

    @abstractmethod
    def __init__(self, timeout: float) -> None:
        """Wait for all trainers. A wait for one that is blocked elsewhere ends within `timeout`."""

    @staticmethod
    @abstractmethod
    def expect() -> None:
        """Note, without waiting, that this trainer has a store whose team may form later."""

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
