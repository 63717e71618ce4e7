"""A dense table behind a cache."""

import torch
from torch import Tensor

from pmt.store.base import Ids, Table
from pmt.store.init import ZEROS, Init
from pmt.store.local.table import LazyTable


class CachedDenseTable(LazyTable):
    """It holds every row as far as anyone can tell, but stores only those that were written."""

    lazy = False
    grows = True

    @property
    def init(self) -> Init:  # type: ignore[override]
        return ZEROS

    def count(self) -> int:
        return self.spec.rows

    def nbytes(self) -> int:
        return self.spec.nbytes

    def written(self) -> Ids:
        return range(self.spec.rows)

    def holds(self, ids: Tensor) -> Tensor:
        return torch.ones_like(ids, dtype=torch.bool)

    def fill(self, init: Init, *, keep_written: bool = False) -> None:
        if not keep_written:
            super().fill(init)

    def accumulate(self, other: Table) -> None:
        raise TypeError("a dense table is not a sparse gradient")
