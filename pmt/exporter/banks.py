"""Stacking a model's tables into banks, and writing them. `pmt.serving.stored` has the layout."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pmt.errors import Error
from pmt.exporter import assembly
from pmt.exporter.quantize import Encoder, Quantizer
from pmt.files import Digest, Location, tree
from pmt.internals import buffers_of, parameters_of
from pmt.serving.stored import LAST_KEY, Array
from pmt.snapshot import PlainTable, identity, plain_name
from pmt.store.base import Snapshot, Table
from pmt.tensor import ManagedTensor, is_table, table_of


class Changes(NamedTuple):
    """A table's share of a delta."""

    written: int
    removed: Tensor  # ascending ids


class Member:
    """A table in a bank. Its weight is managed, or the plain one of torch's own module."""

    shards: list[Snapshot]  # taken once the model has been traced and run
    changes: Changes | None = None  # only in a delta
    base_mark: str | None = None  # likewise
    first_key = 0
    max_error = 0.0

    def __init__(self, name: str, weight: Tensor, quantizer: Quantizer | None) -> None:
        self.name, self.weight, self.encoder = name, weight, Encoder(name, quantizer)
        table: Table = table_of(weight) if isinstance(weight, ManagedTensor) else PlainTable(weight)
        self.table, self.spec, self.held_rows = table, table.spec, table.spec.rows
        self.init = table.init if table.lazy else None
        if self.init:
            self.held_rows = sum(shard.rows for shard in table.store.stats(table, None))
            finite = math.isfinite(self.init.shift + self.init.scale)
            if self.held_rows < self.spec.rows and not finite:
                raise Error(f"the unwritten rows of table '{name}' are not finite")

    @property
    def stored_rows(self) -> int:
        return self.changes.written if self.changes else self.held_rows

    def pieces(self) -> list[assembly.Piece]:
        pieces = assembly.cut(self.shards, self.encoder, self.first_key)
        if sum(piece.rows for piece in pieces) != self.stored_rows:  # as the program was traced for
            raise Error(f"table '{self.name}' changed while it was being exported")
        return pieces


@dataclass(eq=False)
class Bank:
    number: int
    dim: int
    dtype: torch.dtype
    distribution: str | None  # None if its tables are dense
    quantizer: Quantizer | None
    members: list[Member] = field(default_factory=list)

    def arrays(self) -> list[Array]:
        """The rows; their keys, for a lazy bank or a delta; and a delta's removed keys."""
        changes = [member.changes for member in self.members if member.changes]
        keyed = bool(self.distribution or changes)
        count = sum(member.stored_rows for member in self.members) + keyed
        dtype = torch.uint8 if self.quantizer else self.dtype
        width = self.quantizer.packing.width(self.dim) if self.quantizer else self.dim
        arrays = [Array(f"rows{self.number}.bin", dtype, (count, width))]
        if keyed:
            arrays.append(Array(f"keys{self.number}.bin", torch.int64, (count,)))
        if changes:
            count = sum(len(each.removed) for each in changes)
            arrays.append(Array(f"removed{self.number}.bin", torch.int64, (count,)))
        return arrays

    def write(self, folder: Location) -> dict[str, Digest]:
        """Write the arrays, and close the snapshots."""
        (rows, *others), digests = self.arrays(), {}
        tables = [member.pieces() for member in self.members]
        if others:
            last = np.int64(LAST_KEY).tobytes()
            digests[others[0].file], _ = assembly.ArrayFile(folder, others[0], True, last).write(
                tables
            )
        zeros = bytes(rows.shape[1] * rows.dtype.itemsize * bool(others))
        digests[rows.file], errors = assembly.ArrayFile(folder, rows, False, zeros).write(tables)
        for member in self.members:
            member.max_error = max(member.max_error, errors[member.name])
            for shard in member.shards:
                shard.close()
        for array in others[1:]:
            removed = (m.changes.removed + m.first_key for m in self.members if m.changes)
            digests[array.file] = folder.write(array.file, removed, array.nbytes)
        return digests

    def describe(self) -> dict[str, dict[str, Any]]:
        """The manifest's entries for the tables. Their errors are known once they are written."""
        arrays = self.arrays()
        row_bytes = sum(torch.Size(a.shape[1:]).numel() * a.dtype.itemsize for a in arrays[:2])
        return {
            member.name: {
                "rows": member.spec.rows,
                "dim": self.dim,
                "dtype": tree.dtype_name(self.dtype),
                "lazy": member.init is not None,
                "init": member.init and tree.encode(member.init._asdict(), member.name),
                "files": [array.file for array in arrays],
                "first_key": member.first_key,
                "stored_rows": member.stored_rows,
                "removed_rows": len(member.changes.removed) if member.changes else 0,
                "bytes": member.stored_rows * row_bytes,
                "max_error": member.max_error,
            }
            for member in self.members
        }


def find_banks(model: nn.Module, quantizer: Quantizer | None) -> list[Bank]:
    """Gather a model's managed tensors and the plain weights of its embedding modules."""
    banks: dict[tuple[int, torch.dtype, str | None], Bank] = {}
    seen = set()
    for prefix, module in model.named_modules():
        embeds = isinstance(module, nn.Embedding | nn.EmbeddingBag)
        for name, weight in {**vars(module), **buffers_of(module), **parameters_of(module)}.items():
            plain = embeds and name == "weight" and type(weight) is nn.Parameter
            if isinstance(weight, ManagedTensor) and not is_table(weight):
                raise Error(f"'{prefix}.{name}' is a view of a table; clone it to export the model")
            if (plain or isinstance(weight, ManagedTensor)) and identity(weight) not in seen:
                seen.add(identity(weight))
                member = Member(plain_name(f"{prefix}.{name}".lstrip(".")), weight, quantizer)
                kind = member.spec.dim, member.spec.dtype, member.init and member.init.distribution
                members = banks.setdefault(kind, Bank(len(banks), *kind, quantizer)).members
                member.first_key = members[-1].first_key + members[-1].spec.rows if members else 0
                members.append(member)
    return list(banks.values())
