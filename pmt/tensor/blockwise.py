"""Running a function over the rows of some tables, in blocks, where those rows are.

A lazy table whose unwritten rows all hold one value, such as a gradient or an optimizer's state,
need not be visited in full: the function's effect on those rows is its effect on that one value.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pmt.store import blocks
from pmt.store.base import Ids, Table
from pmt.store.init import Init


def background(table: Table) -> Tensor | None:
    """The [1, 1] value of every unwritten row, if there is such a value."""
    if not table.lazy or table.init.distribution != "constant":
        return None
    return torch.full((1, 1), table.init.shift, dtype=table.spec.dtype, device=table.store.device)


def constant(value: float) -> Init:
    """The initialiser for one value. An integer that no float can hold stays an integer."""
    inexact = isinstance(value, int) and float(value) != value
    return Init("constant", value if inexact else float(value))


class BlockResults(NamedTuple):
    results: list[Tensor]  # one for each block, unless they were written to a target
    rows: int  # how many were visited


def map_blocks(
    what: object,
    function: Callable[..., Tensor],
    inputs: Sequence[Table],
    *,
    target: Table | None = None,
    only: Sequence[Table] | None = None,
) -> BlockResults:
    """Call `function` with a block of rows from each input, and write to `target` or collect.

    The tables have the same shape. With `only`, just the rows written in those tables are visited.
    The function may be sent to the shards, so it must pickle.
    """
    tables = list(dict.fromkeys([*inputs, *([target] if target else []), *(only or [])]))
    first = tables[0]
    if only is None:
        blocks.check_walk(what, first.spec.rows * first.spec.dim, *tables)
    task = functools.partial(
        _map_local_blocks,
        function,
        [tables.index(table) for table in inputs],
        tables.index(target) if target else None,
        None if only is None else [tables.index(table) for table in only],
    )
    if not all(table.colocated(first) for table in tables):
        return task(*tables)
    shards = first.store.visit(task, tables, writes=[target] if target else [])
    results = [result for shard in shards for result in shard.results]
    return BlockResults(results, sum(shard.rows for shard in shards))


def _map_local_blocks(
    function: Callable[..., Any],
    inputs: list[int],
    target: int | None,
    only: list[int] | None,
    *tables: Table,
) -> BlockResults:
    rows, dim = tables[0].spec[:2]
    ids: Ids = range(rows)
    if only is not None:
        written = [blocks.as_tensor(tables[i].written()) for i in dict.fromkeys(only)]
        ids = written[0] if len(written) == 1 else torch.cat(written).unique()
    results, device = [], tables[0].store.device
    for block in blocks.split(ids, dim):
        result = function(*(tables[i].read(block).to(device) for i in inputs))
        if target is None:
            results.append(result)
        else:
            out = tables[target]
            out.write(block, result.to(out.spec.dtype).expand(len(block), dim))
    return BlockResults(results, len(ids))
