"""Lookups and updates in plain torch, through a table's `read` and `write`.

They serve rows that the kernels cannot, and the tests hold the kernels to them. They number the ids
on the CPU, and all arithmetic is on the store's device.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pmt.store.bags import Bags
from pmt.store.base import CPU, Rule, Table, Update, wide_dtype
from pmt.store.blocks import as_tensor, split
from pmt.store.init import row_keys
from pmt.store.local.backward import Part, ids_of
from pmt.store.local.plan import Plan
from pmt_kernels.constants import COUNT_BITS


class _IdBlock(NamedTuple):
    """A block of one feature's ids. The other fields are [ids] or [ids, 1], on the device."""

    ids: Tensor
    bag: Tensor
    position: Tensor
    scale: Tensor


def _entries(bags: Bags, offsets: Tensor, table: Table) -> Iterator[_IdBlock]:
    device, dtype = table.store.device, wide_dtype(table.spec.dtype)
    for block in split(range(int(offsets[0]), int(offsets[-1])), table.spec.dim):
        at = as_tensor(block)
        bag = torch.searchsorted(offsets, at, right=True) - 1
        scale = torch.ones_like(at) if bags.weights is None else bags.weights[at]
        position, scale = ((x.to(device, dtype)[:, None]) for x in (at - offsets[bag], scale))
        yield _IdBlock(bags.ids[at], bag.to(device), position, scale)


def _sizes(offsets: Tensor, like: Tensor) -> Tensor:
    return offsets.diff().clamp(min=1).to(like)[:, None]


def pool(tables: Sequence[Any], plan: Plan, bags: Bags, pooled: Tensor) -> Tensor | None:
    """Write the pooled rows to a matrix, and give the winners of "max"."""
    batch = (len(bags.offsets) - 1) // len(tables)
    bags, winners = bags.to(CPU), None
    for feature, table in enumerate(tables):
        if isinstance(table, int):
            continue
        offsets = bags.offsets[feature * batch : (feature + 1) * batch + 1]
        wide = wide_dtype(table.spec.dtype)
        out = torch.zeros(batch, table.spec.dim, dtype=wide, device=table.store.device)
        won = torch.zeros_like(out) if bags.mode == "max" else None
        for entries in _entries(bags, offsets, table):
            rows = table.read(entries.ids).to(wide)
            if won is None:
                out.index_add_(0, entries.bag, rows * entries.scale)
            else:
                _keep_largest(out, won, rows, entries)
        if bags.mode == "mean":
            out /= _sizes(offsets, out)
        columns = slice(start := plan.columns[feature], start + table.spec.dim)
        pooled[:, columns] = out
        if won is not None:
            winners = won.new_empty(pooled.shape) if winners is None else winners
            winners[:, columns] = won
    return winners


def _keep_largest(out: Tensor, won: Tensor, rows: Tensor, entries: _IdBlock) -> None:
    """As in torch, a bag's first row stands until one is greater, which a NaN never is."""
    first = entries.position[:, 0] == 0
    out[entries.bag[first]] = rows[first]
    bags = entries.bag[:, None].expand_as(rows)
    rows = rows.masked_fill(rows.isnan(), -torch.inf)
    best = torch.full_like(out, -torch.inf).scatter_reduce_(0, bags, rows, "amax")
    positions = torch.where(rows == best[entries.bag], entries.position, torch.inf)
    earliest = torch.full_like(out, torch.inf).scatter_reduce_(0, bags, positions, "amin")
    won.copy_(torch.where(best > out, earliest, won))
    out.copy_(torch.where(best > out, best, out))


def _coalesce(table: Table, parts: Sequence[Part]) -> tuple[Tensor, Tensor]:
    """The distinct ids of some parts, and the sum of each one's terms."""
    ids = ids_of(parts).unique()
    wide, device = wide_dtype(table.spec.dtype), table.store.device
    total = torch.zeros(len(ids), table.spec.dim, dtype=wide, device=device)
    for backward, feature in parts:
        bags, winners = backward.bags.to(CPU), backward.winners
        offsets = backward.offsets(feature).cpu()
        columns = slice(start := backward.columns[feature], start + table.spec.dim)
        gradient = backward.gradient[:, columns].to(wide) / backward.divisor
        if bags.mode == "mean":
            gradient = gradient * (1 / _sizes(offsets, gradient))
        for entries in _entries(bags, offsets, table):
            terms = gradient[entries.bag] * entries.scale
            if winners is not None:
                terms = torch.where(winners[entries.bag, columns] == entries.position, terms, 0)
            total.index_add_(0, torch.searchsorted(ids, entries.ids).to(device), terms)
    return ids, total


