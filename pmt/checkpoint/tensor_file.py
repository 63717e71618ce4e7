"""Files in the safetensors format. Its library reads them, but cannot write one in blocks."""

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

from pmt.atomic import uninterrupted
from pmt.checkpoint.files import Digest, write_file
from pmt.errors import CheckpointError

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


class Stream(NamedTuple):
    """A tensor whose values arrive in blocks."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    blocks: Iterable[Tensor]

    @classmethod
    def of(cls, tensor: Tensor) -> Stream:
        return cls(tensor.dtype, tuple(tensor.shape), map(Tensor.to_dense, [tensor]))


def write(path: Path, streams: Mapping[str, Stream]) -> Digest:
    # With the widest dtypes first, and a padded header, every tensor is aligned.
    ordered = sorted(streams.items(), key=lambda item: -item[1].dtype.itemsize)
    header, end = {}, 0
    for name, (dtype, shape, _) in ordered:
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": DTYPES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % 64)
    data = chain.from_iterable(stream.blocks for _, stream in ordered)
    return write_file(path, chain([len(text).to_bytes(8, "little") + text], data))


def read(path: Path) -> dict[str, Tensor]:
    """Map a file's tensors, which take no memory of the process's own."""
    try:
        # Safetensors would turn Ctrl-C into an error about the file.
        return uninterrupted(lambda: safetensors.torch.load_file(path))
    except (safetensors.SafetensorError, OSError) as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error
