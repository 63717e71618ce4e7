"""Serving an export before its commit, from only the rows that requests name.

`load_exported` would index every key, copy every delta, and download all of a bucket's files.
Here only `pmt.topk` does that, for the bank that it searches.
"""

import contextlib
import functools
import tempfile
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.export import ExportedProgram

from pmt.exporter.targets import TARGETS
from pmt.exporter.tracing.trace import Traced
from pmt.files import Directory, Location
from pmt.files.parallel import in_parallel
from pmt.serving.compiled import CompiledTables, obstacle
from pmt.serving.files import arrays_of, map_array
from pmt.serving.inputs import Inputs
from pmt.serving.lookups import Finished
from pmt.serving.runtimes import RUNTIMES, Run
from pmt.serving.stored import LAST_KEY, Keys, StoredBank
from pmt.store.base import Ids
from pmt.store.lookup import Lookup
from pmt.tensor.retrieval import TopK

_PAGE = 64 << 10  # bytes, the least that is worth a request to a bucket
_PAGES_PER_REQUEST = 64
_REQUESTS_AT_ONCE = 32


class _Arrays:
    """The arrays of one export. Those in a bucket are copied to sparse files as they are needed."""

    def __init__(self, data: Location, manifest: Mapping[str, Any], scratch: Path) -> None:
        self._data, self._digests = data, manifest["files"]
        self.folder = data.path if isinstance(data, Directory) else scratch
        self._fetched: dict[str, set[int]] = {}  # the pages of each file
        self._files = {each["files"][0]: each["files"] for each in manifest["tables"].values()}
        self.arrays, self.mapped = arrays_of(manifest), functools.cache(self._map)

    def _map(self, file: str) -> Tensor:
        self.fetch(file, np.empty(0, np.int64) if file in self._files else None)
        return map_array(self.folder / file, self.arrays[file])

    def fetch(self, file: str, pages: np.ndarray | None = None) -> None:
        """Make some pages of a file local, or all of it."""
        size = self._digests[file]["bytes"]
        if file not in self._fetched:
            self._data.check_size(file, self._digests[file])
        have = self._fetched.setdefault(file, set())
        if isinstance(self._data, Directory):
            return

        def download(first: int, count: int) -> None:
            data = self._data.read_range(file, first * _PAGE, min(size, (first + count) * _PAGE))
            with (self.folder / file).open("r+b") as local:
                local.seek(first * _PAGE)
                local.write(data)

        with (self.folder / file).open("ab") as local:
            local.truncate(size)
        wanted = range(-(-size // _PAGE)) if pages is None else pages.tolist()
        new = np.array(sorted(set(wanted) - have), np.int64)
        opens = (np.diff(new, prepend=-2) != 1) | (new % _PAGES_PER_REQUEST == 0)
        counts = np.diff(np.flatnonzero(opens), append=len(new))
        runs = zip(new[opens].tolist(), counts.tolist(), strict=True)
        in_parallel(download, runs, _REQUESTS_AT_ONCE)
        have.update(new.tolist())

    def complete(self, bank: str) -> list[Tensor]:
        """All of a bank's arrays."""
        self.fetch(bank)
        return list(map(self.mapped, self._files[bank]))

    def keys(self, bank: str) -> np.ndarray | None:
        """The keys of a bank's rows, unless it has a row for every key."""
        return self.mapped(self._files[bank][1]).numpy() if self._files[bank][1:] else None

    def removes(self, bank: str, keys: np.ndarray) -> np.ndarray:
        removed = self.mapped(self._files[bank][2]).numpy() if self._files[bank][2:] else keys[:0]
        return np.searchsorted(removed, keys) != np.searchsorted(removed, keys, "right")

    def rows(self, bank: str, positions: np.ndarray) -> Tensor:
        matrix = self.mapped(bank)
        if not isinstance(self._data, Directory):
            stride = matrix.shape[1] * matrix.itemsize
            spans = np.append(np.arange(0, stride, _PAGE), stride - 1)
            self.fetch(bank, np.unique((positions[:, None] * stride + spans) // _PAGE))
        return matrix.index_select(0, torch.from_numpy(positions))


class Preview(ABC):
    """Runs the program of an uncommitted export. It is also the `Tables` of that `Program`."""

    def __init__(self, manifest: Mapping[str, Any], traced: Traced) -> None:
        self.manifest, self._program = manifest, traced.program
        self._weights = [each.clone() for each in traced.weights.values()]  # a program may write
        self.inputs = Inputs(manifest["signature"])
        self.counts = traced.counts
        self.has_kernels = obstacle(manifest) is None
        self.given: Sequence[Tensor] = []  # the inputs of the latest request
        self.seen: list[Lookup[str]] = []  # its lookups
        self._tables = manifest["tables"]
        self._wholes: dict[str, Tensor] = {}

    def run_program(self, inputs: Sequence[Tensor]) -> Any:
        """Run the program as `load_exported` would, with pmt's kernels."""
        self.given, self.seen = inputs, []
        return self._program.bind(self, self._weights)(*inputs)

    def start(self, group: int, lookups: Sequence[Lookup[str]]) -> Finished:
        self.seen += lookups
        by_bank = defaultdict(list)
        for lookup in lookups:
            ids, features = ids_by_feature(lookup)
            entries = [self._tables[name] for name in lookup.tables]
            firsts, rows = np.array([(each["first_key"], each["rows"]) for each in entries]).T
            banks = np.array([each["files"][0] for each in entries])
            valid = (ids >= 0) & (ids < rows[features])  # the kernels raise for the others
            for bank in set(banks.tolist()):
                by_bank[bank].append((ids + firsts[features])[valid & (banks == bank)[features]])
        names = {name for lookup in lookups for name in lookup.tables}
        sample = {bank: self._sample(bank, np.concatenate(own)) for bank, own in by_bank.items()}
        return CompiledTables(self._only(names), sample, [lookups]).start(0, lookups)

    def whole(self, table: str) -> Tensor:
        if table not in self._wholes:
            entry = self._tables[table]
            keys = range(entry["first_key"], entry["first_key"] + entry["rows"])
            banks = {entry["files"][0]: self._with_all(entry["files"][0], keys)}
            self._wholes[table] = CompiledTables(self._only({table}), banks, [], {table}).whole(
                table
            )
        return self._wholes[table]

    @abstractmethod
    def search(self, table: str, queries: Tensor, k: int, exclude: Tensor) -> TopK: ...

    def _only(self, tables: set[str]) -> dict[str, Any]:
        return {**self.manifest, "tables": {name: self._tables[name] for name in tables}}

    def _with_all(self, bank: str, keys: range) -> StoredBank:
        return self._sample(bank, np.arange(keys.start, keys.stop))

    @abstractmethod
    def _sample(self, bank: str, keys: np.ndarray) -> StoredBank:
        """A bank with the rows of some keys alone."""


class DraftPreview(Preview):
    """Takes its rows from the draft's files. Make it before the traced weights can change."""

    def __init__(
        self, manifest: Mapping[str, Any], traced: Traced, lowered: ExportedProgram | None
    ) -> None:
        """`lowered` is the program that the draft's target is made from. A delta has none."""
        super().__init__(manifest, traced)
        name = manifest["target"]
        self.target, self._runtime = TARGETS[name], RUNTIMES[name]
        self.target_name = f"the {self._runtime.file} of target={name!r}"
        # That of a model which calls `topk` refuses every request.
        self.has_target = lowered is not None and not traced.program.searched_tables
        self._complete = functools.cache(self._open_complete)
        # Reading that program's file would take as long as tracing it.
        self._module = lowered.module() if lowered and self.target.eager else None
        for name, weight in list(self._module.named_buffers()) if self._module else ():
            setattr(self._module, name, weight.clone())  # they were the model's own

    def open(
        self, chain: Sequence[tuple[Location, Mapping[str, Any]]], stack: contextlib.ExitStack
    ) -> None:
        """`chain` has the files and the manifest of each base, and then those of the draft."""
        scratch = functools.partial(tempfile.TemporaryDirectory, prefix="pmt-")
        self._layers = [_Arrays(*link, Path(stack.enter_context(scratch()))) for link in chain]

    def open_target(self) -> Run:
        """The target's program. It has the rows that `run_program` has named so far."""
        [layer] = self._layers
        for file in () if self.has_kernels else layer.arrays:
            layer.fetch(file)
        arrays = list(map(layer.mapped, layer.arrays))
        if module := self._module:
            return lambda inputs: module(*inputs, *arrays)
        layer.fetch(self._runtime.file)
        return self._runtime.open(layer.folder / self._runtime.file, arrays)

    def read(self, table: str, ids: Tensor) -> Tensor:
        """Rows as they will be served."""
        return self.start(0, [Lookup([table], ids)]).wait()[0]

    def held(self, table: str) -> Ids:
        return self._complete(self._tables[table]["files"][0]).rows(table).ids

    def search(self, table: str, queries: Tensor, k: int, exclude: Tensor) -> TopK:
        return self._complete(self._tables[table]["files"][0]).search(table, queries, k, exclude)

    def _open_complete(self, bank: str) -> CompiledTables:
        """A bank's tables as a server has them, since a search reads every row."""
        first, *deltas = (layer.complete(bank) for layer in self._layers)
        stored = StoredBank.of(*first)
        for arrays in deltas:
            stored = stored.changed(*arrays)
        names = {name for name, entry in self._tables.items() if entry["files"][0] == bank}
        return CompiledTables(self._only(names), {bank: stored}, [])

    def _with_all(self, bank: str, keys: range) -> StoredBank:
        if (layer := self._layers[-1]).keys(bank) is not None:
            return super()._with_all(bank, keys)
        layer.fetch(bank)
        return StoredBank.of(layer.mapped(bank))

    def _locate(self, bank: str, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The layer that has each key's latest row, or -1, and the row's position there."""
        owners, positions = np.full((2, len(keys)), -1)
        for number, layer in enumerate(self._layers):
            own = layer.keys(bank)
            found = keys if own is None else Keys(own).find(keys)
            owners[layer.removes(bank, keys)] = -1
            owners[found >= 0], positions[found >= 0] = number, found[found >= 0]
        return owners, positions

    def _sample(self, bank: str, keys: np.ndarray) -> StoredBank:
        keys = np.unique(keys)
        owners, positions = self._locate(bank, keys)
        keys, positions, owners = keys[owners >= 0], positions[owners >= 0], owners[owners >= 0]
        _, dtype, (_, width) = self._layers[-1].arrays[bank]
        rows = torch.zeros(len(keys) + 1, width, dtype=dtype, device="cpu")
        for number in np.unique(owners).tolist():
            at = np.flatnonzero(owners == number)
            rows[torch.from_numpy(at)] = self._layers[number].rows(bank, positions[at])
        return StoredBank.of(rows, torch.from_numpy(np.append(keys, LAST_KEY)))


def ids_by_feature(lookup: Lookup[str]) -> tuple[np.ndarray, np.ndarray]:
    """A lookup's ids, and for each the position of its table in `lookup.tables`."""
    ids, count = lookup.ids.flatten().long().numpy(), len(lookup.tables)
    positions = np.arange(len(ids))
    if lookup.offsets is None:
        return ids, positions // max(1, len(ids) // count)
    offsets = lookup.offsets.numpy()
    starts = offsets[np.arange(1, count) * ((len(offsets) - 1) // count)]
    return ids, np.searchsorted(starts, positions, "right")
