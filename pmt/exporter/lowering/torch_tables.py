"""A program's lookups in torch's own ops on the banks' arrays, which a trace records."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from pmt.exporter.banks import Bank, Member
from pmt.exporter.lowering.bags import Pooling, as_dtype, bounds_of, checked, segments
from pmt.exporter.targets import Target
from pmt.exporter.tracing.program import grouped
from pmt.internals import assert_value
from pmt.serving.lookups import BAD_ID, Finished, bad_id, is_stacked
from pmt.store.base import wide_dtype
from pmt.store.init import Init, initial_rows
from pmt.store.lookup import Lookup
from pmt.tensor.retrieval import TopK, score_dtype
from pmt_kernels.constants import GOLDEN_64

Spread = Callable[[Tensor], Tensor]
"""Turns a value for each of some tables into one for each id, or one that broadcasts to them."""


class _Read(NamedTuple):
    """Some checked keys of one bank, whose rows are pooled if there are bags."""

    bank: Bank
    keys: Tensor
    bags: Pooling | None = None


_Steps = tuple[list[_Read], Callable[..., Tensor]]
"""What a lookup reads, and how the rows become its result."""


class TorchTables:
    """A `Tables`. Every op takes time to trace, load and run, so lookups share all they can."""

    def __init__(self, arrays: Mapping[Bank, Sequence[Tensor]], target: Target) -> None:
        self._arrays, self._target = arrays, target
        self._members = {member.name: member for bank in arrays for member in bank.members}
        self._banks = {member.name: bank for bank in arrays for member in bank.members}

    def whole(self, table: str) -> Tensor:
        bank, member = self._banks[table], self._members[table]
        if bank.distribution or bank.quantizer:
            return self._rows(bank, torch.arange(member.spec.rows) + member.first_key)
        return self._arrays[bank][0].narrow(0, member.first_key, member.spec.rows)

    def search(self, table: str, queries: Tensor, k: int, exclude: Tensor) -> TopK:
        """The scan depends on values and so cannot be traced. The program says so when it runs."""
        cause = f"the model calls pmt.topk on table '{table}', which only pmt.load_exported serves"
        assert_value(queries.new_zeros((), dtype=torch.bool), cause)
        ids = exclude.new_zeros(queries.shape[0], k)
        return TopK(ids.to(score_dtype(self._members[table].spec, queries)), ids)

    def start(self, group: int, lookups: Sequence[Lookup[str]]) -> Finished:
        plans = list(map(self._plan, lookups))
        found = iter(self._read([read for reads, _ in plans for read in reads]))
        results = [finish(*(next(found) for _ in reads)) for reads, finish in plans]
        pairs = zip(lookups, results, strict=True)
        parts = [out.unbind() if is_stacked(lookup) else [out] for lookup, out in pairs]
        return Finished([part for each in parts for part in each])

    def _plan(self, lookup: Lookup[str]) -> _Steps:
        ids = lookup.ids
        if lookup.mode != "rows":
            bags = Pooling.of(lookup, self._target)
            return self._plan_bags(lookup.tables, ids.flatten(), bags)
        keys = self._keys(lookup.tables, ids, lambda x: x.view(-1, *[1] * (ids.dim() - 1)))
        return [_Read(self._banks[lookup.tables[0]], keys)], lambda rows: rows

    def _plan_bags(self, tables: Sequence[str], ids: Tensor, bags: Pooling) -> _Steps:
        """One read for each bank, so that the graph does not grow with the features."""
        if len(tables) == 1:
            return [_Read(self._banks[tables[0]], self._keys(tables, ids), bags)], lambda rows: rows
        batch = bags.number // len(tables)
        starts = bags.bounds.index_select(0, torch.arange(len(tables) + 1) * batch)
        if self._target.eager:
            feature = torch.repeat_interleave(starts.diff(), output_size=ids.shape[0])
        else:
            feature = segments(starts, ids)
        banks = grouped(range(len(tables)), lambda number: self._banks[tables[number]])

        def read_bank(bank: Bank, features: list[int]) -> _Read:
            own, which, its_bags = ids, feature, bags
            if len(banks) > 1:
                own, which, its_bags = _select(features, len(tables), batch, ids, feature, bags)
            names = [tables[number] for number in features]
            return _Read(bank, self._keys(names, own, lambda x: x.index_select(0, which)), its_bags)

        def concatenate(*pooled: Tensor) -> Tensor:
            parts = []
            for features, rows in zip(banks.values(), pooled, strict=True):
                order = torch.arange(batch).unsqueeze(1) + torch.arange(len(features)) * batch
                parts.append(F.embedding(order, rows).view(batch, len(features) * rows.shape[1]))
            if len(parts) == 1:
                return parts[0]
            edges = [0, *accumulate(self._banks[table].dim for table in tables)]
            columns = [c for own in banks.values() for f in own for c in range(*edges[f : f + 2])]
            positions = sorted(range(len(columns)), key=columns.__getitem__)
            return torch.cat(parts, 1).index_select(1, torch.tensor(positions))

        return [read_bank(*each) for each in banks.items()], concatenate

    def _keys(self, tables: Sequence[str], ids: Tensor, spread: Spread | None = None) -> Tensor:
        """Unchecked, a bad id would read another table's row."""
        members, ids = [self._members[table] for table in tables], as_dtype(ids, torch.int64)
        rows = _each([member.spec.rows for member in members], spread)
        message = bad_id(tables[0], rows) if len(set(tables)) == 1 else f"{BAD_ID} for its table"
        ids = checked(ids, (ids >= 0) & (ids < rows), message, self._target)
        firsts = [member.first_key for member in members]
        return ids + _each(firsts, spread) if any(firsts) else ids

    def _read(self, reads: Sequence[_Read]) -> list[Tensor]:
        """Finding and computing the rows of a lazy bank takes a hundred ops, so it is done once."""
        gathered: dict[int, Tensor] = {}
        lazy = [read for read in reads if read.bank.distribution]
        for bank, own in grouped(lazy, lambda read: read.bank).items():
            keys = [read.keys.flatten() for read in own]
            rows = self._rows(bank, torch.cat(keys)).split([each.shape[0] for each in keys])
            gathered.update(zip(map(id, own), rows, strict=True))
        return [self._result(read, gathered.get(id(read))) for read in reads]

    def _result(self, read: _Read, rows: Tensor | None) -> Tensor:
        bank, keys, bags = read
        if rows is None and bags and bags.padding is None and not self._target.portable:
            matrix = self._arrays[bank][0]
            if not bank.quantizer and bank.dtype == wide_dtype(bank.dtype):
                return bags.pool(matrix, keys)
            if bank.quantizer and self._target.eager and bags.mode != "max":
                return self._pool_packed(bank, keys, bags)
        if rows is None:
            rows = self._rows(bank, keys.flatten())
        return bags.reduce(rows, self._target) if bags else rows.view(*keys.shape, bank.dim)

    def _pool_packed(self, bank: Bank, keys: Tensor, bags: Pooling) -> Tensor:
        assert bank.quantizer
        weights = None if bags.weights is None else as_dtype(bags.weights, torch.float32)
        sums = bank.quantizer.sum_bags(self._arrays[bank][0], bank.dim, keys, bags.bounds, weights)
        pooled = sums.narrow(0, 0, bags.number)
        if bags.mode == "mean":
            pooled = pooled / bags.bounds.diff().clamp(min=1).unsqueeze(1)
        return as_dtype(pooled, bank.dtype)

    def _rows(self, bank: Bank, keys: Tensor) -> Tensor:
        if not bank.distribution:
            return self._stored(bank, keys)
        held = self._arrays[bank][1]
        slots = torch.searchsorted(held, keys)
        positions = (held.index_select(0, slots) != keys).nonzero().flatten()
        return self._stored(bank, slots).index_put_((positions,), _unwritten(bank, keys[positions]))

    def _stored(self, bank: Bank, slots: Tensor) -> Tensor:
        matrix, quantizer = self._arrays[bank][0], bank.quantizer
        if not quantizer:
            return F.embedding(slots, matrix)
        if self._target.eager:
            rows = quantizer.sum_bags(matrix, bank.dim, slots, torch.arange(slots.shape[0]))
        else:
            rows = quantizer.unpack(F.embedding(slots, matrix), bank.dim, self._target.portable)
        return as_dtype(rows, bank.dtype)


