"""Serving an export through the signature of the model that it came from."""

from __future__ import annotations

import io
import json
import logging
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pmt.errors import CheckpointError
from pmt.files import Location, PathLike, location_of, tree
from pmt.files.manifest import again_if_replaced, reading
from pmt.serving.compiled import CompiledTables, obstacle
from pmt.serving.files import PROGRAM, WEIGHTS, Files
from pmt.serving.folder import FORMAT
from pmt.serving.inputs import ID_DTYPES, Inputs
from pmt.serving.lookups import BAD_ID, BAD_OFFSETS
from pmt.serving.program import Program
from pmt.serving.signature import check_output, result_of
from pmt.serving.stored import StoredBank

_log = logging.getLogger("pmt.serving")

_WARM_UP_CALLS = 10  # Python specialises a function's code after eight calls


class Exported:
    """What `load_exported` returns: a callable with the exported model's signature.

    Threads may call it at the same time. A call raises `IndexError` for an id that is out of range,
    `ValueError` for bad offsets or shapes, and `TypeError` for a missing argument or a wrong dtype.

    Attributes:
        extra: What `export` was given as `extra`.
    """

    def __init__(self, folder: Location, warm: bool, verify: bool) -> None:
        self._warm, self._updating = warm, threading.Lock()
        self._switch_to(again_if_replaced(partial(_load, folder, warm or verify)))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._current.serve(args, kwargs)

    def update(self, path: PathLike) -> None:
        """Move to a full export, or to a delta whose base is the export that is being served.

        Requests go on meanwhile, and each sees the old model or the new one. Every byte of the
        new export is verified first. After an error, the old model is still being served.

        Args:
            path: The folder or URL of the new export.

        Raises:
            pmt.CheckpointError: It is missing or damaged, or is a delta of another base.

        Example:
            >>> model, ids = pmt.Embedding(100, 8), torch.tensor([3, 1, 4])
            >>> _ = pmt.export(model, (ids,), "monday")
            >>> served = pmt.load_exported("monday")
            >>> _ = pmt.export(model, (ids,), "tuesday", base="monday", extra="new")
            >>> served.update("tuesday")
            >>> served.extra
            'new'
        """
        with self._updating:
            version = again_if_replaced(partial(_next, location_of(path), self._current))
            if version is not self._current:
                version.compile()
                self._switch_to(version)

    def holds(self, table: str, ids: Tensor) -> Tensor:
        """Which ids have a row of their own. In a lazy table, the others read as initial values.

        Args:
            table: The name of the table's parameter in the exported model.
            ids: Int32 or int64 ids, in any shape.

        Returns:
            A bool for each id.

        Raises:
            KeyError: The export has no such table.
            TypeError: The ids have another dtype.
            IndexError: An id is out of range.

        Example:
            >>> model = pmt.Embedding(2**40, 4, storage=pmt.Host(lazy=True))
            >>> model.weight.data[7] = 1.0
            >>> report = pmt.export(model, (torch.tensor([7, 8]),), "export")
            >>> pmt.load_exported("export").holds("weight", torch.tensor([7, 8]))
            tensor([ True, False])
        """
        version = self._current
        if (entry := version.entries.get(table)) is None:
            raise KeyError(f"the export has no table {table!r}, only {[*version.entries]}")
        if ids.dtype not in ID_DTYPES:
            raise TypeError(f"ids must be int32 or int64, not {ids.dtype}")
        flat, rows = ids.cpu().long().numpy().ravel(), entry["rows"]
        if len(bad := flat[(flat < 0) | (flat >= rows)]):
            raise IndexError(f"id {bad[0]} is out of range for table '{table}' ({rows} rows)")
        held, _ = version.banks[entry["files"][0]].read(flat + entry["first_key"])
        return torch.from_numpy(held).view(ids.shape).to(ids.device)

    def _switch_to(self, version: _Version) -> None:
        if self._warm:
            version.compile()
            version.warm_up()
        self._current = version
        _log.info("serving the export in %s", version.folder)
        self.extra = version.extra


