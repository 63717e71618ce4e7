"""Lookups in a bank, written in stock torch ops for tracing.

Nothing here turns a tensor's value into a Python number, so every size stays symbolic. A bag's
`bounds` are its offsets with the last one included. Ids past the last bound fall into one more
bag, which is dropped.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pmt.internals import assert_value
from pmt.serving.banks import Bank, Member
from pmt.serving.unwritten import Gap, Unwritten, id_shift
from pmt.store.base import wide_dtype

BAD_ID = "an id is out of range"
BAD_OFFSETS = "offsets must start at 0, never decrease, and fit the number of ids"


class Options(NamedTuple):
    mode: str = "sum"
    padding_idx: int | None = None
    max_norm: float | None = None
    norm_type: float = 2.0


class Lookup(NamedTuple):
    """The tables that some ids refer to, all in one bank.

    In a lazy bank, results have their values only after `unwritten.fill()`.
    """

    bank: Bank
    arrays: Sequence[Tensor]
    portable: bool  # whether the runtime lacks assertions and embedding_bag
    unwritten: Unwritten
    members: Sequence[Member]
    which: Tensor | None = None  # for each id, its place in `members`; None if there is only one

    def rows(self, ids: Tensor, options: Options) -> Tensor:
        """One row for each id."""
        shape, rows = (*ids.shape, self.bank.dim), self._gather(ids.flatten())
        return self._result(shape, lambda: _renormed(rows, options).view(shape))

    def pool(self, ids: Tensor, bounds: Tensor, weights: Tensor | None, options: Options) -> Tensor:
        """One row for each bag, given 1-D ids and checked bounds."""
        bank, bags, padding = self.bank, bounds.shape[0] - 1, options.padding_idx
        wide = wide_dtype(bank.dtype)
        pool = partial(F.embedding_bag, offsets=bounds, mode=options.mode)
        computed = bank.distribution or bank.quantizer or options.max_norm is not None
        if not (computed or self.portable or bank.dtype != wide):
            keys = self._locate(ids)[1]
            padding = None if padding is None else self.members[0].first_key + padding
            pooled = pool(keys, self.arrays[0], per_sample_weights=weights, padding_idx=padding)
            return pooled.narrow(0, 0, bags)

        gathered = self._gather(ids)
        weights = None if weights is None else weights.to(wide, copy=True)
        bag = segments(bounds, ids) if self.portable or padding is not None else None
        if bag is not None and padding is not None:
            bag = torch.where(ids == padding, bags, bag)

        def reduce() -> Tensor:
            rows = as_dtype(_renormed(gathered, options), wide)
            if bag is None:
                pooled = pool(torch.arange(rows.shape[0]), rows, per_sample_weights=weights)
            else:
                rows = rows if weights is None else rows * weights.unsqueeze(1)
                pooled = _scatter(rows, bag, bags + 1, options.mode)
            return as_dtype(pooled.narrow(0, 0, bags), bank.dtype)

        return self._result((bags, bank.dim), reduce)

    def whole(self) -> Tensor:
        (member,) = self.members
        if not (self.bank.distribution or self.bank.quantizer):
            return self.arrays[0].narrow(0, member.first_key, member.spec.rows)
        rows = self._gather(torch.arange(member.spec.rows))
        self.unwritten.fill()
        return rows

    def _result(self, shape: Sequence[int], compute: Callable[[], Tensor]) -> Tensor:
        if not self.bank.distribution:
            return compute()
        return self.unwritten.promise(torch.full(shape, torch.nan, dtype=self.bank.dtype), compute)

    def _gather(self, ids: Tensor) -> Tensor:
        ids, keys = self._locate(ids)
        if not self.bank.distribution:
            return self._stored(keys)
        slots = torch.searchsorted(self.arrays[1], keys)
        rows, places = self._stored(slots), (self.arrays[1][slots] != keys).nonzero().flatten()
        there = self._replace(which=None if self.which is None else self.which[places])
        inits, wide = [m.init for m in self.members if m.init], wide_dtype(self.bank.dtype)
        ids = ids[places] + there._each([id_shift(init.seed) for init in inits])
        scale = there._each([init.scale for init in inits], wide)
        shift = there._each([init.shift for init in inits], wide)
        self.unwritten.add(self.bank, Gap(rows, places, ids, scale, shift))
        return rows

    def _each(self, values: Sequence[float], dtype: torch.dtype = torch.int64) -> Any:
        """Given a value for each member, the value for each id. Floats come as a column."""
        if self.which is None:
            return values[0]
        each = torch.tensor(values, dtype=dtype).index_select(0, self.which)
        return each.unsqueeze(1) if dtype.is_floating_point else each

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
            rows = as_dtype(bank.quantizer.unpack(rows, bank.dim, self.portable), bank.dtype)
        return rows


def _renormed(rows: Tensor, options: Options) -> Tensor:
    if options.max_norm is None:
        return rows
    norms = torch.linalg.vector_norm(rows, options.norm_type, dim=1, keepdim=True)
    return rows * torch.where(norms > options.max_norm, options.max_norm / (norms + 1e-7), 1)


def _scatter(rows: Tensor, bag: Tensor, bags: int, mode: str) -> Tensor:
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


def as_dtype(values: Tensor, dtype: torch.dtype) -> Tensor:
    """`values.to(dtype)`, without the two nodes that it adds to a graph when it does nothing."""
    return values if values.dtype == dtype else values.to(dtype)


def count_of(ids: Tensor) -> Tensor:
    return torch.full((1,), ids.shape[0], dtype=torch.int64)


def checked(values: Tensor, bad: Tensor, message: str, portable: bool) -> Tensor:
    """Make the program raise if anything is bad. It never goes on to use bad values as indices."""
    fine = bad.sum(0, keepdim=True, dtype=torch.int64) == 0
    if portable:  # every runtime refuses an index past the end
        return values + torch.zeros(1, dtype=torch.int64).index_select(0, 1 - fine.long())
    assert_value(fine, message)
    return values * fine  # a compiler may move the assertion to after the lookup
