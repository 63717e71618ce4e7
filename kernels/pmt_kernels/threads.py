"""Runs a kernel on several threads, which draw their tasks from a shared ticket counter.

Where the process has an OpenMP runtime, as it does once torch is imported, the threads are that
runtime's. A second pool would fight with them for the cores, since they spin between torch's ops.
They enter compiled code directly: a Python callback would wait for the GIL and swallow Ctrl-C.
"""

from __future__ import annotations

import ctypes
import functools
import os
from array import array
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from pmt_kernels.compiler import entry_points, inline
from pmt_kernels.records import advance, record

_TICKET, _UNFINISHED = 0, 8  # where the two counters are in a job
_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True  # the child has the pool's bookkeeping, but none of its threads


os.register_at_fork(after_in_child=_note_fork)


def job_record(arguments: str) -> np.dtype[Any]:
    """The record that a `parallel` kernel receives: two counters, and its integer arguments."""
    return record(f"ticket unfinished {arguments}")


def run(kernel: Any, threads: int, format: Any, *arguments: int) -> None:
    """Call `kernel(format, job)` on up to `threads` threads, and return when all are done."""
    call, native = entry_points(kernel, format)
    job = array("q", (0, 0, *arguments))
    address = job.buffer_info()[0]
    if threads == 1 or _forked:
        return call(format, address)
    if start_team := _openmp():
        start_team(native, address, threads, 0)
    else:
        with ThreadPoolExecutor(threads) as pool:
            pool.map(lambda _: call(format, job.buffer_info()[0]), range(threads))
    if job[1]:  # an allocation is all that can fail in a kernel
        raise MemoryError("a kernel could not get its working memory")


@inline
def begin(job: int) -> Any:
    """Note that a thread has started, and give it its first task."""
    advance(job + _UNFINISHED, 1)
    return draw(job)


@inline
def draw(job: int) -> Any:
    """The number of the next task that no thread has taken."""
    return advance(job + _TICKET, 1)


@inline
def finish(job: int) -> None:
    advance(job + _UNFINISHED, -1)


@functools.cache
def _openmp() -> Any:
    start_team = getattr(ctypes.CDLL(None), "GOMP_parallel", None)
    if start_team is not None:
        start_team.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        start_team.restype = None
    return start_team
