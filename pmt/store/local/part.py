"""A gradient as it leaves autograd: one row for each bag, not yet summed by id."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from pmt.store.base import Bags


class Part(NamedTuple):
    """What one feature of one lookup adds to a table's gradient. It never changes."""

    bags: Bags
    batch: int
    feature: int
    size: int  # the number of the feature's ids
    gradient: Tensor  # [batch, sum of dims] for the whole lookup, with a last stride of 1
    column: int = 0  # where the feature starts in it
    winners: Tensor | None = None  # with "max": [batch, dim], the position in its bag of each value

    @classmethod
    def of_rows(cls, ids: Tensor, gradient: Tensor) -> Part:
        bags = Bags(ids.contiguous(), torch.arange(len(ids) + 1, device="cpu"))
        return cls(bags, len(ids), 0, len(ids), gradient.contiguous())

    @property
    def offsets(self) -> Tensor:
        """The feature's own batch + 1 positions in `bags.ids`."""
        return self.bags.offsets[self.feature * self.batch : (self.feature + 1) * self.batch + 1]

    @property
    def ids(self) -> Tensor:
        return self.bags.ids.narrow(0, int(self.bags.offsets[self.feature * self.batch]), self.size)
