"""Reading and scaling many sparse tables at once, as clipping does with gradients."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.linalg import vector_norm

from pmt import internals
from pmt.store.base import CPU, RowOp, Table, wide_dtype
from pmt.store.blocks import as_tensor, split
from pmt.store.local import compiled
from pmt.store.local.backward import ids_of
from pmt.store.local.gradient import Gradient, recent
from pmt.store.locks import locked


def norms(store: Any, tables: Sequence[Any], order: float) -> Tensor:
    def run(related: Sequence[Table]) -> Tensor:
        _coalesce(store, related)
        each = [_row_norms(table, order) for table in tables]
        return torch.stack(internals.foreach_norm(each, order, torch.float64))

    recent.wanted |= len(tables) == 1
    return locked(related := [*tables, *_siblings(store, tables)], run, related)


def change_rows(store: Any, tables: Sequence[Any], op: RowOp, value: float) -> None:
    function = internals.FOREACH_IN_PLACE[op]
    # On a CPU, torch would round a factor that is a Python number to the rows' 16 bits.
    operand = torch.tensor(value, dtype=torch.float64, device=CPU) if op == "mul" else value

    def run() -> None:
        _coalesce(store, tables)
        matrices = [_matrix(table, writes=True) for table in tables]
        if whole := [matrix for matrix in matrices if matrix is not None]:
            function(whole, operand)
        for table, matrix in zip(tables, matrices, strict=True):
            for ids in _blocks(table) if matrix is None else ():
                function([rows := table.read(ids)], operand)
                table.write(ids, rows)

    if (op, value) != ("mul", 1):  # as in every step whose gradient is not clipped
        locked(tables, run)


def distinct_ids(table: Table) -> Tensor:
    """The ids that any table has `written`, without summing a gradient to find them."""
    parts = table.parts if isinstance(table, Gradient) else None
    return ids_of(parts).unique() if parts else as_tensor(table.written())


def _siblings(store: Any, tables: Sequence[Table]) -> list[Any]:
    """The gradients that a loop is likely to read next: of the same lookups, or small and recent.

    Those of 16 bits are left alone, since summing them rounds them. So are other lookups' during a
    backward pass, which may still add them to `.grad`, and would do that in another order.
    """
    first = {parts[0][0] for table in filter(_is_unsummed, tables) if (parts := table.parts)}
    known = [reference for backward in first for reference in backward.gradients]
    if first and internals.backward_pass() < 0:
        known += recent.gradients
    alive = filter(_is_unsummed, [reference() for reference in known])
    return [table for table in alive if table.store is store and table.spec.dtype.itemsize > 2]


def _is_unsummed(table: Table | None) -> TypeGuard[Any]:
    return isinstance(table, Gradient) and bool(table.parts) and table.rows is None


def _coalesce(store: Any, tables: Sequence[Table]) -> None:
    """Sum gradients by id, in one launch. With another backend, `Gradient.column` does that."""
    gradients = filter(_is_unsummed, dict.fromkeys(tables))
    if own := [each for each in gradients if store.backend(each.format) is compiled]:
        for gradient, backward in zip(own, compiled.coalesce(own), strict=True):
            gradient.parts, gradient.rows = ((backward, 0),), backward.gradient


def _matrix(table: Table, writes: bool = False) -> Any:
    """All the rows that a table holds, if there are some and they are one matrix in memory."""
    rows = table.held_rows(writes) if isinstance(table, Gradient) else None
    return rows if rows is not None and rows.numel() else None


def _blocks(table: Table) -> Iterator[Any]:
    return split(table.written(), table.spec.dim)


def _row_norms(table: Table, order: float) -> Tensor:
    """Numbers whose norm is the table's. Only a row's own values are added in less than float64,
    so the result does not depend on the order of the rows, or on the shards that hold them."""
    dtype = wide_dtype(table.spec.dtype)
    if (rows := _matrix(table)) is not None:
        return vector_norm(rows, order, 1, dtype=dtype)
    blocks = (vector_norm(table.read(ids), order, 1, dtype=dtype) for ids in _blocks(table))
    zero = torch.zeros((), dtype=torch.float64, device=table.store.device)
    return torch.stack([zero, *(vector_norm(each, order, dtype=torch.float64) for each in blocks)])
