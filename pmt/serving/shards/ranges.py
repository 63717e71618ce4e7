"""Which range of a bank's keys each shard holds, and reading that part of an export's files."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from pmt.errors import CheckpointError
from pmt.files import Digest, Location
from pmt.files.location import digested
from pmt.files.manifest import Link
from pmt.serving.files import arrays_of, banks_of, map_array
from pmt.serving.folder import FORMAT
from pmt.serving.stored import LAST_KEY, MAX_KEYS, Array

_KEYS_AT_ONCE = 512  # a search reads single keys until so few are left
_MIN_SAMPLE = 8  # keys for each shard; fewer say little about where later ones will fall


class KeyRange(NamedTuple):
    """The keys of a bank that one shard holds. The last shard's stop at `LAST_KEY`."""

    start: int
    stop: int
    origin: int  # what the shard takes from a key. A dense bank's rows are found by position.


def split_banks(links: Sequence[Link], shards: int) -> dict[str, list[KeyRange]]:
    """Give the shards equal numbers of a chain's rows, as far as its largest link tells."""
    ranges, tables = {}, links[0][1]["tables"].values()
    for bank, files in banks_of(links[0][1]).items():
        size = max(each["first_key"] + each["rows"] for each in tables if each["files"][0] == bank)
        counts = [arrays_of(manifest)[bank].shape[0] for _, manifest in links]
        is_dense, count = len(files) == 1, max(counts)
        if is_dense and counts[0] < size:
            raise ValueError("a table does not fit its array")
        cuts = [size * shard // shards for shard in range(1, shards)]
        if not is_dense and count > _MIN_SAMPLE * shards:
            link = links[counts.index(count)]
            data, name = FORMAT.files_of(*link), banks_of(link[1])[bank][1]
            data.check_size(name, link[1]["files"][name])
            positions = (count * shard // shards for shard in range(1, shards))
            cuts = sorted(min(max(0, int(_keys(data, name, at, 1)[0])), size) for at in positions)
        bounds = zip([0, *cuts], [*cuts, LAST_KEY], strict=True)
        ranges[bank] = [KeyRange(start, stop, start * is_dense) for start, stop in bounds]
    return ranges


def _keys(data: Location, name: str, position: int, count: int) -> np.ndarray:
    return np.frombuffer(data.read_range(name, 8 * position, 8 * (position + count)), np.int64)


class Part:
    """One shard's part of the banks of one export, mapped but not yet verified."""

    def __init__(
        self, link: Link, ranges: Mapping[str, KeyRange], verify: bool, scratch: Path | None
    ) -> None:
        """Without `verify`, rows get no digest. Those from a bucket go to files in `scratch`."""
        folder, manifest = link
        self._data, self._scratch = FORMAT.files_of(*link), scratch
        self._data.check_configured()
        self.digests: dict[str, Digest] = {}  # the shards' parts of a file follow one another
        self.arrays: dict[str, list[Tensor]] = {}
        described = arrays_of(manifest)
        for bank, names in banks_of(manifest).items():
            for name in names:
                self._data.check_size(name, manifest["files"][name])
            rows, *lists = (described[name] for name in names)
            self.arrays[bank] = self._bank(ranges[bank], verify, rows, *lists)
        if self._data == folder:
            FORMAT.check_current(folder, manifest)

    def _bank(
        self,
        own: KeyRange,
        verify: bool,
        rows: Array,
        keys: Array | None = None,
        removed: Array | None = None,
    ) -> list[Tensor]:
        if keys is None:
            return [self._map(rows, range(rows.shape[0])[own.start : own.stop], 0, verify)]
        span = self._span(keys, own)
        if len(span) >= MAX_KEYS:
            raise CheckpointError(f"it would hold over {MAX_KEYS:,} rows of a bank; add shards")
        extra = int(own.stop != LAST_KEY)  # the next shard's first row stands in for the last one
        found = [self._map(rows, span, extra, verify), self._map(keys, span, extra, True)]
        self._localise(keys, found[1][:-1], own)
        found[1][-1] = LAST_KEY
        if removed is not None:
            found.append(self._map(removed, self._span(removed, own), 0, True))
            self._localise(removed, found[2], own)
        return found

    def _span(self, array: Array, own: KeyRange) -> range:
        """The positions of a shard's keys in a sorted file."""
        start = self._position(array, own.start) if own.start else 0
        stop = array.shape[0] if own.stop == LAST_KEY else self._position(array, own.stop)
        return range(start, max(start, stop))

    def _position(self, array: Array, key: int) -> int:
        blocks = range(0, array.shape[0], _KEYS_AT_ONCE)
        if not blocks:
            return 0
        after = bisect_left(blocks, key, 1, key=lambda at: _keys(self._data, array.file, at, 1)[0])
        start = blocks[after - 1]
        return start + int(_keys(self._data, array.file, start, _KEYS_AT_ONCE).searchsorted(key))

    def _map(self, array: Array, span: range, extra: int, verify: bool) -> Tensor:
        """Map a span of rows and some `extra` ones, which are left out of the digest."""
        part = array._replace(shape=(len(span) + extra, *array.shape[1:]))
        if not 0 <= span.start <= array.shape[0] - part.shape[0]:
            raise self._out_of_order(array)
        start = span.start * array._replace(shape=array.shape[1:]).nbytes
        with self._data.part_on_disk(array.file, start, start + part.nbytes, self._scratch) as at:
            mapped = map_array(at[0], part, at[1])
        if verify:
            self.digests[array.file] = digest = Digest(bytes=0, crc32=0)
            list(digested([mapped[: len(span)]], digest))
        return mapped

    def _localise(self, array: Array, keys: Tensor, own: KeyRange) -> None:
        if len(keys) and not own.start <= int(keys.min()) <= int(keys.max()) < own.stop:
            raise self._out_of_order(array)
        if own.origin:
            keys -= own.origin

    def _out_of_order(self, array: Array) -> CheckpointError:
        return CheckpointError(f"{self._data}/{array.file} is damaged: its keys are out of order")


def check_digests(link: Link, by_shard: Sequence[Mapping[str, Digest]]) -> None:
    """Verify each file from the digests of its parts."""
    data, files = FORMAT.files_of(*link), dict[str, Any](link[1]["files"])
    for name in by_shard[0]:
        data.check_parts(name, files[name], [digests[name] for digests in by_shard])
