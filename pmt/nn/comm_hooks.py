"""Which of torch's communication hooks leave a gradient as the mean over all ranks."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

_PACKAGE = "torch.distributed.algorithms.ddp_comm_hooks."
_AVERAGING = {
    "allreduce_hook",
    "fp16_compress_hook",
    "bf16_compress_hook",
    "powerSGD_hook",
    "batched_powerSGD_hook",
    "quantization_pertensor_hook",
    "quantization_perchannel_hook",
    # DistributedDataParallel registers these itself, for mixed_precision= and for the layers that
    # were given an optimizer in backward.
    "_reducer_allreduce_and_upcast_hook",
    "apply_optim_in_backward_hook",
}
_WRAPPERS = {"fp16_compress_wrapper_hook", "bf16_compress_wrapper_hook"}


def averages(state: object, hook: Callable[..., Any]) -> bool:
    # The globals tell where a function was defined. `functools.wraps` copies its other names.
    module = hook.__globals__.get("__name__", "") if inspect.isfunction(hook) else ""
    if not module.startswith(_PACKAGE):
        return False
    if hook.__name__ in _WRAPPERS:
        return averages(state, inspect.getclosurevars(hook).nonlocals["hook"])
    group = getattr(state, "process_group", state)
    of_all = not isinstance(group, dist.ProcessGroup) or group.size() == dist.get_world_size()
    return hook.__name__ in _AVERAGING and of_all