def load_exported(path: PathLike, *, warm: bool = False, verify: bool = True) -> Exported:
    """Open an export, or a delta with its bases. The rows are mapped, so processes share them.

    An export is a program, so load only those that you trust.

    Args:
        path: A folder, or a URL. From a URL, the export is first downloaded to temporary files,
            which last as long as they are served.
        warm: Also compile the kernels and run the program, so that the first request is fast.
        verify: Read and verify every byte before the first request. If this and `warm` are false,
            the rows of a full export on a disk are read only as requests need them, unverified.

    Returns:
        A callable with the model's signature, which `update` moves to a later export.

    Raises:
        pmt.CheckpointError: The export is missing or damaged.

    Example:
        >>> _ = pmt.export(pmt.Embedding(100, 8), (torch.tensor([3, 1, 4]),), "export")
        >>> pmt.load_exported("export")(torch.tensor([1, 5])).shape
        torch.Size([2, 8])
    """
    return Exported(location_of(path), warm, verify)


class _Version:
    """One export, ready to serve. A request uses one version from start to end."""

    def __init__(self, files: Files, banks: dict[str, StoredBank], earlier: Program | None) -> None:
        self.folder, self.banks, manifest = files.folder, banks, files.manifest
        self.program: Program | None = None
        self.entries = manifest["tables"]
        with reading(files.folder, FORMAT.manifest):
            self.checksum, self.extra = manifest["checksum"], tree.decode(manifest["extra"])
            self._signature, self._inputs = manifest["signature"], Inputs(manifest["signature"])
            check_output(self._signature["output"])
            if run := files.run_target:
                self._run = self._run_leniently = torch.no_grad()(lambda *inputs: run(inputs))
                return
            fields = json.loads(files.mapped[PROGRAM].numpy().tobytes())
            weights = torch.load(io.BytesIO(files.mapped[WEIGHTS].numpy().data), weights_only=True)
            program = earlier if earlier and earlier.fields == fields else Program(fields)
            self.program = program
            self._tables = CompiledTables(manifest, banks, program.groups, program.whole_tables)
            self._run = program.bind(self._tables, weights)
            self._run_leniently = program.bind(self._tables.lenient(), weights)

    def serve(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        inputs = self._inputs.bind(args, kwargs)
        try:
            outputs = self._run(*inputs)
        except RuntimeError as error:
            if BAD_ID in str(error):
                raise IndexError(str(error)) from None
            if BAD_OFFSETS in str(error):
                raise ValueError(str(error)) from None
            raise
        return result_of(self._signature, outputs)

    def compile(self) -> None:
        if self.program:
            self._tables.compile()

    def warm_up(self) -> None:
        """Torch sets up threads and libraries at their first use. The model may refuse zeros."""
        with suppress(Exception):
            for _ in range(_WARM_UP_CALLS):
                self._run_leniently(*self._inputs.zeros())


def _load(folder: Location, verify: bool) -> _Version:
    with FORMAT.opened(folder) as (first, *deltas):
        files = Files(first, in_runtime=not deltas and _needs_runtime(*first))
    banks = files.verified(rows=verify).banks({})
    for link in deltas:
        with FORMAT.following(*deltas[-1]):
            files = Files(link).verified()
        banks = files.banks(banks)
    return _Version(_servable(files) if deltas else files, banks, None)


def _next(folder: Location, served: _Version) -> _Version:
    link = folder, (manifest := FORMAT.read_committed(folder))
    if manifest["checksum"] == served.checksum:
        links = [link]
        with suppress(CheckpointError):  # a running server does not need its bases' folders
            links = FORMAT.chain(folder, manifest)
        with FORMAT.following(folder, manifest):
            FORMAT.verify(links)
        return served
    if not (base := FORMAT.base_of(folder, manifest)):
        files = Files(link, in_runtime=_needs_runtime(*link)).verified()
        return _Version(files, files.banks({}), served.program)
    if base.checksum != served.checksum:
        raise CheckpointError(
            f"{folder} holds only what changed since its base {base.folder}, which is not the "
            f"export that is being served, from {served.folder}; update to that base first"
        )
    files = _servable(Files(link).verified())
    return _Version(files, files.banks(served.banks), served.program)


def _needs_runtime(folder: Location, manifest: dict[str, Any]) -> bool:
    """Whether the target's own runtime must serve an export, since pmt's kernels cannot."""
    with reading(folder, FORMAT.manifest):
        return PROGRAM not in manifest["files"] or obstacle(manifest) is not None


def _servable(delta: Files) -> Files:
    if problem := obstacle(delta.manifest):
        raise CheckpointError(f"the delta {delta.folder} cannot be served: {problem}")
    return delta
