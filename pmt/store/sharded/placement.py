"""Which shards hold a table, and which of them holds a row.

A table is on a range of shards. `Spec` says which rows each of them holds.
"""

import functools
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import torch

from pmt.store.base import Ids, Spec, locate
from pmt.store.blocks import as_tensor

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


@functools.lru_cache(maxsize=4096)
def local_specs(spec: Spec, shards: range) -> Mapping[int, Spec]:
    """The rows that each of a table's shards holds."""
    specs = {s: spec._replace(shard=s - shards.start, shards=len(shards)) for s in shards}
    return {shard: own._replace(rows=own.rows_below(spec.rows)) for shard, own in specs.items()}


def route(ids: Ids, shards: range) -> Iterator[tuple[int, np.ndarray | slice, Ids]]:
    """For each shard that has some of `ids`: their positions, and its own numbers for them."""
    if len(shards) == 1:
        yield shards[0], slice(None), ids
        return
    owners, local = locate(as_tensor(ids), len(shards))
    counts = torch.bincount(owners, minlength=len(shards)).tolist()
    for shard, positions in zip(shards, owners.argsort(stable=True).split(counts), strict=True):
        if len(positions):
            own: Ids = local[positions]
            if isinstance(ids, range) and ids.step == 1:  # a shard has a row of every block
                own = range(int(own[0]), int(own[-1]) + 1)
            yield shard, positions.numpy(), own
