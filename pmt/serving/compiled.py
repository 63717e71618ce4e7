"""A program's lookups by pmt's kernels: one launch for a group's tables of each format."""

from __future__ import annotations

import copy
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pmt.files import schema, tree
from pmt.serving.lookups import BAD_OFFSETS, Arguments, Lookup, bad_id
from pmt.serving.stored import MAX_KEYS, PACKINGS, StoredBank
from pmt.store.base import Spec, wide_dtype
from pmt.store.init import ZEROS
from pmt.store.local.backward import MODES
from pmt.store.local.columns import table_record
from pmt.store.local.compiled import threads_for
from pmt_kernels import compiler, rows, serving, threads
from pmt_kernels.records import Packed

_INT64 = torch.int64
_FEATURE_FIELDS = serving.FEATURE.itemsize // 8


def _format(entry: Mapping[str, Any], quantize: str | None) -> rows.Format | None:
    bits = 8 // PACKINGS[quantize].per_byte if quantize else 0
    return rows.row_format(entry["dtype"], entry["dim"], bits)


def obstacle(manifest: Mapping[str, Any]) -> str | None:
    """Why the kernels cannot serve an export's tables on this machine, if so."""
    for name, entry in manifest["tables"].items():
        if _format(entry, manifest["quantize"]) is None:
            return f"pmt has no kernels for table '{name}', of {entry['dtype']}, on this CPU"
    for each in manifest["arrays"]:
        if each["file"].startswith("keys") and each["shape"][0] > MAX_KEYS:
            return f"its lazy tables of one width hold more than {MAX_KEYS:,} rows"
    return None


class _Table:
    """A STORED record, and all that it points to."""

    def __init__(self, entry: Mapping[str, Any], quantize: str | None, bank: StoredBank) -> None:
        self.spec = Spec(entry["rows"], entry["dim"], tree.dtype_named(entry["dtype"]))
        self.format, self.bank, self.first_key = _format(entry, quantize), bank, entry["first_key"]
        self.is_matrix = not (quantize or bank.keys or bank.overlay)
        dim, size = self.spec.dim, self.spec.dtype.itemsize
        if bank.stride != (PACKINGS[quantize].width(dim) if quantize else dim * size) or not (
            bank.keys or 0 <= self.first_key <= len(bank.rows) - self.spec.rows
        ):
            raise ValueError("a table does not fit its array")
        init = schema.decode_init(entry["init"]) if entry["lazy"] else ZEROS
        self._initial, overlay = Packed(table_record(self.spec, init)), bank.overlay
        self._record = Packed(
            serving.pack_stored(
                rows=self.spec.rows,
                first_key=self.first_key,
                data=bank.rows.data_ptr(),
                stride=bank.stride,
                index=bank.keys.index if bank.keys else 0,
                overlay=overlay.keys.index if overlay else 0,
                addresses=overlay.addresses.ctypes.data if overlay else 0,
                initial=self._initial.address,
            )
        )
        self.address = self._record.address


class _Group(NamedTuple):
    # For each lookup: whether it pools, its features, its offsets beyond one for each bag, the
    # width of its output, and an empty tensor of that dtype.
    calls: list[tuple[bool, int, int, int, Tensor]]
    launches: dict[Any, array[int]]  # FEATURE records by their format


class CompiledTables:
    """It never changes, so any number of threads may use it."""

    def __init__(
        self,
        manifest: Mapping[str, Any],
        banks: Mapping[str, StoredBank],
        groups: Iterable[Iterable[Lookup]],
        whole_tables: Iterable[str] = (),
    ) -> None:
        """`banks` go by the name of their file of rows."""
        self._tables = {
            name: _Table(entry, manifest["quantize"], banks[entry["files"][0]])
            for name, entry in manifest["tables"].items()
        }
        self._strict = True
        self._groups = list(map(self._plan, groups))
        self._wholes = {name: self._matrix(name) for name in whole_tables}

    def _plan(self, lookups: Iterable[Lookup]) -> _Group:
        group = _Group([], defaultdict(lambda: array("q")))
        for call, (kind, names, mode, padding_idx, has_last) in enumerate(lookups):
            tables = [self._tables[name] for name in names]
            *columns, width = accumulate((table.spec.dim for table in tables), initial=0)
            if kind == "stack":
                columns, width = [0] * len(tables), tables[0].spec.dim
            rule = MODES[mode], -1 if padding_idx is None else padding_idx, kind == "features"
            for number, (table, column) in enumerate(zip(tables, columns, strict=True)):
                feature = table.address, call, number, column, width, kind == "stack", *rule
                group.launches[table.format].extend(feature)
            like = torch.empty(0, dtype=tables[0].spec.dtype, device="cpu")
            group.calls.append((kind in ("bags", "features"), len(tables), has_last, width, like))
        return group

    def _matrix(self, name: str) -> Tensor:
        table = self._tables[name]
        if table.is_matrix:
            return table.bank.rows.narrow(0, table.first_key, table.spec.rows)
        ids = torch.arange(table.spec.rows, device="cpu")
        return self._run(self._plan([Lookup("rows", [name])]), [(ids, None, None)])[0]

    def compile(self) -> None:
        for table in self._tables.values():
            compiler.entry_points(serving.serve, table.format)

    def lenient(self) -> CompiledTables:
        """Tables that give zeros for bad input, with which a program can run on any."""
        tables = copy.copy(self)
        tables._strict = False
        return tables

    def whole(self, table: str) -> Tensor:
        return self._wholes[table]

    def look_up(self, group: int, arguments: Sequence[Arguments]) -> list[Tensor]:
        return self._run(self._groups[group], arguments)

    def _run(self, group: _Group, arguments: Sequence[Arguments]) -> list[Tensor]:
        fields, outs, kept, work = [0, 0], [], [], 0  # the faults, and then the CALL records
        for (pools, features, spare, width, like), (ids, offsets, weights) in zip(
            group.calls, arguments, strict=True
        ):
            ids = (ids if ids.dtype is _INT64 else ids.long()).contiguous()
            given = count = ids.numel()
            batch, bounds, scales = count // features, 0, 0
            if offsets is not None:
                offsets = (offsets if offsets.dtype is _INT64 else offsets.long()).contiguous()
                bounds, given = offsets.data_ptr(), offsets.numel()
                batch, rest = divmod(given - spare, features)
                if rest or batch < 0:
                    raise ValueError(BAD_OFFSETS)
            elif pools:
                given = batch = ids.shape[0]
            if weights is not None:
                if weights.shape != ids.shape:
                    raise ValueError("per_sample_weights need the shape of the ids")
                weights = weights.to(wide_dtype(like.dtype)).contiguous()
                scales = weights.data_ptr()
            out = like.new_empty((batch, width) if pools else (*ids.shape, width))
            fields += ids.data_ptr(), count, bounds, given, batch, scales, out.data_ptr()
            work += count + batch * features
            outs.append(out)
            kept.append((ids, offsets, weights))
        record, count = array("q", fields), threads_for(work)
        faults = _at(record)
        for format, own in group.launches.items():
            size = len(own) // _FEATURE_FIELDS
            job = serving.pack_request(
                features=_at(own), count=size, calls=faults + 16, faults=faults
            )
            threads.run(serving.serve, count, format, job)
        if not (record[0] or record[1]):
            return outs
        if not self._strict:
            return [out.zero_() for out in outs]
        if record[0]:
            raise ValueError(BAD_OFFSETS)
        name = next(name for name, table in self._tables.items() if table.address == record[1])
        raise IndexError(bad_id(name, self._tables[name].spec.rows))


def _at(records: array[int]) -> int:
    return records.buffer_info()[0]
