"""Copies between the host and a device, through pinned buffers.

A copy to the host is waited for. A copy to a device is not, so its buffer is one that nothing
writes again. Torch's allocator reuses a pinned buffer only once its copies have finished.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

CPU = torch.device("cpu")


def _pins(device: torch.device) -> bool:
    """Apple's GPUs share the host's memory, and do not keep the source of a copy alive."""
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and accelerator.type == device.type != "mps"


def buffer_for(device: torch.device, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An empty tensor on the host, which is quick to copy to or from a device."""
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=_pins(device))


def send(buffer: Tensor, device: torch.device) -> Tensor:
    """Start to copy a buffer that nothing will write again."""
    return buffer.to(device, non_blocking=_pins(device))


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor if it is on the device, and otherwise a contiguous copy that is."""
    if tensor.device == device:
        return tensor
    tensor = tensor.detach()
    if tensor.is_cpu:
        return send(buffer_for(device, tensor.shape, tensor.dtype).copy_(tensor), device)
    if device.type == "cpu":
        return buffer_for(tensor.device, tensor.shape, tensor.dtype).copy_(tensor)
    return tensor.to(device).contiguous()
