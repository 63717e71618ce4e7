"""Which shards hold a table, and which of them holds a row.

A table is on a range of n shards. The ith holds rows i, i + n, ... as its own rows 0, 1, ...
"""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from pmt.store.base import Ids, Spec

# Below this size a split saves too little memory to pay for a reply from every shard.
SPLIT_BYTES = 64 << 20


def choose(spec: Spec, by: str, num_shards: int, placed: Iterable[tuple[Spec, range]]) -> range:
    """Spread a table over all shards, or put it on the least loaded one."""
    if by == "row" or (by == "auto" and spec.nbytes > SPLIT_BYTES):
        return range(max(1, min(num_shards, spec.rows)))
    load = [0.0] * num_shards
    for other, shards in placed:
        # Looking a table up costs about the same whatever its size.
        for shard in shards:
            load[shard] += (1 + other.nbytes / SPLIT_BYTES) / len(shards)
    least = load.index(min(load))
    return range(least, least + 1)


def local_spec(spec: Spec, index: int, count: int) -> Spec:
    """The rows that the `index`th of a table's `count` shards holds."""
    rows = len(range(index, spec.rows, count))
    return spec._replace(rows=rows, first=spec.first + index * spec.step, step=spec.step * count)


def route(ids: Ids, shards: range) -> Iterator[tuple[int, np.ndarray | slice, Ids]]:
    """For each shard that has some of `ids`: their positions, and its own numbers for them."""
    n = len(shards)
    if n == 1:
        yield shards[0], slice(None), ids
    elif isinstance(ids, range):
        period = n // math.gcd(ids.step, n)
        for start in range(min(period, len(ids))):
            own = ids[start::period]
            rows = range(own[0] // n, own[-1] // n + 1, own.step // n)
            yield shards[own[0] % n], slice(start, None, period), rows
    else:
        owners = ids % n
        groups = owners.argsort(stable=True).split(torch.bincount(owners, minlength=n).tolist())
        for shard, positions in zip(shards, groups, strict=True):
            if len(positions):
                yield shard, positions.numpy(), ids[positions] // n
