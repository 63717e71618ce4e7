"""Updates from a gradient that has one row for each id, as it does once it has been read.

The kernel reads those rows where they are. A lazy table's index is on the host, so its slots are
found there and sent to the device.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pmt.store import blocks
from pmt.store.base import Ids, Rule
from pmt.store.gpu.launching import launch, load, table_record, tiling, triton_dtype, upload
from pmt.store.local import reference
from pmt.store.local.backward import address
from pmt.store.local.capacity import reserve
from pmt.store.transfer import moved
from pmt_triton import update as updating


class Summed(NamedTuple):
    """The gradient of some distinct ids. The ids and the slots are on the host."""

    ids: Ids  # a range stands for all rows
    slots: Tensor | None  # each id's row in `matrix`, or -1 for zeros; None if that is the id
    matrix: Tensor


def of_table(rule: Rule, job: Any) -> Summed:
    """The rows that an `Update` moves, and where its gradient has them."""
    gradient = job.gradient
    if not gradient.lazy:
        return Summed(range(gradient.spec.rows), None, gradient.column.matrix(gradient.spec.rows))
    if not gradient.sparse:  # it has a value for every row, and the kernel cannot compute those
        whole = gradient.store.create(gradient.spec, lazy=False, colocate_with=gradient)
        for run in blocks.split(whole.written(), whole.spec.dim):
            whole.write(run, gradient.read(run))
        return of_table(rule, job._replace(gradient=whole))
    ids, column = gradient.written(), gradient.column
    matrix = column.matrix(column.index.capacity) if len(ids) else gradient.read(ids)
    if rule.moves_held:
        ids = torch.cat([ids, job.state[0].written()]).unique()
    return Summed(ids, column.index.find(ids), matrix)


def prepare(rule: Rule, job: Any, summed: Summed) -> Callable[[], None]:
    """Give the lazy tables of an `Update` their new rows, and return the launch."""
    table, device = job.table, job.table.store.device
    ids, sources, matrix = summed
    # The state has one index, which need not be the table's.
    lazy = {at: each for at, each in enumerate((table, *job.state[:1])) if each.lazy}
    count_waiting = None
    if lazy:
        ids = blocks.as_tensor(ids)
    if len(job.usage) > 1:
        assert isinstance(ids, Tensor)
        admitted, count_waiting = reference.admit(rule, job, ids)
        ids, sources = ids[admitted], (ids if sources is None else sources)[admitted]
    for each in lazy.values():
        each.hold(ids)
    slots = {at: each.column.index.find(ids) for at, each in lazy.items()}

    if not len(ids):
        return count_waiting or (lambda: None)

    on_host = ids, sources, slots.get(0), slots.get(1)
    arrays = [moved(x, device) if isinstance(x, Tensor) else None for x in on_host]
    record = upload([table_record(rule, 0, table.spec, job.step, job.seed)], device)
    options = tiling(table.spec.dim, table.spec.dtype, [address(matrix)]) | {
        "RULE": rule.name,
        "STORED": triton_dtype(table.spec.dtype),
        "DTYPE": triton_dtype(matrix.dtype),
    }
    load(updating.update_rows, device, record, 0, *arrays, matrix, 0, 0, 0, **options)

    def update() -> None:
        if not all(each.column.index.find(ids).equal(slots[at]) for at, each in lazy.items()):
            reserve(rule, [job])  # another thread has removed some of the rows
            return prepare(rule, job, summed)()
        for at, each in lazy.items():
            each.column.index.note(ids, slots[at])
        # A lazy table's memory moves when it grows, so these are read at the last moment.
        addresses = [*(each.column.memory.address() for each in (table, *job.state)), 0, 0][:3]
        given = record, len(ids), *arrays, matrix, *addresses
        launch(updating.update_rows, device, len(ids), *given, **options)
        for steps in job.usage[:1]:
            steps.column.matrix(steps.column.index.capacity).index_fill_(0, arrays[2], job.step)
        if count_waiting:
            count_waiting()

    return update
