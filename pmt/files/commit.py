"""Replacing what a folder holds, whole or not at all.

A writer fills a data folder with a random name, and commits by writing a manifest that names it.
On disk, a format with `fixed_names` fills a hidden folder instead, and commits by swapping it in.
Of two writers one is refused: in a directory by a lock, and in a bucket by a conditional write.
Some file systems have no locks, or keep them to one machine, so no data depends on the lock.
"""

import logging
import os
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from pmt.errors import CheckpointError
from pmt.files import Bucket, Directory, Location, Unreachable
from pmt.files.buckets.bucket import FIRST_PROBE, PROBES
from pmt.files.lock import LOCK, is_lock, locked
from pmt.files.manifest import DATA_FOLDER, FolderFormat

_PENDING = ".pending"  # ends the name of the file that will become a data folder's manifest


class Draft(NamedTuple):
    data: Location  # where the files go
    name: str  # of that folder, relative to the manifest
    commit: Callable[[Mapping[str, Any]], int]  # takes the manifest's fields, and gives its size


def new_name() -> str:
    """For a data folder."""
    return f"data-{secrets.token_hex(8)}"


@contextmanager
def drafting(folder: Location, form: FolderFormat, name: str | None = None) -> Iterator[Draft]:
    """Yield a draft of a folder's new contents. Unless it is committed, it is removed again."""
    name, start = name or new_name(), time.monotonic()
    try:
        replaceable(folder, form)
        assert isinstance(folder, Bucket | Directory)
        if isinstance(folder, Bucket):
            yield from _conditionally(folder, form, name)
        elif form.fixed_names:
            yield from _by_swapping(folder, form)
        else:
            with locked(folder.path, form.writer):
                yield from _by_renaming(folder, form, name)
    except OSError as error:
        raise CheckpointError(f"cannot {form.writer} to {folder}: {error}") from error
    log = logging.getLogger(f"pmt.{form.kind}")
    log.info("wrote the %s in %s, in %.1f s", form.kind, folder, time.monotonic() - start)


def replaceable(folder: Location, form: FolderFormat) -> set[str]:
    """The names in a folder that a commit makes useless. Raises if the folder is not ours to use.

    Other files may stay next to a checkpoint. An export replaces its folder, so it must be alone.
    """
    path = folder.path if isinstance(folder, Directory) else None
    if form.fixed_names and path and (os.path.ismount(path) or path == Path.cwd()):
        raise CheckpointError(
            f"{folder} is a mount point or the working directory, which an export cannot replace; "
            "export to a folder inside it"
        )
    names = {name for name in folder.names() if not is_lock(name) and not _is_pending(name)}
    ours = set(filter(DATA_FOLDER.fullmatch, names))
    if form.manifest in names and form.fixed_names:
        try:
            ours |= {form.manifest, *form.read(folder)["files"]}
        except Unreachable:
            raise
        except CheckpointError:
            pass
    elif form.manifest in names and ours:
        return ours
    if names - ours:
        raise CheckpointError(
            f"{folder} holds something other than {'an' if form.kind[0] in 'aeiou' else 'a'} "
            f"{form.kind}, such as '{min(names - ours)}'; {form.writer} to a new or empty folder"
        )
    return names - {form.manifest}


def _is_pending(name: str) -> bool:
    return name.endswith(_PENDING) and bool(DATA_FOLDER.fullmatch(name.removesuffix(_PENDING)))


def _overtaken(folder: Location, form: FolderFormat) -> CheckpointError:
    """The error of a writer whose files a later one has removed."""
    return CheckpointError(
        f"another {form.writer} is writing to {folder} and has stopped this one, "
        "since the file system's locks did not keep them apart"
    )


