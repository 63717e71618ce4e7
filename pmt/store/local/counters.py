"""Admission counters. They are stored in the hash index itself, so each takes only its entry."""

from __future__ import annotations

import sys
from collections.abc import Callable

import torch
from torch import Tensor

from pmt.errors import Error
from pmt.store.base import Ids, Spec
from pmt.store.blocks import as_tensor
from pmt.store.init import ZEROS
from pmt.store.local.columns import Index, LazyColumn
from pmt.store.local.memory import Memory
from pmt_kernels import index as hashed


class _Entries(Index):
    has_slots = False
    max_load = 0.75


class Counters(LazyColumn):
    """One int64 for each id, in the place where another index has the id's slot."""

    def __init__(self, spec: Spec, allocate: Callable[[int], Memory]) -> None:
        super().__init__(spec, ZEROS, allocate, _Entries(spec.rows))
        self.stride = 0

    def grow(self, slots: int) -> int:
        return sys.maxsize

    def read(self, ids: Ids) -> Tensor:
        values = self.index.find(as_tensor(ids))
        return values.masked_fill_(values < 0, int(self.init.shift))[:, None]

    def write(self, ids: Tensor, slots: Tensor, rows: Tensor) -> None:
        values = rows.detach().cpu()[:, 0].contiguous()
        if (values < 0).any():
            raise Error("the counters of ids that wait for admission cannot be negative")
        self.index.note(ids, torch.full_like(ids, -1))
        hashed.assign(self.index.address, ids.contiguous().numpy(), values.numpy())
