"""Which sizes of a program's inputs may vary, and what the program assumes about them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.export import Dim
from torch.overrides import TorchFunctionMode

from pmt.errors import Error
from pmt.internals import assert_size, pytree, size_assertions
from pmt.serving.signature import Place, name_of

_CASTS = {"contiguous", "cpu", "detach", "double", "float", "half", "to"}
_RESHAPES = {"flatten", "reshape", "view"}
_RECURRENT = {"gru", "lstm", "rnn_relu", "rnn_tanh"}
_SPLITS = {"__iter__", "split", "unbind"}
_SQUEEZED = "the model squeezes a size that is 1 in the example, but may vary; give a larger one"


def dynamic_dims(
    example: Tensor, place: Place, dynamic_shapes: Any, bounded: bool, batch_of_one: bool
) -> Any:
    """What the caller asked for, or else all that may vary.

    A size of 1 may be there to broadcast, and so stays; with `batch_of_one`, a first size does not.
    """
    if dynamic_shapes is None:
        sizes = enumerate(example.shape)
        varying = {i: size for i, size in sizes if size != 1 or (i == 0 and batch_of_one)}
        return {i: Dim.AUTO(max=size) if bounded else Dim.AUTO for i, size in varying.items()}
    try:
        for key in place:
            dynamic_shapes = None if dynamic_shapes is None else dynamic_shapes[key]
    except (LookupError, TypeError):
        raise ValueError(f"dynamic_shapes has no entry for '{name_of(place)}'") from None
    return dynamic_shapes


class AllowSizeOne(TorchFunctionMode):
    """Drops the assertions that a size is not 1 which arise inside torch's ops.

    They ask that to choose strides, and their choice is right for 1 too. A model that asks has a
    branch which was not traced, so its assertion stays.
    """

    def __init__(self, fakes: Sequence[Tensor]) -> None:
        super().__init__()
        self.assertions = size_assertions(fakes)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():  # in `torch.cond`, whose graph comes here later
            return func(*args, **(kwargs or {}))
        earlier = {id(each) for group in self.assertions for each in group}
        result = func(*args, **(kwargs or {}))
        for group in self.assertions:
            group[:] = [each for each in group if id(each) in earlier or not _not_one(each.expr)]
        return result


def _not_one(condition: Any) -> bool:
    return getattr(condition, "rel_op", None) == "!=" and condition.rhs == 1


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

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        self.fixed |= self._newly_fixed()  # by Python, since the last op
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        by_op = self._newly_fixed()
        if name in _RECURRENT or (by_op and name in _SPLITS and args[0].is_floating_point()):
            self.fixed |= by_op
        return result

    def _newly_fixed(self) -> set[tuple[int, int]]:
        found = {place for place, size in self._open.items() if _is_fixed(size)}
        for place in found:
            del self._open[place]
        return found


def _is_fixed(size: Any) -> bool:
    bounds = size.node.shape_env.var_to_range.get(size.node.expr)
    return bool(size.node.expr.is_number or (bounds is not None and bounds.is_singleton()))


class GuardSqueezes(TorchFunctionMode):
    """Tracing takes it that `squeeze` keeps a dynamic size, which is wrong when that size is 1.

    No value depends on it while the result goes only through pointwise ops, as in
    `logits.squeeze().sigmoid()`. At any other use, the program asserts that the size is not 1.
    """

    def __init__(self) -> None:
        super().__init__()
        self._doubts: dict[int, tuple[Tensor, list[torch.SymInt]]] = {}
        self._example = _ExampleSizes()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").rstrip("_")
        leaves = pytree.tree_leaves((args, kwargs))
        given = [self._doubts.get(id(leaf)) for leaf in leaves if isinstance(leaf, Tensor)]
        sizes = [size for doubt in given if doubt for size in doubt[1]]
        if name == "squeeze":
            sizes += self._kept_by_squeeze(args[0], pytree.tree_leaves([args[1:], kwargs]))
        elif sizes and not _ignores_rank(name):
            for size in sizes:
                if self._example.of(size) == 1:
                    raise Error(_SQUEEZED)
                assert_size(size != 1)
            sizes = []
        result = func(*args, **kwargs)
        if func is Tensor.__getitem__:
            self._example.note_slice(args[0], args[1], result)
        if sizes and isinstance(result, Tensor) and name not in _RESHAPES:
            self._doubts[id(result)] = result, sizes
        return result

    def _kept_by_squeeze(self, tensor: Tensor, dims: Sequence[int]) -> list[torch.SymInt]:
        """A size of 1 that the model names, as in `ids[:, 2:3].squeeze(1)`, must stay 1."""
        kept: list[torch.SymInt] = []
        for dim in (dims or range(tensor.dim())) if tensor.dim() else ():
            if isinstance(size := tensor.shape[dim], torch.SymInt):
                if dims and dim % tensor.dim() and self._example.of(size) == 1:
                    assert_size(size == 1)
                else:
                    kept.append(size)
        return kept


class _ExampleSizes:
    """The value that a dynamic size has in the example.

    Tracing knows most of them. But torch 2.11 gives a slice of a dynamic size a new symbol with no
    value, as if it depended on the data, so those are worked out here.
    """

    def __init__(self) -> None:
        self._sliced: dict[Any, int] = {}  # by symbol

    def of(self, size: Any) -> Any:
        """None if the size depends on the data. Anything but a dynamic size stays as it is."""
        if not isinstance(size, torch.SymInt):
            return size
        if size.node.hint is not None:
            return size.node.hint
        value = size.node.expr.subs(self._sliced)
        return int(value) if value.is_number else None

    def note_slice(self, source: Tensor, index: Any, result: Tensor) -> None:
        if None not in map(self.of, result.shape):
            return
        items: list[Any] = []
        for item in index if isinstance(index, tuple) else [index]:
            parts = [item.start, item.stop, item.step] if isinstance(item, slice) else [item]
            if not all(p is None or p is ... or isinstance(self.of(p), int) for p in parts):
                return  # the index depends on the data
            items.append(slice(*map(self.of, parts)) if isinstance(item, slice) else self.of(item))
        shape = list(map(self.of, source.shape))
        if None not in shape:
            sliced = np.broadcast_to(0, shape)[tuple(items)]  # a view, which takes no memory
            for size, value in zip(result.shape, sliced.shape, strict=True):
                if isinstance(size, torch.SymInt) and self.of(size) is None:
                    self._sliced[size.node.expr] = value


def _ignores_rank(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None) if name.isalnum() else None
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    return name in _CASTS | _RESHAPES or any(torch.Tag.pointwise in op.tags for op in overloads)
