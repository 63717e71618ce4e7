"""Files in the safetensors format. Its library cannot write one in blocks, or read from a URL."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from pmt.errors import CheckpointError
from pmt.files import Digest, Location
from pmt.files.manifest import reading
from pmt_kernels.signals import uninterrupted

DTYPES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.uint16: "U16",
    torch.uint32: "U32",
    torch.uint64: "U64",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.complex64: "C64",
}
_NAMED = {name: dtype for dtype, name in DTYPES.items()}
_USUAL_HEADER = 1024  # bytes, more than that of any chunk


class Stream(NamedTuple):
    """A tensor whose values arrive in blocks."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    blocks: Iterable[Tensor]

    @classmethod
    def of(cls, tensor: Tensor) -> Stream:
        return cls(tensor.dtype, tuple(tensor.shape), map(Tensor.to_dense, [tensor]))


def write(folder: Location, file: str, streams: Mapping[str, Stream]) -> Digest:
    # With the widest dtypes first, and a padded header, every tensor is aligned.
    ordered = sorted(streams.items(), key=lambda item: -item[1].dtype.itemsize)
    header, end = {}, 0
    for name, (dtype, shape, _) in ordered:
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": DTYPES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % 64)
    data = chain.from_iterable(stream.blocks for _, stream in ordered)
    return folder.write(file, chain([len(text).to_bytes(8, "little") + text], data), end)


class Stored(NamedTuple):
    """A tensor that is still in its file."""

    folder: Location
    file: str
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    def read(self, start: int, stop: int) -> Tensor:
        """Rows start to stop."""
        shape, width = (stop - start, *self.shape[1:]), math.prod(self.shape[1:])
        if not width:
            return torch.empty(shape, dtype=self.dtype, device="cpu")
        first, last = (self.offset + row * width * self.dtype.itemsize for row in (start, stop))
        data = self.folder.read_range(self.file, first, last)
        if len(data) != last - first:
            raise CheckpointError(f"{self.folder}/{self.file} is damaged: it ends too early")
        return torch.frombuffer(data, dtype=self.dtype).view(shape)


def index(folder: Location, file: str) -> dict[str, Stored]:
    """Read a file's header."""
    with reading(folder, file):
        head = folder.read_range(file, 0, _USUAL_HEADER)
        data = 8 + int.from_bytes(head[:8], "little")
        if data > len(head):
            head = folder.read_range(file, 0, data)
        return {
            name: Stored(
                folder, file, data + t["data_offsets"][0], _NAMED[t["dtype"]], tuple(t["shape"])
            )
            for name, t in json.loads(bytes(head[8:data])).items()
            if name != "__metadata__"
        }


def map_all(path: Path) -> dict[str, Tensor]:
    """Map a file's tensors, which take no memory of the process's own."""
    try:
        # Safetensors would turn Ctrl-C into an error about the file.
        return uninterrupted(lambda: safetensors.torch.load_file(path))
    except (safetensors.SafetensorError, OSError) as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error
