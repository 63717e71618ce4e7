"""Which rows of a table a checkpoint has to store, given its base."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from pmt.checkpoint.chunks import Reader, SavedTable
from pmt.store.base import Ids, Table
from pmt.store.blocks import as_tensor, split


def differences(
    piece: Table, base: SavedTable | None, mark: str
) -> tuple[Iterable[Ids], Iterable[Ids]]:
    """The rising ids to write and, once those have all been taken, the ids to remove.

    The table gets its new `mark` before any row is read, so no later write can go unnoticed.
    """
    recorded = piece.changes(base.mark, then_mark=mark) if base else None
    if recorded is not None:
        return [recorded[0]], [recorded[1]]
    if base is None:
        piece.mark(mark)
        return [piece.written()], []
    # One buffer, since a small tensor kept for each block would pin the freed blocks in the heap.
    # `map` is lazy, and so converts it only once it is filled.
    removed = array("q")
    return _compare(piece, Reader(base, piece.spec), removed), map(_as_ids, [removed])


def _as_ids(ids: array[int]) -> Tensor:
    return torch.from_numpy(np.asarray(ids))


def _compare(piece: Table, base: Reader, removed: array[int]) -> Iterator[Ids]:
    """The rows whose bits differ from the base's. This is exact whatever has happened since."""
    for ids in split(piece.written(), piece.spec.dim):
        yield _compare_below(piece, base, as_tensor(ids), int(ids[-1]) + 1, removed)
    yield _compare_below(piece, base, as_tensor(range(0)), piece.spec.rows, removed)


def _compare_below(
    piece: Table, base: Reader, ids: Tensor, high: int, removed: array[int]
) -> Tensor:
    """Compare the base's next rows, up to `high`, of which the piece holds `ids`."""
    bits = _bits(piece.read(ids).cpu())
    ends = torch.cat([ids, torch.tensor([high])])
    changed, gone = torch.ones(len(ids), dtype=torch.bool), [ids[:0]]
    for old_ids, old_rows in base.up_to(high):
        old_ids, old_bits = as_tensor(old_ids), _bits(old_rows)
        at = torch.searchsorted(ids, old_ids)
        held = ends[at] == old_ids
        if not held.all():
            gone.append(old_ids[~held])
            at, old_bits = at[held], old_bits[held]
        changed[at] = (bits.index_select(0, at) != old_bits).any(1)
    removed.extend(torch.cat(gone).unique().tolist())
    return ids[changed]


def _bits(rows: Tensor) -> Tensor:
    """As integers, NaN equals itself and -0 differs from 0."""
    return rows.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[rows.itemsize])