def _each(values: Sequence[float], spread: Spread | None, dtype: torch.dtype = torch.int64) -> Any:
    """Given a value for each table, the value for each id."""
    if spread is None or len(set(values)) == 1:
        return values[0]
    return spread(torch.tensor(values, dtype=dtype))


def _select(
    features: Sequence[int], total: int, batch: int, ids: Tensor, feature: Tensor, bags: Pooling
) -> tuple[Tensor, Tensor, Pooling]:
    """The ids, each id's feature and the bags of some of the features, which are renumbered."""
    positions = {number: position for position, number in enumerate(features)}
    feature = torch.tensor([positions.get(f, -1) for f in range(total)]).index_select(0, feature)
    kept = (feature >= 0).nonzero().flatten()
    own = (torch.tensor(features).unsqueeze(1) * batch + torch.arange(batch)).flatten()
    bounds = bounds_of(bags.bounds.index_select(0, own + 1) - bags.bounds.index_select(0, own))
    weights = None if bags.weights is None else bags.weights[kept]
    return ids[kept], feature[kept], Pooling(bounds, weights, bags.mode)


def _unwritten(bank: Bank, keys: Tensor) -> Tensor:
    """The initial rows for some keys, whichever of a lazy bank's tables they are in."""
    firsts = torch.tensor([member.first_key for member in bank.members])
    which = torch.searchsorted(firsts, keys, right=True) - 1
    inits, wide = [cast(Init, member.init) for member in bank.members], wide_dtype(bank.dtype)
    ids = keys + _each(list(map(_key_shift, bank.members)), lambda x: x.index_select(0, which))

    def column(values: list[float]) -> Any:
        return _each(values, lambda x: x.index_select(0, which).unsqueeze(1), wide)

    z = initial_rows(inits[0]._replace(shift=0.0, scale=1.0, seed=0), ids, bank.dim, wide)
    values = z * column([init.scale for init in inits]) + column([init.shift for init in inits])
    return as_dtype(values, bank.dtype)


def _key_shift(member: Member) -> int:
    """What to add to a key, in int64, so that seed 0 gives it the values that its table's would."""
    shift = cast(Init, member.init).seed * pow(GOLDEN_64, -1, 2**64) - member.first_key
    return (shift + 2**63) % 2**64 - 2**63
