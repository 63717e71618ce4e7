"""The unwritten rows of lazy tables, computed together for as many lookups as possible.

Hashing takes some eighty ops, and each costs time to trace, to load and to run. Models tend to make
all their lookups before they use any, so a lookup's result is filled in only when it is first used.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from pmt.serving.banks import Bank
from pmt.store.base import wide_dtype
from pmt.store.init import Init, initial_rows
from pmt_kernels.constants import GOLDEN_64


def id_shift(seed: int) -> int:
    """What to add to an id, in int64, so that seed 0 gives it the values that `seed` would."""
    return (seed * pow(GOLDEN_64, -1, 2**64) + 2**63) % 2**64 - 2**63


class Gap(NamedTuple):
    """The places in `rows` that await `shift + scale * z`, with z from seed 0 and these ids."""

    rows: Tensor
    places: Tensor
    ids: Tensor
    scale: Any  # each a number, or a column
    shift: Any


class Unwritten:
    def __init__(self) -> None:
        self._gaps: dict[Bank, list[Gap]] = {}
        self._promised: dict[int, tuple[Tensor, Callable[[], Tensor]]] = {}

    def add(self, bank: Bank, gap: Gap) -> None:
        self._gaps.setdefault(bank, []).append(gap)

    def promise(self, result: Tensor, compute: Callable[[], Tensor]) -> Tensor:
        """Have `compute` overwrite `result` once the gaps are filled."""
        self._promised[id(result)] = result, compute
        return result

    def awaited(self, values: Iterable[Any]) -> bool:
        return any(id(value) in self._promised for value in values)

    def fill(self) -> None:
        for bank, gaps in self._gaps.items():
            standard = Init(cast(Any, bank.distribution), shift=0.0, scale=1.0)
            ids = torch.cat([gap.ids for gap in gaps])
            values = initial_rows(standard, ids, bank.dim, wide_dtype(bank.dtype))
            for gap, z in zip(gaps, values.split([g.ids.shape[0] for g in gaps]), strict=True):
                gap.rows.index_put_((gap.places,), (z * gap.scale + gap.shift).to(bank.dtype))
        for result, compute in self._promised.values():
            result.copy_(compute())
        self._gaps, self._promised = {}, {}
