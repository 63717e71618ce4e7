"""What checkpoints and exports share in saving a table. They are two encodings of its snapshots."""

import math
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from pmt.internals import COMPILED_MODULE, children_of
from pmt.store.base import Ids, Snapshot, Spec, Table
from pmt.store.blocks import as_tensor, split
from pmt.tensor import ManagedTensor, table_of

T = TypeVar("T")

Blocks = Iterator[tuple[Ids, Tensor]]
"""Ascending ids with their rows, a bounded number at a time."""

Scan = Callable[[int], Blocks]
"""Gives the rows below an id that it has not given yet. If an id comes twice, the last counts."""


def compare(
    snapshot: Snapshot, up_to: Scan, encode: Callable[[Ids, Tensor], Tensor] = lambda _, rows: rows
) -> None:
    """Have a snapshot select the rows whose stored bits differ from those that a base gives.

    This needs no record of the writes. `encode` turns a block into its stored form.
    """
    # One buffer each, since a small tensor for each block would pin the freed blocks in the heap.
    written, removed = array("q"), array("q")

    def note_removed(groups: list[np.ndarray]) -> None:
        if groups:
            removed.frombytes(np.unique(np.concatenate(groups)).tobytes())

    for block in split(snapshot.written(), snapshot.spec.dim):
        ids, bits = as_tensor(block).numpy(), _bits(encode(block, snapshot.read(block)))
        changed, gone = np.ones(len(ids), bool), [ids[:0]]
        for old_block, old_rows in up_to(int(ids[-1]) + 1):
            old_ids, old_bits = as_tensor(old_block).numpy(), _bits(old_rows)
            if np.array_equal(ids, old_ids):  # as in most blocks of a dense table
                changed = (bits != old_bits).any(1)
            else:
                at = np.searchsorted(ids, old_ids)
                held = ids[at] == old_ids
                changed[at[held]] = (bits.take(at, 0) != old_bits).any(1)[held]
                gone.append(old_ids[~held])
        note_removed(gone)
        written.frombytes(ids[changed].tobytes())
    note_removed([as_tensor(ids).numpy() for ids, _ in up_to(snapshot.spec.rows)])
    snapshot.select(*(torch.from_numpy(np.asarray(ids)) for ids in (written, removed)))


def _bits(rows: Tensor) -> np.ndarray:
    """As integers, NaN equals itself and -0 differs from 0. Wide ones are compared faster."""
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    bits = np.ascontiguousarray(rows.view(integers[rows.itemsize]).numpy())
    return bits.view(f"u{math.gcd(8, bits.shape[1] * bits.itemsize)}")


def mark_of(save: str, table: str) -> str:
    """`save` is a random name. The mark has the table's too, since two tables could be swapped."""
    return f"{save}/{table}"


def on_shards(
    table: Table,
    sees_files: Callable[[Table], bool],
    task: Callable[[Table], T],
    writes: Sequence[Table] = (),
) -> list[T]:
    """Run a task on each local shard, or here on the whole table if a shard cannot see the files.

    Each file's path has a random name in it, so a shard cannot mistake a file of its own for it.
    """
    if all(table.store.visit(sees_files, [table])):
        return table.store.visit(task, [table], writes=writes)
    return [task(table)]


class PlainTable(Table):
    """A plain matrix, on any device and with any strides, as a table that can only be read."""

    lazy = False

    def __init__(self, matrix: Tensor) -> None:
        self.spec, self.matrix = Spec(len(matrix), matrix.shape[1], matrix.dtype), matrix

    def read(self, ids: Ids) -> Tensor:
        return self.matrix.detach()[as_tensor(ids)].cpu().contiguous()

    def written(self) -> Ids:
        return range(self.spec.rows)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError

    write = fill = accumulate = _refuse


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside the wrappers of data parallelism and torch.compile."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be an nn.Module, not a {type(model).__name__}")
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(model.module)
    compiled = children_of(model).get(COMPILED_MODULE)
    return model if compiled is None else unwrap(compiled)


def plain_name(name: str) -> str:
    """A state_dict key without the level that torch.compile adds to a submodule."""
    return name.replace(f"{COMPILED_MODULE}.", "")


def identity(weight: Tensor) -> int:
    """What all aliases of a table have in common."""
    return id(table_of(weight) if isinstance(weight, ManagedTensor) else weight)
