"""Running a program's lookups with pmt's kernels: one launch for each group and row format."""

from __future__ import annotations

import copy
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pmt.files import schema, tree
from pmt.serving.lookups import BAD_OFFSETS, NO_IDS, Finished, bad_id, ids_by_table, is_stacked
from pmt.serving.stored import MAX_KEYS, PACKINGS, StoredBank
from pmt.store.base import Ids, Spec, wide_dtype
from pmt.store.blocks import as_tensor
from pmt.store.init import ZEROS
from pmt.store.local.backward import MODES
from pmt.store.local.columns import table_record
from pmt.store.local.compiled import threads_for
from pmt.store.lookup import Lookup
from pmt.tensor import retrieval
from pmt_kernels import compiler, rows, serving, threads
from pmt_kernels.records import Packed

_INT64 = torch.int64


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


class _StoredTable:
    """A STORED record, and all that it points to."""

    def __init__(self, entry: Mapping[str, Any], quantize: str | None, bank: StoredBank) -> None:
        self.spec = Spec(entry["rows"], entry["dim"], tree.dtype_named(entry["dtype"]))
        self.format, self.bank, self.first_key = _format(entry, quantize), bank, entry["first_key"]
        self._is_plain = not (quantize or bank.overlay)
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

    def _positions(self, keys: np.ndarray) -> slice:
        """Where the table's own are among some sorted keys."""
        return slice(*keys.searchsorted([self.first_key, self.first_key + self.spec.rows]))

    @cached_property
    def held(self) -> Ids:
        """The rising ids that have a stored row."""
        if not self.bank.keys:
            return range(self.spec.rows)
        keys = self.bank.keys.values[self._positions(self.bank.keys.values)]
        if overlay := self.bank.overlay:
            own = self._positions(overlay.keys.values)
            newer, exists = overlay.keys.values[own], overlay.addresses[own] != 0
            is_old = self.bank.keys.find(newer) >= 0
            keys = np.delete(keys, keys.searchsorted(newer[is_old & ~exists]))
            added = newer[exists & ~is_old]
            keys = np.insert(keys, keys.searchsorted(added), added)
        return torch.from_numpy(keys - self.first_key if self.first_key else keys)

    @property
    def matrix(self) -> Tensor | None:
        """The rows of all the `held` ids, if one file has them as they are served."""
        if not self._is_plain:
            return None
        if self.bank.keys:
            return self.bank.rows[self._positions(self.bank.keys.values)]
        return self.bank.rows.narrow(0, self.first_key, self.spec.rows)


class _Group(NamedTuple):
    """What is the same in all requests for a group of lookups."""

    # For each lookup: whether it pools, its features, its width, and an empty tensor of its dtype.
    outputs: list[tuple[bool, int, int, Tensor]]
    launches: list[tuple[Any, Packed, int]]  # a row format, its FEATURE records, and their number


