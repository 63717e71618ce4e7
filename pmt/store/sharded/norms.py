"""The norms of gradients on shards, with one message to each shard for all of them."""

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor

from pmt.store.sharded.session import Session
from pmt.store.sharded.table import ShardedTable, keys_by_shard


class Norms:
    """A loop that takes one gradient's norm will take the others' next, so they are fetched too.

    They are kept only until the next call to a shard, since any call may change a gradient.
    """

    def __init__(self) -> None:
        self._latest: tuple[object, dict[int, float]] = None, {}

    def of(self, session: Session, tables: Sequence[ShardedTable], order: float) -> Tensor:
        keys, epoch = session.keys_of(tables), session.epoch
        valid_for, known = self._latest
        if valid_for != (session, epoch, order) or not known.keys() >= {*keys.values()}:
            known = _fetch(session, [*dict.fromkeys([*tables, *_take_unread(session)])], order)
            self._latest = (session, epoch + 1, order), known
        return torch.tensor([known[keys[t]] for t in tables], dtype=torch.float64, device="cpu")


def _take_unread(session: Session) -> list[ShardedTable]:
    """Gradients of 16 bits are left alone, since summing them rounds them."""
    tables = []
    with contextlib.suppress(KeyError):  # not a loop over the set, to which other threads may add
        while True:
            tables.append(session.unread.pop())
    return [
        table
        for table in tables
        if table.sparse and table.spec.dtype.itemsize > 2 and not table.row_changes
    ]


def _fetch(session: Session, tables: Sequence[ShardedTable], order: float) -> dict[int, float]:
    by_shard = keys_by_shard((all_keys := session.keys_of(tables)).items())
    replies = session.call([(shard, ("norms", keys, order)) for shard, keys in by_shard.items()])
    columns = {key: number for number, key in enumerate(all_keys.values())}
    parts = torch.zeros(len(session.shards), len(tables), dtype=torch.float64, device="cpu")
    for (shard, keys), reply in zip(by_shard.items(), replies, strict=True):
        parts.numpy()[shard, [columns[key] for key in keys]] = reply
    return dict(zip(columns, torch.linalg.vector_norm(parts, order, dim=0).tolist(), strict=True))
