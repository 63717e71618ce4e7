"""Lookups and updates by the Numba kernels. The caller has locked the tables."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pmt.store.bags import Bags
from pmt.store.base import ADD, CPU, Rule, wide_dtype
from pmt.store.init import ZEROS
from pmt.store.local.backward import MODES, Backward, Part, address, count_ids, ids_of
from pmt.store.local.columns import table_record
from pmt.store.local.plan import Plan
from pmt_kernels import compiler, rules, threads
from pmt_kernels import pool as pooling
from pmt_kernels import update as updating
from pmt_kernels.index import distinct_at_most
from pmt_kernels.records import Packed
from pmt_kernels.terms import pack_part

_RULES = {
    "sgd": rules.SGD,
    "adagrad": rules.ADAGRAD,
    "rowwise_adagrad": rules.ROWWISE_ADAGRAD,
    "adam": rules.ADAM,
    "ftrl": rules.FTRL,
}
_IDS_PER_THREAD = 1024  # with fewer, waking a thread costs more than it saves
_MAX_UNCOUNTED = 4 << 20  # bytes; for sums that may take more, estimate the number of distinct ids

_pack_sum = functools.partial(
    updating.pack_update, state=0, state2=0, step=1, seed=0, last=0, waiting=0
)


def threads_for(ids: int) -> int:
    return max(1, min(torch.get_num_threads(), ids // _IDS_PER_THREAD))


def pool(tables: Sequence[Any], plan: Plan, bags: Bags, out: Tensor) -> Tensor | None:
    """Write the pooled rows to a contiguous matrix, and give the winners of "max"."""
    ids, offsets, weights, mode = bags
    batch = (offsets.numel() - 1) // len(tables)
    winners = torch.empty_like(out, dtype=wide_dtype(out.dtype)) if mode == "max" else None
    thread_count = threads_for(ids.numel() + offsets.numel())
    for format, features, count in plan.launches:
        job = pooling.pack_lookup(
            features=features.address,
            count=count,
            ids=address(ids),
            offsets=address(offsets),
            weights=address(weights),
            batch=batch,
            mode=MODES[mode],
            out=out.data_ptr(),
            winners=address(winners),
            width=plan.width,
        )
        threads.run(pooling.pool, thread_count, format, job)
    return winners


def prepare(formats: Iterable[Any]) -> None:
    """Compile the update, which takes seconds that should stay open to Ctrl-C."""
    for format in sorted(formats):  # `ahead` works from the other end
        compiler.entry_points(updating.update, format)


def update(rule: Rule, work: Sequence[tuple[Any, Sequence[Part]]]) -> None:
    """Apply each `Update`'s parts. A lazy table has room for them, and has joined its state."""
    by_format: dict[Any, list[bytes]] = defaultdict(list)
    all_parts: list[Part] = []
    for (table, _, state, step, seed, usage), parts in work:
        record, format, _ = table.column.layout
        own = updating.pack_update(
            table=record,
            state=state[0].column.layout.record if state else 0,
            state2=state[1].column.layout.record if len(state) > 1 else 0,
            first_part=len(all_parts),
            part_count=len(parts),
            step=step,
            seed=seed,
            last=usage[0].column.layout.record if usage else 0,
            waiting=usage[1].column.layout.record if len(usage) > 1 else 0,
            listing=0,
        )
        by_format[format].append(own)
        all_parts += parts
    _launch(rule, by_format, all_parts)


@torch.inference_mode(False)  # or the sums could not be scaled outside that mode
def coalesce(gradients: Sequence[Any]) -> list[Backward]:
    """Sum each gradient's parts by id, with the bits that adding them to zeros would give."""
    by_format: dict[Any, list[bytes]] = defaultdict(list)
    all_parts: list[Part] = []
    outputs = []
    for gradient in gradients:
        spec, parts = gradient.spec, gradient.parts
        rows, listing = _memory_for_sums(gradient)
        table = Packed(table_record(spec, ZEROS, rows.data_ptr()))
        own = _pack_sum(
            table=table.address,
            first_part=len(all_parts),
            part_count=len(parts),
            listing=listing.ctypes.data,
        )
        by_format[gradient.format].append(own)
        all_parts += parts
        outputs.append((rows, listing, table))
    _launch(ADD, by_format, all_parts)
    sums = [(listing[1 : 1 + listing.item(0)], rows) for rows, listing, _ in outputs]
    return [Backward.of_rows(torch.from_numpy(ids), rows[: len(ids)]) for ids, rows in sums]


def _memory_for_sums(gradient: Any) -> tuple[Tensor, np.ndarray]:
    """Enough for a row for each distinct id, and for their number and the ids."""
    rows, dim, dtype, _, _ = gradient.spec
    count = min(rows, count_ids(gradient.parts))
    try:
        if count * dim * dtype.itemsize > _MAX_UNCOUNTED:
            count = min(count, distinct_at_most(ids_of(gradient.parts).numpy()))
        listing = np.empty(1 + count, np.int64)
        listing[0] = 0
        return torch.empty(count, dim, dtype=dtype, device=CPU), listing
    except (MemoryError, RuntimeError) as error:
        raise gradient.out_of_space(count, error) from error


def _launch(rule: Rule, by_format: dict[Any, list[bytes]], all_parts: list[Part]) -> None:
    each = [pack_part(backward=b.address, feature=feature) for b, feature in all_parts]
    numbers = rules.pack_settings(
        lr=rule.lr,
        eps=rule.eps,
        weight_decay=rule.weight_decay,
        beta1=rule.beta1,
        beta2=rule.beta2,
        l1=rule.l1,
        l2=rule.l2,
    )
    part_records, settings = Packed(b"".join(each)), Packed(numbers)
    thread_count = threads_for(sum([backward.size for backward in dict(all_parts)]))
    for format, records in by_format.items():
        updates = Packed(b"".join(records))
        job = updating.pack_step(
            rule=_RULES[rule.name],
            settings=settings.address,
            updates=updates.address,
            count=len(records),
            parts=part_records.address,
            threads=thread_count,
            admit_after=rule.admit_after,
        )
        threads.run(updating.update, thread_count, format, job)
