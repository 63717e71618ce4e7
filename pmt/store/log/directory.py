"""Where each id's record is in a log. A location is a 40-bit number, of which 0 means none."""

import mmap
from abc import ABC, abstractmethod

import numpy as np

from pmt.store.host import check_free
from pmt_kernels import directory as kernels
from pmt_kernels.directory import ENTRY_BYTES, PARTITION, PARTITIONS

_MIN_LOAD, _MAX_LOAD = 0.66, 0.85  # so an id takes 11.8 to 15.2 bytes
_MIN_MAPPED = 32 << 10  # bytes; the heap would keep the outgrown partitions' memory
_EMPTY = np.zeros(ENTRY_BYTES, np.uint8)


class RecordIndex(ABC):
    """Ids and locations are contiguous int64 arrays."""

    rows = 1 << 48  # all ids are below this
    nbytes = 0

    @abstractmethod
    def find(self, ids: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def reserve(self, ids: np.ndarray) -> None:
        """Make room for some ids, or raise and lose nothing."""

    @abstractmethod
    def exchange(self, ids: np.ndarray, locations: np.ndarray) -> np.ndarray:
        """Set the locations of distinct ids, for which there is room, and give the earlier ones."""

    @abstractmethod
    def list_into(self, ids: np.ndarray) -> None:
        """Fill an array with ids that have a location, in any order. There are enough."""


class Hashed(RecordIndex):
    """For a lazy table. Its partitions grow one at a time, so no step waits long for that."""

    def __init__(self) -> None:
        self._entries = [_EMPTY] * PARTITIONS
        self._partitions = np.zeros(PARTITIONS, PARTITION)
        self._partitions["address"], self._partitions["size"] = _EMPTY.ctypes.data, 1
        self._checked = 0  # the size up to which the free memory is known to suffice

    def find(self, ids: np.ndarray) -> np.ndarray:
        kernels.find(self._partitions, ids, locations := np.empty_like(ids))
        return locations

    def reserve(self, ids: np.ndarray) -> None:
        kernels.count_by_partition(ids, needed := self._partitions["count"].copy())
        for number in np.flatnonzero(needed > _MAX_LOAD * self._partitions["size"]).tolist():
            self._grow(number, int(needed[number] / _MIN_LOAD) + 1)

    def _grow(self, number: int, size: int) -> None:
        if self.nbytes > self._checked:
            check_free(self.nbytes // 8, "the rows' index must stay in memory, so add shards")
            self._checked = self.nbytes + self.nbytes // 16
        old, new = self._entries[number], _zeros(size * ENTRY_BYTES)
        kernels.rehash(old.ctypes.data, len(old) // ENTRY_BYTES, new.ctypes.data, size)
        self._partitions[number] = new.ctypes.data, size, self._partitions["count"][number]
        self._entries[number] = new
        self.nbytes += new.nbytes - old.nbytes

    def exchange(self, ids: np.ndarray, locations: np.ndarray) -> np.ndarray:
        kernels.exchange(self._partitions, ids, earlier := locations.copy())
        return earlier

    def list_into(self, ids: np.ndarray) -> None:
        kernels.list_ids(self._partitions, ids)


class Direct(RecordIndex):
    """For a dense table: five bytes for each row, which take memory once they are written."""

    def __init__(self, rows: int) -> None:
        self._low, self._high = _zeros(4 * rows).view(np.uint32), _zeros(rows)
        self.rows, self.nbytes = rows, 5 * rows

    def find(self, ids: np.ndarray) -> np.ndarray:
        return self._high[ids].astype(np.int64) << 32 | self._low[ids]

    def reserve(self, ids: np.ndarray) -> None:
        pass

    def exchange(self, ids: np.ndarray, locations: np.ndarray) -> np.ndarray:
        earlier = self.find(ids)
        self._low[ids], self._high[ids] = locations, locations >> 32
        return earlier

    def list_into(self, ids: np.ndarray) -> None:
        ids[:] = np.flatnonzero(self._low)[: len(ids)]  # a location's low bits are never all zero


def _zeros(size: int) -> np.ndarray:
    if size < _MIN_MAPPED:
        return np.zeros(size, np.uint8)
    return np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), np.uint8)
