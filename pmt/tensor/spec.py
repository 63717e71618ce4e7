"""The shape, strides and flags of a managed tensor."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from pmt.store.base import Table
from pmt.tensor.strided import StridedView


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
