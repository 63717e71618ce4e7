"""Dense and lazy tables over the memory of this process."""

from __future__ import annotations

import functools
import os
import threading
from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from pmt.store.base import Ids, Spec, Table, wide_dtype
from pmt.store.blocks import as_tensor, split
from pmt.store.init import ZEROS, Init
from pmt.store.local.memory import Memory, Ram
from pmt.store.local.part import Part
from pmt_kernels import index, random, records, rows, threads

if TYPE_CHECKING:
    from pmt.store.local.store import LocalStore

# Held while rows are in use, since a lazy table may move its own when it grows. Each call already
# has all the cores, so Python threads lose little by taking turns.
LOCK = threading.RLock()
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release)
os.register_at_fork(after_in_child=LOCK._at_fork_reinit)  # type: ignore[attr-defined]

_DISTRIBUTIONS = {
    "constant": records.CONSTANT,
    "uniform": records.UNIFORM,
    "normal": records.NORMAL,
}
_COUNT = list(records.TABLE.names or ()).index("count")
_MAX_INDEX_LOAD = 0.7
_MAX_PENDING = 256  # parts; a gradient that is never cleared must not grow for ever
_READ_AHEAD_SAMPLE = 32


@functools.cache
def row_format(dtype: torch.dtype, dim: int) -> rows.Format | None:
    return rows.row_format(str(dtype).removeprefix("torch."), dim)


def _record(spec: Spec, init: Init) -> np.ndarray[Any, Any]:
    """Describe a table to the kernels, but for where its rows are."""
    layout = (0, spec.dim * spec.dtype.itemsize, spec.dim, 0, 0, 0, spec.first, spec.step)
    values = (_DISTRIBUTIONS[init.distribution], init.seed, init.shift, init.scale)
    return np.array([layout + values], records.TABLE)


def _initial(spec: Spec, init: Init, ids: Ids) -> Tensor:
    """Compute initial rows on the CPU, by the same code that the kernels use for unwritten rows."""
    shape = (len(ids), spec.dim)
    if init.distribution == "constant" or 0 in shape:
        return torch.full(shape, init.shift, dtype=spec.dtype, device="cpu")
    out = torch.empty(shape, dtype=wide_dtype(spec.dtype), device="cpu")
    record = _record(spec, init)
    arguments = (record.ctypes.data, as_tensor(ids).contiguous().numpy(), out.data_ptr())
    count = torch.get_num_threads() if out.numel() > 1 << 14 else 1
    threads.run(random.generate, count, row_format(out.dtype, spec.dim), *arguments)
    return out.to(spec.dtype)


