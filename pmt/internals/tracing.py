"""Compiling, tracing and exporting."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame

Function = TypeVar("Function", bound=Callable[..., Any])


def eager(function: Function, *, recursive: bool = True) -> Function:
    """Make `torch.compile` break its graph at a function. Traced, a lookup loses its gradient.

    `torch.compiler.disable` would spend a second importing the compiler, and wrap every call.
    """
    actions: Any = eval_frame._FrameAction
    strategy: Any = eval_frame._FrameExecStrategy
    callees = actions.SKIP if recursive else actions.DEFAULT
    eval_frame.set_code_exec_strategy(function.__code__, strategy(actions.SKIP, callees))
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=None)
    return function


def is_traced() -> bool:
    """Whether `jit.trace`, `torch.export`, `make_fx` or `torch.func` is recording ops."""
    return (
        torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
        or torch._C._dispatch_tls_is_dispatch_key_included(torch.DispatchKey.PreDispatch)
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
    )


# The attribute under which `torch.compile` keeps a module, and which so shows in its keys.
COMPILED_MODULE = "_orig_mod"

# How a traced program asserts something of its sizes, and of its values.
assert_size, assert_value = torch._check, torch._assert_async


# What `assert_size` becomes in a graph.
traced_size_assertion = torch.ops.aten._assert_scalar.default


def version_of(tensor: Tensor) -> int:
    """It counts the writes to a tensor and its views, also while they are traced."""
    return tensor._version


# Asserts a tensor's dtype in a graph.
assert_metadata = torch.ops.aten._assert_tensor_metadata.default


def is_fake(value: Any) -> bool:
    """Whether it is a tensor of a trace, which has a shape and no values."""
    return isinstance(value, torch._subclasses.FakeTensor)


def keeping_signature(program: Any) -> contextlib.AbstractContextManager[Any]:
    """Let an exported program's signature follow the replacement of its nodes."""
    hook = program.graph_signature.get_replace_hook()
    return program.graph_module._set_replace_hook(hook)


def aoti() -> Any:
    """AOTInductor's documented entry points have no public module."""
    from torch import _inductor

    return _inductor
