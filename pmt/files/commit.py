"""Replacing what a place holds, whole or not at all.

A writer fills a data folder with a random name, and then puts in place a manifest that names it.
Of two writers one is refused: in a directory by a lock, and in a bucket by a conditional write.
Some file systems have no locks, or keep them to one machine, so no data depends on the lock.
"""

from __future__ import annotations

import os
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, NamedTuple

from pmt.errors import CheckpointError
from pmt.files import Bucket, Directory, Location, Unreachable
from pmt.files.buckets.bucket import PROBES
from pmt.files.lock import is_lock, locked
from pmt.files.manifest import Format

DATA_FOLDER = re.compile(r"data-[0-9a-f]{16}")
_PENDING = ".pending"  # ends the name of the file that will become a data folder's manifest

Replaceable = Callable[[Location], set[str]]
"""Gives the names in a place that a commit makes useless, or raises if it holds something else."""


class Draft(NamedTuple):
    data: Location  # where the files go
    name: str  # of that folder, as the manifest's place sees it
    commit: Callable[[Mapping[str, Any]], int]  # takes the manifest's fields, and gives its size


def data_folders(names: set[str]) -> set[str]:
    return set(filter(DATA_FOLDER.fullmatch, names))


def contents(place: Location) -> set[str]:
    return {name for name in place.names() if not is_lock(name) and not _is_pending(name)}


def _is_pending(name: str) -> bool:
    return name.endswith(_PENDING) and bool(DATA_FOLDER.fullmatch(name.removesuffix(_PENDING)))


def overtaken(place: Location, form: Format) -> CheckpointError:
    """The error of a writer whose files a later one has removed."""
    return CheckpointError(
        f"another {form.writer} is writing to {place} and has stopped this one, "
        "since the file system's locks did not keep them apart"
    )


def drafting(
    place: Location, form: Format, replaceable: Replaceable
) -> AbstractContextManager[Draft]:
    """Lend a new data folder. Unless it gets committed, it is removed again."""
    replaceable(place)
    name = f"data-{secrets.token_hex(8)}"
    if isinstance(place, Directory):
        return _under_lock(place, form, name)
    assert isinstance(place, Bucket)
    return _conditionally(place, form, name, replaceable)


@contextmanager
def _under_lock(place: Directory, form: Format, name: str) -> Iterator[Draft]:
    existed = place.path.exists()
    place.make()
    try:
        with locked(place.path, form.writer), _by_renaming(place, form, name) as draft:
            yield draft
    finally:
        if not existed:
            with suppress(OSError):  # unless it is empty
                place.path.rmdir()


@contextmanager
def _by_renaming(place: Directory, form: Format, name: str) -> Iterator[Draft]:
    """A writer makes an empty pending file before its data folder, and commits by renaming it.

    Once that file has been removed, the folder can never be committed. So a folder is safe to
    remove if its pending file is gone and the manifest, read after that, does not name it.
    """
    data, pending = place / name, place.path / f"{name}{_PENDING}"
    may_be_in_use = durable = False

    def commit(fields: Mapping[str, Any]) -> int:
        nonlocal may_be_in_use, durable
        manifest = form.encode({"data": name, **fields})
        with pending.open("r+b") as file:  # which does not create it again
            file.write(manifest)
            file.flush()
            os.fsync(file.fileno())
        data.sync()
        may_be_in_use = True
        os.replace(pending, place.path / form.manifest)
        place.sync()
        durable = True
        return len(manifest)

    def unused(folders: set[str]) -> set[str]:
        with suppress(CheckpointError):  # a damaged manifest may refer to any of them
            return folders - {form.read(place).get("data") if place.has(form.manifest) else None}
        return set()

    found = data_folders(place.names())
    # Listed again, since a listing can show a new folder and miss the file made before it.
    stuck = place.try_remove(filter(_is_pending, place.names()))
    place.warn_of_leftovers(stuck)
    earlier = {each for each in found if f"{each}{_PENDING}" not in stuck}
    place.try_remove(unused(earlier))  # makes room; what remains is tried again after the commit
    pending.touch(exist_ok=False)
    try:
        data.make()
        yield Draft(data, name, commit)
    except Exception as error:
        removed = place.path.exists() and not pending.exists()
        if removed and (not may_be_in_use or unused({name})):
            raise overtaken(place, form) from error
        raise
    finally:
        if durable:
            place.remove(earlier)
        else:
            place.remove([pending.name, *(unused({name}) if may_be_in_use else [name])])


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
        useless = replaceable(place) - {name}
        may_be_in_use = True  # a request that seems to have failed can still arrive
        try:
            won = place.swap(form.manifest, version, manifest)
        except CheckpointError as error:
            doubt = f"this was the commit, so the {form.writer} may have taken effect all the same"
            raise type(error)(f"{error}; {doubt}") from None
        if not won:
            may_be_in_use = False
            raise CheckpointError(
                f"another {form.writer} has written to {place} since this one began, and is kept"
            )
        place.remove([*useless, f"{name}/{PROBES}"])
        return len(manifest)

    try:
        data.mark()
        yield Draft(data, name, commit)
    except BaseException as error:
        if not may_be_in_use and not isinstance(error, Unreachable):
            place.remove([name])
        raise
