"""Walking over tables in blocks, so that memory does not grow with the table."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from pmt.errors import Error
from pmt.internals import OpOverload
from pmt.store.base import Ids, Table

BLOCK_ELEMENTS = 1 << 20

# A dense table has shown that its rows fit somewhere. A lazy one has not, and past this size a
# walk over all its rows would run for hours or exhaust the memory.
MAX_LAZY_WALK = 1 << 32


def split(ids: Ids, dim: int) -> Iterator[Ids]:
    """Cut ids into blocks whose rows of width `dim` make up about `BLOCK_ELEMENTS`."""
    size = max(1, BLOCK_ELEMENTS // max(1, dim))
    for start in range(0, len(ids), size):
        yield ids[start : start + size]


def as_tensor(ids: Ids) -> Tensor:
    if isinstance(ids, range):
        return torch.arange(len(ids), device="cpu") * ids.step + ids.start
    return ids


def distinct(ids: np.ndarray) -> np.ndarray:
    """In ascending order, and several times as fast as `np.unique`."""
    ids = np.sort(ids)
    return ids[np.diff(ids, prepend=-1) != 0]


def bytes_of(rows: Tensor) -> np.ndarray:
    """A matrix on the CPU as [rows, bytes in each]. A contiguous one keeps its memory."""
    flat = rows.resolve_neg().contiguous().view(-1).view(torch.uint8)
    return flat.numpy().reshape(len(rows), rows.shape[1] * rows.itemsize)


def check_walk(what: object, elements: int, *tables: Table) -> None:
    """Refuse at once to visit that many elements of tables which exist only lazily."""
    if elements > MAX_LAZY_WALK and all(table.lazy for table in tables):
        rows, dim = tables[0].spec[:2]
        name = what.overloadpacket.__name__ if isinstance(what, OpOverload) else what
        raise Error(
            f"{name} would visit {elements:,} values of a lazy table of {rows:,} x {dim}; "
            "index the rows that you need instead"
        )


def copy(target: Table, source: Table) -> None:
    """Make `target` equal to a table of the same shape, in any store. Lazy rows stay unwritten."""
    if target is source:
        return
    if source.lazy:
        target.fill(source.init)
    if target.colocated(source):
        target.store.visit(_copy_written, [target, source], writes=[target])
    else:
        _copy_written(target, source)


def _copy_written(target: Table, source: Table) -> None:
    for ids in split(source.written(), source.spec.dim):
        target.write(ids, source.read(ids).to(target.spec.dtype))
