"""Lookups and updates by the Triton kernels. The caller has locked the tables.

Tables of one dtype and width share their launches. The index of a lazy table, such as a gradient
that has been read, is on the host. So a lookup copies its rows to where the kernel can number them.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pmt.store.bags import Bags
from pmt.store.base import ADD, CPU, Rule, wide_dtype
from pmt.store.gpu import summed
from pmt.store.gpu.launching import launch, load, table_record, tiling, triton_dtype, upload
from pmt.store.local.backward import Part, address, count_ids
from pmt.store.local.capacity import advance_clocks
from pmt.store.local.plan import Plan
from pmt.store.transfer import moved
from pmt_triton import pool as pooling
from pmt_triton import terms as summing
from pmt_triton import update as updating

_TERMS_PER_PROGRAM = 256


def pool(features: Sequence[Any], plan: Plan, bags: Bags, out: Tensor) -> Tensor | None:
    """Write the pooled rows to a contiguous matrix on any device, and give the winners of "max"."""
    tables = {number: table for number, table in enumerate(features) if type(table) is not int}
    device = next(iter(tables.values())).store.device
    ids, offsets, weights, mode = bags.to(device)
    pooled = out if out.device == device else torch.empty_like(out, device=device)
    winners = torch.empty_like(pooled, dtype=wide_dtype(out.dtype)) if mode == "max" else None

    by_width, copies = defaultdict[int, dict[int, bytes]](dict), list[Tensor]()
    for number, table in tables.items():
        if table.lazy:
            start, stop = bags.starts(len(features))[number : number + 2]
            copies.append(table.read(moved(bags.ids[start:stop], CPU)))
            copies.append(torch.arange(-start, stop - start, device=device))
            rows, own_ids = copies[-2].data_ptr(), copies[-1].data_ptr()
        else:
            rows, own_ids = table.column.memory.address(), ids.data_ptr()
        column = plan.columns[number]
        record = pooling.pack_feature(rows=rows, ids=own_ids, number=number, column=column)
        by_width[table.spec.dim][number] = record

    batch, size = len(out), out.itemsize
    for dim, records in by_width.items():
        columns = [plan.columns[number] * size for number in records]
        options = tiling(dim, out.dtype, [pooled.data_ptr(), plan.width * size, *columns])
        bags_each = -(-batch // options["ROWS"]) * options["ROWS"]
        arguments = upload([*records.values()], device), offsets, weights, batch
        options["MODE"] = mode if weights is None else "weighted"
        results = pooled, winners, plan.width
        launch(pooling.pool, device, bags_each * len(records), *arguments, *results, **options)

    if pooled is not out:
        pooled = moved(pooled, out.device)
        for number, table in tables.items():  # other stores write the other columns
            own = slice(plan.columns[number], plan.columns[number] + table.spec.dim)
            out[:, own] = pooled[:, own]
    return winners


def prepare(rule: Rule, updates: Sequence[Any]) -> Callable[[], None]:
    """Sort, allocate and compile all that some `Update`s need, and return what launches them."""
    launches, fused = [], defaultdict(list)
    for job in updates:
        parts = None if rule.moves_held else getattr(job.gradient, "parts", None)
        if parts is None:
            launches.append(summed.prepare(rule, job, summed.of_table(rule, job)))
        elif not count_ids(parts):
            continue
        elif job.grows:
            launches.append(summed.prepare(rule, job, _Terms([job.table], [parts]).sums()))
        else:
            fused[job.table.spec.dtype, job.table.spec.dim].append((job, parts))
    for (dtype, _), own in fused.items():
        terms = _Terms([job.table for job, _ in own], [parts for _, parts in own])
        records = [
            table_record(rule, key, job.table.spec, job.step, job.seed, _addresses(job))
            for (job, _), key in zip(own, terms.first_keys, strict=True)
        ]
        launches.append(terms.prepare(rule, records, terms.keys, dtype))

    def update() -> None:
        for each in launches:
            each()
        advance_clocks(updates)

    return update


def _addresses(job: Any) -> list[int]:
    return [table.column.memory.address() for table in (job.table, *job.state)]


class _Terms:
    """The terms of some tables' gradients, sorted by their keys. There is at least one.

    The tables have one dtype and width. A row's key is its id plus its table's first key.
    """

    def __init__(self, tables: Sequence[Any], parts: Sequence[Sequence[Part]]) -> None:
        self._device, self._spec = tables[0].store.device, tables[0].spec
        self._parts = parts  # the terms point into their gradients
        device, (_, dim, dtype, *_) = self._device, self._spec
        *self.first_keys, end = itertools.accumulate([t.spec.rows for t in tables], initial=0)
        on_device = functools.cache(lambda backward: backward.bags.to(device))
        records, addresses, count = [], list[int](), 0
        for key, own in zip(self.first_keys, parts, strict=True):
            for backward, feature in own:
                if size := backward.starts[feature + 1] - backward.starts[feature]:
                    record, used = _part(backward, on_device(backward), feature, count, key)
                    records.append(record)
                    addresses += used
                    count += size

        empty = functools.partial(torch.empty, device=device)
        # 32-bit keys sort in half the time.
        keys = empty(count, dtype=torch.int32 if end < 2**31 else torch.int64)
        has_max = any(backward.winners is not None for own in parts for backward, _ in own)
        winners = empty(count, 2, dtype=torch.int64) if has_max else None
        arrays = empty(count, dtype=torch.int64), empty(count, dtype=wide_dtype(dtype)), winners
        kinds = {"KEY": triton_dtype(keys.dtype), "MAX": has_max}
        listing = {"DTYPE": triton_dtype(dtype), "ROWS": _TERMS_PER_PROGRAM, **kinds}
        given = upload(records, device), len(records), count
        launch(summing.list_terms, device, count, *given, keys, *arrays, **listing)

        self.keys, order = keys.sort(stable=True)
        chunks = count // summing.CHUNK.value
        self._arrays = order, *arrays, empty(chunks, dim, dtype=wide_dtype(dtype))
        self._options = tiling(dim, dtype, addresses) | kinds
        launch(summing.sum_chunks, device, chunks, count, self.keys, *self._arrays, **self._options)

    def prepare(
        self, rule: Rule, tables: Sequence[bytes], keys: Tensor, stored: torch.dtype
    ) -> Callable[[], None]:
        """Return what updates the tables of some `table_record`s, whose rows are of `stored`."""
        given = upload(tables, self._device), len(tables)
        options = self._options | {"RULE": rule.name, "STORED": triton_dtype(stored)}
        load(updating.update, self._device, *given, 0, keys, *self._arrays, **options)
        arguments = *given, len(keys), keys, *self._arrays
        # Through `self`, the launch keeps the parts alive.
        return lambda: launch(updating.update, self._device, len(keys), *arguments, **options)

    def sums(self) -> summed.Summed:
        """For one table: the sum of each id's terms."""
        ids, ranks = self.keys.unique_consecutive(return_inverse=True)
        dtype = wide_dtype(self._spec.dtype)
        sums = torch.zeros(len(ids), self._spec.dim, dtype=dtype, device=self._device)
        table = table_record(ADD, 0, self._spec, 1, 0, [sums.data_ptr()])
        self.prepare(ADD, [table], ranks.to(self.keys.dtype), dtype)()
        return summed.Summed(moved(ids, CPU).long(), torch.arange(len(ids), device=CPU), sums)


def _part(
    backward: Any, bags: Bags, feature: int, first_term: int, first_key: int
) -> tuple[bytes, tuple[int, ...]]:
    """A part's record, and the addresses and strides in it that decide the kernel's alignment."""

    def own_columns(matrix: Tensor | None) -> tuple[int, int]:
        if matrix is None:
            return 0, 0
        size = matrix.itemsize
        return address(matrix) + backward.columns[feature] * size, matrix.stride(0) * size

    gradient, stride = own_columns(backward.gradient)
    won, won_stride = own_columns(backward.winners)
    record = summing.pack_part(
        first_term=first_term,
        first_key=first_key,
        ids=address(bags.ids),
        offsets=address(bags.offsets) + 8 * feature * backward.batch,
        batch=backward.batch,
        weights=address(bags.weights),
        gradient=gradient,
        stride=stride,
        won=won,
        won_stride=won_stride,
        is_mean=bags.mode == "mean",
        divisor=backward.divisor,
    )
    return record, (gradient, stride, won, won_stride)
