"""The manifest that lists the files of a checkpoint or an export, and reading by it."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

from pmt.errors import CheckpointError
from pmt.files import Location, Missing, Unreachable, schema

T = TypeVar("T")

ATTEMPTS = 10

_DAMAGE = ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError

Link = tuple[Location, dict[str, Any]]
"""A folder and its manifest."""


class BaseReference(NamedTuple):
    folder: Location
    checksum: str


class Replaced(CheckpointError):
    """A writer has committed, and removed the files that a reader was using."""


def again_if_replaced(read: Callable[[], T]) -> T:
    for _ in range(ATTEMPTS - 1):
        with suppress(Replaced):
            return read()
    return read()


@contextmanager
def reading(folder: Location, name: str) -> Iterator[None]:
    """Blame a file for whatever goes wrong in making sense of it."""
    path = f"{folder}/{name}"
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error
    except _DAMAGE as error:
        raise CheckpointError(f"{path} is damaged: {type(error).__name__}: {error}") from error


class Format(NamedTuple):
    """A kind of folder, known by its manifest: JSON with a version and a checksum of itself."""

    kind: str
    version: int  # the newest; every earlier one must stay readable
    writer: str  # what writes one, for messages
    fields: dict[str, Any]  # the `schema` of all versions

    @property
    def manifest(self) -> str:
        return f"{self.kind}.json"

    def encode(self, fields: Mapping[str, Any]) -> bytes:
        manifest = {"format": f"pmt.{self.kind}", "version": self.version, **fields}
        text = json.dumps({**manifest, "checksum": _checksum(manifest)}, allow_nan=False)
        return text.encode() + b"\n"

    def read(self, folder: Location) -> dict[str, Any]:
        path = f"{folder}/{self.manifest}"
        with reading(folder, self.manifest):
            try:
                manifest = json.loads(folder.read(self.manifest))
            except Missing as error:
                raise Missing(f"there is no {self.kind} at {folder}: {error}") from None
            if not isinstance(manifest, dict) or manifest.get("format") != f"pmt.{self.kind}":
                raise CheckpointError(f"{path} is not the manifest of a pmt {self.kind}")
            schema.check(manifest, {"version": int})
            if manifest["version"] > self.version:
                raise CheckpointError(
                    f"{path} has format version {manifest['version']}, which is newer than this "
                    f"pmt's {self.version}; upgrade pmt to read it"
                )
            if manifest["checksum"] != _checksum(manifest):
                raise CheckpointError(f"{path} is damaged: its checksum does not match")
            schema.check(manifest, self.fields)
        return manifest

    def check_current(self, folder: Location, manifest: Mapping[str, Any]) -> None:
        try:
            replaced = self.read(folder)["checksum"] != manifest["checksum"]
        except Missing:  # as it is for a moment where folders cannot be swapped in one step
            replaced = True
        if replaced:
            raise Replaced(f"{folder} was replaced while it was being read; read it again")

    @contextmanager
    def following(self, folder: Location, manifest: Mapping[str, Any]) -> Iterator[None]:
        """Raise `Replaced` in place of any error, if the manifest is no longer the folder's."""
        try:
            yield
        except Unreachable:
            raise
        except Exception:
            self.check_current(folder, manifest)
            raise

    def base_of(self, folder: Location, manifest: Mapping[str, Any]) -> BaseReference | None:
        with reading(folder, self.manifest):
            base = manifest.get("base")
            return base and BaseReference(folder / base["path"], base["checksum"])

    def chain(self, folder: Location, manifest: dict[str, Any]) -> list[Link]:
        """A delta's bases, from the full one on, and then itself."""
        links = [(folder, manifest)]
        while base := self.base_of(*links[-1]):
            broken = f"{links[-1][0]} holds only what changed since its base {base.folder}"
            try:
                found = self.read(base.folder)
            except Unreachable:
                raise
            except CheckpointError as error:
                raise CheckpointError(f"{broken}, but {error}") from error
            if found["checksum"] != base.checksum:
                raise CheckpointError(
                    f"{broken}, but another {self.kind} has taken that one's place"
                )
            links.append((base.folder, found))
        return links[::-1]

    def check_reaches(self, folder: Location, base: Location) -> None:
        if folder.path_to(base) is None:
            raise CheckpointError(
                f"a delta finds its base by a relative path, and none leads from {folder} to "
                f"{base}; keep both in one bucket or both on disk, or leave base= out"
            )

    def refer(self, folder: Location, chain: Sequence[Link]) -> dict[str, Any]:
        """The `base` field of a delta that is about to be written to `folder`."""
        if any(folder == place for place, _ in chain):
            raise CheckpointError(
                f"writing to {folder} would replace the {self.kind} that the new one is based on; "
                f"{self.writer} to another folder, or without base="
            )
        place, manifest = chain[-1]
        return {"path": folder.path_to(place), "checksum": manifest["checksum"]}


def _checksum(manifest: Mapping[str, Any]) -> str:
    fields = {key: value for key, value in manifest.items() if key != "checksum"}
    text = json.dumps(fields, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()
