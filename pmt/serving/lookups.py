"""What runs a program's lookups, and how a program stores them."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from pmt.store.lookup import Lookup, Mode, Pending
from pmt.tensor.retrieval import TopK

BAD_ID = "an id is out of range"
BAD_OFFSETS = "offsets must start at 0, never decrease, and fit the number of ids"

# The ids of a lookup in `Program.groups`, which has only what is the same in all requests.
NO_IDS = torch.empty(0, dtype=torch.int64, device="cpu")


class Tables(Protocol):
    """The tables of an export, by name."""

    def start(self, group: int, lookups: Sequence[Lookup[str]]) -> Pending:
        """Start lookups that do not depend on one another. All their results come in one list.

        They are `Program.groups[group]` with a request's tensors, so work can be planned once for
        each group. Rows of several tables are asked for by ids of shape [tables, ...].
        """

    def whole(self, table: str) -> Tensor:
        """All of a table's rows."""

    def search(self, table: str, queries: Tensor, k: int, exclude: Tensor) -> TopK:
        """`pmt.topk` among a table's stored rows. The results of shards go to `retrieval.merge`.

        `exclude` is int64 [queries, m] and has the padding ids too. Its values are not yet checked.
        """


class Finished(Pending):
    __slots__ = ("_results",)

    def __init__(self, results: list[Tensor]) -> None:
        self._results = results

    def wait(self) -> list[Tensor]:
        return self._results


def is_stacked(lookup: Lookup[str]) -> bool:
    """Whether it reads rows of several tables, and so has several results."""
    return lookup.mode == "rows" and len(lookup.tables) > 1


def ids_by_table(lookup: Lookup[str]) -> Iterator[np.ndarray]:
    """For each of a lookup's tables, at least the ids that it reads there."""
    ids, count = lookup.ids.long().numpy().ravel(), len(lookup.tables)
    if lookup.offsets is None and lookup.mode == "rows":
        yield from ids.reshape(count, len(ids) // count)
    elif lookup.offsets is None or count == 1:
        yield from [ids] * count
    else:
        offsets = lookup.offsets.numpy().ravel()
        bags = (len(offsets) - lookup.include_last_offset) // count
        starts = offsets[bags : bags * count : bags] if bags > 0 else [0] * (count - 1)
        yield from np.split(ids, starts)


def encode_lookup(lookup: Lookup[str]) -> dict[str, Any]:
    """As program.json has it. "bags" is a call of `F.embedding_bag`, and "features" of a
    collection."""
    pools = lookup.mode != "rows"
    if pools:
        kind = "bags" if lookup.allow_trailing_ids else "features"
    else:
        kind = "stack" if is_stacked(lookup) else "rows"
    return {
        "kind": kind,
        "tables": list(lookup.tables),
        "mode": lookup.mode if pools else "sum",
        "padding_idx": lookup.padding_idx,
        "include_last_offset": pools and lookup.include_last_offset,
    }


def decode_lookup(kind: str, tables: list[str], mode: Mode, **options: Any) -> Lookup[str]:
    mode = "rows" if kind in ("rows", "stack") else mode
    return Lookup(tables, NO_IDS, mode=mode, allow_trailing_ids=kind == "bags", **options)


def bad_id(table: str, rows: int, id: int | None = None) -> str:
    """A standalone program's message is fixed at the export, and so has no `id`."""
    what = BAD_ID if id is None else f"id {id} is out of range"
    return f"{what} for table '{table}' ({rows} rows)"
