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

It has one stream, no generators of its own, no autocast and no collectives.
"""

import contextlib
import ctypes
import dataclasses
import fcntl
import hashlib
import os
import subprocess
import types
from pathlib import Path

import torch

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
        stream=lambda stream: contextlib.nullcontext(),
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
torch.utils.rename_privateuse1_backend(NAME)
torch._register_device_module(NAME, _device_module())
torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)

DEVICE = torch.device(NAME, 0)


@dataclasses.dataclass
class Traffic:
    """Copies between the host and the device, and how often the host waited for the device."""

    to_device: int = 0
    to_host: int = 0
    bytes_to_device: int = 0
    bytes_to_host: int = 0
    waits: int = 0
    largest_allocation: int = 0  # on the device, in bytes


@contextlib.contextmanager
def traffic():
    """Give a `Traffic` that holds the block's counts once the block has ended."""
    counted, before = Traffic(), list(_counts)
    _largest.value = 0
    yield counted
    counts = [end - start for start, end in zip(before, _counts, strict=True)]
    vars(counted).update(vars(Traffic(*counts, _largest.value)))
