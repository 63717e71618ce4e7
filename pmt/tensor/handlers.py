"""Registering the handlers that give torch's operations their meaning for a managed tensor.

A handler is called as `handler(op, *args, **kwargs)`, and may return `NotImplemented`.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from pmt.internals import OpOverload, is_composite, schema

Handler = TypeVar("Handler", bound=Callable[..., Any])

aten = torch.ops.aten

OPS: dict[Any, Callable[..., Any]] = {}
FUNCTIONS: dict[Any, Callable[..., Any]] = {}
COMPILED: dict[Any, Callable[..., Any]] = {}
_FAMILIES: dict[Callable[[OpOverload], bool], Callable[..., Any]] = {}

ANY_OP = "any op"  # that has no handler, or whose own returns `NotImplemented`
ACROSS_DEVICES = "across devices"  # a call with an operand off the CPU, before its own handler


def _register(handlers: dict[Any, Any], keys: tuple[Any, ...], handler: Handler) -> Handler:
    handlers.update(dict.fromkeys(keys, handler))
    return handler


def implements(*ops: OpOverload | str) -> Callable[[Handler], Handler]:
    """Register a handler for ATen ops, below autograd."""
    return functools.partial(_register, OPS, ops)


def implements_all(belongs: Callable[[OpOverload], bool]) -> Callable[[Handler], Handler]:
    """Register a handler for a whole family of ops, except for those that have their own."""
    return functools.partial(_register, _FAMILIES, (belongs,))


def overrides(*functions: Any) -> Callable[[Handler], Handler]:
    """Register a handler for torch's Python API, above autograd."""
    return functools.partial(_register, FUNCTIONS, functions)


def compiles(*functions: Any) -> Callable[[Handler], Handler]:
    """Register a handler that `torch.compile` traces. `NotImplemented` breaks its graph."""
    return functools.partial(_register, COMPILED, functions)


def find_handler(op: OpOverload) -> Callable[..., Any]:
    if is_composite(op):  # composite ops arrive whole under inference_mode
        return lambda op, /, *args, **kwargs: op.decompose(*args, **kwargs)
    return next((handler for belongs, handler in _FAMILIES.items() if belongs(op)), OPS[ANY_OP])


def named_arguments(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call by their names in the op's schema, with defaults filled in."""
    names = [argument.name for argument in schema(op).arguments]
    defaults = {argument.name: argument.default_value for argument in schema(op).arguments}
    return defaults | dict(zip(names, args, strict=False)) | kwargs


@functools.cache
def _written_positions(op: OpOverload) -> list[tuple[int, str]]:
    return [(at, each.name) for at, each in enumerate(schema(op).arguments) if each.is_write]


def written_arguments(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    written: list[Any] = []
    for at, name in _written_positions(op):
        value = args[at] if at < len(args) else kwargs.get(name)
        written += value if isinstance(value, list | tuple) else [value]
    return [tensor for tensor in written if isinstance(tensor, Tensor)]
