"""Which sizes of a program's inputs may vary, and what the program assumes about them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim
from torch.overrides import TorchFunctionMode

from pmt.internals import SizeFacts, pytree
from pmt.serving.signature import KeyPath, name_of

_EXTREMES = {"amax", "amin", "aminmax", "argmax", "argmin", "max", "min"}
_MEANS = {"mean", "nanmean", "std", "std_mean", "var", "var_mean"}
_RECURRENT = {"gru", "lstm", "rnn_relu", "rnn_tanh"}
_SPLITS = {"__iter__", "split", "unbind"}


def dynamic_dims(
    example: Tensor, path: KeyPath, dynamic_shapes: Any, bounded: bool, batch_of_one: bool
) -> Any:
    """What the caller asked for, or else all that may vary.

    A size of 1 may be there to broadcast, and so stays; with `batch_of_one`, a first size does not.
    """
    if dynamic_shapes is None:
        sizes = enumerate(example.shape)
        varying = {i: size for i, size in sizes if size != 1 or (i == 0 and batch_of_one)}
        return {i: Dim.AUTO(max=size) if bounded else Dim.AUTO for i, size in varying.items()}
    try:
        for key in path:
            dynamic_shapes = None if dynamic_shapes is None else dynamic_shapes[key]
    except (LookupError, TypeError):
        raise ValueError(f"dynamic_shapes has no entry for '{name_of(path)}'") from None
    return dynamic_shapes


def upper_bound(size: int | torch.SymInt) -> int | None:
    if isinstance(size, int):
        return size
    upper = size.node.shape_env.bound_sympy(size.node.expr).upper
    return int(upper) if upper < 2**62 else None


class AllowSmallSizes(TorchFunctionMode):
    """Forgets the assumptions that a size is not 0 or 1 which arise inside torch's ops.

    Ops test for those sizes to choose strides or to skip work, and what they trace is right either
    way. A test in the model's own code leaves a branch untraced, so that assumption stays.
    """

    def __init__(self, facts: SizeFacts) -> None:
        super().__init__()
        self._facts = facts

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # in `torch.cond`, whose graph comes here later
            return func(*args, **(kwargs or {}))
        # The maximum of no values is an error that only torch's own runtime raises.
        small = (1,) if getattr(func, "__name__", "") in _EXTREMES else (0, 1)
        with self._facts.forgetting(lambda x: getattr(x, "rel_op", "") == "!=" and x.rhs in small):
            return func(*args, **(kwargs or {}))


class EmptyMeans(TorchFunctionMode):
    """Makes the mean of no values NaN, as it is in torch. ONNX Runtime's is 0."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "").split(".")[0] not in _MEANS:
            return result
        count = torch.full((), args[0].numel(), dtype=torch.int64).float()
        return pytree.tree_map(lambda each: each + (count / count - 1).to(each.dtype), result)


class WatchLoops(TorchFunctionMode):
    """Finds the sizes of the inputs that a loop or a Python number fixes, and tracing unrolls.

    The live model takes other sizes there. That is not so where an op fixes a size, as a linear
    layer does its input's width, or where ids are split into their features.
    """

    def __init__(self, fakes: Sequence[Tensor]) -> None:
        super().__init__()
        self.fixed: set[tuple[int, int]] = set()  # the number of an input, and one of its dims
        self._open = {
            (number, dim): size
            for number, fake in enumerate(fakes)
            for dim, size in enumerate(fake.shape)
            if dim and isinstance(size, torch.SymInt)
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        self.fixed |= self._newly_fixed()  # by Python, since the last op
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        by_op = self._newly_fixed()
        if name in _RECURRENT or (by_op and name in _SPLITS and args[0].is_floating_point()):
            self.fixed |= by_op
        return result

    def _newly_fixed(self) -> set[tuple[int, int]]:
        found = {where for where, size in self._open.items() if _is_fixed(size)}
        for where in found:
            del self._open[where]
        return found


def _is_fixed(size: Any) -> bool:
    bounds = size.node.shape_env.var_to_range.get(size.node.expr)
    return bool(size.node.expr.is_number or (bounds is not None and bounds.is_singleton()))