class LocalTable(Table):
    store: LocalStore
    memory: Memory | None
    pending: tuple[Part, ...] = ()

    @functools.cached_property
    def format(self) -> rows.Format | None:
        return row_format(self.spec.dtype, self.spec.dim)

    @abstractmethod
    def address(self) -> int:
        """Where the kernels find the table's record. It is good while `LOCK` is held."""

    @abstractmethod
    def slots(self, ids: Tensor) -> Tensor:
        """Where in `memory` each row is, or -1."""

    @abstractmethod
    def nbytes(self) -> int: ...

    def reserve(self, count: int) -> None:
        """Make room for that many more rows to be written."""

    def settle(self) -> None:
        """Sum the pending parts into rows."""
        if self.pending:
            self.reserve(sum(part.size for part in self.pending))
            parts, self.pending = self.pending, ()
            self.store.add_parts(self, parts)

    @property
    def _stride(self) -> int:
        return self.spec.dim * self.spec.dtype.itemsize

    def _matrix(self, count: int) -> Tensor:
        assert self.memory is not None
        data = self.memory.data[: count * self._stride]
        return data.view(self.spec.dtype).view(count, self.spec.dim)

    def read_ahead(self, ids: Tensor) -> None:
        """Let the disk fetch a batch's rows together, unless a sample of them is in memory."""
        if self.memory is not None and self.memory.on_disk:
            sample = ids[:: len(ids) // _READ_AHEAD_SAMPLE + 1]
            if self.memory.is_cold(self.slots(sample), self._stride):
                self.memory.read_ahead(self.slots(ids), self._stride)


class DenseTable(LocalTable):
    lazy = False
    init = ZEROS

    def __init__(self, store: LocalStore, spec: Spec, memory: Memory) -> None:
        self.store, self.spec, self.memory = store, spec, memory
        with torch.inference_mode(False):
            self._rows = self._matrix(spec.rows)
        self._record = _record(spec, ZEROS)
        self._record["address"] = memory.data.data_ptr()
        self._address = self._record.ctypes.data

    def address(self) -> int:
        return self._address

    def slots(self, ids: Tensor) -> Tensor:
        return ids

    def nbytes(self) -> int:
        return self.spec.rows * self._stride

    def read(self, ids: Ids) -> Tensor:
        with LOCK:
            if isinstance(ids, range):
                return self._run(ids).clone(memory_format=torch.contiguous_format)
            self.read_ahead(ids)
            return self._rows.index_select(0, ids.to(self._rows.device))

    def write(self, ids: Ids, rows: Tensor) -> None:
        rows = rows.detach().to(self._rows.device)
        with LOCK:
            if isinstance(ids, range):
                self._run(ids).copy_(rows)
            else:
                self.read_ahead(ids)
                self._rows.index_copy_(0, ids.to(rows.device), rows)

    def _run(self, ids: range) -> Tensor:
        if self.memory is not None and self.memory.on_disk:
            self.read_ahead(as_tensor(ids))
        return self._rows[ids.start : ids.stop : ids.step]

    def fill(self, init: Init, *, keep_written: bool = False) -> None:
        if not keep_written:
            for ids in split(self.written(), self.spec.dim):
                self.write(ids, _initial(self.spec, init, ids))

    def written(self) -> Ids:
        return range(self.spec.rows)

    def accumulate(self, other: Table) -> None:
        raise TypeError("a dense table is not a sparse gradient")


class LazyTable(LocalTable):
    """Rows in the order of their first write, found through a hash index, plus pending parts.

    Every backward pass makes such a table for each weight, and most are consumed as parts. So the
    index and the memory come into being only when something needs them.
    """

    lazy = True
    init = ZEROS
    memory = None
    _index: Tensor | None = None  # int64 [a power of two, 2]
    _record: np.ndarray[Any, Any] | None = None
    _address = 0  # of the record; cleared before anything in it moves, in case of an interruption
    _room = -1  # the number of rows that the memory and the index can take

    def __init__(
        self,
        store: LocalStore,
        spec: Spec,
        allocate: Callable[[int], Memory],
    ) -> None:
        self.store, self.spec, self._allocate = store, spec, allocate

    @property
    def count(self) -> int:
        """The number of rows in `memory`, which leaves out pending parts."""
        return 0 if self._record is None else self._record.item(0)[_COUNT]

    def address(self) -> int:
        if not self._address:
            if self._index is None:
                self._index = _empty_index(2)
            record = _record(self.spec, self.init)
            record["index"], record["mask"] = self._index.data_ptr(), len(self._index) - 1
            record["address"] = 0 if self.memory is None else self.memory.data.data_ptr()
            record["count"] = self.count
            self._record = record
            self._address = record.ctypes.data
        return self._address

    def slots(self, ids: Tensor) -> Tensor:
        slots = np.empty(len(ids), np.int64)
        index.find(self.address(), ids.contiguous().numpy(), slots)
        return torch.from_numpy(slots)

    def nbytes(self) -> int:
        if self._index is None or not self.count:
            return 0
        return self.count * self._stride + self._index.nbytes

    def reserve(self, count: int) -> None:
        needed = min(self.count + count, self.spec.rows)
        if needed <= self._room:
            return
        self._address, size = 0, needed * self._stride
        if self.memory is None:
            self.memory = self._allocate(size)
        elif size > len(self.memory.data):
            self.memory.grow(min(size + size // 4, self.spec.rows * self._stride))
        if self._index is None or needed > _MAX_INDEX_LOAD * len(self._index):
            larger = _empty_index(1 << int(needed / _MAX_INDEX_LOAD + 1).bit_length())
            if self._index is not None:
                index.rehash(self._index.numpy(), larger.numpy())
            self._index = larger
        indexed = int(_MAX_INDEX_LOAD * len(self._index))
        self._room = min(len(self.memory.data) // max(1, self._stride), indexed)

    def read(self, ids: Ids) -> Tensor:
        with LOCK:
            self.settle()
            if not self.count:
                return _initial(self.spec, self.init, ids).to(self.store.device)
            ids = as_tensor(ids)
            self.read_ahead(ids)
            slots, held = self.slots(ids), self._matrix(self.count)
            out = held.index_select(0, slots.clamp(min=0).to(held.device))
            if (unwritten := slots < 0).any():
                out[unwritten] = _initial(self.spec, self.init, ids[unwritten]).to(out.device)
            return out

    def write(self, ids: Ids, rows: Tensor) -> None:
        with LOCK:
            self.settle()
            ids = as_tensor(ids).contiguous()
            self.read_ahead(ids)
            slots = self.slots(ids)
            self.reserve(int((slots < 0).sum()))
            index.insert_missing(self.address(), ids.numpy(), slots.numpy())
            held = self._matrix(self.count)
            held.index_copy_(0, slots.to(held.device), rows.detach().to(held.device))

    def fill(self, init: Init, *, keep_written: bool = False) -> None:
        with LOCK:
            if keep_written:
                self.settle()
            else:
                self._address, self._room, self.pending = 0, -1, ()
                self._record, self._index, self.memory = None, None, None
            self._address, self.init = 0, init

    def written(self) -> Ids:
        with LOCK:
            self.settle()
            return self.peek()

    def peek(self) -> Tensor:
        """The rows that the table holds or has pending, found without summing anything."""
        found = [np.empty(0, np.int64), *(part.ids.numpy() for part in self.pending)]
        if self._index is not None:
            keys = self._index.numpy()[:, 0]
            found.append(keys[keys != 0] - 1)
        ids = np.concatenate(found)
        ids.sort()
        return torch.from_numpy(ids).unique_consecutive() if self.pending else torch.from_numpy(ids)

    def accumulate(self, other: Table) -> None:
        assert isinstance(other, LazyTable)
        with LOCK:
            pending = other.pending
            if other.count:
                pending = ()
                for ids in split(other.written(), self.spec.dim):
                    self.store.add_parts(self, [Part.of_rows(as_tensor(ids), other.read(ids))])
            self.pending += pending
            if len(self.pending) > _MAX_PENDING:
                self.settle()


def _empty_index(entries: int) -> Tensor:
    memory = Ram(entries * 16)
    return memory.data[: entries * 16].view(torch.int64).view(entries, 2)
