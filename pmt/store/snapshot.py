"""Keeping an output's gradient as it is now, usually without copying it."""

from __future__ import annotations

import contextlib

import torch
from torch import Tensor


def snapshot(tensor: Tensor) -> Tensor:
    """A tensor that later writes to `tensor` do not reach. Its last stride is 1.

    Where it can, torch shares the memory until either side writes, which hardly ever happens.
    Read it by `address`: `data_ptr` and `numpy` count as writes, and so make the copy.
    """
    tensor = tensor.detach()
    if type(tensor) is Tensor and tensor.is_cpu and tensor.stride(-1) == 1:
        memory = tensor.untyped_storage()
        # Memory that NumPy can see is not resizable, and could be written behind torch's back.
        # And a write to a whole data set must not copy it for the sake of one batch.
        if memory.resizable() and memory.nbytes() <= 2 * tensor.nbytes and not memory.is_shared():
            with contextlib.suppress(RuntimeError):  # memory of an allocator that cannot share
                return torch._lazy_clone(tensor)
    return tensor.clone(memory_format=torch.contiguous_format)


def address(tensor: Tensor | None) -> int:
    """Where a kernel may read a tensor, or 0 for none."""
    return 0 if tensor is None else tensor.const_data_ptr()  # type: ignore[attr-defined]
