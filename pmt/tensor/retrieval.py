"""The rows of a table that have the largest dot products with some queries.

The last bits of a matrix product depend on its shape, and so on how a table is split. The quick
scan therefore only draws up a shortlist, whose rows are then scored exactly. If a row that was
left out could tie with the k-th, that query is scanned again, with exact scores throughout.

Live tables, exports and their check all use `search` on each shard's `Rows`, and then `merge`.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pmt.errors import Error
from pmt.internals import call_outside_graph, function_mode_is_active
from pmt.store import blocks
from pmt.store.base import CPU, Ids, Spec, Table, wide_dtype
from pmt.tensor.tensor import fetch, padding_of, table_of

NO_ID = -1  # fills up the ids to exclude, and results for which too few rows remain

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


class Rows(NamedTuple):
    """The rows that one shard holds of a table, by the shard's own ids."""

    spec: Spec
    ids: Ids  # rising
    read: Callable[[Ids], Tensor]
    matrix: Tensor | None = None  # the rows of all the `ids`, if they are in memory as one


def topk(w: Tensor, queries: Tensor, k: int, *, exclude: Tensor | None = None) -> TopK:
    """For each query, find the `k` rows that have the largest dot products with it.

    In a tie the lower id comes first, and NaN ranks above any number, as in `torch.topk`. A padding
    row is never returned. A model that calls this can be exported, and served by `load_exported`.

    Args:
        w: A table. If it is lazy, only the rows that it holds are searched.
        queries: Floats of shape [n, dim], on any device.
        k: The number of rows to find for each query.
        exclude: Int32 or int64 ids of shape [n, m], to leave out for each query. Fill up short
            lists with -1 or the padding id.

    Returns:
        `(scores, ids)`, each [n, k], best first, on the device of the queries. Scores are float32,
        or float64 if the table or the queries are, and have no gradient. If fewer than `k` rows
        remain for a query, its last places have the id -1 and the score `-inf`.

    Raises:
        ValueError: If `queries` or `exclude` has another shape, or `k` is negative.
        TypeError: If `exclude` has another dtype.
        IndexError: If an id to exclude is out of range, and is not -1.
        pmt.Error: If the table holds fewer than `k` rows, or the queries are not dense floats.

    Example:
        >>> w, queries = pmt.from_tensor(torch.eye(3)), torch.tensor([[0.1, 0.0, 0.9]])
        >>> pmt.topk(w, queries, 2).ids
        tensor([[2, 0]])
        >>> pmt.topk(w, queries, 2, exclude=torch.tensor([[2, -1]])).ids
        tensor([[0, 1]])
    """
    if torch.compiler.is_dynamo_compiling():
        return call_outside_graph(functools.partial(topk, exclude=exclude), w, queries, k)
    k = operator.index(k)
    _check_arguments(table_of(w), queries, k, exclude)
    return find_best(w, queries, k, exclude)


def _check_arguments(table: Table, queries: Tensor, k: int, exclude: Tensor | None) -> None:
    """It reads no values, and so works in a trace too."""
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
    if exclude is None:
        return
    if not isinstance(exclude, Tensor) or exclude.dtype not in (torch.int32, torch.int64):
        found = exclude.dtype if isinstance(exclude, Tensor) else type(exclude).__name__
        raise TypeError(f"exclude must be a tensor of int32 or int64 ids, not {found}")
    # Symbolic sizes are left to `left_out`, which makes their equality a condition of the trace.
    if exclude.dim() != 2 or (exclude.shape[0] != queries.shape[0]) is True:
        raise ValueError(
            f"exclude must have shape ({queries.shape[0]}, m), a row for each query, "
            f"not {tuple(exclude.shape)}"
        )


def find_best(w: Tensor, queries: Tensor, k: int, exclude: Tensor | None) -> TopK:
    """`topk` with checked arguments. Export replaces it as a whole."""
    if function_mode_is_active():
        return torch.overrides.handle_torch_function(find_best, [w], w, queries, k, exclude)
    table = table_of(w)
    check_enough(table, k, sum(record.rows for record in table.store.stats(table, None)))
    return search_table(table, fetch(queries), k, left_out(queries, exclude, padding_of(w)))


