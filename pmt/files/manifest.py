"""The manifest that lists the files of a checkpoint or an export, and its chain of bases."""

import hashlib
import json
import re
import time
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

from pmt.errors import CheckpointError
from pmt.files import Directory, Location, Missing, Unreachable, schema

T = TypeVar("T")

ATTEMPTS = 10
DATA_FOLDER = re.compile(r"data-[0-9a-f]{16}")

_SWAP_SECONDS = 2  # the longest that a reader waits for a swap that takes several steps
_DAMAGE = ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError

Link = tuple[Location, dict[str, Any]]
"""A folder and its manifest."""


class BaseReference(NamedTuple):
    folder: Location
    checksum: str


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


class Replaced(CheckpointError):
    """A writer has committed, and removed the files that a reader was using."""


def again_if_replaced(read: Callable[[], T]) -> T:
    for _ in range(ATTEMPTS - 1):
        with suppress(Replaced):
            return read()
    return read()


@contextmanager
def reading(folder: Location, name: str) -> Iterator[None]:
    """Report any error in parsing a file as a `CheckpointError` that names the file."""
    path = f"{folder}/{name}"
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error
    except _DAMAGE as error:
        raise CheckpointError(f"{path} is damaged: {type(error).__name__}: {error}") from error


class FolderFormat(NamedTuple):
    """A kind of folder, known by its manifest: JSON with a version and a checksum of itself."""

    kind: str
    version: int  # the newest; every earlier one must stay readable
    writer: str  # what writes one, for messages
    fields: dict[str, Any]  # the `schema` of all versions
    # Whether other runtimes open its files by name. Those names then lack the data folder's, and on
    # disk there is no data folder: a commit swaps the whole folder.
    fixed_names: bool = False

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

    def read_committed(self, folder: Location) -> dict[str, Any]:
        """Like `read`, but wait while a swap in several steps leaves no folder for a moment."""
        deadline = time.monotonic() + _SWAP_SECONDS
        while self.fixed_names and time.monotonic() < deadline:
            try:
                return self.read(folder)
            except Missing:
                swapping = isinstance(folder, Directory) and folder.staged(".old")
                if not (swapping or folder.has(self.manifest)):
                    raise
            time.sleep(0.001)
        return self.read(folder)

    def files_of(self, folder: Location, manifest: Mapping[str, Any]) -> Location:
        """The location to which the names in a manifest's `files` are relative."""
        if not self.fixed_names or "data" not in manifest:
            return folder
        if not DATA_FOLDER.fullmatch(manifest["data"]):
            raise ValueError(f"{manifest['data']!r} is not the name of a data folder")
        return folder / manifest["data"]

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

    def chain(
        self, folder: Location, manifest: dict[str, Any], held: Container[str] = ()
    ) -> list[Link]:
        """The chain that ends at a folder: the full one first, and then each delta.

        It starts after the last base whose checksum is `held`.
        """
        links = [(folder, manifest)]
        while (base := self.base_of(*links[-1])) and base.checksum not in held:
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

    @contextmanager
    def opened(self, folder: Location) -> Iterator[list[Link]]:
        """Yield a folder's `chain`, while `following` its manifest."""
        manifest = self.read_committed(folder)
        with self.following(folder, manifest):
            yield self.chain(folder, manifest)

    def verify(self, links: Sequence[Link]) -> None:
        """Read every byte of a chain's files."""
        for folder, manifest in links:
            with reading(folder, self.manifest):
                self.files_of(folder, manifest).verify(manifest["files"])

    def describe(self, folder: Location, summarize: Callable[[list[Link]], Summary]) -> Description:
        """Verify a folder and its bases. `summarize` adds what only the format knows."""

        def attempt() -> Description:
            with self.opened(folder) as links, reading(folder, self.manifest):
                self.verify(links)
                _, manifest = links[-1]
                size = sum(digest["bytes"] for digest in manifest["files"].values())
                size += folder.size(self.manifest)
                return Description(self.kind, manifest["version"], size, *summarize(links))

        return again_if_replaced(attempt)

    def open_base(
        self, base: Location, folder: Location, read: Callable[[list[Link]], T]
    ) -> tuple[T, dict[str, str]]:
        """`read` the chain of `base`, and give the `base` field of a new delta at `folder`."""
        if (path := folder.path_to(base)) is None:
            raise CheckpointError(
                f"a delta finds its base by a relative path, and none leads from {folder} to "
                f"{base}; keep both in one bucket or both on disk, or leave base= out"
            )

        def attempt() -> tuple[T, dict[str, str]]:
            with self.opened(base) as links:
                if any(folder == each for each, _ in links):
                    raise CheckpointError(
                        f"writing to {folder} would replace the {self.kind} that the new one is "
                        f"based on; {self.writer} to another folder, or without base="
                    )
                return read(links), {"path": path, "checksum": links[-1][1]["checksum"]}

        return again_if_replaced(attempt)


def _checksum(manifest: Mapping[str, Any]) -> str:
    fields = {key: value for key, value in manifest.items() if key != "checksum"}
    text = json.dumps(fields, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()
