"""Describing a change to shared tables, so that the shards can see whether all trainers want it."""

from __future__ import annotations

import hashlib
import io
import marshal
from collections.abc import Sequence
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from pmt.store.sharded.table import Change, ShardedTable
from pmt.store.sharded.voting import Proposal


def proposals(change: Change, key: int, shards: range) -> list[Proposal]:
    """Describe a change, with one proposal for each shard.

    Until a table has had a gradient, values are not compared and rank 0's are used, as they are for
    the layers in DistributedDataParallel. From then on, all trainers must give the same values.
    """
    writes = [table for table in change.writes if table.name is None]
    reads: list[ShardedTable] = []
    hasher = _Hasher([table.name for table in (*change.writes, *change.reads)])
    if any(table.trained for table in change.writes):
        reads = [table for table in change.reads if table.name is None and table not in writes]
        hasher.dump(change.terms)
        if own := [(table.spec, table.lazy, table.init) for table in writes + reads]:
            hasher.dump(own)
    digest, numbers = hasher.result()
    return [Proposal(key, digest, numbers, _keys_on(s, reads), _keys_on(s, writes)) for s in shards]


def _keys_on(shard: int, tables: Sequence[ShardedTable]) -> list[int]:
    return [table.key for table in tables if shard in table.shards]


class _Hasher(cloudpickle.Pickler):
    """Hashes some objects, but collects their floats apart, to be compared with a tolerance."""

    def __init__(self, names: list[Any]) -> None:
        self._stream = io.BytesIO()
        # Equal values must give equal bytes, whether or not they are the same object. So neither
        # serialiser may write back-references: hence marshal's version 2, and pickle's fast mode.
        self._stream.write(marshal.dumps(names, 2))
        super().__init__(self._stream)
        self.fast = True
        self._numbers: list[float] = []

    def persistent_id(self, item: Any) -> Any:
        if type(item) is float:
            self._numbers.append(item)
            return "float"
        if isinstance(item, Tensor) and not item.is_floating_point():
            return hashlib.blake2b(item.cpu().contiguous().numpy().tobytes()).hexdigest()
        if isinstance(item, Tensor):
            self._numbers += item.flatten().tolist()
            return f"{item.dtype}{list(item.shape)}"
        return None

    def result(self) -> tuple[bytes, Tensor | None]:
        digest = hashlib.blake2b(self._stream.getvalue(), digest_size=16).digest()
        numbers = self._numbers
        return digest, torch.tensor(numbers, dtype=torch.float64, device="cpu") if numbers else None
