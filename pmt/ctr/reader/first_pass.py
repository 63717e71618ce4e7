"""The first pass over a log, which counts and samples its rows and takes their checksum."""

import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32, crc32_combine

from pmt.ctr.batch import MAX_IDS, LogBatch, rebatch
from pmt.ctr.reader.sample import RowSample, RowSampler

_GROUP_ROWS = 4096  # checkpoints hold the checksum, so this cannot change


class Survey(NamedTuple):
    rows: int
    positives: int
    checksum: int  # of the values read, so it does not depend on how they were saved
    sample: RowSample


def survey(
    blocks: Iterable[LogBatch],
    advance: Callable[[int], None],
    sampler: RowSampler,
    see_labels: Callable[[np.ndarray], None] = lambda labels: None,
) -> Survey:
    """The checksum is the CRC-32 of the four arrays of each batch of `_GROUP_ROWS` rows.

    Such a batch may have too many ids to hold, so the CRC is combined from those of its parts.
    """
    rows = positives = checksum = 0
    parts: list[list[tuple[int, int]]] = []  # for each part, the CRC and size of each array
    lengths: list[np.ndarray] = []
    for batch in rebatch(blocks, itertools.count(0, _GROUP_ROWS), MAX_IDS):
        arrays = batch.labels, batch.dense.ravel(), *batch.ids_by_feature()
        parts.append([(crc32(values.data), values.nbytes) for values in arrays])
        lengths.append(batch.lengths())
        rows, positives = rows + len(batch), positives + int(batch.labels.sum())
        sampler.add(batch)
        see_labels(batch.labels)
        advance(len(batch))
        if rows % _GROUP_ROWS == 0:
            checksum, parts, lengths = _extended(checksum, parts, lengths), [], []
    if parts:
        checksum = _extended(checksum, parts, lengths)
    return Survey(rows, positives, checksum, sampler.result())


def _extended(checksum: int, parts: list[list[tuple[int, int]]], lengths: list[np.ndarray]) -> int:
    for crc, size in itertools.chain.from_iterable(zip(*parts, strict=True)):
        checksum = crc32_combine(checksum, crc, size)
    offsets = np.concatenate([[0], np.concatenate(lengths, axis=1).cumsum()])
    return crc32(offsets.data, checksum)
