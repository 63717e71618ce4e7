"""Lookups in a bank, written in stock torch ops for tracing.

Nothing here turns a tensor's value into a Python number, so every size stays symbolic. A bag's
`bounds` are its offsets with the last one included. Ids past the last bound fall into one more
bag, which is dropped.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pmt.serving.banks import Bank, Member
from pmt.store.base import wide_dtype
from pmt.store.init import Init, initial_rows

BAD_ID = "an id is out of range"
BAD_OFFSETS = "offsets must start at 0, never decrease, and fit the number of ids"


class Options(NamedTuple):
    mode: str = "sum"
    padding_idx: int | None = None
    max_norm: float | None = None
    norm_type: float = 2.0


class Lookup(NamedTuple):
    """The tables that some ids refer to, all in one bank."""

    bank: Bank
    arrays: Sequence[Tensor]
    portable: bool  # whether the runtime lacks assertions and embedding_bag
    members: Sequence[Member]
    which: Tensor | None = None  # for each id, its place in `members`; None if there is only one

    def rows(self, ids: Tensor, options: Options) -> Tensor:
        """One row for each of the 1-D ids."""
        ids, keys = self._locate(ids)
        if self.bank.distribution:
            slots = torch.searchsorted(self.arrays[1], keys)
            written = (self.arrays[1].index_select(0, slots) == keys).unsqueeze(1)
            rows = torch.where(written, self._stored(slots), self._initial(ids))
        else:
            rows = self._stored(keys)
        if options.max_norm is not None:
            norms = torch.linalg.vector_norm(rows, options.norm_type, dim=1, keepdim=True)
            rows = rows * torch.where(
                norms > options.max_norm, options.max_norm / (norms + 1e-7), 1
            )
        return rows

    def pool(self, ids: Tensor, bounds: Tensor, weights: Tensor | None, options: Options) -> Tensor:
        """One row for each bag, given checked bounds."""
        bank, bags, padding = self.bank, bounds.shape[0] - 1, options.padding_idx
        wide = wide_dtype(bank.dtype)
        in_place = not (bank.distribution or bank.quantizer or options.max_norm is not None)
        if in_place and bank.dtype == wide and not self.portable:
            pooled = F.embedding_bag(
                self._locate(ids)[1],
                self.arrays[0],
                bounds,
                mode=options.mode,
                per_sample_weights=weights,
                padding_idx=None if padding is None else self.members[0].first_key + padding,
            )
            return pooled.narrow(0, 0, bags)
        rows, bag = self.rows(ids, options).to(wide), segments(bounds, ids)
        if weights is not None:
            rows = rows * weights.unsqueeze(1)
        if padding is not None:
            bag = torch.where(ids == padding, bags, bag)
        return _reduce(rows, bag, bags + 1, options.mode).narrow(0, 0, bags).to(bank.dtype)

    def whole(self) -> Tensor:
        (member,) = self.members
        if self.bank.distribution or self.bank.quantizer:
            return self.rows(torch.arange(member.spec.rows), Options())
        return self.arrays[0].narrow(0, member.first_key, member.spec.rows)

    def _each(self, values: Sequence[Any], dtype: torch.dtype = torch.int64) -> Any:
        """Given a value for each member, the value for each id."""
        if self.which is None:
            return values[0]
        return torch.tensor(values, dtype=dtype).index_select(0, self.which)

    def _locate(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Checked ids and their keys. Unchecked, a bad id would read another table's row."""
        message = f"{BAD_ID} for its table"
        if self.which is None:
            (member,) = self.members
            message = f"{BAD_ID} for table '{member.name}' ({member.spec.rows} rows)"
        bad = (ids < 0) | (ids >= self._each([member.spec.rows for member in self.members]))
        ids = checked(ids, bad, message, self.portable)
        return ids, ids + self._each([member.first_key for member in self.members])

    def _stored(self, slots: Tensor) -> Tensor:
        rows, bank = F.embedding(slots, self.arrays[0]), self.bank
        if bank.quantizer:
            rows = bank.quantizer.unpack(rows, bank.dim, self.portable).to(bank.dtype)
        return rows

    def _initial(self, ids: Tensor) -> Tensor:
        """The members' initialisers as one, whose numbers are tensors that vary from id to id."""
        inits, wide = [m.init for m in self.members if m.init], wide_dtype(self.bank.dtype)
        if self.which is None:
            return initial_rows(inits[0], ids, self.bank.dim, self.bank.dtype)
        shift = self._each([init.shift for init in inits], wide).unsqueeze(1)
        if self.bank.distribution == "constant":
            return shift.to(self.bank.dtype)
        scale = self._each([init.scale for init in inits], wide).unsqueeze(1)
        init = Init(inits[0].distribution, shift, scale, self._each([init.seed for init in inits]))
        return initial_rows(init, ids, self.bank.dim, self.bank.dtype)


def _reduce(rows: Tensor, bag: Tensor, bags: int, mode: str) -> Tensor:
    index, shape = bag.unsqueeze(1).expand_as(rows), (bags, rows.shape[1])
    if mode == "max":
        pooled = rows.new_full(shape, -torch.inf).scatter_reduce(0, index, rows, "amax")
    else:
        pooled = rows.new_zeros(shape).scatter_add(0, index, rows)
    if mode == "sum":
        return pooled
    counts = bag.new_zeros(bags).scatter_add(0, bag, torch.ones_like(bag)).unsqueeze(1)
    return torch.where(counts > 0, pooled / counts if mode == "mean" else pooled, 0)


def segments(bounds: Tensor, ids: Tensor) -> Tensor:
    """For each id, the number of the segment that it is in."""
    ends = bounds.new_zeros(ids.shape[0] + 1).scatter_add(0, bounds, torch.ones_like(bounds))
    return ends.cumsum(0).narrow(0, 0, ids.shape[0]) - 1


def checked_bounds(bounds: Tensor, ids: Tensor, portable: bool, bags: int | None = None) -> Tensor:
    """If the number of bags is given, they must take up all the ids."""
    following = torch.cat([bounds.narrow(0, 1, bounds.shape[0] - 1), count_of(ids)])
    bad = [bounds.narrow(0, 0, 1) != 0, bounds > following]
    if bags is not None:
        bad.append(bounds.narrow(0, bags, 1) != count_of(ids))
    return checked(bounds, torch.cat(bad), BAD_OFFSETS, portable)


def bounds_of(lengths: Tensor) -> Tensor:
    # Not F.pad, which AOTInductor compiles into a read past an empty tensor.
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0, dtype=lengths.dtype)])


def count_of(ids: Tensor) -> Tensor:
    return torch.full((1,), ids.shape[0], dtype=torch.int64)


def checked(values: Tensor, bad: Tensor, message: str, portable: bool) -> Tensor:
    """Make the program raise if anything is bad. It never goes on to use bad values as indices."""
    fine = bad.long().sum(0, keepdim=True) == 0
    if portable:  # every runtime refuses an index past the end
        return values + torch.zeros(1, dtype=torch.int64).index_select(0, 1 - fine.long())
    torch._assert_async(fine, message)
    return values * fine  # a compiler may move the assertion to after the lookup
