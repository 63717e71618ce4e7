"""What a delta export has to store, given its base."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pmt.errors import CheckpointError
from pmt.files import Location
from pmt.serving.banks import Bank, Changes, Member
from pmt.serving.files import Files, apply_delta, full_banks
from pmt.serving.folder import FORMAT, files_of, read_manifest
from pmt.serving.stored import StoredBank
from pmt.store.blocks import as_tensor
from pmt.tensor import table_of


class Base:
    def __init__(self, base: Location, folder: Location) -> None:
        FORMAT.check_reaches(folder, base)
        self._links = FORMAT.chain(base, read_manifest(base))
        self.reference = FORMAT.refer(folder, self._links)
        self._folder, self._manifest = self._links[-1]

    def files(self) -> list[tuple[Location, dict[str, Any]]]:
        """Where the files of each export in the chain are, with its manifest."""
        return [(files_of(*link), link[1]) for link in self._links]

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
        if not problems and any(_place(ours[name]) != _place(theirs[name]) for name in ours):
            problems.append("the tables' order, or their kind of initialiser, has changed")
        if problems:
            raise CheckpointError(
                f"the model does not continue {self._folder}: {problems[0]}; leave base= out"
            )

    def find_changes(self, bank: Bank, mark: str) -> None:
        """A lazy table that remembers the base's mark knows them. Any other is compared with it."""
        stored = cache(partial(self._open, bank.arrays()[0].file))
        old = self._manifest.get("mark", "")
        for member in bank.members:
            recorded = None
            if member.init:
                recorded = table_of(member.weight).changes(member.mark(old), member.mark(mark))
            member.changes = Changes(*recorded) if recorded else _compare(bank, member, stored())
            member.max_error = self._manifest["tables"][member.name]["max_error"]

    def _open(self, rows: str) -> StoredBank:
        first, *deltas = self._links
        banks = full_banks(Files(*first, bank=rows).verified())
        for link in deltas:
            banks = apply_delta(banks, Files(*link, bank=rows).verified())
        return banks[rows]


def _place(entry: Mapping[str, Any]) -> tuple[str, int]:
    return entry["files"][0], entry["first_key"]


def _compare(bank: Bank, member: Member, base: StoredBank) -> Changes:
    """The rows whose bytes differ, once they are quantised. This is exact whatever has happened."""
    none, held, first = torch.empty(0, dtype=torch.int64), member.held(), member.first_key
    written: list[Tensor] = [none]
    for ids, rows in bank.blocks(member, held):
        known, before = base.read((as_tensor(ids) + first).numpy())
        differs = (rows.contiguous().view(torch.uint8).numpy() != before).any(1)
        written.append(as_tensor(ids)[torch.from_numpy(differs | ~known)])
    if not member.init:
        return Changes(torch.cat(written), none)
    before = base.held(first, first + member.spec.rows) - first
    removed = np.setdiff1d(before, as_tensor(held).numpy(), assume_unique=True)
    return Changes(torch.cat(written), torch.from_numpy(removed))
