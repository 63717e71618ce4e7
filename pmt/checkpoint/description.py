"""What `pmt inspect` shows of a checkpoint or an export."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

from pmt.checkpoint.folder import FORMAT, open_checkpoint
from pmt.files import PathLike, location_of
from pmt.files.manifest import again_if_replaced


class TableDescription(NamedTuple):
    name: str
    rows: int
    dim: int
    dtype: str
    lazy: bool
    stored_rows: int  # in this folder: of a lazy table those written, of a delta those changed
    bytes: int


class Description(NamedTuple):
    kind: str  # "checkpoint" or "export"
    version: int
    bytes: int  # of this folder, without its bases
    tables: list[TableDescription]
    details: dict[str, str]  # for people to read
    extra: Any


def describe(path: PathLike) -> Description:
    """Verify every byte of a checkpoint and its bases, and say what it holds."""
    folder = location_of(path)
    checkpoint = again_if_replaced(partial(open_checkpoint, folder))
    manifest = checkpoint.manifest
    sizes = {name: digest["bytes"] for name, digest in manifest["files"].items()}
    tables = [
        TableDescription(
            name=name.removeprefix("model."),
            rows=entry["rows"],
            dim=entry["dim"],
            dtype=entry["dtype"],
            lazy=entry["init"] is not None,
            stored_rows=sum(chunk["held"] for chunk in entry["chunks"]),
            bytes=sum(sizes[chunk["file"]] for chunk in entry["chunks"]),
        )
        for name, entry in manifest["tables"].items()
    ]
    details = {
        "optimizer": ", ".join(state["type"] for state in checkpoint.optimizers) or "none",
        "base": str(checkpoint.folders[-2]) if manifest["base"] else "none",
    }
    size = sum(sizes.values()) + folder.size(FORMAT.manifest)
    return Description(FORMAT.kind, manifest["version"], size, tables, details, checkpoint.extra)
