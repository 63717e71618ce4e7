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

from pmt.store.sharded.polls import Ballot
from pmt.store.sharded.team import Change, SharedTable


def ballots(change: Change, key: int, shards: range) -> list[Ballot]:
    """One for each shard.

    Until a table has had a gradient, the first trainer's values hold, as they do for the layers
    in DistributedDataParallel. From then on, all trainers must want the same.
    """
    writes = [table for table in change.writes if table.name is None]
    reads: list[SharedTable] = []
    outline = _Outline([table.name for table in (*change.writes, *change.reads)])
    if any(table.trained for table in change.writes):
        reads = [table for table in change.reads if table.name is None and table not in writes]
        outline.dump(change.terms)
        if own := [(table.spec, table.lazy, table.init) for table in writes + reads]:
            outline.dump(own)
    digest, numbers = outline.result()
    return [Ballot(key, digest, numbers, _on(s, reads), _on(s, writes)) for s in shards]


def _on(shard: int, tables: Sequence[SharedTable]) -> list[int]:
    return [table.key for table in tables if shard in table.shards]


class _Outline(cloudpickle.Pickler):
    """A digest of some objects, with their floats set aside."""

    def __init__(self, names: list[Any]) -> None:
        self._stream = io.BytesIO()
        self._stream.write(marshal.dumps(names, 2))  # that version ignores which objects are one
        super().__init__(self._stream)
        self.fast = True  # and so does this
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
