"""What every launch of a Triton kernel needs: its records, tile and device, and a C compiler."""

import contextlib
import math
import os
import shutil
import subprocess
import sysconfig
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pmt.errors import Error
from pmt.store.base import Rule, Spec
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
        shard=spec.shard,
        shards=spec.shards,
        rate=rule.rate(step),
        eps=rule.eps,
        decay=rule.weight_decay,
        kept=1 - rule.lr * rule.weight_decay,
        blend=1 - rule.beta1,
        blend2=1 - rule.beta2,
        l1=rule.l1,
        l2=rule.l2,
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
        if advice := _missing_tools():  # Triton's cache had some modules, but not this one
            raise Error(f"a table on a GPU {advice}") from error
        raise


def load(kernel: Any, device: torch.device, *args: Any, **options: Any) -> None:
    """Run one program with arguments that give it no work, so that the next launch cannot fail.

    At a kernel's first launch, Triton compiles it, and CUDA allocates its code and local memory.
    """
    launch(kernel, device, 1, *args, **options)


def check_tools(name: str) -> None:
    """Raise if Triton can neither build its C modules nor find them in its cache."""
    if advice := _missing_tools():
        try:
            triton.runtime.driver.active  # noqa: B018  # loads the first of those modules
        except Exception as error:
            raise Error(f"{name} {advice}") from error


def _missing_tools() -> str | None:
    """What Triton lacks, as on a slim image. It is looked for as in `triton.runtime.build`."""
    if triton.knobs.build.impl:  # the program builds them in its own way
        return None
    needs = "needs a C compiler and Python.h, with which Triton builds its launchers"
    remedy = "install gcc and Python's headers (on Debian, gcc, libc6-dev and python3-dev)"
    compiler = os.environ.get("CC", shutil.which("gcc") or shutil.which("clang"))
    if compiler is None:
        return f"{needs}, but neither gcc nor clang is on PATH, and CC is not set; {remedy}"
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    folders = sysconfig.get_paths(scheme=scheme)["include"], *triton.knobs.build.backend_dirs
    command = [compiler, "-E", "-x", "c", "-", *(f"-I{folder}" for folder in folders)]
    try:
        done = subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True)
    except OSError as error:
        return f"{needs}, but cannot run {compiler!r} ({error.strerror}); set CC, or {remedy}"
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()
        return f"{needs}, but {compiler} fails on Python.h from {folders[0]}; {remedy}\n{said}"
    return None
