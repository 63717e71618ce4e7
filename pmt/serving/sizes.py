"""Which sizes of a program's inputs may vary, and what the program assumes about them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim
from torch.fx.experimental import _config
from torch.overrides import TorchFunctionMode

from pmt.serving.signature import Place, name_of


def dynamic_dims(example: Tensor, place: Place, dynamic_shapes: Any, bounded: bool) -> Any:
    """What the caller asked for, or else all that may vary: a later size of 1 may broadcast."""
    if dynamic_shapes is None:
        varying = {i: size for i, size in enumerate(example.shape) if i == 0 or size != 1}
        return {i: Dim.AUTO(max=size) if bounded else Dim.AUTO for i, size in varying.items()}
    try:
        for key in place:
            dynamic_shapes = None if dynamic_shapes is None else dynamic_shapes[key]
    except (LookupError, TypeError):
        raise ValueError(f"dynamic_shapes has no entry for '{name_of(place)}'") from None
    return dynamic_shapes


def from_zero() -> Any:
    """A context in which torch.export does not assume that a dynamic size is at least 2."""
    return _config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


class AllowSizeOne(TorchFunctionMode):
    """Drops the assertions that a size is not 1 which arise inside torch's ops.

    They ask that to choose strides, and their choice is right for 1 too. A model that asks has a
    branch which was not traced, so its assertion stays.
    """

    def __init__(self, fakes: Sequence[Tensor]) -> None:
        super().__init__()
        fake_mode: Any = torch._guards.detect_fake_mode(fakes)
        self.assertions = fake_mode.shape_env.deferred_runtime_asserts.values()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        earlier = {id(each) for group in self.assertions for each in group}
        result = func(*args, **(kwargs or {}))
        for group in self.assertions:
            group[:] = [each for each in group if id(each) in earlier or not _not_one(each.expr)]
        return result


def _not_one(condition: Any) -> bool:
    return getattr(condition, "rel_op", None) == "!=" and condition.rhs == 1
