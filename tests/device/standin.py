"""A second device for tests on machines without a GPU. Importing this module adds it to torch.

It becomes the process's accelerator for good, so import it only in a process of its own, before the
first backward pass. The first import compiles standin.cpp, and later ones reuse the result.

Its memory is the CPU's, so `data_ptr()` is valid, and its ops run the CPU's kernels. The rest
follows CUDA:

- An op refuses a mix of devices, except for CPU scalars and CPU indices.
- Backward passes run on the device's own thread.
- `pin_memory`, `torch.Event`, `torch.Stream` and `torch.accelerator.synchronize` work.
- The target of a non-blocking copy holds junk (NaN, or -1) until the copy lands. A copy to the host
  lands when the host waits: at a `synchronize` of the device, the stream or a later event, at a
  blocking copy in either direction, or at `item()`. A copy to the device lands then too, or before
  the device's next op. The wait raises if a pinned source has changed in the meantime.
- Each thread has a current stream, and `traffic` tells which streams were given work.
- Autocast follows CUDA's lists of ops, which are read from torch's headers.
- Within `full_after`, an allocation raises `torch.OutOfMemoryError`.

Its streams share one queue. It has no generators of its own and no collectives.
"""

import contextlib
import ctypes
import dataclasses
import fcntl
import functools
import hashlib
import os
import re
import subprocess
import types
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

NAME = "standin"


def _build():
    source, root = Path(__file__).with_suffix(".cpp"), Path(torch.__file__).parent
    digest = hashlib.sha256(source.read_bytes() + f"{root}{torch.__version__}".encode())
    library = source.parent / "__pycache__" / f"standin-{digest.hexdigest()[:16]}.so"
    library.parent.mkdir(exist_ok=True)
    with source.open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # of several test processes, one builds
        if not library.exists():
            partial = library.with_suffix(".partial")
            command = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC", source]
            linking = [f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run([*command, f"-I{root}/include", *linking, "-o", partial], check=True)
            partial.rename(library)
    return library


def synchronize(device=None):
    torch.accelerator.synchronize()


def _device_module():
    """What torch expects of `torch.standin`, as it does of `torch.cuda`."""
    module = types.ModuleType(f"torch.{NAME}")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=lambda device: None,
        device=lambda device: contextlib.nullcontext(),
        synchronize=synchronize,
        current_stream=torch.accelerator.current_stream,
        stream=lambda stream: stream or contextlib.nullcontext(),
        Stream=torch.Stream,
        Event=torch.Event,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        # Random ops draw from the CPU's generator.
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        _is_in_bad_fork=lambda: False,
    )
    return module


_library = ctypes.CDLL(_build())
_counts = (ctypes.c_int64 * 5).in_dll(_library, "standin_counts")
_largest = ctypes.c_size_t.in_dll(_library, "standin_largest")
_streams = ctypes.c_uint64.in_dll(_library, "standin_streams")
_allowed = ctypes.c_int64.in_dll(_library, "standin_allowed")
torch.utils.rename_privateuse1_backend(NAME)
torch._register_device_module(NAME, _device_module())
torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)

DEVICE = torch.device(NAME, 0)


def _autocast(policy, op, *args, **kwargs):
    def is_eligible(x):
        on_device = isinstance(x, torch.Tensor) and x.device == DEVICE
        return on_device and x.is_floating_point() and x.dtype != torch.float64

    low, leaves = torch.get_autocast_dtype(NAME), tree_leaves((args, kwargs))
    all_low = all(x.dtype == low for x in filter(is_eligible, leaves))
    stays_low = policy == "LOWER_PRECISION_FP" or (policy == "PROMOTE" and all_low)
    dtype = low if stays_low else torch.float32
    with torch.autocast(NAME, enabled=False):
        if policy != "FP32_SET_OPT_DTYPE" or kwargs.get("dtype") is None:
            args, kwargs = tree_map_only(is_eligible, lambda x: x.to(dtype), (args, kwargs))
        return op(*args, **kwargs)


def _register_autocast():
    others, aten = (torch.library.Library(name, "IMPL") for name in ("_", "aten"))
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    for policy in "LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE":
        listed = header.partition(f"#define AT_FORALL_{policy}(_)")[2].partition("\n\n")[0]
        for name, overload in re.findall(r" _\((\w+)(?:, (\w+))?\)", listed):
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            aten.impl(op, functools.partial(_autocast, policy, op), "AutocastPrivateUse1")
    for op in torch.ops.aten.norm.Scalar, torch.ops.aten.norm.ScalarOpt_dim:
        aten.impl(op, functools.partial(_autocast, "FP32", op), "AutocastPrivateUse1")
    return others, aten


_registrations = _register_autocast()  # which last as long as this refers to them


@contextlib.contextmanager
def full_after(allocations):
    """Within the block, the device has room for only so many more allocations."""
    _allowed.value = allocations
    try:
        yield
    finally:
        _allowed.value = -1


@dataclasses.dataclass
class Traffic:
    """Copies between the host and the device, and how often the host waited for the device."""

    to_device: int = 0
    to_host: int = 0
    bytes_to_device: int = 0
    bytes_to_host: int = 0
    waits: int = 0
    largest_allocation: int = 0  # on the device, in bytes
    streams: frozenset = frozenset()  # the ids of those that were given work


@contextlib.contextmanager
def traffic():
    """Give a `Traffic` that holds the block's counts once the block has ended."""
    counted, before = Traffic(), list(_counts)
    _largest.value = _streams.value = 0
    yield counted
    counts = [end - start for start, end in zip(before, _counts, strict=True)]
    streams = frozenset(bit for bit in range(64) if _streams.value >> bit & 1)
    vars(counted).update(vars(Traffic(*counts, _largest.value, streams)))
