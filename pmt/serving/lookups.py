"""The lookups of a traced model, each as one opaque op."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

BAD_ID = "an id is out of range"
BAD_OFFSETS = "offsets must start at 0, never decrease, and fit the number of ids"


class Lookup(NamedTuple):
    """What is fixed about a lookup.

    "rows" takes ids of any shape, and "stack" takes such ids for each table, stacked. "bags" takes
    what `F.embedding_bag` takes, and "features" what a collection does. "whole" takes nothing, and
    gives the table as a matrix.
    """

    kind: Literal["rows", "stack", "bags", "features", "whole"]
    tables: Sequence[str]  # one for each feature
    mode: str = "sum"
    padding_idx: int | None = None
    include_last_offset: bool = False


Arguments = Sequence[Any]
"""A lookup's ids, offsets and per-sample weights, each of which may be None."""


class Tables(Protocol):
    """What a program takes as its first argument, to run its lookups."""

    def look_up(self, group: int, arguments: Sequence[Arguments]) -> list[Tensor]:
        """The result of each lookup in a group."""

    def whole(self, table: str) -> Tensor: ...


def bad_id(table: str, rows: int) -> str:
    return f"{BAD_ID} for table '{table}' ({rows} rows)"


# `tables` is an empty tensor that stands for the `Tables`. The op has shapes, and no kernel.
_library = torch.library.Library("pmt", "FRAGMENT")
_library.define(
    "look_up(Tensor tables, int number, Tensor? ids, Tensor? offsets, Tensor? weights, "
    "SymInt[] shape, ScalarType dtype) -> Tensor"
)
_library.impl("look_up", lambda tables, *rest: tables.new_empty(rest[-2], dtype=rest[-1]), "Meta")
look_up = torch.ops.pmt.look_up.default
