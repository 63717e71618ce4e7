"""A gradient as it leaves autograd: one row for each bag, not yet summed by id."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from pmt.store.base import Bags


class Part(NamedTuple):
    """What one feature of one lookup adds to a table's gradient. It never changes."""

    bags: Bags
    feature: int
    gradient: Tensor  # contiguous [batch, dim], in the table's dtype
    winners: Tensor | None = None  # with "max": [batch, dim], the position in its bag of each value

    @classmethod
    def of_rows(cls, ids: Tensor, gradient: Tensor) -> Part:
        offsets = torch.arange(len(ids) + 1, device="cpu")
        return cls(Bags(ids.contiguous(), offsets), 0, gradient.contiguous())

    @property
    def offsets(self) -> Tensor:
        """The feature's own batch + 1 positions in `bags.ids`."""
        batch = len(self.gradient)
        return self.bags.offsets[self.feature * batch : (self.feature + 1) * batch + 1]

    @property
    def ids(self) -> Tensor:
        return self.bags.ids[slice(*self._span())]

    @property
    def size(self) -> int:
        start, stop = self._span()
        return stop - start

    def _span(self) -> tuple[int, int]:
        offsets, batch = self.bags.offsets.numpy(), self.gradient.shape[0]
        return offsets.item(self.feature * batch), offsets.item((self.feature + 1) * batch)
