"""Records that are being read for later lookups, while others may use the table.

They enter the cache only if they are still their ids' latest by then.
"""

import collections
import functools
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pmt.store.cache.threads import Ahead
from pmt.store.log import records
from pmt.store.log.log import Log, Reading
from pmt.store.log.records import Fields

_ALWAYS_KEPT, _MAX_KEPT = 4, 64  # batches
_WORTH_A_THREAD = 256  # records


class _Batch(NamedTuple):
    reading: Reading
    fields: Fields
    nbytes: int
    ahead: Ahead


class Prefetched:
    """Ids are distinct and ascending, and the log has them."""

    def __init__(self, log: Log) -> None:
        self._log, self._batches = log, collections.deque[_Batch](maxlen=_MAX_KEPT)

    def start(self, ids: np.ndarray, fields: Fields, limit: int) -> Ahead:
        """Begin to read. The oldest batches are dropped if all would take over `limit` bytes."""
        reading, batches = self._log.locate(ids), self._batches
        ahead = Ahead(functools.partial(reading.run, fields))
        batches.append(_Batch(reading, fields, len(ids) * records.size_of(fields), ahead))
        while len(batches) > _ALWAYS_KEPT and sum([each.nbytes for each in batches]) > limit:
            batches.popleft()
        return ahead

    def take(self, ids: np.ndarray, fields: Fields, meanwhile: Callable[[], None]) -> np.ndarray:
        """The ids' records, from the batches as far as those have them, and else from the log.

        `meanwhile` runs while the disk is busy. It may move records, but not change them.
        """
        out = records.blank(ids, fields)
        lacking = self._fill(out, ids, np.arange(len(ids)), fields)
        if len(lacking) >= _WORTH_A_THREAD:
            self.start(ids[lacking], fields, sys.maxsize)
        meanwhile()
        if len(lacking := self._fill(out, ids, lacking, fields)):
            out[lacking] = self._log.read(ids[lacking], fields)
        return out

    def _fill(
        self, out: np.ndarray, ids: np.ndarray, lacking: np.ndarray, fields: Fields
    ) -> np.ndarray:
        """Copy what the batches have of the `lacking` positions, and give those that remain."""
        for _ in range(len(self._batches) if len(lacking) else 0):
            batch = self._batches.popleft()
            reading, wanted = batch.reading, ids[lacking]
            at = np.searchsorted(reading.ids, wanted).clip(max=len(reading.ids) - 1)
            usable = reading.locations[at] == self._log.directory.find(wanted)
            # A later lookup's batch is not worth waiting for, although it may share a few rows.
            if not (is_ours := 2 * usable.sum() >= len(reading.ids)):
                self._batches.append(batch)
            if usable.any() and batch.fields == fields and (is_ours or batch.ahead.wait(0)):
                found = batch.ahead.result()
                usable &= self._log.is_intact(reading)[at] & (found is not None)
                if usable.any():
                    out[lacking[usable]], lacking = found[at[usable]], lacking[~usable]
        return lacking
