"""What every launch of a Triton kernel needs: its records, its tile and its device."""

from __future__ import annotations

import contextlib
import math
import subprocess
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from pmt.errors import Error
from pmt.store.base import Rule, Spec
from pmt.store.gpu import toolchain
from pmt.store.transfer import moved
from pmt_triton.update import pack_table

TILE = 512  # values, which give each thread of four warps one 16-byte load of float32
_MAX_DIM = 1 << 16  # a program holds whole rows
_MAX_WARPS = 16


def triton_dtype(dtype: torch.dtype) -> Any:
    return getattr(tl, str(dtype).removeprefix("torch."))


def tiling(dim: int, dtype: torch.dtype, addresses: Iterable[int]) -> dict[str, Any]:
    """A kernel's options for rows of a width. `addresses` includes the matrices' strides."""
    if dim > _MAX_DIM:
        raise Error(f"on a GPU, a table has at most {_MAX_DIM:,} columns, not {dim:,}")
    block = 1 << (dim - 1).bit_length()
    return {
        "DTYPE": triton_dtype(dtype),
        "DIM": dim,
        "ALIGN": math.gcd(16, dim * dtype.itemsize, *addresses),
        "ROWS": max(1, TILE // block),
        "num_warps": min(max(4, block // 128), _MAX_WARPS),
    }


def table_record(
    rule: Rule, key: int, spec: Spec, step: int, seed: int, addresses: Sequence[int] = ()
) -> bytes:
    """Describe a table to the update kernels. `addresses` are those of its rows and its state."""
    rows, state, state2, *_ = *addresses, 0, 0, 0
    return pack_table(
        first_key=key,
        rows=rows,
        state=state,
        state2=state2,
        seed=seed,
        first=spec.first,
        step=spec.step,
        rate=rule.rate(step),
        eps=rule.eps,
        decay=rule.weight_decay,
        kept=1 - rule.lr * rule.weight_decay,
        blend=1 - rule.beta1,
        blend2=1 - rule.beta2,
    )


def upload(records: Sequence[bytes], device: torch.device) -> Tensor:
    return moved(torch.frombuffer(bytearray().join(records), dtype=torch.int64), device)


def launch(kernel: Any, device: torch.device, count: int, *args: Any, **options: Any) -> None:
    """Run enough programs for `count` items, ROWS to each, on the device's current stream.

    Tensors become addresses, and None becomes 0. Torch reuses memory in the order of a stream, so
    a tensor has to live only until its kernel is launched.
    """
    if not count:
        return
    numbers = [arg.data_ptr() if isinstance(arg, Tensor) else arg or 0 for arg in args]
    try:
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            kernel[(-(-count // options["ROWS"]),)](*numbers, **options)
    except (RuntimeError, OSError, subprocess.CalledProcessError) as error:
        if advice := toolchain.missing():  # Triton's cache had some modules, but not this one
            raise Error(f"a table on a GPU {advice}") from error
        raise


def load(kernel: Any, device: torch.device, *args: Any, **options: Any) -> None:
    """Run one program with arguments that give it no work, so that the next launch cannot fail.

    At a kernel's first launch, Triton compiles it, and CUDA allocates its code and local memory.
    """
    launch(kernel, device, 1, *args, **options)
