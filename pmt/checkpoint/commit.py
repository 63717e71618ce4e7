"""Replacing what a place holds, whole or not at all.

A writer fills a data folder with a random name, and then puts in place a manifest that names it.
Of two writers one is refused: in a directory by a lock, and in a bucket by a conditional write.
"""

from __future__ import annotations

import os
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, NamedTuple

from pmt.checkpoint.manifest import Format
from pmt.checkpoint.places import Bucket, Directory, Place, Unreachable
from pmt.checkpoint.places.lock import is_lock, locked
from pmt.errors import CheckpointError

DATA_FOLDER = re.compile(r"data-[0-9a-f]{16}")

Replaceable = Callable[[Place], set[str]]
"""Gives the names in a place that a commit makes useless, or raises if it holds something else."""


class Draft(NamedTuple):
    data: Place  # where the files go
    name: str  # of that folder, as the manifest's place sees it
    commit: Callable[[Mapping[str, Any]], int]  # takes the manifest's fields, and gives its size


def data_folders(names: set[str]) -> set[str]:
    return set(filter(DATA_FOLDER.fullmatch, names))


def contents(place: Place) -> set[str]:
    return {name for name in place.names() if not is_lock(name)}


def drafting(place: Place, form: Format, replaceable: Replaceable) -> AbstractContextManager[Draft]:
    """Lend a new data folder. Unless it gets committed, it is removed again."""
    replaceable(place)
    name = f"data-{secrets.token_hex(8)}"
    if isinstance(place, Directory):
        return _under_lock(place, form, name)
    assert isinstance(place, Bucket)
    return _conditionally(place, form, name, replaceable)


@contextmanager
def _under_lock(place: Directory, form: Format, name: str) -> Iterator[Draft]:
    data, existed = place / name, place.path.exists()

    def commit(fields: Mapping[str, Any]) -> int:
        digest = data.write(form.manifest, [form.encode({"data": name, **fields})])
        data.sync()
        os.replace(data.path / form.manifest, place.path / form.manifest)
        place.sync()
        return digest["bytes"]

    def remove_unused() -> None:
        with suppress(CheckpointError):  # a damaged manifest may refer to any of them
            used = form.read(place).get("data") if place.has(form.manifest) else None
            place.remove(data_folders(place.names()) - {used})

    place.make()
    try:
        with locked(place.path, form.writer):
            try:
                remove_unused()
                data.make()
                yield Draft(data, name, commit)
            finally:
                remove_unused()
    finally:
        if not existed:
            with suppress(OSError):  # unless it is empty
                place.path.rmdir()


@contextmanager
def _conditionally(
    place: Bucket, form: Format, name: str, replaceable: Replaceable
) -> Iterator[Draft]:
    """Nothing tells a killed writer's data from a live one's, so only a winner removes others'.

    Every writer notes the manifest's version before it writes. So whatever data is listed before a
    commit belongs to writers whom that commit dooms. Data that appears later may yet be committed.
    """
    data, version = place / name, place.version(form.manifest)
    may_be_in_use = False

    def commit(fields: Mapping[str, Any]) -> int:
        nonlocal may_be_in_use
        manifest = form.encode({"data": name, **fields})
        data.unmark()
        useless = replaceable(place) - {name}
        may_be_in_use = True  # a request that seems to have failed can still arrive
        if not place.swap(form.manifest, version, manifest):
            may_be_in_use = False
            raise CheckpointError(
                f"another {form.writer} has written to {place} since this one began, and is kept"
            )
        place.remove(useless)
        return len(manifest)

    try:
        data.mark()
        yield Draft(data, name, commit)
    except BaseException as error:
        if not may_be_in_use and not isinstance(error, Unreachable):
            place.remove([name])
        raise
