"""What runs on a shard: its share of one export's rows."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pmt.files import Digest
from pmt.files.manifest import Link
from pmt.serving.chain import Chain
from pmt.serving.compiled import CompiledTables
from pmt.serving.shards.ranges import KeyRange, Part
from pmt.store.sharded.outcomes import picklable
from pmt.tensor import retrieval

# The shard's worker owns each share and runs the requests. Loading finds the share here, and so
# runs in another thread, without holding them up.
_shares: weakref.WeakValueDictionary[str, Share] = weakref.WeakValueDictionary()


def on_share(name: str, method: str, *arguments: Any) -> Any:
    return getattr(_shares[name], method)(*arguments)


class Share:
    """It is filled once, by `read` and `apply` or by `back_to`, and then never changes."""

    _chain: Chain

    def __init__(self, name: str, ranges: Mapping[str, KeyRange]) -> None:
        self._ranges, _shares[name] = ranges, self
        self._searched: dict[str, tuple[retrieval.Rows, int]] = {}  # each with its first id

    def read(self, link: Link, verify: bool, scratch: Path | None) -> dict[str, Digest]:
        """Only the caller, who gets the digests of all shards, can tell whether these are right."""
        self._part = Part(link, self._ranges, verify, scratch)
        return self._part.digests

    def apply(self, checksum: str, base: str | None) -> set[str]:
        step = _shares[base]._chain.after if base else Chain.of
        self._chain = step(checksum, vars(self).pop("_part").arrays)
        return self._chain.links()

    def back_to(self, checksum: str, later: str) -> set[str]:
        self._chain = _shares[later]._chain.back_to(checksum)
        return self._chain.links()

    def prepare(self, searched: Mapping[str, Any], quantize: str | None) -> None:
        """Do what the first request would wait for. `searched` has manifest entries of tables."""
        for bank in self._chain.banks.values():
            bank.read(np.empty(0, np.int64))  # compiles
        for name, entry in searched.items():
            bank, first = entry["files"][0], entry["first_key"]
            skipped, own = 0, self._ranges[bank]
            if not self._chain.banks[bank].keys:  # search the table's part as a table of its own
                start, stop = max(first, own.start), min(first + entry["rows"], own.stop)
                if start >= stop:
                    continue
                skipped = start - first
                entry = entry | {"first_key": start - own.origin, "rows": stop - start}
            manifest = {"tables": {name: entry}, "quantize": quantize}
            tables = CompiledTables(manifest, self._chain.banks, [])
            tables.compile()
            self._searched[name] = tables.rows(name), skipped

    def answer(self, method: str, *arguments: Any) -> Any:
        """An error is the answer, since other threads' requests travel in the same message."""
        try:
            return getattr(self, method)(*arguments)
        except Exception as error:
            return picklable(error)

    def fetch(self, keys: Mapping[str, Tensor]) -> list[Sequence[Tensor]]:
        """For each bank: which of the keys have a row, and the bytes of those rows."""
        found: list[Sequence[Tensor]] = []
        for bank, own in keys.items():
            held, rows = self._chain.banks[bank].read(own.numpy() - self._ranges[bank].origin)
            found.append([*map(torch.from_numpy, (held, rows if held.all() else rows[held]))])
        return found

    def held(self, keys: Mapping[str, Tensor]) -> list[Tensor]:
        return [held for held, _ in self.fetch(keys)]

    def search(self, table: str, queries: Tensor, k: int, exclude: Tensor) -> retrieval.TopK | None:
        if table not in self._searched:
            return None
        rows, skipped = self._searched[table]
        exclude = (exclude - skipped).clamp_(min=retrieval.NO_ID)
        scores, ids = retrieval.search(rows, queries, k, exclude)
        return retrieval.TopK(scores, ids.where(ids == retrieval.NO_ID, ids + skipped))
