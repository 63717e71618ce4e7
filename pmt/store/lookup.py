"""The one request through which training, indexing, export and serving read rows by id."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from torch import Tensor

T = TypeVar("T")

Mode = Literal["rows", "sum", "mean", "max"]


class Lookup(NamedTuple, Generic[T]):
    """Which ids to read from which tables, and whether as rows or pooled into bags.

    There is one entry of `tables` for each feature, so a table may appear more than once. `T` is
    what names a table in the caller's layer: a weight, a store's `Table`, or a name in an export.
    `ids` holds all of the first feature's, then all of the second's, and so on.

    With the mode "rows", there is one result for each feature, with a row for each of its ids.
    With any other, there is one result of [batch, sum of the features' dims].
    """

    tables: Sequence[T]
    ids: Tensor
    # Bags: where each of the features * batch bags starts. None takes each row of `ids` as a bag.
    offsets: Tensor | None = None
    weights: Tensor | None = None  # "sum" only: a factor for each id
    mode: Mode = "rows"
    lengths: Sequence[int] | None = None  # rows: each feature's number of ids, if they differ
    padding_idx: int | None = None  # an id that bags skip, and whose row gets no gradient
    include_last_offset: bool = True  # whether `offsets` also has the end of the last bag
    allow_trailing_ids: bool = False  # whether ids past that end are ignored, or an error


class Pending(ABC):
    """A lookup that has been started. It reads the rows as they were at its start."""

    __slots__ = ()

    @abstractmethod
    def wait(self) -> list[Tensor]:
        """Give the results. Call this at most once."""


class Forward(Pending, Generic[T]):
    """A lookup that a store has started, and that can be differentiated.

    After `wait` it holds no result, because autograd makes the results refer to it.
    """

    __slots__ = ()

    @abstractmethod
    def backward(self, gradients: Sequence[Any], tables: Sequence[T]) -> dict[T, T]:
        """Turn the gradient of each result, or None, into gradients of some of the tables.

        Each is a new sparse table, colocated with the one that it belongs to. It owns its data,
        which stays one row for each bag until something reads it. This may be called repeatedly.
        """
