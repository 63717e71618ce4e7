"""One table's rows on disk. Records are appended, and a cleaner frees segments for reuse.

A location is the number of one of the log's segments, above 16 bits for a record's place there,
counted from 1. A write that fails changes no record.
"""

from __future__ import annotations

import mmap
import os
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pmt.errors import Error
from pmt.store.blocks import distinct
from pmt.store.local.mapping import forked_read, forked_write
from pmt.store.log import file, records
from pmt.store.log.directory import RecordIndex
from pmt.store.log.file import File
from pmt.store.log.records import Fields

# The segments in use may take so many times the space of their live records, and a few more. At
# that limit the cleaner writes about 1.4 records for each new one. With 1.25 it would write 3.
MAX_SPACE, SPARE_SEGMENTS = 1.5, 4

_PLACE_BITS = 16
_PLACES, _MAX_SEGMENTS = (1 << _PLACE_BITS) - 1, 1 << 24
_CHUNK = 4 << 20  # bytes of records that are read or converted together

# `filled` of a segment's `places` have been written, and `live` of those are their ids' latest.
# `life` counts the times that it has been freed. One that is free has no places.
_SEGMENT = np.dtype([(name, "i8") for name in "offset fields places filled live life".split()])  # noqa: SIM905


class Reading(NamedTuple):
    """Where some ids' records were at one moment. Any thread may `run` it, without a lock."""

    file: File
    ids: np.ndarray
    locations: np.ndarray
    segments: np.ndarray  # a copy of each one's segment
    known_fields: list[Fields]

    def run(self, fields: Fields) -> np.ndarray:
        """The records. They are the ids' only as far as the log says that this `is_intact`."""
        out = np.empty((len(self.ids), records.size_of(fields)), np.uint8)
        for positions, offsets, stored in self._chunks():
            found = self.file.read(offsets, records.size_of(stored))
            if len(bad := offsets[records.ids_of(found) != self.ids[positions]]):
                raise self.file.failure_at(int(bad[0]))
            out[positions] = records.converted(found, stored, fields)
        return out

    def _chunks(self) -> Iterator[tuple[np.ndarray, np.ndarray, Fields]]:
        numbers = self.segments["fields"]
        for number in np.flatnonzero(np.bincount(numbers)).tolist():
            size = records.size_of(stored := self.known_fields[number])
            own = np.flatnonzero(numbers == number)
            offsets = self.segments["offset"][own] + ((self.locations[own] & _PLACES) - 1) * size
            order, step = offsets.argsort(), max(1, _CHUNK // size)
            for chunk in (order[start : start + step] for start in range(0, len(order), step)):
                yield own[chunk], offsets[chunk], stored


class Log:
    """Ids are contiguous int64 arrays. Its caller lets only one thread at a time use it."""

    def __init__(self, file: File, directory: RecordIndex) -> None:
        self.file, self.directory, self.count = file, directory, 0
        self._segments = np.zeros(0, _SEGMENT)
        self._vacant: list[int] = []  # the numbers of the free ones
        self._head = -1  # the one that is being filled
        self._known_fields: list[Fields] = []
        self._occupied = 0.0  # how many segments the live records would fill
        self._taken: set[int] = set()  # offsets in the file
        # How many segments have been freed, as forked children see it and as this process knows.
        self._freed, self._known = memoryview(mmap.mmap(-1, 8)).cast("q"), 0
        weakref.finalize(self, _discard, file, self._taken, self._freed).atexit = False

    @property
    def is_inherited(self) -> bool:
        return os.getpid() != self.file.owner

    def before_write(self) -> None:
        if self.is_inherited:
            raise forked_write()

    def has(self, ids: np.ndarray) -> np.ndarray:
        return self.directory.find(ids) != 0 if self.count else np.zeros(len(ids), bool)

    def locate(self, ids: np.ndarray) -> Reading:
        """Plan to read some ids that it has. They may repeat."""
        locations = self.directory.find(ids)
        segments = self._segments[locations >> _PLACE_BITS]
        return Reading(self.file, ids, locations, segments, self._known_fields)

    def is_intact(self, reading: Reading) -> np.ndarray:
        """For each record, whether nothing can have been written over it since it was located."""
        if self._freed[0] != self._known and self.is_inherited:
            raise forked_read()
        return self._segments["life"][reading.locations >> _PLACE_BITS] == reading.segments["life"]

    def read(self, ids: np.ndarray, fields: Fields) -> np.ndarray:
        reading = self.locate(ids)
        try:
            return reading.run(fields)
        finally:
            self.is_intact(reading)

    def write(self, new: np.ndarray, fields: Fields) -> None:
        """Add or replace the records of distinct ids."""
        self.before_write()
        self.directory.reserve(ids := records.ids_of(new))
        self._clean(len(new) / _places(fields), fields)
        self._append(ids, new, fields)

    def remove(self, ids: np.ndarray) -> int:
        """Forget ids, which may repeat, and say how many it had. This touches no disk."""
        if not len(held := ids[self.has(ids)]):
            return 0
        held = distinct(held)
        self._relocate(held, np.zeros_like(held))
        return len(held)

    def _append(self, ids: np.ndarray, new: np.ndarray, fields: Fields) -> None:
        if fields not in self._known_fields:
            self._known_fields.append(fields)
        number, size = self._known_fields.index(fields), new.shape[1]
        locations, used, done = np.empty_like(ids), [self._head], 0
        try:
            while done < len(new):
                if not (first := self._next_place(number)):
                    used.append(self._open(number))
                    first = 1
                head = self._segments[self._head]
                count = min(len(new) - done, int(head["places"]) - first + 1)
                self.file.write(int(head["offset"]) + (first - 1) * size, new[done : done + count])
                head["filled"] = first - 1 + count
                start = self._head << _PLACE_BITS | first
                locations[done : done + count] = np.arange(start, start + count)
                done += count
            self._relocate(ids, locations)
        finally:
            self._free_if_dead(np.array([each for each in used if each >= 0], np.int64))

    def _next_place(self, fields: int) -> int:
        """The head's first place that lies past its written pages, or 0 if it has none."""
        if self._head < 0 or (head := self._segments[self._head])["fields"] != fields:
            return 0
        size = records.size_of(self._known_fields[fields])
        place = -(-file.whole_pages(int(head["filled"]) * size) // size) + 1
        return place if place <= head["places"] else 0

    def _open(self, fields: int) -> int:
        if not self._vacant:
            if (count := len(self._segments)) == _MAX_SEGMENTS:
                raise Error("a table on Disk takes at most 16 TiB on each shard")
            self._segments = np.append(self._segments, np.zeros(max(1, count), _SEGMENT))
            self._vacant += reversed(range(count, len(self._segments)))
        self._taken.add(offset := self.file.take())
        self._head = self._vacant.pop()
        places, life = _places(self._known_fields[fields]), self._segments["life"][self._head]
        self._segments[self._head] = offset, fields, places, 0, 0, life
        return self._head

    def _relocate(self, ids: np.ndarray, locations: np.ndarray) -> None:
        earlier = self.directory.exchange(ids, locations)
        for sign, each in (1, locations), (-1, earlier):
            numbers, counts = np.unique(each[each != 0] >> _PLACE_BITS, return_counts=True)
            self._segments["live"][numbers] += sign * counts
            self._occupied += sign * float((counts / self._segments["places"][numbers]).sum())
            self.count += sign * int(counts.sum())
        self._free_if_dead(numbers)

    def _free_if_dead(self, numbers: np.ndarray) -> None:
        segments = self._segments
        dead = (segments["live"][numbers] == 0) & (segments["places"][numbers] > 0)
        for number in numbers[dead & (numbers != self._head)].tolist():
            self._freed[0] = self._known = self._known + 1
            segments["life"][number] += 1
            segments["places"][number] = 0
            self._taken.remove(offset := int(segments["offset"][number]))
            self.file.free(offset)
            self._vacant.append(number)

    def _clean(self, incoming: float, fields: Fields) -> None:
        """Before so many segments are written: past the limit, gain as many from the emptiest."""
        limit = MAX_SPACE * self._occupied + SPARE_SEGMENTS
        if not self._taken or len(self._taken) + incoming <= limit:
            return
        places = self._segments["places"]
        gains = np.where(places > 0, 1 - self._segments["live"] / places.clip(1), 0)
        gains[self._head] = 0
        # A segment gives a third at least. One more is gained for the pages that writes pad.
        most = min(len(gains), 3 * int(incoming + 2))
        best = np.argpartition(-gains, most - 1)[:most]
        gained = 0.0
        for number in best[np.argsort(-gains[best])].tolist():
            if gained >= incoming + 1 or gains[number] < 1 - 1 / MAX_SPACE:
                break
            self._move_records(number, fields)
            gained += gains[number]

    def _move_records(self, number: int, fields: Fields) -> None:
        segment = self._segments[number].copy()
        size = records.size_of(stored := self._known_fields[segment["fields"]])
        places = np.arange(segment["filled"])
        found = self.file.read(segment["offset"] + places * size, size)
        ids = records.ids_of(found)
        ids[(ids < 0) | (ids >= self.directory.rows)] = 0  # padding, or an earlier life's bytes
        live = self.directory.find(ids) == (number << _PLACE_BITS | places + 1)
        live &= ids == records.ids_of(found)
        if live.sum() != segment["live"]:
            raise self.file.failure_at(int(segment["offset"]))
        self._append(ids[live], records.converted(found[live], stored, fields), fields)


def _discard(own: File, offsets: set[int], freed: memoryview) -> None:
    if os.getpid() == own.owner:
        freed[0] += 1
        own.discard(offsets)


def _places(fields: Fields) -> int:
    """How many records a segment takes."""
    if (size := records.size_of(fields)) > file.SEGMENT:
        raise Error(
            f"a row and its optimizer state take {size:,} bytes, and a Disk with a cache allows "
            f"{file.SEGMENT:,}; split the table by columns"
        )
    return min(_PLACES, file.SEGMENT // size)