def _by_renaming(folder: Directory, form: FolderFormat, name: str) -> Iterator[Draft]:
    """A writer makes an empty pending file before its data folder, and commits by renaming it.

    Once that file has been removed, the folder can never be committed. So a folder is safe to
    remove if its pending file is gone and the manifest, read after that, does not name it.
    """
    data, pending = folder / name, folder.path / f"{name}{_PENDING}"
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
        os.replace(pending, folder.path / form.manifest)
        folder.sync()
        durable = True
        return len(manifest)

    def unused(folders: set[str]) -> set[str]:
        with suppress(CheckpointError):  # a damaged manifest may refer to any of them
            return folders - {form.read(folder).get("data") if folder.has(form.manifest) else None}
        return set()

    found = set(filter(DATA_FOLDER.fullmatch, folder.names()))
    # Listed again, since a listing can show a new folder and miss the file made before it.
    stuck = folder.try_remove(filter(_is_pending, folder.names()))
    folder.warn_of_leftovers(stuck)
    earlier = {each for each in found if f"{each}{_PENDING}" not in stuck}
    folder.try_remove(unused(earlier))  # frees space; what remains is tried again after the commit
    pending.touch(exist_ok=False)
    try:
        data.make()
        yield Draft(data, name, commit)
    except Exception as error:
        removed = folder.path.exists() and not pending.exists()
        if removed and (not may_be_in_use or unused({name})):
            raise _overtaken(folder, form) from error
        raise
    finally:
        if durable:
            folder.remove(earlier)
        else:
            folder.remove([pending.name, *(unused({name}) if may_be_in_use else [name])])


def _by_swapping(folder: Directory, form: FolderFormat) -> Iterator[Draft]:
    parent, hidden = folder / "..", f".{folder.path.name}"
    staged = parent / f"{hidden}.pmt-{secrets.token_hex(8)}"
    committed = False

    def commit(fields: Mapping[str, Any]) -> int:
        nonlocal committed
        digest = staged.write(form.manifest, [form.encode(fields)])
        staged.sync()
        replaceable(folder, form)
        if folder.path.exists():
            folder.exchange(staged.path)
        else:
            staged.path.rename(folder.path)
        committed = True
        parent.sync()
        return digest["bytes"]

    parent.make()
    with locked(folder.path, form.writer, lock=parent.path / f"{hidden}{LOCK}"):
        _remove_staged(folder)
        # After a kill within a swap, an ".old" folder is the only whole one, so it goes last.
        replaced = [*(path.name for path in folder.staged(".old")), f"{staged.path.name}.old"]
        staged.path.mkdir()
        try:
            yield Draft(staged, ".", commit)
        except Exception as error:
            if not committed and not staged.path.exists():
                raise _overtaken(folder, form) from error
            raise
        finally:
            parent.remove([staged.path.name, *(replaced if committed else [])])


def _remove_staged(folder: Directory) -> None:
    """Remove the hidden folders that killed writers have left.

    Without locks, such a folder may be a live writer's. It is renamed first, so that its owner
    either commits all of it or fails.
    """
    parent, stuck = folder / "..", {}
    for path in folder.staged():
        try:
            path.rename(f"{path}.unused")
        except FileNotFoundError:
            pass
        except OSError as error:
            stuck[path.name] = str(error)
    unused = [path.name for path in folder.staged(".unused")]
    parent.warn_of_leftovers(stuck | parent.try_remove(unused))


def _conditionally(folder: Bucket, form: FolderFormat, name: str) -> Iterator[Draft]:
    """A killed writer's data looks like a live one's, so only a writer that commits removes any.

    Every writer notes the manifest's version before it writes. So data that is listed before a
    commit belongs to writers whose own commit will now fail. Later data may yet be committed.
    """
    data, version = folder / name, folder.version(form.manifest)
    may_be_in_use = False

    def commit(fields: Mapping[str, Any]) -> int:
        nonlocal may_be_in_use
        manifest = form.encode({"data": name, **fields})
        useless = replaceable(folder, form) - {name}
        may_be_in_use = True  # a request that seems to have failed can still arrive
        try:
            won = folder.swap(form.manifest, version, manifest)
        except CheckpointError as error:
            doubt = f"this was the commit, so the {form.writer} may have taken effect all the same"
            raise type(error)(f"{error}; {doubt}") from None
        if not won:
            may_be_in_use = False
            raise CheckpointError(
                f"another {form.writer} has written to {folder} since this one began, and is kept"
            )
        folder.remove([*useless, f"{name}/{PROBES}"])
        return len(manifest)

    try:
        data.write(FIRST_PROBE, [])
        yield Draft(data, name, commit)
    except BaseException as error:
        if not may_be_in_use and not isinstance(error, Unreachable):
            folder.remove([name])
        raise
