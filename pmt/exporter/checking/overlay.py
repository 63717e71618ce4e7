"""Views of a model's tables, which can change rows as they are read, and never write through.

They hold only the rows that were written to them, so one can stand for a table of any size.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from pmt.errors import Error
from pmt.exporter.banks import Member
from pmt.store import host
from pmt.store.bags import Bags
from pmt.store.base import CPU, Ids, Spec, Store, Table
from pmt.store.blocks import as_tensor
from pmt.store.init import ZEROS
from pmt.store.local import reference
from pmt.store.local.forward import Pooled
from pmt.store.local.plan import gap, plan_for
from pmt.tensor import held_ids
from pmt.tensor.retrieval import Rows

Change = Callable[[Member, Tensor, Tensor], Tensor]
"""Takes a table, some ids and their rows, and gives what those are to read as."""


class RowSource(Protocol):
    """Stands in for the live tables, by their names."""

    def read(self, table: str, ids: Tensor) -> Tensor: ...

    def held(self, table: str) -> Ids:
        """The rising ids that have a row of their own."""


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise Error("a model cannot train or reset its tables while its export is being checked")


class _Overlays(Store):
    addressable = True  # any op works, on a copy of the rows
    prepare = norms = change_rows = stats = gradient_of = _refuse

    def create(
        self, spec: Spec, *, lazy: bool | None = None, colocate_with: Table | None = None
    ) -> Table:
        return host.DEFAULT.create(spec, lazy=lazy)

    def pool(self, tables: Sequence[Table], bags: Bags, device: torch.device) -> Pooled:
        plan = plan_for(tuple(gap(table.spec.dim) for table in tables))
        shape = (len(bags.offsets) - 1) // len(tables), plan.width
        out = torch.empty(shape, dtype=tables[0].spec.dtype, device=CPU)
        reference.pool(tables, plan, bags, out)
        pooled = Pooled(self, tables, bags, plan.columns, None)
        pooled.output = out.to(device)
        return pooled


class Overlay(Table):
    store, lazy, init = _Overlays(), False, ZEROS
    fill = accumulate = _refuse

    def __init__(
        self, member: Member, change: Change | None, source: RowSource | None = None
    ) -> None:
        self.spec, self.label = member.spec, member.name
        self._member, self._change, self._source = member, change, source
        self._own: Table | None = None  # the rows that have been written

    def read(self, ids: Ids) -> Tensor:
        ids = as_tensor(ids)
        member, source = self._member, self._source
        rows = source.read(member.name, ids) if source else member.table.read(ids).cpu()
        if self._change and len(ids):
            rows = self._change(member, ids, rows)
        if self._own:
            written = torch.isin(ids, as_tensor(self._own.written()))
            rows[written] = self._own.read(ids[written])
        return rows

    def write(self, ids: Ids, rows: Tensor) -> None:
        self._own = self._own or host.DEFAULT_LAZY.create(self.spec)
        self._own.write(ids, rows)

    def written(self) -> Ids:
        return range(self.spec.rows)

    def searched(self) -> Rows:
        """What `topk` sees of it, which is only the rows that a lazy table holds."""
        member, source = self._member, self._source
        if not member.init:
            return Rows(self.spec, self.written(), self.read)
        held = source.held(member.name) if source else held_ids(member.weight)
        return Rows(self.spec, held, self.read)
