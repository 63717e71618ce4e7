"""The floor of a step: touching its distinct rows, its output and its gradient.

It computes nothing, and is given the distinct rows already sorted, so it times the memory alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

import pmt
from bench.workloads import Contender, Workload
from pmt_kernels import threads
from pmt_kernels.records import packer, pointer, record, record_at
from pmt_kernels.rows import prefetch, row_format
from pmt_kernels.threads import begin, draw, finish

# `rows` points to `count` addresses of `size` bytes each, and some more for prefetching.
TOUCH = record("rows count size writes total")
_pack = packer(TOUCH)

_LINE, _AHEAD_BYTES, _TASKS, _PADDING = 64, 4096, 32, 64


@numba.njit(nogil=True)
def _touch(format: Any, job_address: int) -> None:
    job = record_at(job_address, TOUCH)
    rows, size, writes, count = pointer(job.rows, np.int64), job.size, job.writes, job.count
    task, ahead, total = begin(job_address), min(_PADDING, _AHEAD_BYTES // size + 1), 0
    while task < _TASKS:
        for i in range(count * task // _TASKS, count * (task + 1) // _TASKS):
            for offset in range(0, size, _LINE):
                prefetch(rows[i + ahead] + offset)
                line = pointer(rows[i] + offset, np.int32)
                total += line[0]
                if writes:
                    line[0] ^= 1
        task = draw(job_address)
    job.total = total
    finish(job_address)


def _run(rows: Tensor, size: int, writes: bool) -> None:
    job = _pack(rows=rows.data_ptr(), count=len(rows) - _PADDING, size=size, writes=writes, total=0)
    threads.run(_touch, torch.get_num_threads(), row_format("float32", 1), job)


def floor(work: Workload, batches: Sequence[Tensor]) -> Contender:
    """A contender for these batches, whose rows are found beforehand."""
    tables = [pmt.table(work.rows, work.dim).fill_(1) for _ in range(work.tables)]
    size, width = 4 * work.dim, 4 * work.dim * work.tables
    out, gradient = torch.ones(2, work.batch, work.tables * work.dim)

    def padded(addresses: list[Tensor]) -> Tensor:
        return torch.cat([*addresses, torch.zeros(_PADDING, dtype=torch.long)])

    rows = {
        ids.data_ptr(): padded(
            [w.data_ptr() + own.unique() * size for w, own in zip(tables, ids, strict=True)]
        )
        for ids in batches
    }
    outs, gradients = (
        padded([x.data_ptr() + torch.arange(work.batch) * width]) for x in (out, gradient)
    )

    def forward(ids: Tensor) -> Tensor:
        _run(rows[ids.data_ptr()], size, writes=False)
        _run(outs, width, writes=True)
        return rows[ids.data_ptr()]

    def update(own: Tensor) -> None:
        _run(gradients, width, writes=False)
        _run(own, size, writes=True)

    return Contender(forward, update, [*tables, out, gradient])
