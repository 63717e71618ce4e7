"""The interface between tensors and the stores in which rows live.

`Store.start` checks its lookup. Every other method trusts the ids, shapes and dtypes it is given.
"""

from __future__ import annotations

import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from pmt import pauses
from pmt.progress import Peer
from pmt.store.bags import Bags, RowsAsBags, RowsByFeature, checked_bags
from pmt.store.init import ZEROS, Init, mix64
from pmt.store.lookup import Forward, Lookup
from pmt.store.transfer import CPU

T = TypeVar("T")

Ids = Tensor | range
"""Row numbers: a 1-D int64 tensor on the CPU, or a range with a positive step."""

RowOp = Literal["mul", "clamp_min", "clamp_max"]
"""One of torch's in-place ops that take a number."""


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of sums and optimizer state for rows of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


class Spec(NamedTuple):
    """What a table holds."""

    rows: int
    dim: int
    dtype: torch.dtype
    # A table that is split by row has blocks of `shards` consecutive rows, and each shard holds one
    # row of every block, under the block's number. A hash of that number decides which, so no
    # pattern of ids favours a shard. Initial values and rounding noise follow the global ids.
    shard: int = 0
    shards: int = 1

    @property
    def nbytes(self) -> int:
        return self.rows * self.dim * self.dtype.itemsize

    def global_ids(self, ids: Tensor) -> Tensor:
        """The whole table's numbers for some of this shard's rows. They are in the same order."""
        if self.shards == 1:
            return ids
        return ids * self.shards + (self.shard - _rotation(ids, self.shards)) % self.shards

    def local_ids(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Which of some global ids are on this shard, and its own numbers for those."""
        owners, local = locate(ids, self.shards)
        return (ours := owners == self.shard), local[ours]

    def rows_below(self, id: int) -> int:
        """How many of this shard's rows have a smaller global id."""
        block = id // self.shards
        return block + int(self.global_ids(torch.tensor(block, device=CPU)) < id)


def locate(ids: Tensor, shards: int) -> tuple[Tensor, Tensor]:
    """For each id of a table that is split by row, its shard and its number there."""
    blocks = ids // shards
    return (ids + _rotation(blocks, shards)) % shards, blocks


def _rotation(blocks: Tensor, shards: int) -> Tensor:
    """Checkpoints depend on this, so it must never change. The kernels have it too."""
    return (mix64(blocks) >> 32 & 0xFFFFFFFF) * shards >> 32


class Rule(NamedTuple):
    """An optimizer's arithmetic. Its state has the rows' `wide_dtype`."""

    # State: none; a sum [rows, dim]; a sum [rows, 1]; two moments, or z and n, [rows, dim].
    name: Literal["sgd", "adagrad", "rowwise_adagrad", "adam", "ftrl"]
    lr: float
    eps: float = 0.0  # added to the root of the squared gradients, which FTRL calls beta
    weight_decay: float = 0.0
    beta1: float = 0.0
    beta2: float = 0.0
    moves_held: bool = False  # rows that lazy state holds take a step too, with a gradient of zeros
    admit_after: int = 1  # the steps in whose gradient an id must be before it gets a lazy row
    l1: float = 0.0  # FTRL's penalties
    l2: float = 0.0

    def rate(self, step: int) -> float:
        """The learning rate, with Adam's bias correction."""
        if self.name != "adam":
            return self.lr
        return self.lr * math.sqrt(1 - self.beta2**step) / (1 - self.beta1**step)


ADD = Rule("sgd", lr=-1.0)  # adds a gradient to its table


class Update(NamedTuple):
    """One table's share of an optimizer step. All its tables are colocated.

    All of the state is lazy or none is, and it is if the table is.
    """

    table: Table
    gradient: Table
    state: tuple[Table, ...] = ()
    step: int = 1  # counted from 1, for Adam's bias correction
    seed: int = 0  # rounds 16-bit rows stochastically; 0 rounds to nearest
    # A lazy table may have each row's age, and then the counters of the ids that wait for
    # admission. Both are int64 [rows, 1], and `admit_after` above 1 needs both.
    usage: tuple[Table, ...] = ()

    @property
    def changed(self) -> tuple[Table, ...]:
        return self.table, *self.state, *self.usage

    @property
    def grows(self) -> bool:
        """Whether the step may need room for rows, in the table or in its state."""
        return self.state[0].grows if self.state else self.table.grows


class Stats(NamedTuple):
    """What one shard holds of a table."""

    rows: int  # of a lazy table, only those written
    bytes: int
    grad_rows: int
    node: str
    pid: int
    # Behind a cache: the rows that were loaded from the disk, and all other ids of lookups.
    hits: int = 0
    misses: int = 0


class Marks(NamedTuple):
    """Names for two instants in a table's journal."""

    new: str  # is set with a snapshot
    base: str | None = None  # was set with the snapshot that a delta continues


class Snapshot(ABC):
    """One local shard's rows at one instant, by its own ids, whatever happens to the table later.

    Any thread may use it. Until it is closed, it keeps the old value of each row that changes.
    """

    spec: Spec
    held: int  # the number of rows that the local shard held
    nbytes: int  # about how many there are to read
    journaled: bool  # whether a journal has told what changed since the base
    process = 0  # the same for those in one process, and 0 for this one
    in_background = False  # whether its reader should leave the cores to training

    @abstractmethod
    def run(self, task: Callable[[Any], T]) -> T:
        """Call `task(snapshot)` in the process that has the rows. Both ends must pickle."""

    @abstractmethod
    def written(self) -> Ids:
        """The ascending ids to store: those of all rows, unless it is `journaled`."""

    @abstractmethod
    def removed(self) -> Tensor:
        """The ascending ids to remove from the base."""

    @abstractmethod
    def select(self, written: Ids, removed: Tensor) -> None:
        """Replace those ids, by what a comparison with the base has found."""

    @abstractmethod
    def read(self, ids: Ids) -> Tensor:
        """Copy some of the `written` rows to a contiguous tensor on the CPU."""

    @abstractmethod
    def release(self, below: int) -> None:
        """Promise not to read any lower id again, so that those rows need not be kept."""

    @abstractmethod
    def close(self) -> None:
        """Free it, and make any reader fail. It never raises, and may be called again."""


class Table(ABC):
    """A matrix in a store, freed when the last reference to it goes.

    A dense table holds every row. A lazy one holds the rows that were written, and the others read
    as `init` says. Weights, gradients and optimizer state are all tables.
    """

    store: Store
    spec: Spec
    lazy: bool
    init: Init  # has a meaning only if the table is lazy
    label: str | None = None  # its name in errors, which colocated tables inherit
    buffer: Tensor | None = None  # all the rows, if they are one [rows, dim] tensor on the CPU
    in_ram = False  # whether there is a buffer, and it is not mapped from a file
    trained = False  # whether it has had a gradient, after which all trainers must treat it alike
    expects_update = False  # whether a lookup has had its chance to call `Store.expect_update`
    has_max_norm = False  # whether it has had a lookup with `max_norm`, which writes rows
    is_lent = False  # whether its buffer may be written without pmt's knowledge
    owner: weakref.ref[Table] | None = None  # the weight whose ages or counters it holds
    is_counters = False  # whether it counts ids for admission, and so has no dense form

    def __deepcopy__(self, memo: object) -> Self:
        """A table is a handle. Whoever copies a tensor copies its rows, and then its attributes."""
        return self

    @abstractmethod
    def read(self, ids: Ids) -> Tensor:
        """Copy rows to a new [len(ids), dim] tensor on the store's device. Ids may repeat."""

    @abstractmethod
    def write(self, ids: Ids, rows: Tensor) -> None:
        """Overwrite distinct rows with a [len(ids), dim] tensor of the table's dtype."""

    @abstractmethod
    def fill(self, init: Init, *, keep_written: bool = False) -> None:
        """Reset every row, or with `keep_written` only a lazy table's unwritten rows."""

    @abstractmethod
    def written(self) -> Ids:
        """The rows that the table holds, in rising order."""

    @abstractmethod
    def accumulate(self, other: Table) -> None:
        """Add a gradient, if possible without summing its bags.

        Both tables are sparse, colocated and of one dtype.
        """

    def divide_rows(self, ids: Tensor, divisors: Tensor) -> None:
        """Divide each of some distinct rows, which a new gradient holds, by a number of its own."""
        rows = self.read(ids)
        self.write(ids, (rows / divisors[:, None].to(rows.device)).to(rows.dtype))

    def remove(self, ids: Tensor) -> int:
        """Let a local, lazy table forget some distinct rows, and say how many of them it held.

        They are removed from the tables that have joined it too.
        """
        raise NotImplementedError

    def join(self, weight: Table) -> None:  # noqa: B027
        """Share the index of a colocated table, if both have one and that has all this one's rows.

        No value changes, and `weight` gains no row. They separate when either is reset by `fill`,
        or when this one is given a row that `weight` lacks.
        """

    def date(self, weight: Table, step: int) -> None:
        """Make this local, lazy int64 table hold a last step for exactly the rows of `weight`.

        Rows that have none get `step`, and so do the rows that `weight` gains from now on.
        """
        raise NotImplementedError

    def pack(self) -> None:  # noqa: B027
        """Keep a lazy table of counters in as little memory as can be. No value changes."""

    def mark(self, name: str) -> None:  # noqa: B027
        """If pmt sees all writes to the table, record them from now on, while they are few."""

    def holds(self, ids: Tensor) -> Tensor:
        """For each id, whether this local table holds its row."""
        return torch.ones_like(ids, dtype=torch.bool)

    def sample(self, count: int, since: str | None = None) -> Tensor:
        """Up to so many ids that this local table holds, if it can tell written `since` a mark."""
        steps = torch.arange(count if self.spec.rows else 0, device=CPU)
        return steps * (self.spec.rows - 1) // max(1, count - 1)

    def expose(self, *, writes: bool = False) -> Tensor:
        """The buffer, once it is clear that it may be read, or written by the running op."""
        raise NotImplementedError

    def lend(self, to: object = None) -> None:
        """Let the buffer be written without pmt's knowledge, while `to` lives or else for good."""
        raise NotImplementedError

    def rename(self, label: str | None) -> None:
        self.label = label

    @property
    def title(self) -> str:
        return f"table {self.label!r}" if self.label else "the table"

    def colocated(self, other: Table) -> bool:
        """Whether each row is in the same process as the row of the same number in `other`."""
        return self.store is other.store and self.spec.rows == other.spec.rows

    @property
    def grows(self) -> bool:
        """Whether a row may need room when it is written, as in a lazy table or behind a cache."""
        return self.lazy

    @property
    def sparse(self) -> bool:
        """Whether every row that the table does not hold is zero, as in a gradient."""
        return self.lazy and self.init == ZEROS


class Store(ABC):
    """Holds tables. A lookup or a step covers many tables in one call."""

    device = CPU
    addressable = False  # its weights have buffers, so their gradients and state could be dense
    # Its rows are in other processes. Lookups then cost less if all are started before any is
    # waited for, and each that a step will follow needs a call of `expect_update`.
    remote = False
    prefetches = False  # whether `prefetch` can help
    budget: Any = None  # of its caches in this process, if it has any. It locks all their tables.

    @abstractmethod
    def create(
        self, spec: Spec, *, lazy: bool | None = None, colocate_with: Table | None = None
    ) -> Table:
        """Make a table of zeros. `lazy=None` leaves the choice to the store."""

    def borrow(self, rows: Tensor, colocate_with: Table | None = None) -> Table:
        """Make a dense table whose buffer is a contiguous matrix, at the start of its storage."""
        raise NotImplementedError

    def start(self, lookup: Lookup[Table]) -> Forward[Table]:
        """Check a lookup in tables of one float dtype, and start it.

        The caller may then reuse its tensors. The results will be on the device of the ids.
        """
        if pauses.pending:
            pauses.stopping_point()
        if lookup.mode != "rows":
            return self.pool(lookup.tables, checked_bags(lookup), lookup.ids.device)
        return RowsAsBags(lookup) if len(lookup.tables) == 1 else RowsByFeature(lookup)

    @abstractmethod
    def pool(self, tables: Sequence[Table], bags: Bags, device: torch.device) -> Forward[Table]:
        """Start to reduce each bag to one row, for a result on `device`. `start` calls this."""

    def prefetch(self, tables: Sequence[Table], ids: Sequence[Tensor]) -> None:  # noqa: B027
        """A hint that each table will soon be asked for some ids, which are in range."""

    def expect_update(self, tables: Sequence[Table]) -> None:  # noqa: B027
        """A hint that a step will follow, so that kernels or memory can be made ready."""

    @abstractmethod
    def prepare(self, rule: Rule, updates: Sequence[Update]) -> Callable[[], None]:
        """Reserve all that `update` needs without changing a value, and return the commit."""

    def update(self, rule: Rule, updates: Sequence[Update]) -> None:
        """Apply `rule` to the rows that each gradient holds, leaving the gradients as they are.

        There is at least one update, and no table appears twice.
        A gradient that is not sparse holds every row.
        """
        self.prepare(rule, updates)()

    @abstractmethod
    def norms(self, tables: Sequence[Table], order: float) -> Tensor:
        """The float64 norm, of a positive order, of each of some sparse tables of floats."""

    @abstractmethod
    def change_rows(self, tables: Sequence[Table], op: RowOp, value: float) -> None:
        """Apply an op, which leaves zero as it is, to some sparse tables of floats."""

    def visit(
        self, task: Callable[..., T], tables: Sequence[Table], *, writes: Sequence[Table] = ()
    ) -> list[T]:
        """Call `task(*local_shards)` in each process that holds some rows of colocated `tables`.

        Each argument is a local table whose `spec` says which rows it stands for. The task must
        pickle, and changes only the tables in `writes`, never by `fill`. Results come in the order
        of the shards.
        """
        return [task(*tables)]

    def snapshot(
        self, tables: Sequence[Table], marks: Sequence[Marks], in_background: bool = False
    ) -> list[list[Snapshot]]:
        """Fix some tables' rows at one instant, and give a snapshot of each local shard."""
        raise NotImplementedError

    @property
    def peers(self) -> Sequence[Peer]:
        """A way into each other process that holds rows, which any thread may use at any time."""
        return ()

    @abstractmethod
    def stats(self, table: Table, gradient: Table | None) -> list[Stats]:
        """Describe a table and its gradient, with one record for each shard."""

    # Several trainers may share a store. They all call the methods below in the same order, except
    # for `unshare`. A `purpose` completes "trainer 0 wants to" in the error if they do not.

    @property
    def trainers(self) -> int:
        """The number of trainers that share this store."""
        return 1

    def barrier(self, purpose: str, value: Any = None) -> list[Any]:
        """Wait for all trainers, and give their values. If one is an exception, all raise it."""
        if isinstance(value, Exception):
            raise value
        return [value]

    def run_once(self, action: Callable[[], T], purpose: str) -> T:
        """Run `action` in one trainer. All get its error, or its result of `messages`' types."""
        return action()

    def restore(self, tables: Sequence[Table], rewrite: Callable[[], None]) -> None:
        """Recover from any failure, and then run once an action that rewrites all of `tables`."""
        rewrite()

    def share(self, weights: Sequence[Table]) -> None:  # noqa: B027
        """Make all trainers train the first one's copy of each table."""

    def average(
        self, weights: Sequence[Table], gradients: Sequence[Table | None]
    ) -> Sequence[Table | None]:
        """Each weight's mean gradient over all trainers, or None if none of them has one."""
        return gradients

    def unshare(self, gradient: Table) -> None:  # noqa: B027
        """Keep what this trainer adds to a result of `average` from reaching the others."""
