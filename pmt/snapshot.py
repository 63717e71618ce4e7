"""What a checkpoint or an export saves of a model. They are two encodings of the same snapshots.

All rows that are saved pass through `Snapshot.blocks`, and every delta is found by `Snapshot`.
"""

import math
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from pmt.internals import COMPILED_MODULE, children_of
from pmt.store.base import Ids, Spec, Table
from pmt.store.blocks import as_tensor, split
from pmt.tensor import ManagedTensor, table_of

T = TypeVar("T")

Blocks = Iterator[tuple[Ids, Tensor]]
"""Ascending ids with their rows, a bounded number at a time."""

Scan = Callable[[int], Blocks]
"""Gives the rows below an id that it has not given yet. If an id comes twice, the last counts."""


class Base(Protocol):
    """A table as an earlier checkpoint or export holds it."""

    @property
    def mark(self) -> str:
        """The mark that the live table got when the two were equal."""

    def scan(self, spec: Spec) -> Scan:
        """Start to read the stored rows that `spec` stands for, by its own ids, in any dtype."""


class Snapshot:
    """The rows of a table or of a local shard: all of them, or those that differ from a `base`.

    It sets `mark` before it reads any row, so a later delta misses no write. It copies nothing, so
    the table must not change while it is in use. `encode` turns a block into its stored form.
    """

    def __init__(
        self,
        table: Table,
        mark: str,
        base: Base | None = None,
        encode: Callable[[Ids, Tensor], Tensor] = lambda ids, rows: rows,
    ) -> None:
        self._table, self._encode = table, encode
        self._changed: Iterable[Ids] | None = None
        # One buffer, since a small tensor for each block would pin the freed blocks in the heap.
        self._removed = array("q")
        if base is None:
            table.mark(mark)
        elif journal := table.changes(base.mark, then_mark=mark):
            self._changed = [journal[0]]
            self._removed.frombytes(journal[1].numpy().tobytes())
        else:
            self._changed = self._compare(base)

    def written(self) -> Iterable[Ids]:
        """The ascending ids to store, in groups. With a base, they can be taken only once."""
        return [self._table.written()] if self._changed is None else self._changed

    def removed(self) -> Tensor:
        """The ascending ids to remove from the base, once all of `written` have been taken."""
        return torch.from_numpy(np.asarray(self._removed))

    def blocks(self, ids: Ids) -> Blocks:
        """The rows of some ids, in their stored form."""
        for block in split(ids, self._table.spec.dim):
            yield block, self._encode(block, self._table.read(block).cpu())

    def _compare(self, base: Base) -> Iterator[Ids]:
        """The ids whose stored bits differ from the base's. This needs no record of the writes."""
        up_to = base.scan(self._table.spec)
        for block, rows in self.blocks(self._table.written()):
            ids, bits = as_tensor(block).numpy(), _bits(rows)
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
            self._note_removed(gone)
            yield torch.from_numpy(ids[changed])
        self._note_removed([as_tensor(ids).numpy() for ids, _ in up_to(self._table.spec.rows)])

    def _note_removed(self, groups: list[np.ndarray]) -> None:
        if groups:
            self._removed.frombytes(np.unique(np.concatenate(groups)).tobytes())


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
        self.spec, self._matrix = Spec(len(matrix), matrix.shape[1], matrix.dtype), matrix

    def read(self, ids: Ids) -> Tensor:
        return self._matrix.detach()[as_tensor(ids)]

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
