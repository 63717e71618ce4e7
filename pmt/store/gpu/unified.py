"""Host memory that a GPU addresses, from CUDA's runtime."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pmt.errors import Error


def allocate(size: int, device: torch.device, host_mapped: bool) -> Tensor:
    """Uninitialised bytes, which are freed with the last tensor that uses them."""
    with torch.cuda.device(device):
        torch.cuda.synchronize()  # makes torch's context the current one in this thread
        block = _Block(size, device.index, host_mapped)
    return torch.as_tensor(block, device=device)  # DLPack refuses such memory


class _Block:
    def __init__(self, size: int, gpu: int, host_mapped: bool) -> None:
        cuda = _runtime()
        if host_mapped:
            flags = cuda.cudaHostAllocMapped | cuda.cudaHostAllocPortable
            [owned] = _call(cuda.cudaHostAlloc, size, flags)
            self._free_with(cuda.cudaFreeHost, owned)
            [address] = _call(cuda.cudaHostGetDevicePointer, owned, 0)
        else:
            [address] = _call(cuda.cudaMallocManaged, size, cuda.cudaMemAttachGlobal)
            self._free_with(cuda.cudaFree, address)
            _keep_on_host(address, size, gpu)
        fields = {"shape": (size,), "typestr": "|u1", "data": (int(address), False), "version": 2}
        self.__cuda_array_interface__ = fields

    def _free_with(self, free: Callable[[int], Any], address: int) -> None:
        """Both ways of freeing wait for the GPU's work. A forked child must not call them."""
        owner = os.getpid()
        weakref.finalize(self, lambda: os.getpid() == owner and free(address)).atexit = False


def _keep_on_host(address: int, size: int, gpu: int) -> None:
    """Or else each row that a lookup touched would pull its whole page to the GPU."""
    cuda = _runtime()
    advise = getattr(cuda, "cudaMemAdvise_v2", cuda.cudaMemAdvise)  # CUDA 12's name, and 13's
    advice, kinds = cuda.cudaMemoryAdvise, cuda.cudaMemLocationType
    for what, kind in (
        (advice.cudaMemAdviseSetPreferredLocation, kinds.cudaMemLocationTypeHost),
        (advice.cudaMemAdviseSetAccessedBy, kinds.cudaMemLocationTypeDevice),
    ):
        location = cuda.cudaMemLocation()
        location.type, location.id = kind, gpu
        _call(advise, address, size, what, location)


def _runtime() -> Any:
    try:
        from cuda.bindings import runtime
    except ImportError as error:
        raise Error(f"pmt.Uvm needs the package cuda-bindings: {error}") from error
    return runtime


def _call(function: Callable[..., Any], *args: Any) -> list[Any]:
    status, *results = function(*args)
    if status:
        raise Error(f"pmt.Uvm cannot have its memory: {function.__name__} gave {status.name}")
    return results
