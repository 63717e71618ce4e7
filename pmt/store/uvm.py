"""Rows in host memory that a GPU addresses directly."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from pmt.store import host
from pmt.store.gpu import unified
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
        return unified.allocate(size, self.device, self.host_mapped)
