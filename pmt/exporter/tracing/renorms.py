"""`max_norm` changes the live table's rows as it reads them, and an export's never change.

The two agree only while every read of those rows scales them in the same way.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from pmt.errors import Error
from pmt.exporter.banks import Member
from pmt.tensor import ManagedTensor

Norm = tuple[float, float] | None
"""A read's `max_norm` and `norm_type`."""


class Renorms:
    """Collects the `max_norm` of every read of each table, and refuses a mix."""

    def __init__(self, members: Sequence[Member]) -> None:
        self._weights = {member.name: member.weight for member in members}
        self._reads: dict[str, set[Norm]] = {}

    def note(self, tables: Sequence[str], norm: Norm) -> None:
        for table in tables:
            self._reads.setdefault(table, set()).add(norm)

    def check(self, others: Sequence[Tensor]) -> None:
        """`others` are the tensors that the program reads besides its tables."""
        for table, norms in self._reads.items():
            if norms == {None}:
                continue
            weight = self._weights[table]
            tied = [
                its for name, its in self._reads.items() if _overlap(weight, self._weights[name])
            ]
            if len(norms.union(*tied)) > 1 or any(_overlap(weight, each) for each in others):
                raise Error(
                    f"the model looks up table '{table}' with max_norm, which rewrites its rows, "
                    "and also reads them without it, or with another max_norm or norm_type. The "
                    "tables of an export never change, so renorm the whole table once and set "
                    "max_norm=None, or use the same one for every read"
                )


def _overlap(first: Tensor, second: Tensor) -> bool:
    """Plain tensors may be tied by their memory alone."""
    (a, b), (c, d) = _addresses(first), _addresses(second)
    return a < d and c < b


def _addresses(tensor: Tensor) -> tuple[int, int]:
    if isinstance(tensor, ManagedTensor) or tensor.layout != torch.strided or not tensor.numel():
        return 0, 0
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize
