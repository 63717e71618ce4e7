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
from pmt.serving.shards.rows import ShardedRows
from pmt.serving.version import Version
from pmt.store.sharded import Sharded

_log = logging.getLogger("pmt.serving")


class Exported:
    """What `load_exported` returns: a callable with the exported model's signature.

    Threads may call it at the same time. A call raises `IndexError` for an id that is out of range,
    `ValueError` for bad offsets or shapes, and `TypeError` for a missing argument or a wrong dtype.
    On shards it raises `pmt.ShardError` from when one is lost until `update` has replaced them.

    Attributes:
        version: The `Version` that is being served. Hold it to ask one model several things.
    """

    def __init__(self, folder: Location, rows: Rows, warm: bool, verify: bool) -> None:
        self._warm, self._updating = warm, threading.Lock()
        self._switch_to(again_if_replaced(partial(_load, folder, rows, None, warm or verify)))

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

        If a shard has been lost, it starts new ones and loads the whole export there. For that,
        `path` may be the one that is being served.

        Args:
            path: The folder or URL of the export.

        Raises:
            pmt.CheckpointError: It is missing or damaged, or so is a base that the server lacks.
            pmt.ShardError: A shard cannot be started, or is lost meanwhile.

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
            folder, rows = location_of(path), self.version._rows.alive()
            try:
                version = again_if_replaced(partial(_load, folder, rows, self.version, True))
                version._compile()
                self._switch_to(version)
            finally:
                rows = self.version._rows
                rows.release()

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


def load_exported(
    path: PathLike, *, storage: Sharded | None = None, warm: bool = False, verify: bool = True
) -> Exported:
    """Open an export, or a delta with its bases. The rows are mapped, so processes share them.

    An export is a program, so load only those that you trust.

    Args:
        path: A folder, or a URL. From a URL, the export is first downloaded to temporary files,
            which last as long as they are served.
        storage: A `pmt.Sharded`, whose shards each read and hold only their share of the rows.
            Their nodes must see the folder or reach the bucket.
        warm: Also compile the kernels and run the program, so that the first request is fast.
        verify: Read and verify every byte before the first request. If this and `warm` are false,
            the rows of a full export on a disk are read only as requests need them, unverified.

    Returns:
        A callable with the model's signature, which `update` moves to another export.

    Raises:
        pmt.CheckpointError: The export is missing or damaged, or shards cannot serve its kind.
        pmt.ShardError: A shard cannot be started, or is lost meanwhile.
        TypeError: `storage` is not a `pmt.Sharded`.

    Example:
        >>> _ = pmt.export(pmt.Embedding(100, 8), (torch.tensor([3, 1, 4]),), "export")
        >>> pmt.load_exported("export")(torch.tensor([1, 5])).shape
        torch.Size([2, 8])
    """
    if storage is not None and not getattr(storage, "remote", False):
        raise TypeError(f"storage must be a pmt.Sharded or None, not {storage!r}")
    folder = location_of(path)
    if storage is None:
        return Exported(folder, LocalRows(), warm, verify)
    _needs_runtime((folder, FORMAT.read_committed(folder)), False)  # before any shard is started
    return Exported(folder, ShardedRows.on(storage), warm, verify)


def _load(folder: Location, rows: Rows, served: Version | None, verify: bool) -> Version:
    """`rows` are those that are at hand, of any export or of none."""
    target = folder, (manifest := FORMAT.read_committed(folder))
    with FORMAT.following(*target):
        if served and served._rows is rows and manifest["checksum"] == served.checksum:
            return _same(served, target)
        in_runtime = _needs_runtime(target, rows.is_local)
        held = set() if in_runtime else rows.links()
        if manifest["checksum"] in held:
            files = Files(target, rows=False).verified()
            return Version(files, rows.back_to(manifest["checksum"]), served)
        links = FORMAT.chain(*target, held)
        if base := FORMAT.base_of(*links[0]):
            rows = rows.back_to(base.checksum)
        while links:
            link, *links = links
            files = Files(link, rows=rows.is_local, in_runtime=in_runtime)
            rows = rows.after(files, verify or bool(link[1].get("base")), links)
    return Version(files, rows, served)


def _same(served: Version, target: Link) -> Version:
    """Its files are mapped, so verify them again. The target may be a copy in another folder."""
    links = [target]
    with suppress(CheckpointError):  # a running server does not need its bases' folders
        links = FORMAT.chain(*target)
    served._rows.verify(links)
    if served.path != str(target[0]):
        served = copy.copy(served)
        served.path = str(target[0])
    return served


def _needs_runtime(link: Link, is_local: bool) -> bool:
    """Whether the target's own runtime must serve an export, since pmt's kernels cannot."""
    folder, manifest = link
    with reading(folder, FORMAT.manifest):
        # Each shard has an index of its own, so the number of keys in all is no obstacle there.
        problem = obstacle(manifest if is_local else manifest | {"arrays": []})
    if not is_local and (problem or PROGRAM not in manifest["files"]):
        problem = problem or "it has only a standalone program; export it with target='torch'"
        raise CheckpointError(f"shards cannot serve {folder}: {problem}")
    if problem and manifest.get("base"):
        raise CheckpointError(f"the delta {folder} cannot be served: {problem}")
    return problem is not None or PROGRAM not in manifest["files"]
