"""Lookups and updates by the Numba kernels. The caller has locked the tables."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from pmt.store.bags import Bags
from pmt.store.base import Rule, wide_dtype
from pmt.store.local.backward import MODES, Part, address
from pmt.store.local.plan import Plan
from pmt_kernels import compiler, rules, threads
from pmt_kernels import pool as pooling
from pmt_kernels import update as updating
from pmt_kernels.records import Packed
from pmt_kernels.terms import pack_part

_RULES = {
    "sgd": rules.SGD,
    "adagrad": rules.ADAGRAD,
    "rowwise_adagrad": rules.ROWWISE_ADAGRAD,
    "adam": rules.ADAM,
}
_IDS_PER_THREAD = 1024  # with fewer, waking a thread costs more than it saves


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
        )
        by_format[format].append(own)
        all_parts += parts
    each = [pack_part(backward=b.record.address, feature=feature) for b, feature in all_parts]
    lr, eps, decay, beta1, beta2 = rule.lr, rule.eps, rule.weight_decay, rule.beta1, rule.beta2
    numbers = rules.pack_settings(lr=lr, eps=eps, weight_decay=decay, beta1=beta1, beta2=beta2)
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
