"""Sorts the ids of a lookup by the shard that holds their rows.

Of a table that is spread over m shards, row r is row r // m on one of them, which `rotation`
decides. Both kernels take a lookup's `ids` and `offsets`, and work on the `batch` bags of each of
`features` [k] in turn.
"""

from typing import Any

import numpy as np

from pmt_kernels.compiler import inline, kernel
from pmt_kernels.random import mix64, rotation


@inline
def _locate(id: int, spread: int) -> Any:
    """The shard and the row on it. Unsigned division is the faster kind."""
    row = np.int64(np.uint64(id) // np.uint64(spread))
    shard = id - row * spread + rotation(row, spread)
    return shard - (spread if shard >= spread else 0), row


@kernel
def split_bags(ids: Any, offsets: Any, features: Any, batch: int, spread: int, trace: bool) -> Any:
    """Give each shard its part of every bag.

    Returns the shards' rows one shard after another, each shard's offsets [spread, k * batch + 1]
    into its own rows, and, with `trace`, the position in `ids` that each row came from.
    """
    bounds = np.zeros((spread, len(features) * batch + 1), np.int64)
    cursors = np.zeros(spread, np.int64)
    for k in range(len(features)):
        for bag in range(batch):
            at = features[k] * batch + bag
            for i in range(offsets[at], offsets[at + 1]):
                cursors[_locate(ids[i], spread)[0]] += 1
            for shard in range(spread):
                bounds[shard, k * batch + bag + 1] = cursors[shard]
    total = 0
    for shard in range(spread):
        cursors[shard], total = total, total + cursors[shard]
    rows = np.empty(total, np.int64)
    sources = np.empty(total if trace else 0, np.int64)
    for feature in features:
        for i in range(offsets[feature * batch], offsets[(feature + 1) * batch]):
            shard, row = _locate(ids[i], spread)
            rows[cursors[shard]] = row
            if trace:
                sources[cursors[shard]] = i
            cursors[shard] += 1
    return rows, bounds, sources


@kernel
def distinct_rows(
    ids: Any, offsets: Any, features: Any, batch: int, tables: Any, num_shards: int
) -> Any:
    """Find the rows that a lookup needs, each once.

    `tables` [t, 3] gives each table's number of features, its first shard and its spread, and
    `features` lists those of one table after another. Returns the rows ordered by shard and then
    by table, their counts [num_shards, t], and for each id the position of its row among them.
    """
    total = 0
    for feature in features:
        total += offsets[(feature + 1) * batch] - offsets[feature * batch]
    positions = np.empty(total, np.int64)
    found = np.empty(total, np.int64)
    groups = np.empty(total, np.int64)
    counts = np.zeros(num_shards * len(tables), np.int64)
    seen = done = k = 0
    for t in range(len(tables)):
        own = features[k : k + tables[t, 0]]
        k += len(own)
        size = 0
        for feature in own:
            size += offsets[(feature + 1) * batch] - offsets[feature * batch]
        mask = 1
        while mask < 2 * size:
            mask = 2 * mask + 1
        index = np.zeros(mask + 1, np.int64)  # one more than a position in `found`, or 0
        start = seen
        for feature in own:
            for i in range(offsets[feature * batch], offsets[(feature + 1) * batch]):
                at = mix64(ids[i]) & mask
                while index[at] != 0 and found[index[at] - 1] != ids[i]:
                    at = (at + 1) & mask
                if index[at] == 0:
                    found[seen] = ids[i]
                    seen += 1
                    index[at] = seen
                positions[done] = index[at] - 1
                done += 1
        for j in range(start, seen):
            shard, found[j] = _locate(found[j], tables[t, 2])
            groups[j] = (tables[t, 1] + shard) * len(tables) + t
            counts[groups[j]] += 1
    cursors = np.zeros(len(counts), np.int64)
    for group in range(1, len(counts)):
        cursors[group] = cursors[group - 1] + counts[group - 1]
    rows = np.empty(seen, np.int64)
    for j in range(seen):
        at = cursors[groups[j]]
        cursors[groups[j]] += 1
        rows[at], found[j] = found[j], at
    for i in range(total):
        positions[i] = found[positions[i]]
    return rows, counts.reshape(num_shards, len(tables)), positions
