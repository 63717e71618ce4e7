"""Serving an export through the signature of the model that it came from."""

from __future__ import annotations

import copy
import logging
import threading
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor

from pmt.errors import CheckpointError
from pmt.files import Location, PathLike, location_of
from pmt.files.manifest import Link, again_if_replaced, reading
from pmt.serving.compiled import obstacle
from pmt.serving.files import PROGRAM, Files
from pmt.serving.folder import FORMAT
from pmt.serving.rows import LocalRows, Rows
from pmt.serving.version import Version

_log = logging.getLogger("pmt.serving")


class Exported:
    """What `load_exported` returns: a callable with the exported model's signature.

    Threads may call it at the same time. A call raises `IndexError` for an id that is out of range,
    `ValueError` for bad offsets or shapes, and `TypeError` for a missing argument or a wrong dtype.

    Attributes:
        version: The `Version` that is being served. Hold it to ask one model several things.
    """

    def __init__(self, folder: Location, warm: bool, verify: bool) -> None:
        self._warm, self._updating = warm, threading.Lock()
        self._switch_to(again_if_replaced(partial(_load, folder, None, warm or verify)))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.version(*args, **kwargs)

    @property
    def extra(self) -> Any:
        """What `export` was given as `extra`, for the version that is being served."""
        return self.version.extra

    def update(self, path: PathLike) -> None:
        """Move to any export in one switch: a later or an earlier one, or one of another chain.

        Requests go on meanwhile, and each sees the old model or the new one. The rows that the
        served version has from its own chain are used again, even if their folders are gone. All
        that is read is verified first. After an error, the old model is still being served.

        Args:
            path: The folder or URL of the export.

        Raises:
            pmt.CheckpointError: It is missing or damaged, or so is a base that the server lacks.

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
            version = again_if_replaced(partial(_load, location_of(path), self.version, True))
            version._compile()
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
        return self.version.holds(table, ids)

    def _switch_to(self, version: Version) -> None:
        if self._warm:
            version._compile()
            version._warm_up()
        self.version = version
        _log.info("serving the export in %s", version.path)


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
        A callable with the model's signature, which `update` moves to another export.

    Raises:
        pmt.CheckpointError: The export is missing or damaged.

    Example:
        >>> _ = pmt.export(pmt.Embedding(100, 8), (torch.tensor([3, 1, 4]),), "export")
        >>> pmt.load_exported("export")(torch.tensor([1, 5])).shape
        torch.Size([2, 8])
    """
    return Exported(location_of(path), warm, verify)


def _load(folder: Location, served: Version | None, verify: bool) -> Version:
    target = folder, (manifest := FORMAT.read_committed(folder))
    rows: Rows = served._rows if served else LocalRows()
    with FORMAT.following(*target):
        if served and manifest["checksum"] == served.checksum:
            return _same(served, target)
        in_runtime = _needs_runtime(target)
        held = set() if in_runtime else rows.links()
        if manifest["checksum"] in held:
            files = Files(target, rows=False).verified()
            return Version(files, rows.back_to(manifest["checksum"]), served)
        links = FORMAT.chain(*target, held)
        if base := FORMAT.base_of(*links[0]):
            rows = rows.back_to(base.checksum)
        for link in links:
            files = Files(link, in_runtime=in_runtime)
            rows = rows.after(files, verify or bool(link[1].get("base")))
    return Version(files, rows, served)


def _same(served: Version, target: Link) -> Version:
    """Its files are mapped, so verify them again. The target may be a copy in another folder."""
    links = [target]
    with suppress(CheckpointError):  # a running server does not need its bases' folders
        links = FORMAT.chain(*target)
    FORMAT.verify(links)
    if served.path != str(target[0]):
        served = copy.copy(served)
        served.path = str(target[0])
    return served


def _needs_runtime(link: Link) -> bool:
    """Whether the target's own runtime must serve an export, since pmt's kernels cannot."""
    folder, manifest = link
    with reading(folder, FORMAT.manifest):
        problem = obstacle(manifest)
    if problem and manifest.get("base"):
        raise CheckpointError(f"the delta {folder} cannot be served: {problem}")
    return problem is not None or PROGRAM not in manifest["files"]
