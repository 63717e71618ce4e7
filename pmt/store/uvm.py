"""Rows in host memory that a GPU addresses directly."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from pmt.errors import Error
from pmt.store.fbgemm import import_fbgemm
from pmt.store.local import reference
from pmt.store.local.memory import Heap, Memory
from pmt.store.local.store import LocalStore
from pmt_kernels.rows import Format


class Uvm(LocalStore):
    """Keeps rows in CUDA managed memory, or with `host_mapped` in pinned memory mapped to the GPU.

    Rows are only ever touched by torch ops on `device`. They reach the CPU through torch's copies,
    which wait for the GPU's earlier work.
    """

    exposes_rows = False

    def __init__(self, device: str | torch.device = "cuda", host_mapped: bool = False) -> None:
        self.device, self.host_mapped = self._open(torch.device(device)), host_mapped

    def __repr__(self) -> str:
        return f"Uvm({str(self.device)!r}, host_mapped={self.host_mapped})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self.device), self.host_mapped)

    def _open(self, device: torch.device) -> torch.device:
        """Check that `_unified` can work on a device, and give the device with its index."""
        if device.type != "cuda":
            raise Error(f"pmt.Uvm needs a CUDA device, not '{device}'; use pmt.Host() on the CPU")
        if not torch.cuda.is_available():
            cause = "finds no GPU" if torch.version.cuda else "was built without CUDA"
            raise Error(f"pmt.Uvm needs CUDA, and this torch ({torch.__version__}) {cause}")
        advice = "pmt.Uvm needs FBGEMM's CUDA build, which the `cuda` extra installs"
        try:
            import_fbgemm()
        except (ImportError, OSError) as error:  # OSError: one of its libraries does not load
            raise Error(f"{advice}: {error}") from error
        if not hasattr(torch.ops.fbgemm, "cuda_mem_advise"):
            raise Error(f"{advice}; the installed one is for the CPU")
        return torch.empty(0, device=device).device

    def _unified(self, size: int) -> Tensor:
        """Allocate uninitialised bytes."""
        like = torch.empty(0, dtype=torch.uint8, device=self.device)
        data: Tensor = torch.ops.fbgemm.new_unified_tensor(like, [size], self.host_mapped)
        return data

    def _allocate(self, size: int) -> Memory:
        return Heap(self._unified, size)

    def _engine(self, format: Format | None) -> ModuleType:
        return reference
