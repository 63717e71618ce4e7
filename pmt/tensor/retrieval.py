"""The rows of a table that have the largest dot products with some queries.

The last bits of a matrix product depend on its shape, and so on how a table is split. The quick
scan therefore only draws up a shortlist, whose rows are then scored exactly. If a row that was
left out could tie with the k-th, that query is scanned again, with exact scores throughout.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pmt.errors import Error
from pmt.store import blocks
from pmt.store.base import CPU, Ids, Table, wide_dtype
from pmt.tensor.tensor import fetch, table_of

_QUERIES_AT_ONCE = 512
_SCORES_AT_ONCE = 1 << 22
_SPARE = 16  # entries in the shortlist beyond k
_GROUP = 16  # scores that are ruled out together, by their maximum


class TopK(NamedTuple):
    """Both are [queries, k], with each query's best row first."""

    scores: Tensor
    ids: Tensor

    def at(self, columns: Tensor) -> TopK:
        return TopK(self.scores.gather(1, columns), self.ids.gather(1, columns))


@torch.no_grad()
def topk(w: Tensor, queries: Tensor, k: int) -> TopK:
    """For each query, find the `k` rows that have the largest dot products with it.

    In a tie the lower id comes first, and NaN ranks above any number, as in `torch.topk`.

    Args:
        w: A table. If it is lazy, only the rows that it holds are searched.
        queries: Floats of shape [n, dim], on any device.
        k: The number of rows to find for each query.

    Returns:
        `(scores, ids)`, each [n, k], best first, on the device of the queries. Scores are float32,
        or float64 if the table or the queries are, and have no gradient.

    Raises:
        ValueError: If `queries` has another shape, or `k` is negative.
        pmt.Error: If the table holds fewer than `k` rows, or the queries are not dense floats.

    Example:
        >>> pmt.topk(pmt.from_tensor(torch.eye(3)), torch.tensor([[0.1, 0.0, 0.9]]), 2).ids
        tensor([[2, 0]])
    """
    table, k = table_of(w), operator.index(k)
    if not isinstance(queries, Tensor):
        raise TypeError(f"queries must be a tensor, not {type(queries).__name__}")
    if queries.dim() != 2 or queries.shape[1] != table.spec.dim:
        raise ValueError(
            f"queries must have shape (n, {table.spec.dim}) to fit {table.title}, "
            f"not {tuple(queries.shape)}"
        )
    if not queries.is_floating_point() or queries.layout != torch.strided:
        raise Error(f"queries must be dense floats, not {queries.dtype} in {queries.layout}")
    if queries.is_meta:
        raise Error("the queries are on the meta device, which holds no values")
    if k < 0:
        raise ValueError(f"k must not be negative, but is {k}")
    if k > (held := sum(record.rows for record in table.store.stats(table, None))):
        why = "; a lazy table holds only the rows that were trained or written" * table.lazy
        raise Error(f"k is {k:,}, but {table.title} holds {held:,} rows{why}")
    dtype = torch.promote_types(wide_dtype(table.spec.dtype), queries.dtype)
    best = _empty(len(queries), k, dtype, queries.device)
    for start in range(0, len(queries) if k else 0, _QUERIES_AT_ONCE):
        part = slice(start, start + _QUERIES_AT_ONCE)
        # A copy, since a pickled view would take all of its base to the shards.
        batch = fetch(queries[part]).detach().to(CPU, dtype, copy=True)
        by_shard = table.store.visit(functools.partial(_search, batch, k), [table])
        found = _ranked(_joined(by_shard), k) if len(by_shard) > 1 else by_shard[0]
        best.scores[part], best.ids[part] = found
    return best


def _empty(queries: int, k: int, dtype: torch.dtype, device: torch.device) -> TopK:
    scores = torch.empty(queries, k, dtype=dtype, device=device)
    return TopK(scores, torch.empty_like(scores, dtype=torch.int64))


def _joined(parts: Sequence[TopK]) -> TopK:
    return TopK(*(torch.cat(each, 1) for each in zip(*parts, strict=True)))


def _ranked(found: TopK, k: int) -> TopK:
    found = found.at(found.ids.argsort())
    return found.at(found.scores.argsort(stable=True, descending=True)[:, :k])


# The rest runs where the rows are, on a local shard of the table. Ids there are local too.


