"""`max_norm` changes the live table's rows as it reads them, and an export's never change.

The two agree only while every read of those rows scales them in the same way.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from pmt.errors import Error
from pmt.exporter.banks import Member
from pmt.tensor import ManagedTensor

Norm = tuple[float, float] | None
"""A read's `max_norm` and `norm_type`."""


def check_renorms(reads: Mapping[Member, set[Norm]], others: Sequence[Tensor]) -> None:
    """Refuse a mix of norms in a table's reads. `others` are the program's other tensors."""
    for table, norms in reads.items():
        if norms == {None}:
            continue
        tied = [its for other, its in reads.items() if _overlap(table.weight, other.weight)]
        if len(norms.union(*tied)) > 1 or any(_overlap(table.weight, each) for each in others):
            raise Error(
                f"the model looks up table '{table.name}' with max_norm, which rewrites its rows, "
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
