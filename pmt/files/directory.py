"""A location in a file system, local or shared."""

from __future__ import annotations

import ctypes
import glob
import mmap
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import torch

from pmt import progress
from pmt.errors import CheckpointError
from pmt.files.location import Block, Digest, Location, Missing, digested, fastest_crc32
from pmt.files.parallel import in_parallel
from pmt.files.syncing import make_durable

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@dataclass(frozen=True)
class Directory(Location):
    path: Path  # absolute, and without symbolic links

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, path: str) -> Directory:
        return Directory(Path(os.path.realpath(self.path / path)))

    def path_to(self, other: Location) -> str | None:
        return os.path.relpath(other.path, self.path) if isinstance(other, Directory) else None

    def names(self) -> set[str]:
        try:
            return set(os.listdir(self.path))
        except FileNotFoundError:
            return set()
        except NotADirectoryError:
            return {self.path.name}  # a file is in the way, so the location is not free

    def has(self, name: str) -> bool:
        return os.path.isfile(self.path / name)

    def size(self, name: str) -> int:
        with self._open(name) as file:
            return os.fstat(file.fileno()).st_size

    def read(self, name: str) -> bytes:
        with self._open(name) as file:
            return file.read()

    def read_range(self, name: str, start: int, stop: int) -> memoryview:
        with self._open(name) as file:
            stop = min(stop, os.fstat(file.fileno()).st_size)
            if start >= stop:
                return memoryview(bytearray())
            page = start - start % mmap.ALLOCATIONGRANULARITY
            mapped = mmap.mmap(file.fileno(), stop - page, access=mmap.ACCESS_COPY, offset=page)
        return memoryview(mapped)[start - page :]

    def verify(self, files: Mapping[str, Digest]) -> None:
        def check(name: str, expected: Digest) -> None:
            crc = 0
            with self._open(name) as file:
                while data := file.read(1 << 20):
                    crc = fastest_crc32()(data, crc)
                    progress.advance("verified", len(data))
            self._check_crc(name, expected, crc)

        for name, expected in files.items():
            self.check_size(name, expected)
        in_parallel(check, files.items(), torch.get_num_threads())

    @contextmanager
    def on_disk(self, files: Mapping[str, Digest]) -> Iterator[Path]:
        for name, expected in files.items():
            self.check_size(name, expected)
        yield self.path

    @contextmanager
    def part_on_disk(
        self, name: str, start: int, stop: int, scratch: Path | None
    ) -> Iterator[tuple[Path, int]]:
        with self._open(name) as file:
            yield Path(file.name), start

    def check_configured(self) -> None:
        if not self.path.is_dir():
            raise Missing(f"{self} is missing there; use a shared folder or a bucket")

    def try_remove(self, names: Iterable[str]) -> dict[str, str]:
        left: dict[str, str] = {}

        def note(path: str | Path, error: BaseException) -> None:
            name = os.path.relpath(path, self.path)
            explained = any(each.startswith(f"{name}/") for each in left)
            if not explained and not isinstance(error, FileNotFoundError):
                left[name] = getattr(error, "strerror", None) or str(error)

        for path in (self.path / name for name in names):
            try:
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path, onerror=lambda _, where, info: note(where, info[1]))
                else:
                    os.unlink(path)
            except OSError as error:
                note(path, error)
        return left

    def can_read(self, names: Sequence[str]) -> bool:
        return all(os.access(self.path / name, os.R_OK) for name in names)

    def can_write(self) -> bool:
        return os.access(self.path, os.W_OK)

    def make(self) -> None:
        """Make the directory and its parents, durably."""
        if not self.path.is_dir():
            parent = Directory(self.path.parent)
            parent.make()
            self.path.mkdir(exist_ok=True)
            parent.sync()

    def sync(self) -> None:
        """Make the list of names durable."""
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def staged(self, ending: str = "") -> list[Path]:
        """The hidden folders next to this one that writers have made to replace it."""
        pattern = glob.escape(f".{self.path.name}.pmt-") + "[0-9a-f]" * 16 + ending
        return list(self.path.parent.glob(pattern))

    def exchange(self, new: Path) -> None:
        """Swap with a folder in one step if the system can. Else this one goes to `new`.old."""
        old, aside = self.path, Path(f"{new}.old")
        swap = getattr(ctypes.CDLL(None), "renameat2", None)
        if swap is None or swap(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(old), _RENAME_EXCHANGE):
            try:
                old.rename(aside)
                new.rename(old)
            except BaseException:
                with suppress(OSError):  # refused if the new folder is already there
                    aside.rename(old)
                raise

    def allocate(self, name: str, size: int) -> None:
        """Make a file of zeros, which several processes may then fill with `write_at`."""
        with (self.path / name).open("xb") as file:
            file.truncate(size)

    def write_at(self, name: str, start: int, blocks: Iterable[Block]) -> Digest:
        """Write a part of a file durably."""
        digest = Digest(bytes=0, crc32=0)
        # Only for writing, or NFS would also send the rest of each page as this node last saw it.
        with open(os.open(self.path / name, os.O_WRONLY), "wb") as file:
            file.seek(start)
            _fill(file, digested(blocks, digest))
        return digest

    def _store(self, name: str, parts: Iterable[memoryview], size: int) -> None:
        with (self.path / name).open("xb") as file:
            _fill(file, parts)

    @contextmanager
    def _open(self, name: str) -> Iterator[BinaryIO]:
        path = Path(os.path.realpath(self.path / name))
        if not path.is_relative_to(self.path):
            raise self._leads_out(name)
        try:
            if not path.is_file():  # opening a pipe would wait for ever
                raise FileNotFoundError
            with path.open("rb", buffering=0) as file:
                yield file
        except FileNotFoundError:
            raise Missing(f"{path} is missing") from None
        except OSError as error:
            raise CheckpointError(f"cannot read {path}: {error}") from error


def _fill(file: BinaryIO, parts: Iterable[memoryview]) -> None:
    for data in parts:
        start = file.tell()
        file.write(data)
        if len(data) and hasattr(os, "posix_fadvise"):
            # On Linux this starts the disk's work now, so it overlaps with the next part's.
            os.posix_fadvise(file.fileno(), start, len(data), os.POSIX_FADV_DONTNEED)
    file.flush()
    make_durable(file.fileno())
