"""The first phase of a step: growing lazy tables, which changes no value. They are locked."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pmt.errors import Error
from pmt.store.base import Rule, Table
from pmt.store.blocks import as_tensor
from pmt.store.local import reference
from pmt.store.local.backward import count_ids, ids_of
from pmt.store.local.columns import Counters
from pmt.store.local.gradient import Gradient
from pmt.store.local.table import LazyTable
from pmt_kernels.index import distinct_at_most

_FEW_IDS = 4096  # room for that many rows costs less than finding out how many are distinct


def rows_of(gradient: Table) -> Tensor | range:
    return gradient.written() if gradient.sparse else range(gradient.spec.rows)


def moving_rows(rule: Rule, update: Any) -> Tensor | range:
    """The distinct ids that an update changes, at the cost of summing its gradient."""
    rows = rows_of(update.gradient)
    if rule.moves_held:
        return torch.cat([as_tensor(rows), update.state[0].written()]).unique()
    return rows


def reserve(rule: Rule, updates: Sequence[Any]) -> None:
    """Do all that can fail in a step: allocate memory, and check that this process may write."""
    for update in updates:
        for each in update.changed:
            each.column.before_write()
        if rule.moves_held and update.table.lazy:
            update.table.hold(update.state[0].written())
        if update.grows:
            _grow(rule, update, _lay_out(update))
    for update in updates:
        for each in (*update.state, *update.usage[:1]):
            if each.grows and each.column.joined() not in (None, update.table.column):
                raise Error(f"{update.table.title} shares its optimizer state with another table")


def advance_clocks(updates: Sequence[Any]) -> None:
    """After a step: rows that are written before the next one will have this as their last step."""
    for update in updates:
        if update.usage:
            update.usage[0].column.clock = update.step


def _lay_out(update: Any) -> list[LazyTable]:
    """Arrange the indexes as the kernel needs them, and give one table for each index.

    The last steps share the weight's index. All of the state shares either that or one other.
    """
    weight, state = update.table, [each for each in update.state if each.grows]
    for each in state:
        if each.lazy != weight.lazy:
            each.leave()
        elif each.column.index is not weight.column.index:
            each.join(weight)
    if update.usage:
        update.usage[0].date_while_locked(weight, update.step - 1)
    apart = [each for each in state if not each.column.joined()][:1]
    for each in state if apart else ():
        each.share_index(apart[0])
    return [weight] * weight.grows + apart


def _grow(rule: Rule, update: Any, tables: list[LazyTable]) -> None:
    gradient, counters = update.gradient, update.usage[1:]
    for each in counters:
        if not isinstance(each.column, Counters):
            each.pack()
    growing = [*tables, *counters]
    parts = gradient.parts if isinstance(gradient, Gradient) else None
    if parts is None:
        more = gradient.count() if gradient.sparse else update.table.spec.rows
    else:
        more = count_ids(parts)
        for index in [each.column.index for each in growing]:
            if not index.fits(more) and more > max(index.count, _FEW_IDS):
                more = distinct_at_most(ids_of(parts).numpy())
                break
    for each in growing:
        each.reserve(more)

    # In a new row, the kernel writes only the weight's initial values and this step's age.
    written = [each.column for each in (update.table, *update.usage[:1])]
    for table in tables if more else ():
        if not all(each.starts_as_zeros or each in written for each in table.column.index.columns):
            ids = as_tensor(rows_of(gradient)) if parts is None else ids_of(parts).unique()
            ids = ids[reference.admissible(rule, update, ids)] if counters else ids
            new = ids[~table.holds(ids)]
            table.hold(new)
            for each in counters if table is update.table else ():
                each.remove(new)  # as the kernel would, had it admitted them
