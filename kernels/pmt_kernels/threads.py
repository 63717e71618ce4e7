"""Runs a kernel on several threads, which draw their tasks from a shared ticket counter.

Where the process has an OpenMP runtime, as it does once torch is imported, the threads are that
runtime's. A second pool would fight with them for the cores, since they spin between torch's ops.
"""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

_Body = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True  # the child has the pool's bookkeeping, but none of its threads


os.register_at_fork(after_in_child=_note_fork)


def run(kernel: Callable[..., None], threads: int, *args: object) -> None:
    """Call `kernel(*args, tickets)` on up to `threads` threads, and return when all are done."""
    tickets = np.zeros(1, np.int64)
    if threads == 1 or _forked:
        return kernel(*args, tickets)
    errors: list[BaseException] = []
    entered = False

    def body(_: object) -> None:
        nonlocal entered
        try:
            entered = True
            kernel(*args, tickets)
        except BaseException as error:  # ctypes would print it and carry on
            errors.append(error)

    if start_team := _openmp():
        start_team(_Body(body), None, threads, 0)
    else:
        with ThreadPoolExecutor(threads) as pool:
            pool.map(body, range(threads))
    if errors:
        raise errors[0]
    if not entered:  # a team of one, interrupted on its way in
        raise KeyboardInterrupt


@functools.cache
def _openmp() -> Any:
    start_team = getattr(ctypes.CDLL(None), "GOMP_parallel", None)
    if start_team is not None:
        start_team.argtypes = [_Body, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        start_team.restype = None
    return start_team
