"""A local store's lookups. They do their work when they start, and keep what backward needs."""

from __future__ import annotations

import weakref
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pmt.internals import read_address
from pmt.store.bags import Bags, out_of_range
from pmt.store.base import Table
from pmt.store.local.backward import Backward, cheap_copy
from pmt.store.local.gradient import recent
from pmt.store.lookup import Forward, Lookup
from pmt.store.transfer import moved
from pmt_kernels import copying

_ID_DTYPES = torch.int64, torch.int32
_MAX_GATHERED = 1 << 20  # bytes; more are worth the threads of a pooled lookup
_FEW_IDS = 4096  # up to here, summing a gradient is mostly the cost of a launch


@dataclass(eq=False, repr=False)
class Pooled(Forward[Table]):
    """Bags that have been pooled. A width in place of a table is another store's feature."""

    store: Any
    features: Sequence[Any]
    bags: Bags
    columns: array[int]
    winners: Tensor | None
    output: Tensor = field(init=False)
    copies_gradient = False  # true for autograd's lookups, and false for a shard's

    def wait(self) -> list[Tensor]:
        return [vars(self).pop("output")]

    def backward(self, gradients: Sequence[Any], tables: Sequence[Table]) -> dict[Table, Table]:
        kept = moved(gradients[0], self.store.device)
        if self.copies_gradient and kept is gradients[0]:
            kept = cheap_copy(kept)
        backward = Backward(self.bags, self.columns, kept, self.winners)
        parts: dict[Any, Any] = dict.fromkeys(tables, ())
        for feature, table in enumerate(self.features):
            if table in parts:
                parts[table] += ((backward, feature),)
        results = dict(zip(parts, map(self.store.gradient_of, parts, parts.values()), strict=True))
        if len(results) > 1:
            backward.gradients = list(map(weakref.ref, results.values()))
        elif recent.wanted and self.copies_gradient and backward.size <= _FEW_IDS:
            recent.gradients += map(weakref.ref, results.values())
        return results


class Gather(Forward[Table]):
    """Fast path for a few rows of a buffer in RAM: one kernel call copies, checks and gathers.

    It takes no lock, since a dense table's rows never move, and skips the thread pool.
    """

    __slots__ = "_ids", "_padding", "_results", "_table"

    @staticmethod
    def serves(table: Table, ids: Tensor) -> bool:
        if not table.in_ram or type(ids) is not Tensor or not ids.is_cpu:
            return False
        if ids.dtype not in _ID_DTYPES or ids.is_nested or ids.is_sparse:
            return False
        _, dim, dtype, _, _ = table.spec
        return ids.numel() * dim * dtype.itemsize <= _MAX_GATHERED and not ids.is_neg()

    def __init__(self, lookup: Lookup[Any]) -> None:
        [table], given, shape = lookup.tables, lookup.ids, lookup.ids.shape
        rows, dim, dtype, _, _ = table.spec
        if given.dtype is not torch.int64 or len(shape) != 1:
            given = given.reshape(-1).long()
        buffer, size, count = table.expose(), dim * dtype.itemsize, shape.numel()
        ids, out = given.new_empty(count), buffer.new_empty(*shape, dim)
        source = buffer.data_ptr(), rows, size, read_address(given), given.stride()[0]
        if not copying.gather(*source, ids.data_ptr(), count, out.data_ptr()):
            raise out_of_range(int(ids[(ids < 0) | (ids >= rows)][0]), table, rows)
        self._table, self._ids, self._padding, self._results = table, ids, lookup.padding_idx, [out]

    def wait(self) -> list[Tensor]:
        return [self._results.pop()]

    def backward(self, gradients: Sequence[Any], tables: Sequence[Table]) -> dict[Table, Table]:
        table, ids, [rows] = self._table, self._ids, gradients
        rows = cheap_copy(rows if rows.dim() == 2 else rows.reshape(ids.numel(), table.spec.dim))
        if self._padding is None:
            backward = Backward.of_rows(ids, rows)
        else:  # padding is an empty bag
            kept = ids.numpy() != self._padding
            offsets = torch.from_numpy(np.cumsum(np.append(0, kept)))
            bags = Bags(torch.from_numpy(ids.numpy()[kept]), offsets)
            backward = Backward(bags, array("q", [0]), rows)
        gradient = table.store.gradient_of(table, ((backward, 0),))
        if recent.wanted:
            recent.gradients.append(weakref.ref(gradient))
        return {table: gradient}
