"""What every launch of a Triton kernel needs: its records, its tile and its device."""

from __future__ import annotations

import contextlib
import math
import struct
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from pmt.errors import Error
from pmt.store.crossing import moved

TILE = 512  # values, which give each thread of four warps one 16-byte load of float32
_MAX_DIM = 1 << 16  # a program holds whole rows
_MAX_WARPS = 16


def triton_dtype(dtype: torch.dtype) -> Any:
    return getattr(tl, str(dtype).removeprefix("torch."))


def tiling(dim: int, dtype: torch.dtype, places: Iterable[int]) -> dict[str, Any]:
    """A kernel's options for rows of a width. `places` are its matrices' addresses and strides."""
    if dim > _MAX_DIM:
        raise Error(f"on a GPU, a table has at most {_MAX_DIM:,} columns, not {dim:,}")
    block = 1 << (dim - 1).bit_length()
    return {
        "DTYPE": triton_dtype(dtype),
        "DIM": dim,
        "ALIGN": math.gcd(16, dim * dtype.itemsize, *places),
        "ROWS": max(1, TILE // block),
        "num_warps": min(max(4, block // 128), _MAX_WARPS),
    }


def upload(format: str, records: Sequence[Sequence[float]], device: torch.device) -> Tensor:
    data = bytearray().join([struct.pack(format, *record) for record in records])
    return moved(torch.frombuffer(data, dtype=torch.int64), device)


def launch(kernel: Any, device: torch.device, count: int, *args: Any, **options: Any) -> None:
    """Run enough programs for `count` items, ROWS to each, on the device's current stream.

    Tensors become addresses, and None becomes 0. Torch reuses memory in the order of a stream, so
    a tensor has to live only until its kernel is launched.
    """
    if count:
        numbers = [arg.data_ptr() if isinstance(arg, Tensor) else arg or 0 for arg in args]
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            kernel[(-(-count // options["ROWS"]),)](*numbers, **options)
