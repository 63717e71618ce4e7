"""The dispatcher's ops and their schemas."""

import functools
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils import _foreach_utils


def schema(op: OpOverload) -> torch.FunctionSchema:
    """An op's arguments and which of them it writes, by which one handler serves many ops."""
    return op._schema


@functools.cache
def is_mutable(op: OpOverload) -> bool:
    return op._schema.is_mutable


def names_of(op: OpOverload) -> tuple[str, str]:
    """The names under which another process finds an op, which does not pickle."""
    return op.overloadpacket.__name__, op._overloadname


def is_composite(op: OpOverload) -> bool:
    """Whether `op.decompose` works."""
    return op._can_decompose()


def run_fallback(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Run the kernel that torch has for devices without one of their own."""
    return op._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)


# The ops through which torch clips many gradients at once.
foreach_norm = torch._foreach_norm
FOREACH_IN_PLACE: dict[str, Any] = {
    "mul": torch._foreach_mul_,
    "clamp_min": torch._foreach_clamp_min_,
    "clamp_max": torch._foreach_clamp_max_,
}


def allow_foreach(subclass: type[torch.Tensor]) -> None:
    """Let torch's clipping use those ops for a subclass. DTensor registers in the same way."""
    _foreach_utils._foreach_supported_types.append(subclass)
