"""Keeping torch's tracing and overriding machinery out of pmt's own code."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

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
