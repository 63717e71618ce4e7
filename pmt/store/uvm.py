"""Rows in host memory that a GPU addresses directly."""

import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pmt.errors import Error
from pmt.store import host
from pmt.store.gpu.store import DeviceStore


class Uvm(DeviceStore):
    """Keeps rows, and their optimizer state, in host memory that a GPU addresses directly.

    Lookups and updates run on the GPU, so give it ids that are on the same device.

    Args:
        device: The CUDA device.
        host_mapped: Whether to use pinned memory that is mapped to the GPU, in place of CUDA's
            managed memory.

    Raises:
        pmt.Error: If CUDA, Triton or a C compiler is missing.

    Example:
        >>> items = pmt.Embedding(10**8, 64, storage=pmt.Uvm())  # doctest: +SKIP
    """

    def __init__(self, device: str | torch.device = "cuda", host_mapped: bool = False) -> None:
        super().__init__(device)
        self.host_mapped = host_mapped

    def __repr__(self) -> str:
        return f"Uvm({str(self.device)!r}, host_mapped={self.host_mapped})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._asked, self.host_mapped)

    def _bytes(self, size: int) -> Tensor:
        host.check_capacity("a table in unified memory", size)
        with torch.cuda.device(self.device):
            torch.cuda.synchronize()  # makes torch's context the current one in this thread
            block = _Block(size, self.device.index, self.host_mapped)
        return torch.as_tensor(block, device=self.device)  # DLPack refuses such memory


class _Block:
    """Bytes from CUDA's runtime, which are freed with the last tensor that uses them."""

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
