"""Strided views of a table, and the spec by which a managed tensor is one.

A view has torch's usual sizes, strides and offset, over a contiguous [rows, dim] matrix that need
not exist anywhere. So torch itself works out the geometry of every view op, and only the rows that
the view touches are ever fetched.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple, cast

import torch
from torch import Tensor

from pmt.errors import Error
from pmt.store import blocks
from pmt.store.base import Ids, Table


class StridedView(NamedTuple):
    table: Table
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int = 0
    ids: Tensor | None = None  # if set, the matrix is made of these distinct rows of the table

    @classmethod
    def of(cls, table: Table, ids: Tensor | None = None) -> StridedView:
        rows, dim = table.spec[:2]
        return cls(table, (rows if ids is None else len(ids), dim), (dim, 1), 0, ids)

    @property
    def numel(self) -> int:
        return math.prod(self.size)

    @property
    def whole(self) -> bool:
        """Whether the view is the whole table, in its own layout."""
        rows, dim = self.table.spec[:2]
        if self.ids is not None or self.offset or self.size != (rows, dim):
            return False
        return (rows < 2 or self.stride[0] == dim) and (dim < 2 or self.stride[1] == 1)

    @property
    def covers(self) -> bool:
        """Whether the view holds each value of the table once, as its transpose does."""
        expected = 1
        for stride, size in sorted(zip(self.stride, self.size, strict=True)):
            if size > 1 and stride != expected:
                return False
            expected *= size
        return self.ids is None and expected == math.prod(self.table.spec[:2])

    @property
    def lead(self) -> int:
        """The axis that moves fastest through the rows, along which the view is cut into blocks."""
        return max(range(len(self.size)), key=lambda axis: (self.size[axis] > 1, self.stride[axis]))

    @property
    def rows(self) -> range | None:
        """The rows that the view is made of, if it is a matrix of evenly spaced, whole rows."""
        if self.ids is not None or self.size[1:] != (self._dim,) or self.offset % self._dim:
            return None
        first, (step, misaligned) = self.offset // self._dim, divmod(self.stride[0], self._dim)
        if misaligned or not step or (self._dim > 1 and self.stride[1] != 1):
            return None
        return range(first, first + self.size[0] * step, step)

    def meta(self) -> Tensor:
        """A tensor of the same geometry, without data."""
        rows, dim, dtype = self.table.spec[:3]
        matrix = torch.empty(rows * dim, dtype=dtype, device="meta")
        return matrix.as_strided(self.size, self.stride, self.offset)

    def shaped_like(self, view: Tensor) -> StridedView:
        size, stride, offset = tuple(view.shape), view.stride(), int(view.storage_offset())
        rows = self.table.spec.rows if self.ids is None else len(self.ids)
        if view.numel() and offset + reach(size, stride) >= rows * self._dim:
            raise Error(f"a view of size {size} and stride {stride} reaches past its table's end")
        return self._replace(size=size, stride=stride, offset=offset)

    def narrow(self, axis: int, run: range) -> StridedView:
        size = (*self.size[:axis], len(run), *self.size[axis + 1 :])
        return self._replace(size=size, offset=self.offset + run.start * self.stride[axis])

    def runs(self, axis: int) -> Iterator[range]:
        """Cut an axis into runs whose rows make up about a block."""
        cost = max(self.numel // max(1, self.size[axis]), min(self.stride[axis], self._dim))
        return cast(Iterator[range], blocks.split(range(self.size[axis]), cost))

    def read_blocks(self) -> Iterator[Tensor]:
        """Copy the view in blocks, which are cut along `lead`."""
        axis = self.lead
        return (self.narrow(axis, run).read() for run in self.runs(axis))

    @property
    def runs_over_rows(self) -> bool:
        """Whether each position along the first axis lies within a row of its own."""
        step, misaligned = divmod(self.stride[0], self._dim)
        last = self.offset % self._dim + reach(self.size[1:], self.stride[1:])
        return step > 0 and not misaligned and last < self._dim

    def take(self, positions: Tensor) -> StridedView:
        """The view of some distinct positions along the first axis, which must run over rows."""
        first, column = divmod(self.offset, self._dim)
        if not self.runs_over_rows:
            raise Error("only the rows of a managed table can be indexed by a tensor")
        rows = first + positions * (self.stride[0] // self._dim)
        size, stride = (len(rows), *self.size[1:]), (self._dim, *self.stride[1:])
        ids = rows if self.ids is None else self.ids[rows]
        return StridedView(self.table, size, stride, column, ids)

    def read(self) -> Tensor:
        """Copy the view to a new contiguous tensor."""
        if not self.numel:
            spec, device = self.table.spec, self.table.store.device
            return torch.empty(self.size, dtype=spec.dtype, device=device)
        ids, stride, offset = self._footprint()
        if self._skips_rows(stride):
            ids, positions = self._scattered()
            return self.table.read(ids).reshape(-1)[positions]
        return self.table.read(ids).contiguous().as_strided(self.size, stride, offset).contiguous()

    def write(self, values: Tensor) -> None:
        if not self.numel:
            return
        ids, stride, offset = self._footprint()
        if self._skips_rows(stride):
            return self._write_scattered(values)
        dim, dtype = self.table.spec[1:3]
        if values.shape == (len(ids), dim) and stride == (dim, 1) and values.dtype == dtype:
            return self.table.write(ids, values)
        rows = self.table.read(ids).contiguous()
        rows.as_strided(self.size, stride, offset).copy_(values)
        self.table.write(ids, rows)

    def write_blocks(self, values: Tensor) -> None:
        if self.numel <= 1:
            return self.write(values)
        for run in self.runs(axis := self.lead):
            self.narrow(axis, run).write(values.narrow(axis, run.start, len(run)))

    def _write_scattered(self, values: Tensor) -> None:
        if any(size > 1 and not step for size, step in zip(self.size, self.stride, strict=True)):
            raise Error("cannot write to an expanded view, whose values share their memory")
        ids, positions = self._scattered()
        rows = self.table.read(ids).contiguous()
        rows.view(-1)[positions] = values.to(rows)
        self.table.write(ids, rows)

    @property
    def _dim(self) -> int:
        return self.table.spec.dim

    def _footprint(self) -> tuple[Ids, tuple[int, ...], int]:
        """The rows that the view touches, and its strides and offset within a copy of them."""
        first, column = divmod(self.offset, self._dim)
        moving = [stride * (size > 1) for size, stride in zip(self.size, self.stride, strict=True)]
        within = [stride if stride % self._dim else 0 for stride in moving]
        step = 1
        if column + reach(self.size, within) < self._dim:  # the rows in between can be skipped
            step = math.gcd(*(s // self._dim for s in moving if s % self._dim == 0)) or 1
        strides = tuple(s if s % self._dim else s // step for s in self.stride)
        last = (self.offset + reach(self.size, self.stride)) // self._dim
        if self.ids is not None:
            return self.ids[first : last + 1 : step].contiguous(), strides, column
        return range(first, last + 1, step), strides, column

    def _skips_rows(self, strides: tuple[int, ...]) -> bool:
        """Whether a footprint with these strides may have rows that the view does not touch."""
        covered = 0
        for stride, size in sorted(zip(strides, self.size, strict=True)):
            if size > 1 and stride > covered + self._dim:
                return True
            covered += (size - 1) * stride
        return False

    def _scattered(self) -> tuple[Tensor, Tensor]:
        """Exactly the rows that the view touches, and each value's position in a copy of them."""
        offsets = torch.tensor(self.offset, device="cpu")
        for size, stride in zip(self.size, self.stride, strict=True):
            offsets = offsets[..., None] + torch.arange(size, device="cpu") * stride
        rows, inverse = (offsets // self._dim).unique(return_inverse=True)
        positions = inverse * self._dim + offsets % self._dim
        return rows if self.ids is None else self.ids[rows], positions


def reach(size: tuple[int, ...], stride: tuple[int, ...] | list[int]) -> int:
    """The distance from a view's first value to its last."""
    return sum((length - 1) * step for length, step in zip(size, stride, strict=True))


class TensorSpec(NamedTuple):
    """It never changes, so aliases share one. It starts with the fields of a `StridedView`."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    ids: Tensor | None
    whole: bool  # the whole table in its own layout, and not some other view of it
    sliced: bool = False  # made by picking rows or columns, and not by rearranging all of them
    coo: bool = False  # a gradient that plain torch would hold as a sparse tensor
    saves_plain: bool = False  # came from a parameter by `detach`, as in a `state_dict`
    registered: bool = False  # a module has held it as a parameter
    tied: bool = False  # more than one has
    model_device: torch.device | None = None  # where plain torch would keep it, if that is known
    padding: tuple[int, ...] = ()  # rows that a module or a lookup has named as its `padding_idx`

    @classmethod
    def of(cls, strided: StridedView, *, sliced: bool = False) -> TensorSpec:
        return cls(*strided[1:], strided.whole, sliced)

    def strided(self, table: Table) -> StridedView:
        return StridedView(table, self.size, self.stride, self.offset, self.ids)


@functools.lru_cache(maxsize=4096)
def whole_spec(rows: int, dim: int, coo: bool = False) -> TensorSpec:
    return TensorSpec((rows, dim), (dim, 1), 0, None, whole=True, coo=coo)
