"""The files of one export, mapped. Once they are, no writer can take them away."""

import mmap
import sys
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from pmt.files import tree
from pmt.files.manifest import Link, reading
from pmt.serving.folder import FORMAT
from pmt.serving.runtimes import RUNTIMES, Run
from pmt.serving.stored import Array, StoredBank

PROGRAM, WEIGHTS = "program.json", "weights.pt"

# Without this, Linux refuses a private mapping that is larger than memory. Python 3.13 names it.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


def arrays_of(manifest: Mapping[str, Any]) -> dict[str, Array]:
    found = (Array(x["file"], tree.dtype_named(x["dtype"]), x["shape"]) for x in manifest["arrays"])
    return {array.file: array for array in found}


def banks_of(manifest: Mapping[str, Any]) -> dict[str, list[str]]:
    """The names of each bank's files, by the first: its rows, then any keys and removed keys."""
    return {entry["files"][0]: entry["files"] for entry in manifest["tables"].values()}


def map_array(path: Path | None, array: Array, start: int = 0) -> Tensor:
    """Map a file from byte `start`, which no write to the tensor changes. With no path, zeros."""
    size = array.nbytes
    if size == 0:
        return torch.empty(array.shape, dtype=array.dtype, device="cpu")
    flags, skip = mmap.MAP_PRIVATE | _NO_RESERVE, start % mmap.ALLOCATIONGRANULARITY
    if path is None:
        data = mmap.mmap(-1, size, flags)
    else:
        with path.open("rb") as file:
            data = mmap.mmap(file.fileno(), skip + size, flags, offset=start - skip)
    return torch.frombuffer(data, dtype=array.dtype, offset=skip).view(array.shape)


class Files:
    """Raises `Replaced` if the folder no longer has this manifest. On a disk it reads no file."""

    def __init__(
        self, link: Link, *, bank: str | None = None, rows: bool = True, in_runtime: bool = False
    ) -> None:
        """Map all files, those of the `bank` with that file of rows, or without `rows` no bank's.

        With `in_runtime`, also open the target's program in its own runtime, which needs the paths.
        """
        folder, manifest = self.folder, self.manifest = link
        self.run_target = None
        with FORMAT.following(folder, manifest), reading(folder, FORMAT.manifest):
            self._data, digests = FORMAT.files_of(folder, manifest), manifest["files"]
            banks = banks_of(manifest)
            self._banks = {bank: banks[bank]} if bank else banks
            self._digests = {name: digests[name] for name in (banks[bank] if bank else digests)}
            for name in () if rows else chain.from_iterable(banks.values()):
                del self._digests[name]
            arrays = {name: Array(name, torch.uint8, (x["bytes"],)) for name, x in digests.items()}
            arrays |= arrays_of(manifest)
            with self._data.on_disk(self._digests) as local:
                self.mapped = {x: map_array(local / x, arrays[x]) for x in self._digests}
                if in_runtime:
                    self.run_target = self._open_target(local)
        if self._data == folder:  # a data folder's random name would tie the files to the manifest
            FORMAT.check_current(folder, manifest)

    def _open_target(self, local: Path) -> Run:
        target = RUNTIMES[self.manifest["target"]]
        self._verify([target.file])
        arrays = [self.mapped[each["file"]] for each in self.manifest["arrays"]]
        return target.open(local / target.file, arrays)

    def verified(self, *, rows: bool = True) -> Self:
        """Read every byte, or all but the `rows`."""
        self._verify(name for name in self.mapped if rows or name not in self._banks)
        return self

    def _verify(self, names: Iterable[str]) -> None:
        for name in names:
            self._data.check_content(name, self._digests[name], self.mapped[name])

    def arrays(self) -> dict[str, list[Tensor]]:
        """The files of each bank, by the name of its file of rows."""
        return {rows: [self.mapped[name] for name in own] for rows, own in self._banks.items()}

    def banks(self, base: Mapping[str, StoredBank]) -> dict[str, StoredBank]:
        """The banks, by the name of their file of rows. A delta's change those of its `base`."""
        return {
            rows: (base[rows].changed if base else StoredBank.of)(*own)
            for rows, own in self.arrays().items()
        }
