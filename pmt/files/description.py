"""What `pmt inspect` shows of a checkpoint or an export."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from pmt.files import Location
from pmt.files.manifest import Format, Link, again_if_replaced, reading


class TableDescription(NamedTuple):
    name: str
    rows: int
    dim: int
    dtype: str
    lazy: bool
    stored_rows: int  # in this folder: a lazy table's written rows, or a delta's changed rows
    bytes: int


class Description(NamedTuple):
    kind: str  # "checkpoint" or "export"
    version: int
    bytes: int  # of this folder, without its bases
    tables: list[TableDescription]
    details: dict[str, str]  # for people to read
    extra: Any


Summary = tuple[list[TableDescription], dict[str, str], Any]  # the last fields of a `Description`


def describe(
    folder: Location, form: Format, summarize: Callable[[list[Link]], Summary]
) -> Description:
    """Verify every byte of a folder and its bases. `summarize` adds what only the format knows."""

    def attempt() -> Description:
        with form.opened(folder) as links, reading(folder, form.manifest):
            form.verify(links)
            _, manifest = links[-1]
            size = folder.size(form.manifest) + sum(f["bytes"] for f in manifest["files"].values())
            return Description(form.kind, manifest["version"], size, *summarize(links))

    return again_if_replaced(attempt)
