"""The running backward pass, and the hooks on a tensor."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# The number of the backward pass that is running, or -1.
backward_pass = torch._C._current_graph_task_id

# Whether that pass was given `retain_graph=True`, so that a node must keep what it saved.
graph_is_kept = torch._C._autograd._get_current_graph_task_keep_graph

# Whether a profiler is recording this thread. Asking is far cheaper than opening a range.
is_profiling = torch.autograd._profiler_enabled


def applier(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """`function.apply`, without a pass over the arguments that only `torch.func` needs."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def after_backward(callback: Callable[[], Any]) -> None:
    """Run a function when the backward pass ends, as torch's DistributedDataParallel does."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def reattach_hooks(tensor: Tensor) -> None:
    """After `swap_tensors` the Python object has its hooks, but its new content knows of none."""
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(tensor, name)) is not None:
            setattr(tensor, name, hooks)


def has_backward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)
