"""What pmt's optimizers record of a lazy table's ids, for admission and eviction.

Both records are lazy int64 tables of one column in the optimizer's state, so they are saved,
loaded and sharded like the rest of it. They measure time in the table's own steps.
"""

import functools
import weakref

import torch
from torch import Tensor

from pmt.optim.state import State, fitted_to
from pmt.store import blocks
from pmt.store.base import Table
from pmt.store.init import ZEROS, Init
from pmt.tensor import table_of, wrap
from pmt.tensor.tables import like
from pmt_kernels.constants import COUNT_BITS

LAST_STEP = "last_step"  # of each row, the last step that updated it, or after which it was written
WAITING = "waiting"  # of each id without a row, that step << COUNT_BITS | the number of such steps
NAMES = LAST_STEP, WAITING

MAX_ADMIT_AFTER = 1 << COUNT_BITS
NO_AGE = -1  # stands for a row's last step while a checkpoint is being read


def check_admit_after(value: object) -> int:
    if type(value) is not int or not 1 <= value <= MAX_ADMIT_AFTER:
        raise ValueError(
            f"admit_after must be a whole number from 1 to {MAX_ADMIT_AFTER:,}, not {value!r}"
        )
    return value


def own_record(table: Table, name: str, values: Tensor | None = None) -> Tensor:
    """Ages or counters, colocated with `table`. They are copied if another table uses them."""
    if values is None:
        values = wrap(like(table, dim=1, dtype=torch.int64))
    record = fitted_to(name, values, table, 1, torch.int64, True)
    if (owner := table_of(record).owner) and owner() not in (None, table):
        record = record.clone()
    table_of(record).owner = weakref.ref(table)
    table_of(record).is_counters = name == WAITING
    return record


def with_ages(table: Table, state: State) -> State:
    """A lazy table's state, without ages from before the table was initialised again."""
    if not table.lazy:
        return state
    ages, stamp = state.get(LAST_STEP), stamp_of(table)
    if ages is None or table_of(ages).init.seed not in (0, stamp.seed):
        ages = own_record(table, LAST_STEP)
    if table_of(ages).init != stamp:
        table_of(ages).fill(stamp, keep_written=True)
    return state | {LAST_STEP: ages}


def with_counters(table: Table, state: State) -> State:
    return state if WAITING in state else state | {WAITING: own_record(table, WAITING)}


def without_usage(state: State) -> State:
    return {name: value for name, value in state.items() if name not in NAMES}


def stamp_of(weight: Table) -> Init:
    """The initialiser of a weight's ages, which are zeros. Its seed tells whether that weight has
    been initialised again since, and so has lost the rows that had those ages."""
    return ZEROS._replace(seed=weight.init.seed + 1)


def date(ages: Table, weight: Table, step: int) -> None:
    """Give `step` to the rows that have no age, and to those written before the next step."""
    weight.store.visit(functools.partial(_date, step, False), [ages, weight], writes=[ages])


def date_after_load(ages: Table, weight: Table, step: int) -> None:
    """Like `date`, for ages that were all `NO_AGE` before a checkpoint's were written over them."""
    weight.store.visit(functools.partial(_date, step, True), [ages, weight], writes=[ages])


def _date(step: int, after_load: bool, ages: Table, weight: Table) -> None:
    ages.date(weight, step)
    for ids in map(blocks.as_tensor, blocks.split(weight.written(), 1) if after_load else ()):
        missing = ids[ages.read(ids)[:, 0].cpu() == NO_AGE]
        ages.write(missing, torch.full((len(missing), 1), step, device="cpu"))
