"""Runs a kernel on several threads, which draw their tasks from a shared ticket counter.

Where the process has an OpenMP runtime, as it does once torch is imported, the threads are that
runtime's. A second pool would fight with them for the cores, since they spin between torch's ops.
They enter compiled code directly: a Python callback would wait for the GIL and swallow Ctrl-C.
"""

import ctypes
import functools
import os
from array import array
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pmt_kernels.compiler import entry_points, inline
from pmt_kernels.records import advance

_TICKET, _UNFINISHED = -16, -8  # two counters, which lie before the job's record
_COUNTERS = bytes(16)
_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True  # the child has the pool's bookkeeping, but none of its threads


os.register_at_fork(after_in_child=_note_fork)


def run(kernel: Any, threads: int, format: Any, job: bytes) -> None:
    """Call `kernel(format, address of the job)` on up to `threads` threads, and wait for them."""
    call, native = entry_points(kernel, format)
    words = array("q", _COUNTERS + job)
    address = words.buffer_info()[0] - _TICKET
    if threads == 1 or _forked:
        return call(format, address)
    if start_team := _openmp():
        start_team(native, address, threads, 0)
    else:
        with ThreadPoolExecutor(threads) as pool:
            pool.map(lambda _: call(format, words.buffer_info()[0] - _TICKET), range(threads))
    if words[1]:  # an allocation is all that can fail in a kernel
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
