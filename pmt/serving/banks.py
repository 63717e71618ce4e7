"""An export's tables, stacked into banks so that one lookup can serve many of them.

A bank has tables of one width, dtype and kind of initialiser. The key of a row is its id plus the
rows of the tables before its own. A dense bank is one matrix, indexed by key. A lazy bank holds the
written rows and their sorted keys, and then a last row whose key is above all others. In a
delta, every bank holds its changed rows in that form.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pmt.checkpoint.live import identity, plain_name
from pmt.errors import Error
from pmt.files import Digest, Location, tree
from pmt.internals import buffers_of, parameters_of
from pmt.serving.quantize import Quantizer
from pmt.store.base import Ids, Spec
from pmt.store.blocks import as_tensor, split
from pmt.store.init import Init
from pmt.tensor import ManagedTensor, is_table, table_of

LAST_KEY = 2**63 - 1


class Array(NamedTuple):
    """A matrix or vector in a file of raw values, which the program takes as an input."""

    file: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Changes(NamedTuple):
    """A table's share of a delta, as rising ids."""

    written: Tensor
    removed: Tensor


@dataclass
class Member:
    """A table in a bank. Its weight is a managed tensor, or a stock module's plain one."""

    name: str
    weight: Tensor
    spec: Spec
    init: Init | None  # None if it is dense
    held_rows: int
    first_key: int = 0
    max_error: float = 0.0
    changes: Changes | None = None

    @property
    def stored_rows(self) -> int:
        return len(self.changes.written) if self.changes else self.held_rows

    def mark(self, export: str) -> str:
        """It has the table's name, since two tables could change places."""
        return f"{export}/{self.name}"

    def held(self) -> Ids:
        ids = table_of(self.weight).written() if self.init else range(self.spec.rows)
        if len(ids) != self.held_rows:
            raise Error(f"table '{self.name}' changed while it was being exported")
        return ids

    def stored(self) -> Ids:
        return self.changes.written if self.changes else self.held()

    def read(self, ids: Ids) -> Tensor:
        if isinstance(self.weight, ManagedTensor):
            return table_of(self.weight).read(ids).cpu()
        return self.weight.detach()[as_tensor(ids)].cpu()


@dataclass(eq=False)
class Bank:
    number: int
    dim: int
    dtype: torch.dtype
    distribution: str | None  # None if its tables are dense
    quantizer: Quantizer | None
    members: list[Member] = field(default_factory=list)

    def add(self, member: Member) -> None:
        if self.members:
            member.first_key = self.members[-1].first_key + self.members[-1].spec.rows
        self.members.append(member)

    def arrays(self) -> list[Array]:
        """The rows; their keys, for a lazy bank or a delta; and a delta's removed keys."""
        changes = [member.changes for member in self.members if member.changes]
        keyed = bool(self.distribution or changes)
        count = sum(member.stored_rows for member in self.members) + keyed
        dtype = torch.uint8 if self.quantizer else self.dtype
        width = self.quantizer.width(self.dim) if self.quantizer else self.dim
        arrays = [Array(f"rows{self.number}.bin", dtype, (count, width))]
        if keyed:
            arrays.append(Array(f"keys{self.number}.bin", torch.int64, (count,)))
        if changes:
            count = sum(len(each.removed) for each in changes)
            arrays.append(Array(f"removed{self.number}.bin", torch.int64, (count,)))
        return arrays

    def write(self, folder: Location) -> dict[str, Digest]:
        removed = (m.changes.removed + m.first_key for m in self.members if m.changes)
        contents = zip(self.arrays(), [self._rows(), self._keys(), removed], strict=False)
        return {a.file: folder.write(a.file, blocks, a.nbytes) for a, blocks in contents}

    def blocks(self, member: Member, ids: Ids) -> Iterator[tuple[Ids, Tensor]]:
        """Some of a table's rows, as they are stored."""
        for block in split(ids, self.dim):
            _check_finite(member, block, rows := member.read(block))
            yield block, _quantize(self.quantizer, member, block, rows) if self.quantizer else rows

    def _rows(self) -> Iterator[Tensor]:
        for member in self.members:
            yield from (rows for _, rows in self.blocks(member, member.stored()))
        (_, dtype, (_, width)), *keys = self.arrays()
        if keys:
            yield torch.zeros(width, dtype=dtype, device="cpu")

    def _keys(self) -> Iterator[Tensor]:
        for member in self.members:
            for ids in split(member.stored(), 1):
                yield as_tensor(ids) + member.first_key
        yield torch.tensor([LAST_KEY], device="cpu")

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


def _check_finite(member: Member, ids: Ids, rows: Tensor) -> None:
    """A sum is finite unless a value is not, or it overflows, and takes a tenth of the time."""
    if not rows.sum().isfinite() and not (finite := rows.isfinite().all(1)).all():
        raise Error(
            f"row {int(as_tensor(ids)[~finite][0])} of table '{member.name}' is not finite, as "
            f"happens when training diverges: {rows[~finite][0, :8].tolist()}"
        )


def _quantize(quantizer: Quantizer, member: Member, ids: Ids, rows: Tensor) -> Tensor:
    packed, served = quantizer.pack(rows)
    errors = served.float().sub_(rows).abs_().amax(1)
    if not (finite := errors.isfinite()).all():
        raise Error(
            f"row {int(as_tensor(ids)[~finite][0])} of table '{member.name}' cannot be quantised: "
            f"its values, and their range, must be finite as {tree.dtype_name(quantizer.scale)}"
        )
    member.max_error = max(member.max_error, float(errors.max()))
    return packed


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
                member = _member(plain_name(f"{prefix}.{name}".lstrip(".")), weight)
                kind = member.spec.dim, member.spec.dtype, member.init and member.init.distribution
                banks.setdefault(kind, Bank(len(banks), *kind, quantizer)).add(member)
    return list(banks.values())


def _member(name: str, weight: Tensor) -> Member:
    spec = Spec(weight.shape[0], weight.shape[1], weight.dtype)
    if isinstance(weight, ManagedTensor) and (table := table_of(weight)).lazy:
        written = sum(shard.rows for shard in table.store.stats(table, None))
        if written < spec.rows and not math.isfinite(table.init.shift + table.init.scale):
            raise Error(f"the unwritten rows of table '{name}' are not finite")
        return Member(name, weight, spec, table.init, written)
    return Member(name, weight, spec, None, spec.rows)
