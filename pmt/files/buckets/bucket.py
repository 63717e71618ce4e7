"""A location in an object store, where there is no rename, lock or mmap."""

from __future__ import annotations

import os
import posixpath
import secrets
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pmt import progress
from pmt.errors import CheckpointError
from pmt.files.buckets import client, environment, multipart
from pmt.files.buckets.removal import Removal
from pmt.files.location import Digest, Location, Missing, Unreachable
from pmt.files.parallel import in_parallel

PART_BYTES = 5 << 20  # S3's minimum for a part of a multipart upload
MAX_PARTS = 9_000  # S3's limit is 10,000
REQUESTS_AT_ONCE = 8
PROBES = "probes"  # the subfolder in which shards test their access while a save is running
FIRST_PROBE = f"{PROBES}/first"  # a shard that finds it has reached the same server as the writer

_failed_probes: dict[str, float] = {}  # the time of each bucket's last failed probe


@dataclass(frozen=True)
class Bucket(Location):
    root: str  # "s3://bucket"
    prefix: str  # with no slash at either end
    settings: client.Settings

    def __str__(self) -> str:
        return f"{self.root}/{self.prefix}".rstrip("/")

    def __truediv__(self, path: str) -> Bucket:
        return replace(self, prefix=posixpath.normpath(f"/{self.prefix}/{path}").strip("/"))

    def path_to(self, other: Location) -> str | None:
        if isinstance(other, Bucket) and other.root == self.root:
            return posixpath.relpath(f"/{other.prefix}", f"/{self.prefix}")
        return None

    def names(self) -> set[str]:
        with self._request("list") as store:
            found = store.list_with_delimiter()
        return {*found["common_prefixes"], *(each["path"] for each in found["objects"])} - {""}

    def has(self, name: str) -> bool:
        return self.version(name) is not None

    def size(self, name: str) -> int:
        with self._request("read", name) as store:
            return store.head(name)["size"]

    def read(self, name: str) -> bytes:
        with self._request("read", name) as store:
            return bytes(store.get(name).bytes())

    def read_range(self, name: str, start: int, stop: int) -> memoryview:
        with self._request("read", name) as store:
            return memoryview(bytearray(store.get_range(name, start=start, end=stop)))

    def verify(self, files: Mapping[str, Digest]) -> None:
        self._scan(files, lambda name, start, data: None)

    @contextmanager
    def on_disk(self, files: Mapping[str, Digest]) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="pmt-", ignore_cleanup_errors=True) as temporary:
            folder = Path(temporary)
            try:
                self.download(files, folder.joinpath)
            except OSError as error:
                raise CheckpointError(
                    f"cannot download {self} to {folder.parent}, which TMPDIR can change: {error}"
                ) from error
            yield folder

    @contextmanager
    def part_on_disk(
        self, name: str, start: int, stop: int, scratch: Path | None
    ) -> Iterator[tuple[Path, int]]:
        def fetch(descriptor: int, at: int) -> None:
            data = self.read_range(name, at, min(at + PART_BYTES, stop))
            while data:
                written = os.pwrite(descriptor, data, at - start)
                data, at = data[written:], at + written

        try:
            if scratch:
                scratch.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(prefix="pmt-", dir=scratch) as file:
                parts = [(file.fileno(), at) for at in range(start, stop, PART_BYTES)]
                in_parallel(fetch, parts, REQUESTS_AT_ONCE)
                yield Path(file.name), 0
        except OSError as error:
            where = scratch or f"{tempfile.gettempdir()}, which TMPDIR can change"
            raise CheckpointError(f"cannot download {self} to {where}: {error}") from error

    def check_configured(self) -> None:
        if self.settings.own_endpoint and not environment.has_own_endpoint(self.root):
            raise CheckpointError(
                f"its environment lacks the caller's endpoint for {self.root}, such as "
                "AWS_ENDPOINT_URL; set that and the credentials on every node"
            )

    def download(self, files: Mapping[str, Digest], path_of: Callable[[str], Path]) -> None:
        """Copy files to a disk, and verify them."""

        def keep(name: str, start: int, data: Any) -> None:
            with path_of(name).open("r+b") as file:
                file.seek(start)
                file.write(data)

        for name in files:
            self._check_name(name)
            path_of(name).parent.mkdir(parents=True, exist_ok=True)
            path_of(name).write_bytes(b"")
        self._scan(files, keep)

    def try_remove(self, names: Iterable[str]) -> dict[str, str]:
        return Removal(str(self), self.settings).remove(names)

    def can_read(self, names: Sequence[str]) -> bool:
        return self._probe(lambda bucket: bucket.size(names[0]))

    def can_write(self) -> bool:
        def attempt(bucket: Bucket) -> None:
            bucket.size(FIRST_PROBE)
            bucket.write(f"{PROBES}/{secrets.token_hex(8)}", [])

        return self._probe(attempt)

    def version(self, name: str) -> dict[str, str] | None:
        """A file's ETag and version id, or None if there is no such file."""
        with suppress(Missing), self._request("read", name) as store:
            found = store.head(name)
            return {key: found[key] for key in ("e_tag", "version") if found[key]}
        return None

    def swap(self, name: str, expected: dict[str, str] | None, data: bytes) -> bool:
        """Compare and swap: write a small file only if its version is still `expected`.

        A refusal does not prove that the version has changed: S3 also refuses a write that merely
        overlaps with another request. So the write is repeated while the version stays the same.
        """
        deadline = time.monotonic() + self.settings.retry_seconds
        pause, failure = self.settings.timeout / 200, None
        while self.version(name) == expected:
            if failure and time.monotonic() > deadline:
                raise failure
            try:
                with self._request("write", name) as store:
                    store.put(name, data, mode="create" if expected is None else expected)
                return True
            except (client.Conflict, Unreachable) as error:
                failure = error
            time.sleep(pause)
            pause = min(2 * pause, self.settings.timeout / 4)
        # The change may be our own write, whose reply was lost.
        return self.has(name) and self.read(name) == data

    def _store(self, name: str, parts: Iterable[memoryview], size: int) -> None:
        self._check_name(name)
        step = max(PART_BYTES, size // MAX_PARTS)
        # Copies, since obstore keeps a buffer and the caller may reuse it.
        copies = (bytes(data[at : at + step]) for data in parts for at in range(0, len(data), step))
        if size >= PART_BYTES:
            multipart.upload(str(self), self.settings, name, copies, step, lambda: self.has(name))
        else:
            content = b"".join(copies)
            with self._request("write", name) as store:
                store.put(name, content, use_multipart=False)

    def _scan(self, files: Mapping[str, Digest], use: Callable[[str, int, Any], None]) -> None:
        """Download files in parallel parts and verify them. `use` gets the parts in any order."""
        from zlib_ng.zlib_ng import crc32, crc32_combine

        def fetch(name: str, start: int) -> tuple[str, int, int]:
            with self._request("read", name) as store:
                data = store.get_range(name, start=start, length=PART_BYTES)
            use(name, start, data)
            progress.advance("verified", len(data))
            return name, crc32(data), len(data)

        in_parallel(self.check_size, files.items(), REQUESTS_AT_ONCE)
        parts = [(name, at) for name in files for at in range(0, files[name]["bytes"], PART_BYTES)]
        crcs = dict.fromkeys(files, 0)
        for name, crc, length in in_parallel(fetch, parts, REQUESTS_AT_ONCE):
            crcs[name] = crc32_combine(crcs[name], crc, length)
        for name, expected in files.items():
            self._check_crc(name, expected, crcs[name])

    def _probe(self, attempt: Callable[[Bucket], object]) -> bool:
        """Whether a request succeeds with a short timeout and no retry.

        A failure is remembered for a minute, so that each table does not wait for it again.
        """
        try:
            self.check_configured()
        except CheckpointError:
            return False
        if time.monotonic() < _failed_probes.get(self.root, -60) + 60:
            return False
        hasty = self.settings._replace(timeout=self.settings.timeout / 4, retry=False)
        try:
            attempt(replace(self, settings=hasty))
        except Missing:
            return False
        except CheckpointError:
            _failed_probes[self.root] = time.monotonic()
            return False
        return True

    def _check_name(self, name: str) -> None:
        if {"", ".", ".."} & set(name.split("/")):
            raise self._leads_out(name)

    def _request(self, action: str, name: str | None = None) -> AbstractContextManager[Any]:
        if name is not None:
            self._check_name(name)
        return client.request(str(self), self.settings, action, name or "")