def _search(queries: Tensor, k: int, shard: Table) -> TopK:
    queries, held = queries.to(shard.store.device), shard.written()
    if len(held) <= k + _SPARE:
        best = _scan(shard, held, queries, k, exact=True)
    else:
        shortlist = _scan(shard, held, queries, k + _SPARE, exact=False)
        scores, error = _rescore(shard, queries, shortlist.ids)
        best = _ranked(TopK(scores, shortlist.ids), k)
        doubtful = ~(best.scores[:, -1] > shortlist.scores[:, -1] + error)
        if doubtful.any():
            again = _scan(shard, held, queries[doubtful], k, exact=True)
            best.scores[doubtful], best.ids[doubtful] = again
    return TopK(best.scores.cpu(), shard.spec.global_ids(best.ids.cpu()))


def _scan(shard: Table, held: Ids, queries: Tensor, k: int, *, exact: bool) -> TopK:
    """Up to `k` rows for each query. Unless `exact`, rounding and chance decide close calls."""
    best = _empty(len(queries), 0, queries.dtype, queries.device)
    for ids, scores in _scored_blocks(shard, held, queries, exact):
        floor = best.scores[:, -1:] if best.scores.shape[1] == k else None
        columns = _contenders(scores, floor, len(ids) if exact else k)
        own = columns + ids.start if isinstance(ids, range) else ids.to(columns.device)[columns]
        best = _joined([best, TopK(scores.gather(1, columns), own)])
        kept = min(k, best.scores.shape[1])
        best = _ranked(best, kept) if exact else best.at(best.scores.topk(kept).indices)
    return best


def _scored_blocks(
    shard: Table, held: Ids, queries: Tensor, exact: bool
) -> Iterator[tuple[Ids, Tensor]]:
    """Blocks of rising ids, each with [queries, ids] scores that the next block overwrites."""
    size = _SCORES_AT_ONCE // len(queries)
    if exact or not shard.in_ram or shard.spec.dtype != queries.dtype:  # the rows are copied
        size = min(size, blocks.BLOCK_ELEMENTS // shard.spec.dim)
    size = max(1, size // _GROUP) * _GROUP
    scratch = queries.new_empty(len(queries) * min(size, len(held)))
    for start in range(0, len(held), size):
        ids = held[start : start + size]
        # Rows on disk go through `read`, which fetches a block's pages together.
        rows = shard.expose()[start : start + size] if shard.in_ram else shard.read(ids)
        scores = scratch[: len(queries) * len(ids)].view(len(queries), len(ids))
        if not exact:
            torch.mm(queries, rows.to(queries.dtype).T, out=scores)
        elif queries.dtype != torch.float64:  # rounding from float64 hides the order of the sum
            scores.copy_(queries.double() @ rows.double().T)
        else:
            for query, its_scores in zip(queries, scores, strict=True):
                torch.sum(rows * query, 1, out=its_scores)
        yield ids, scores


def _contenders(scores: Tensor, floor: Tensor | None, most: int) -> Tensor:
    """Columns for each query, among which are its `most` best scores that beat its `floor`.

    Selecting is slow and a maximum is fast, so this selects among the maxima of groups of columns.
    """
    group = math.gcd(scores.shape[1], _GROUP)
    peaks = scores.unflatten(1, (group, -1)).amax(1)
    count = groups = peaks.shape[1]
    if floor is not None:
        count = int((~(peaks <= floor) & ~floor.isnan()).sum(1).max())
    chosen = peaks.topk(min(count, most), sorted=False).indices
    members = torch.arange(group, device=scores.device) * groups
    return (chosen[:, :, None] + members).flatten(1)


def _rescore(shard: Table, queries: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Exact scores for each query's `ids`, and how far a quick score of such rows can be off."""
    flat, wide = ids.flatten().cpu(), queries.double()
    scores, sizes = queries.new_empty(2, len(flat))
    for run in blocks.split(range(len(flat)), 8 * shard.spec.dim):  # small, to stay in the cache
        part = slice(run[0], run[-1] + 1)
        owners = (blocks.as_tensor(run) // ids.shape[1]).to(wide.device)
        terms = wide.index_select(0, owners).mul_(shard.read(flat[part]))
        scores[part] = terms.sum(1)
        sizes[part] = terms.abs_().sum(1)
    largest = sizes.view_as(ids).nan_to_num(0, 0).amax(1)
    return scores.view_as(ids), largest * shard.spec.dim * torch.finfo(queries.dtype).eps