def check_enough(table: Table, k: int, held: int) -> None:
    if k > held:
        why = "; a lazy table holds only the rows that were trained or written" * table.lazy
        raise Error(f"k is {k:,}, but {table.title} holds {held:,} rows{why}")


def left_out(queries: Tensor, exclude: Tensor | None, padding: Sequence[int]) -> Tensor:
    """All the ids that each query must not get, as int64 [n, m] on the CPU."""
    shape = queries.shape[0], 1
    parts = [torch.full(shape, id, dtype=torch.int64, device=CPU) for id in padding or [NO_ID]]
    return torch.cat(parts if exclude is None else [exclude.to(CPU, torch.int64), *parts], 1)


def check_excluded(exclude: Tensor, title: str, rows: int) -> None:
    if len(bad := exclude[(exclude < NO_ID) | (exclude >= rows)]):
        raise IndexError(
            f"the id {int(bad[0])} to exclude is out of range for {title} ({rows} rows); "
            "fill up short lists with -1"
        )


def score_dtype(spec: Spec, queries: Tensor) -> torch.dtype:
    return torch.promote_types(wide_dtype(spec.dtype), queries.dtype)


def search_table(table: Table, queries: Tensor, k: int, exclude: Tensor) -> TopK:
    """Search a live table on all its shards. `exclude` is as `left_out` gives it."""
    check_excluded(exclude, table.title, table.spec.rows)

    def on_shards(queries: Tensor, exclude: Tensor) -> TopK:
        # Copies, since a pickled view would take all of its base to the shards.
        task = functools.partial(_search_shard, queries.to(CPU, copy=True), k, exclude.clone())
        return merge(table.store.visit(task, [table]), k)

    return _in_batches(on_shards, table.spec, queries, k, exclude)


def _search_shard(queries: Tensor, k: int, exclude: Tensor, shard: Table) -> TopK:
    # Rows on disk go through `read`, which fetches a block's pages together.
    rows = Rows(shard.spec, shard.written(), shard.read, shard.expose() if shard.in_ram else None)
    found = search(rows, queries.to(shard.store.device), k, exclude)
    return TopK(found.scores.cpu(), found.ids.cpu())


def search(rows: Rows, queries: Tensor, k: int, exclude: Tensor) -> TopK:
    """One shard's best `k` rows for each query, filled up with `NO_ID` if it has too few.

    The queries are on the device of the rows. The ids in `exclude` and in the result are those of
    the whole table.
    """

    def of_batch(queries: Tensor, exclude: Tensor) -> TopK:
        # Excluded rows push a result down by at most their number.
        exclude = exclude.sort().values
        distinct = exclude.diff(prepend=exclude.new_full((len(exclude), 1), NO_ID)).count_nonzero(1)
        scores, ids = _best(rows, queries, k + int(distinct.max()))
        scores, ids = scores.cpu(), rows.spec.global_ids(ids.cpu()).contiguous()
        if not distinct.any() and ids.shape[1] == k:
            return TopK(scores, ids)
        gone = torch.searchsorted(exclude, ids) != torch.searchsorted(exclude, ids, right=True)
        kept = TopK(scores.masked_fill(gone, -math.inf), ids.masked_fill(gone, NO_ID))
        return merge([kept, _nothing(len(ids), max(0, k - ids.shape[1]), scores.dtype, CPU)], k)

    return _in_batches(of_batch, rows.spec, queries, k, exclude)


def merge(parts: Sequence[TopK], k: int) -> TopK:
    """The best `k` for each query, of what `search` has found on each shard."""
    return _ranked(_joined(parts), k) if len(parts) > 1 else parts[0]


@torch.no_grad()
def _in_batches(
    find: Callable[[Tensor, Tensor], TopK], spec: Spec, queries: Tensor, k: int, exclude: Tensor
) -> TopK:
    dtype = score_dtype(spec, queries)
    best = _nothing(len(queries), k, dtype, queries.device)
    for start in range(0, len(queries) if k else 0, _QUERIES_AT_ONCE):
        part = slice(start, start + _QUERIES_AT_ONCE)
        best.scores[part], best.ids[part] = find(queries[part].detach().to(dtype), exclude[part])
    return best


