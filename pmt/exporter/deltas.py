"""An earlier export as the base of a delta."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pmt.errors import CheckpointError
from pmt.exporter.assembly import on_each
from pmt.exporter.banks import Bank, Changes
from pmt.exporter.quantize import Encoder
from pmt.files.manifest import Link
from pmt.files.parallel import in_parallel
from pmt.serving.files import Files
from pmt.serving.folder import FORMAT
from pmt.serving.stored import StoredBank
from pmt.snapshot import Blocks, compare, mark_of
from pmt.store.base import Ids, Snapshot
from pmt.store.blocks import as_tensor, split


class _Comparison(NamedTuple):
    """One shard of a table whose journal cannot tell what has changed."""

    shard: Snapshot
    encoder: Encoder
    keys: range  # of the whole table

    def run(self, bank: StoredBank) -> None:
        spec, first, stop = self.shard.spec, self.keys.start, 0

        def up_to(row: int) -> Blocks:
            nonlocal stop
            span, stop = self.keys[stop * spec.shards : row * spec.shards], row
            for block in split(_keys_between(bank, span.start, span.stop), spec.dim):
                ids = (keys := as_tensor(block)) - first
                if spec.shards > 1:
                    ours, ids = spec.local_ids(ids)
                    keys = keys[ours]
                held, rows = bank.read(keys.numpy())
                if not held.all():
                    ids, rows = ids[torch.from_numpy(held)], rows[held]
                if len(ids):
                    yield ids, torch.from_numpy(rows)

        compare(self.shard, up_to, lambda ids, rows: self.encoder(spec, ids, rows)[0])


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

    def mark_of(self, table: str) -> str:
        return mark_of(self._manifest.get("mark", ""), table)

    def find_changes(self, bank: Bank) -> None:
        """Have the snapshots of a bank's tables select what differs from this export."""
        by_process: dict[int, list[_Comparison]] = {}
        for member in bank.members:
            keys = range(member.first_key, member.first_key + member.spec.rows)
            for shard in (shard for shard in member.shards if not shard.journaled):
                work = _Comparison(shard, member.encoder, keys)
                by_process.setdefault(shard.process, []).append(work)

        def compare_there(work: list[_Comparison]) -> None:
            shard, task = work[0].shard, partial(_compare, self.links, bank.arrays()[0].file, work)
            if shard.process and shard.run(partial(_can_read, self.links)):
                return shard.run(task)
            task(None)

        in_parallel(compare_there, zip(by_process.values()), len(by_process))
        for member in bank.members:
            counts, removed = zip(*on_each(member.shards, _changes), strict=True)
            member.changes = Changes(sum(counts), torch.cat(removed).sort().values)
            member.max_error = self._manifest["tables"][member.name]["max_error"]


def _can_read(links: list[Link], _: object) -> bool:
    """An export's files have fixed names, so only its manifest tells it from another."""
    for folder, manifest in links:
        if not FORMAT.files_of(folder, manifest).can_read([*manifest["files"]]):
            return False
        try:
            FORMAT.check_current(folder, manifest)
        except CheckpointError:
            return False
    return True


def _compare(links: list[Link], rows: str, work: Sequence[_Comparison], _: object) -> None:
    banks: dict[str, StoredBank] = {}
    for link in links:
        banks = Files(link, bank=rows).verified().banks(banks)
    for each in work:
        each.run(banks[rows])


def _changes(shard: Snapshot) -> tuple[int, Tensor]:
    return len(shard.written()), shard.spec.global_ids(shard.removed())


def _keys_between(bank: StoredBank, start: int, stop: int) -> Ids:
    """The keys in a range that may have a row. A delta may have removed some of them."""
    if bank.keys is None:
        return range(start, stop)
    layers = [bank.keys.values, *([bank.overlay.keys.values] if bank.overlay else [])]
    found = [keys[slice(*np.searchsorted(keys, [start, stop]))] for keys in layers]
    return torch.from_numpy(reduce(np.union1d, found))
