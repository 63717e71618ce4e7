"""Running a program's lookups on rows that are fetched from shards."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from pmt.serving.compiled import CompiledTables
from pmt.serving.lookups import ids_by_table
from pmt.serving.program import Program
from pmt.serving.stored import StoredBank
from pmt.store.lookup import Lookup, Pending
from pmt.tensor import retrieval


class RemoteBanks(Protocol):
    def fetch(self, keys: Mapping[str, np.ndarray]) -> dict[str, StoredBank]: ...

    def empty_banks(self) -> dict[str, StoredBank]: ...

    def search(
        self, table: str, queries: Tensor, k: int, exclude: Tensor
    ) -> list[retrieval.TopK]: ...


class FetchedTables:
    """A `Tables` that makes one round trip for each group of lookups, and one for each search."""

    def __init__(self, manifest: Mapping[str, Any], banks: RemoteBanks, program: Program) -> None:
        self._entries, self._quantize = manifest["tables"], manifest["quantize"]
        self._banks, self._strict = banks, True
        self._planned = CompiledTables(manifest, banks.empty_banks(), program.groups)
        self._wholes = {}
        for name in program.whole_tables:
            ids = torch.arange(self._entries[name]["rows"], device="cpu")
            (self._wholes[name],) = self.start(0, [Lookup([name], ids)]).wait()

    def compile(self) -> None:
        self._planned.compile()

    def lenient(self) -> FetchedTables:
        tables = copy.copy(self)
        tables._strict = False
        return tables

    def whole(self, table: str) -> Tensor:
        return self._wholes[table]

    def start(self, group: int, lookups: Sequence[Lookup[str]]) -> Pending:
        """Bad ids and offsets are left to the kernels, which raise as they do for local rows."""
        entries, keys = {}, defaultdict(list)
        for lookup in lookups:
            for name, ids in zip(lookup.tables, ids_by_table(lookup), strict=True):
                entry = entries[name] = self._entries[name]
                valid = ids[(ids >= 0) & (ids < entry["rows"])]
                keys[entry["files"][0]].append(valid + entry["first_key"])
        banks = self._banks.fetch({bank: _distinct(own) for bank, own in keys.items()})
        tables = CompiledTables({"tables": entries, "quantize": self._quantize}, banks, [lookups])
        return (tables if self._strict else tables.lenient()).start(0, lookups)

    def search(self, table: str, queries: Tensor, k: int, exclude: Tensor) -> retrieval.TopK:
        retrieval.check_excluded(exclude, f"table '{table}'", self._entries[table]["rows"])
        return retrieval.merge(self._banks.search(table, queries.detach(), k, exclude), k)


def _distinct(parts: Sequence[np.ndarray]) -> np.ndarray:
    keys = np.sort(np.concatenate(parts))  # several times as fast as `np.unique`
    return keys[np.diff(keys, prepend=-1) != 0]
