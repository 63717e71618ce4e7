"""Keeping torch's tracing and overriding machinery out of pmt's own code."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from pmt.errors import Error

Function = TypeVar("Function", bound=Callable[..., Any])

# Within this context, reading `.grad`, `.shape` and the like skips a detour through Python.
without_overrides = torch._C.DisableTorchFunctionSubclass


def eager(function: Function) -> Function:
    """Make `torch.compile` break its graph at a function. Traced, a lookup loses its gradient.

    Unlike `torch.compiler.disable`, this does not spend a second importing the compiler.
    """
    disabled = torch._disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (disabled if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return cast(Function, call)


def refuse_tracing() -> None:
    """These see only torch's ops, so they would record a lookup as its empty output buffer."""
    by_proxy = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    by_proxy |= torch._C._dispatch_tls_is_dispatch_key_included(torch.DispatchKey.PreDispatch)
    if by_proxy or torch._C._is_tracing() or torch._C._are_functorch_transforms_active():
        raise Error(
            "a lookup in a managed table cannot run under torch.jit.trace, torch.export, make_fx "
            "or torch.func; use pmt.export, or pmt.unmanage the model"
        )
