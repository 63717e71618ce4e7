"""What pmt's optimizers remember of a lazy table's ids, beside their arithmetic.

Both records are lazy int64 tables of one column in the optimizer's state, so they are saved,
loaded and sharded like the rest of it. Their clock is the table's own count of steps.
"""

from __future__ import annotations

import functools

import torch

from pmt.store import blocks
from pmt.store.base import Table
from pmt.tensor.tables import like
from pmt_kernels.constants import COUNT_BITS

LAST_STEP = "last_step"  # of each row, the last step whose gradient held it; 0 if none has
WAITING = "waiting"  # of each id without a row, that step << COUNT_BITS | the number of such steps
NAMES = LAST_STEP, WAITING

MAX_ADMIT_AFTER = 1 << COUNT_BITS


def check_admit_after(value: object) -> int:
    if type(value) is not int or not 1 <= value <= MAX_ADMIT_AFTER:
        raise ValueError(
            f"admit_after must be a whole number from 1 to {MAX_ADMIT_AFTER:,}, not {value!r}"
        )
    return value


def new_record(weight: Table, step: int = 0) -> Table:
    """If the state has had steps without this record, all rows count as updated in the last."""
    record = like(weight, dim=1, dtype=torch.int64)
    if step:
        weight.store.visit(functools.partial(_stamp, step), [record, weight], writes=[record])
    return record


def _stamp(step: int, record: Table, weight: Table) -> None:
    for ids in blocks.split(weight.written(), 1):
        record.write(ids, torch.full((len(ids), 1), step, device="cpu"))