class CompiledTables:
    """A `Tables` over mapped rows. It never changes, so any number of threads may use it."""

    def __init__(
        self,
        manifest: Mapping[str, Any],
        banks: Mapping[str, StoredBank],
        groups: Iterable[Iterable[Lookup[str]]],
        whole_tables: Iterable[str] = (),
    ) -> None:
        """The key of a bank in `banks` is the name of its file of rows."""
        self._tables = {
            name: _StoredTable(entry, manifest["quantize"], banks[entry["files"][0]])
            for name, entry in manifest["tables"].items()
        }
        self._strict = True
        self._groups = list(map(self._plan, groups))
        self._wholes = {name: self._matrix(name) for name in whole_tables}

    def _plan(self, lookups: Iterable[Lookup[str]]) -> _Group:
        outputs, features = [], defaultdict(list)
        for call, lookup in enumerate(lookups):
            tables, pools = [self._tables[name] for name in lookup.tables], lookup.mode != "rows"
            *columns, width = accumulate((table.spec.dim for table in tables), initial=0)
            if not pools:
                columns, width = [0] * len(tables), tables[0].spec.dim
            for number, (table, column) in enumerate(zip(tables, columns, strict=True)):
                feature = serving.pack_feature(
                    stored=table.address,
                    call=call,
                    number=number,
                    column=column,
                    width=width,
                    stacked=is_stacked(lookup),
                    mode=MODES[lookup.mode if pools else "sum"],  # a row is a bag of one id
                    padding=-1 if lookup.padding_idx is None else lookup.padding_idx,
                    closed=pools and not lookup.allow_trailing_ids,
                )
                features[table.format].append(feature)
            like = torch.empty(0, dtype=tables[0].spec.dtype, device="cpu")
            outputs.append((pools, len(tables), width, like))
        launches = [(format, Packed(b"".join(own)), len(own)) for format, own in features.items()]
        return _Group(outputs, launches)

    def _matrix(self, name: str) -> Tensor:
        table = self._tables[name]
        if not table.bank.keys and (matrix := table.matrix) is not None:
            return matrix
        return self.rows(name).read(range(table.spec.rows))

    def rows(self, name: str) -> retrieval.Rows:
        """A table's stored rows, which read as a lookup gives them."""
        table, plan = self._tables[name], self._plan([Lookup([name], NO_IDS)])

        def read(ids: Ids) -> Tensor:
            return self._run(plan, [Lookup([name], as_tensor(ids))])[0]

        return retrieval.Rows(table.spec, table.held, read, table.matrix)

    def compile(self) -> None:
        for table in self._tables.values():
            compiler.entry_points(serving.serve, table.format)

    def lenient(self) -> CompiledTables:
        """A copy that gives zeros for bad ids and offsets, instead of raising."""
        tables = copy.copy(self)
        tables._strict = False
        return tables

    def whole(self, table: str) -> Tensor:
        return self._wholes[table]

    def search(self, table: str, queries: Tensor, k: int, exclude: Tensor) -> retrieval.TopK:
        rows = self.rows(table)
        retrieval.check_excluded(exclude, f"table '{table}'", rows.spec.rows)
        return retrieval.search(rows, queries, k, exclude)

    def start(self, group: int, lookups: Sequence[Lookup[str]]) -> Finished:
        return Finished(self._run(self._groups[group], lookups))

    def _run(self, group: _Group, lookups: Sequence[Lookup[str]]) -> list[Tensor]:
        results: list[Tensor] = []
        calls, kept_alive, work = [], [], 0
        for (pools, features, width, like), lookup in zip(group.outputs, lookups, strict=True):
            ids, offsets, weights = lookup.ids, lookup.offsets, lookup.weights
            ids = (ids if ids.dtype is _INT64 else ids.long()).contiguous()
            given = count = ids.numel()
            batch = count // features
            if offsets is not None:
                offsets = (offsets if offsets.dtype is _INT64 else offsets.long()).contiguous()
                given = offsets.numel()
                batch, rest = divmod(given - lookup.include_last_offset, features)
                if rest or batch < 0:
                    raise ValueError(BAD_OFFSETS)
            elif pools:
                given = batch = ids.shape[0]
            if weights is not None:
                if weights.shape != ids.shape:
                    raise ValueError("per_sample_weights need the shape of the ids")
                weights = weights.to(wide_dtype(like.dtype)).contiguous()
            out = like.new_empty(batch, width) if pools else like.new_empty(*ids.shape, width)
            call = serving.pack_call(
                ids=ids.data_ptr(),
                count=count,
                offsets=0 if offsets is None else offsets.data_ptr(),
                given=given,
                batch=batch,
                weights=0 if weights is None else weights.data_ptr(),
                out=out.data_ptr(),
            )
            calls.append(call)
            results += (out,) if pools or features == 1 else out.unbind()
            kept_alive.append((ids, offsets, weights))
            work += count + batch * features
        packed, faults, team = Packed(b"".join(calls)), array("q", (0, 0)), threads_for(work)
        for format, records, count in group.launches:
            job = serving.pack_request(
                features=records.address,
                count=count,
                calls=packed.address,
                faults=faults.buffer_info()[0],
            )
            threads.run(serving.serve, team, format, job)
        bad_offsets, bad_table = faults
        if not (bad_offsets or bad_table):
            return results
        if not self._strict:
            return [out.zero_() for out in results]
        if bad_offsets:
            raise ValueError(BAD_OFFSETS)
        name = next(name for name, table in self._tables.items() if table.address == bad_table)
        size = self._tables[name].spec.rows
        raise IndexError(bad_id(name, size, _first_bad_id(lookups, name, size)))


def _first_bad_id(lookups: Iterable[Lookup[str]], table: str, size: int) -> int | None:
    """None if the caller has changed the ids since the kernel read them."""
    for lookup in lookups:
        for name, ids in zip(lookup.tables, ids_by_table(lookup), strict=True):
            if name == table and len(bad := ids[(ids < 0) | (ids >= size)]):
                return int(bad[0])
    return None
