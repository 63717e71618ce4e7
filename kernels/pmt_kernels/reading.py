"""Reading many small records from a file at once, without the GIL.

It uses Linux's `io_submit`, which is as fast as io_uring at this, and which containers allow.
"""

import platform
import sys
from typing import Any

import numpy as np
from numba import types

from pmt_kernels.compiler import inline, kernel
from pmt_kernels.records import copy_bytes, keep_alive

_CALLS = {"x86_64": (206, 209, 208, 221), "aarch64": (0, 2, 4, 223)}
_ON_LINUX = _CALLS if sys.platform == "linux" else {}
IO_SETUP, _IO_SUBMIT, _IO_GETEVENTS, _FADVISE = _ON_LINUX.get(platform.machine(), (-1,) * 4)
DEPTH = 256  # reads in flight

_MAX_GAP = 8 << 10  # bytes; reading so many for nothing costs less than a request of its own
_SUBMITTED_TOGETHER = 32
_WILL_NEED = 3

_word = types.int64
_syscall = types.ExternalFunction("syscall", _word(_word, _word, _word, _word, _word, _word))
_pread = types.ExternalFunction("pread", _word(_word, _word, _word, _word))


@kernel
def plan_spans(offsets: Any, size: int, sector: int, longest: int) -> Any:
    """Cover the records of `size` bytes at ascending `offsets` [n] by spans of whole sectors.

    A span is its start, its length, its first record and the one after its last.
    """
    spans, count = np.empty((len(offsets), 4), np.int64), 0
    for i in range(len(offsets)):
        start, stop = offsets[i] & -sector, offsets[i] + size + sector - 1 & -sector
        last = spans[max(count - 1, 0)]
        if count and start - last[0] - last[1] <= _MAX_GAP and stop - last[0] <= longest:
            last[1], last[3] = stop - last[0], i + 1
        else:
            new = spans[count]
            new[0], new[1], new[2], new[3] = start, stop - start, i, i + 1
            count += 1
    return spans[:count]


@inline
def _deliver(file: int, span: Any, buffer: int, got: int, offsets: Any, out: Any) -> None:
    """Copy a span's records out of its buffer. If it has not arrived whole, read it plainly."""
    size, needed = out.shape[1], offsets[span[3] - 1] + out.shape[1] - span[0]
    if got < needed:
        got = _pread(file, buffer, span[1], span[0])
    for i in range(span[2], span[3] if got >= needed else 0):
        copy_bytes(np.int64(out.ctypes.data) + i * size, buffer + offsets[i] - span[0], size)


@inline
def _submit(
    file: int, context: int, spans: Any, first: int, idle: Any, blocks: Any, memory: int, size: int
) -> Any:
    """Start to read spans from the `first` on, into the last `idle` buffers. Says how many."""
    batch = np.empty(min(len(idle), len(spans) - first, _SUBMITTED_TOGETHER), np.int64)
    for k in range(len(batch)):
        place, span = idle[len(idle) - 1 - k], spans[first + k]
        block = blocks[place]  # a struct iocb, for a pread
        block[0], block[2] = (first + k) * DEPTH + place, file << 32
        block[3], block[4], block[5] = memory + place * size, span[1], span[0]
        batch[k] = np.int64(blocks.ctypes.data) + 64 * place
    taken = _syscall(_IO_SUBMIT, context, len(batch), np.int64(batch.ctypes.data), 0, 0)
    keep_alive(batch)
    return max(taken, 0)


@kernel
def read_spans(
    file: int, context: int, spans: Any, offsets: Any, out: Any, buffers: Any, longest: int
) -> None:
    """Read `plan_spans`' records into the bytes `out` [n, size]. One that fails is not written.

    `buffers` are aligned bytes for at least one span. A `context` from `io_setup` keeps many reads
    of a direct file in flight. With 0, the system is asked to read them ahead into its own cache.
    """
    memory = np.int64(buffers.ctypes.data)
    if not context:
        for s in range(len(spans)):
            _syscall(_FADVISE, file, spans[s, 0], spans[s, 1], _WILL_NEED, 0)
        for s in range(len(spans)):
            _deliver(file, spans[s], memory, 0, offsets, out)
        return
    depth = min(DEPTH, len(buffers) // longest)
    blocks, events = np.zeros((depth, 8), np.int64), np.empty((depth, 4), np.int64)
    idle = np.empty(depth, np.int64)  # a stack of the buffers that no read is using
    for i in range(depth):
        idle[i] = depth - 1 - i
    free, started = np.int64(depth), np.int64(0)
    while True:
        while free and started < len(spans):
            taken = _submit(file, context, spans, started, idle[:free], blocks, memory, longest)
            if not taken:
                _deliver(file, spans[started], memory + idle[free - 1] * longest, 0, offsets, out)
            free, started = free - taken, started + max(taken, 1)
        if free == depth:
            break
        done = _syscall(_IO_GETEVENTS, context, 1, depth, np.int64(events.ctypes.data), 0)
        for k in range(done):  # none, if a signal came
            place, span = events[k, 0] % DEPTH, spans[events[k, 0] // DEPTH]
            _deliver(file, span, memory + place * longest, events[k, 2], offsets, out)
            idle[free] = place
            free += 1
    keep_alive((blocks, events, buffers))
