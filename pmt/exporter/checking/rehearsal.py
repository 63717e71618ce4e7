"""Running an export's program on the live model's rows, before any of its files exist.

That shows which rows a request names, and whether the model may safely be given it.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pmt.exporter.banks import Bank
from pmt.exporter.checking.preview import Preview
from pmt.exporter.tracing.trace import Traced
from pmt.serving.stored import LAST_KEY, StoredBank
from pmt.snapshot import PlainTable
from pmt.store.base import Table
from pmt.tensor.retrieval import TopK, search_table


class Rehearsal(Preview):
    def __init__(self, manifest: Mapping[str, Any], traced: Traced, banks: Sequence[Bank]) -> None:
        super().__init__(manifest, traced)
        self._banks = {bank.arrays()[0].file: bank for bank in banks}
        self._members = {member.name: member for bank in banks for member in bank.members}

    def whole(self, table: str) -> Tensor:
        own = self._members[table].table
        if isinstance(own, PlainTable):
            return own.matrix.detach().cpu().contiguous()
        return super().whole(table) if own.buffer is None else own.expose()

    def search(self, table: str, queries: Tensor, k: int, exclude: Tensor) -> TopK:
        return search_table(self._members[table].table, queries, k, exclude)

    def holds(self, table: str, ids: Tensor) -> Tensor:
        """Which ids will have a row in the files. The others read as their initial values."""
        if not (own := self._members[table].table).lazy:
            return own.holds(ids)
        return torch.stack(own.store.visit(partial(_holds, ids.clone()), [own])).any(0)

    def stored_ids(self, count: int) -> dict[str, np.ndarray]:
        """For each table that has rows, `count` of their ids. In a delta, changed ones if known."""
        found = {}
        for name, member in self._members.items():
            own, task = member.table, partial(_sample, count, member.base_mark)
            ask = own.lazy or (member.base_mark and not isinstance(own, PlainTable))
            ids = torch.cat(own.store.visit(task, [own])) if ask else own.sample(count)
            if len(ids):
                found[name] = np.sort(ids.numpy())[np.arange(count) * (len(ids) - 1) // (count - 1)]
        return found

    def _sample(self, bank: str, keys: np.ndarray) -> StoredBank:
        keys, own = np.unique(keys), self._banks[bank]
        parts = []
        for member in own.members:
            first, stop = keys.searchsorted([member.first_key, member.first_key + member.spec.rows])
            if first < stop:
                parts.append(
                    member.table.read(torch.from_numpy(keys[first:stop] - member.first_key))
                )
        last = torch.zeros(1, own.dim, dtype=own.dtype, device="cpu")
        rows = torch.cat([*(part.cpu() for part in parts), last])
        rows = own.quantizer.pack(rows)[0] if own.quantizer else rows
        return StoredBank.of(rows.contiguous(), torch.from_numpy(np.append(keys, LAST_KEY)))


def _holds(ids: Tensor, shard: Table) -> Tensor:
    ours, local = shard.spec.local_ids(ids)
    return ours.masked_scatter(ours, shard.holds(local))


def _sample(count: int, since: str | None, shard: Table) -> Tensor:
    return shard.spec.global_ids(shard.sample(count, since))
