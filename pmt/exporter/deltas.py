"""An earlier export as the base of a delta."""

from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import NamedTuple

import numpy as np
import torch

from pmt.errors import CheckpointError
from pmt.exporter.banks import Bank, Changes
from pmt.files.manifest import Link
from pmt.serving.files import Files
from pmt.serving.stored import StoredBank
from pmt.snapshot import Blocks, Scan, mark_of
from pmt.store.base import Ids, Spec
from pmt.store.blocks import as_tensor, split


class BaseExport:
    def __init__(self, links: list[Link]) -> None:
        self.links, (self._folder, self._manifest) = links, links[-1]

    def check_fits(self, banks: Sequence[Bank], quantize: str | None) -> None:
        """A delta replaces rows by their keys, so every table must be where it was."""
        ours = {name: entry for bank in banks for name, entry in bank.describe().items()}
        theirs, problems = self._manifest["tables"], []
        if quantize != self._manifest["quantize"]:
            problems.append(f"quantize is {quantize!r}, and was {self._manifest['quantize']!r}")
        problems += [f"table '{name}' is new" for name in ours if name not in theirs]
        problems += [f"table '{name}' is gone" for name in theirs if name not in ours]
        for name in ours.keys() & theirs.keys():
            problems += [
                f"table '{name}' has {field}={ours[name][field]}, and had {theirs[name][field]}"
                for field in ("rows", "dim", "dtype", "lazy")
                if ours[name][field] != theirs[name][field]
            ]
        new, old = ({n: (x[n]["files"][0], x[n]["first_key"]) for n in x} for x in (ours, theirs))
        if not problems and new != old:
            problems.append("the tables' order, or their kind of initialiser, has changed")
        if problems:
            raise CheckpointError(
                f"the model does not continue {self._folder}: {problems[0]}; leave base= out"
            )

    def find_changes(self, bank: Bank, mark: str) -> None:
        """Take a snapshot of each table in a bank, against this export."""
        stored = cache(partial(self._open, bank.arrays()[0].file))
        for member in bank.members:
            old = mark_of(self._manifest.get("mark", ""), member.name)
            member.take_snapshot(mark, _ExportedTable(old, member.first_key, stored))
            written = torch.cat([as_tensor(ids) for ids in (range(0), *member.snapshot.written())])
            member.changes = Changes(written, member.snapshot.removed())
            member.encoder.max_error = self._manifest["tables"][member.name]["max_error"]

    def _open(self, rows: str) -> StoredBank:
        banks: dict[str, StoredBank] = {}
        for link in self.links:
            banks = Files(link, bank=rows).verified().banks(banks)
        return banks[rows]


class _ExportedTable(NamedTuple):
    """A snapshot's `Base`. Its bank is opened and verified only if its rows are compared."""

    mark: str
    first_key: int
    open_bank: Callable[[], StoredBank]

    def scan(self, spec: Spec) -> Scan:
        assert spec.shards == 1, "an export is written from whole tables"
        bank, stop = self.open_bank(), self.first_key

        def up_to(row: int) -> Blocks:
            nonlocal stop
            start, stop = stop, self.first_key + row
            for block in split(_keys_between(bank, start, stop), spec.dim):
                held, rows = bank.read(keys := as_tensor(block).numpy())
                if not held.all():
                    keys, rows = keys[held], rows[held]
                yield torch.from_numpy(keys - self.first_key), torch.from_numpy(rows)

        return up_to


def _keys_between(bank: StoredBank, start: int, stop: int) -> Ids:
    """The keys in a range that may have a row. A delta may have removed some of them."""
    if bank.keys is None:
        return range(start, stop)
    layers = [bank.keys.values, *([bank.overlay.keys.values] if bank.overlay else [])]
    found = [keys[slice(*np.searchsorted(keys, [start, stop]))] for keys in layers]
    return torch.from_numpy(reduce(np.union1d, found))
