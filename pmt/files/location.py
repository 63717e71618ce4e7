"""The interface that directories and buckets share."""

from __future__ import annotations

import functools
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Self, TypedDict

import torch
from torch import Tensor

from pmt.errors import CheckpointError

Block = bytes | memoryview | Tensor

_NAMES_SHOWN = 20


class Digest(TypedDict):
    bytes: int
    crc32: int


class Missing(CheckpointError):
    """A file is not there."""


class Unreachable(CheckpointError):
    """A server does not answer, so that any further request would only add to the wait."""


class Location(ABC):
    """A folder of files that are written once and never changed.

    It is only an address, which can be compared, printed and sent to a shard. File names are
    relative to it, with "/" between their parts, and may not lead out of it.
    """

    @abstractmethod
    def __truediv__(self, path: str) -> Self:
        """The location at a relative path, which may begin with ".."."""

    @abstractmethod
    def path_to(self, other: Location) -> str | None:
        """The relative path of another location, if there is one."""

    @abstractmethod
    def names(self) -> set[str]:
        """The files and folders directly in it. There are none if it does not exist."""

    @abstractmethod
    def has(self, name: str) -> bool:
        """Whether a file exists."""

    @abstractmethod
    def size(self, name: str) -> int:
        """A file's number of bytes."""

    @abstractmethod
    def read(self, name: str) -> bytes:
        """All of a small file."""

    @abstractmethod
    def read_range(self, name: str, start: int, stop: int) -> memoryview:
        """Bytes start to stop of a file, or as many as it has. Changing them changes no file."""

    @abstractmethod
    def verify(self, files: Mapping[str, Digest]) -> None:
        """Read every byte of the files, and compare them with their digests."""

    @abstractmethod
    def on_disk(self, files: Mapping[str, Digest]) -> AbstractContextManager[Path]:
        """Yield a local folder with the files. What is mapped from it stays valid afterwards."""

    @abstractmethod
    def part_on_disk(
        self, name: str, start: int, stop: int, scratch: Path | None
    ) -> AbstractContextManager[tuple[Path, int]]:
        """Yield a local file with some of a file's bytes, unverified, and where they start in it.

        If it must be a copy, it is made in the folder `scratch`, or else under TMPDIR.
        """

    @abstractmethod
    def check_configured(self) -> None:
        """Raise if this process, which may be a shard elsewhere, would ask another server."""

    @abstractmethod
    def try_remove(self, names: Iterable[str]) -> dict[str, str]:
        """Remove files and whole folders. Gives the names of what remains, each with the reason."""

    @abstractmethod
    def can_read(self, names: Sequence[str]) -> bool:
        """Whether this process, which may be a shard elsewhere, can read the files."""

    @abstractmethod
    def can_write(self) -> bool:
        """Whether this process can add files to the data folder that another one has made."""

    @abstractmethod
    def _store(self, name: str, parts: Iterable[memoryview], size: int) -> None:
        """Write a file durably. Each part is valid only until the next one is taken."""

    def write(self, name: str, blocks: Iterable[Block], size: int = 0) -> Digest:
        """Write a new file, holding one block at a time. Give its `size` if it may be large."""
        digest = Digest(bytes=0, crc32=0)
        self._store(name, digested(blocks, digest), size)
        return digest

    def remove(self, names: Iterable[str]) -> None:
        """Remove as much as possible, and warn of the rest. It never raises."""
        self.warn_of_leftovers(self.try_remove(names))

    def warn_of_leftovers(self, reasons: Mapping[str, str]) -> None:
        if not reasons:
            return
        names = sorted(reasons)
        more = f" and {len(names) - _NAMES_SHOWN:,} more" * (len(names) > _NAMES_SHOWN)
        message = (
            f"pmt could not remove {', '.join(names[:_NAMES_SHOWN])}{more} from {self}: "
            f"{reasons[names[0]]}. Nothing uses them, so you may delete them"
        )
        try:
            warnings.warn(message, stacklevel=2)
        except UserWarning as warning:
            # With warnings as errors, a save that has been committed would seem to have failed.
            warnings.showwarning(warning, UserWarning, __file__, 0)

    def check_size(self, name: str, expected: Digest) -> None:
        if (found := self.size(name)) != (size := expected["bytes"]):
            raise CheckpointError(
                f"{self}/{name} is damaged: it has {found:,} bytes instead of {size:,}"
            )

    def check_content(self, name: str, expected: Digest, content: Block) -> None:
        """Verify a file that has been read or mapped."""
        self._check_crc(name, expected, fastest_crc32()(_bytes_of(content), 0))

    def check_parts(self, name: str, expected: Digest, parts: Iterable[Digest]) -> None:
        """Verify a file whose consecutive parts have been read in several places."""
        whole = joined(parts)
        self._check_crc(
            name, expected, whole["crc32"] if whole["bytes"] == expected["bytes"] else -1
        )

    def _check_crc(self, name: str, expected: Digest, found: int) -> None:
        if found != expected["crc32"]:
            raise CheckpointError(f"{self}/{name} is damaged: its checksum does not match")

    def _leads_out(self, name: str) -> CheckpointError:
        return CheckpointError(f"'{name}' leads out of {self}; pmt reads only files inside it")


@functools.cache
def fastest_crc32() -> Callable[[Any, int], int]:
    """zlib-ng gives zlib's checksum at ten times its speed. A plain checkout may lack it."""
    try:
        from zlib_ng.zlib_ng import crc32
    except ImportError:
        from zlib import crc32
    return crc32


def digested(blocks: Iterable[Block], digest: Digest) -> Iterator[memoryview]:
    """The bytes of each block, which are added to a digest as they are taken."""
    for data in map(_bytes_of, blocks):
        digest["bytes"] += len(data)
        digest["crc32"] = fastest_crc32()(data, digest["crc32"])
        yield data


def joined(parts: Iterable[Digest]) -> Digest:
    """The digest of a file, from those of its consecutive parts."""
    from zlib_ng.zlib_ng import crc32_combine

    whole = Digest(bytes=0, crc32=0)
    for part in parts:
        whole["bytes"] += part["bytes"]
        whole["crc32"] = crc32_combine(whole["crc32"], part["crc32"], part["bytes"])
    return whole


def _bytes_of(block: Block) -> memoryview:
    if isinstance(block, bytes | memoryview):
        return memoryview(block)
    if block.numel() == 0:
        return memoryview(b"")
    flat = block.detach().cpu().contiguous().as_strided([block.numel()], [1])
    return flat.view(torch.uint8).numpy().data