def update(rule: Rule, work: Sequence[tuple[Update, Sequence[Part]]]) -> None:
    """Apply each gradient's parts."""
    for job, parts in work:
        apply(rule, job, *_coalesce(job.table, parts))


def apply(rule: Rule, job: Update, ids: Tensor, change: Tensor) -> None:
    """Update the rows of some distinct ids, given their summed gradients, which it overwrites."""
    if len(job.usage) > 1:
        admitted, count_waiting = admit(rule, job, ids)
        count_waiting()
        ids, change = ids[admitted], change[admitted]
    rows = job.table.read(ids).to(change.dtype)
    state = [table.read(ids) for table in job.state]
    if rule.name == "adam":
        state[0] += (change - state[0]) * (1 - rule.beta1)
        state[1] += (change * change - state[1]) * (1 - rule.beta2)
        change = state[0] / (state[1].sqrt() + rule.eps)
        rows *= 1 - rule.lr * rule.weight_decay
    elif rule.name == "ftrl":
        rows, change = ftrl(rule, rows, change, *state), change.new_zeros(())
    else:
        if rule.weight_decay:
            change += rows * rule.weight_decay
        if rule.name != "sgd":
            squares = change * change
            state[0] += squares if rule.name == "adagrad" else squares.mean(1, keepdim=True)
            change /= state[0].sqrt() + rule.eps
    rows -= change * rule.rate(job.step)
    spec = job.table.spec
    if job.seed and spec.dtype.itemsize == 2:
        keys = row_keys(job.seed, spec.global_ids(ids)).to(rows.device)
        rows = _round_randomly(rows, keys[:, None], spec.dtype)
    for table, values in zip((job.table, *job.state), (rows, *state), strict=True):
        table.write(ids, values.to(table.spec.dtype))
    if job.usage:
        job.usage[0].write(ids, torch.full((len(ids), 1), job.step))


def ftrl(rule: Rule, weights: Tensor, gradient: Tensor, z: Tensor, n: Tensor) -> Tensor:
    """Update `z` and `n` in place, and give the new weights."""
    start = -weights * (rule.eps / rule.lr + rule.l2) - rule.l1 * weights.sign()
    z.copy_(torch.where((n == 0) & (z == 0), start, z))
    before, after = n.sqrt(), n.add_(gradient * gradient).sqrt()
    z += gradient - (after - before) / rule.lr * weights
    divisor = (after + rule.eps) / rule.lr + rule.l2
    return torch.where(divisor == 0, weights, (z.clamp(-rule.l1, rule.l1) - z) / divisor)


def admit(rule: Rule, job: Update, ids: Tensor) -> tuple[Tensor, Callable[[], None]]:
    """Which of some distinct ids are admitted, and what counts this step for the others."""
    admitted, counters = admissible(rule, job, ids), job.usage[1]
    counts = counters.read(ids[~admitted]).cpu() % (1 << COUNT_BITS) + 1
    new = ids[admitted & ~torch.isin(ids, as_tensor(job.table.written()))]

    def count_waiting() -> None:
        counters.write(ids[~admitted], counts + (job.step << COUNT_BITS))
        counters.remove(new)

    return admitted, count_waiting


def admissible(rule: Rule, job: Update, ids: Tensor) -> Tensor:
    """Which of some distinct ids have a row, or are to get one in this step."""
    counts = job.usage[1].read(ids)[:, 0].cpu() % (1 << COUNT_BITS) + 1
    return (counts >= rule.admit_after) | torch.isin(ids, as_tensor(job.table.written()))


def _round_randomly(rows: Tensor, keys: Tensor, dtype: torch.dtype) -> Tensor:
    """Add noise to the bits that `dtype` lacks, then drop them."""
    columns = torch.arange(rows.shape[1], device=rows.device)
    noise = ((columns * (keys >> 32 | 1) + keys) >> 16 & 0xFFFF).int()
    dropped, lift = 16, torch.zeros_like(rows)
    if dtype == torch.float16:  # whose subnormals are spaced like its smallest normal numbers
        smallest = torch.finfo(dtype).smallest_normal
        dropped, lift = 13, torch.where(rows.abs() < smallest, (lift + smallest).copysign(rows), 0)
    bits = (rows + lift).view(torch.int32) + (noise >> 16 - dropped)
    rounded = (bits >> dropped << dropped).view(torch.float32) - lift
    return torch.where(rows.isnan(), rows, rounded)  # noise would carry out of CUDA's NaN