def _nothing(queries: int, k: int, dtype: torch.dtype, device: torch.device) -> TopK:
    scores = torch.full((queries, k), -math.inf, dtype=dtype, device=device)
    return TopK(scores, torch.full_like(scores, NO_ID, dtype=torch.int64))


def _joined(parts: Sequence[TopK]) -> TopK:
    return TopK(*(torch.cat(each, 1) for each in zip(*parts, strict=True)))


def _ranked(found: TopK, k: int) -> TopK:
    # Without its sign, `NO_ID` comes even after a row whose score is -inf.
    found = found.at((found.ids & torch.iinfo(torch.int64).max).argsort())
    return found.at(found.scores.argsort(stable=True, descending=True)[:, :k])


def _best(rows: Rows, queries: Tensor, k: int) -> TopK:
    """Up to `k` rows for each query, by the shard's own ids."""
    if len(rows.ids) <= k + _SPARE:
        return _scan(rows, queries, k, exact=True)
    shortlist = _scan(rows, queries, k + _SPARE, exact=False)
    scores, error = _rescore(rows, queries, shortlist.ids)
    best = _ranked(TopK(scores, shortlist.ids), k)
    doubtful = ~(best.scores[:, -1] > shortlist.scores[:, -1] + error)
    if doubtful.any():
        best.scores[doubtful], best.ids[doubtful] = _scan(rows, queries[doubtful], k, exact=True)
    return best


def _scan(rows: Rows, queries: Tensor, k: int, *, exact: bool) -> TopK:
    """Up to `k` rows for each query. Unless `exact`, rounding and chance decide close calls."""
    best = _nothing(len(queries), 0, queries.dtype, queries.device)
    for ids, scores in _scored_blocks(rows, queries, exact):
        floor = best.scores[:, -1:] if best.scores.shape[1] == k else None
        columns = _contenders(scores, floor, len(ids) if exact else k)
        own = columns + ids.start if isinstance(ids, range) else ids.to(columns.device)[columns]
        best = _joined([best, TopK(scores.gather(1, columns), own)])
        kept = min(k, best.scores.shape[1])
        best = _ranked(best, kept) if exact else best.at(best.scores.topk(kept).indices)
    return best


def _scored_blocks(rows: Rows, queries: Tensor, exact: bool) -> Iterator[tuple[Ids, Tensor]]:
    """Blocks of rising ids, each with [queries, ids] scores that the next block overwrites."""
    spec, held, read, matrix = rows
    size = _SCORES_AT_ONCE // len(queries)
    if exact or matrix is None or spec.dtype != queries.dtype:  # the rows are copied
        size = min(size, blocks.BLOCK_ELEMENTS // spec.dim)
    size = max(1, size // _GROUP) * _GROUP
    scratch = queries.new_empty(len(queries) * min(size, len(held)))
    for start in range(0, len(held), size):
        ids = held[start : start + size]
        block = read(ids) if matrix is None else matrix[start : start + size]
        scores = scratch[: len(queries) * len(ids)].view(len(queries), len(ids))
        if not exact:
            torch.mm(queries, block.to(queries.dtype).T, out=scores)
        elif queries.dtype != torch.float64:  # rounding from float64 hides the order of the sum
            scores.copy_(queries.double() @ block.double().T)
        else:
            for query, its_scores in zip(queries, scores, strict=True):
                torch.sum(block * query, 1, out=its_scores)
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


def _rescore(rows: Rows, queries: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Exact scores for each query's `ids`, and how far a quick score of such rows can be off."""
    flat, wide = ids.flatten().cpu(), queries.double()
    scores, sizes = queries.new_empty(2, len(flat))
    for run in blocks.split(range(len(flat)), 8 * rows.spec.dim):  # small, to stay in the cache
        part = slice(run[0], run[-1] + 1)
        owners = (blocks.as_tensor(run) // ids.shape[1]).to(wide.device)
        terms = wide.index_select(0, owners).mul_(rows.read(flat[part]))
        scores[part] = terms.sum(1)
        sizes[part] = terms.abs_().sum(1)
    largest = sizes.view_as(ids).nan_to_num(0, 0).amax(1)
    return scores.view_as(ids), largest * rows.spec.dim * torch.finfo(queries.dtype).eps
