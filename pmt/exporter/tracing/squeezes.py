"""Tracing assumes that `squeeze` keeps a dynamic size, which is wrong when that size is 1."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pmt.errors import Error
from pmt.internals import assert_size, pytree, schema

_CASTS = {"contiguous", "cpu", "detach", "double", "float", "half", "to"}
_SQUEEZED = "the model squeezes a size that is 1 in the example, but may vary; give a larger one"


class GuardSqueezes(TorchFunctionMode):
    """Follows the optional dims: those that the trace has, and the live model may have dropped.

    No value depends on them while they go only through pointwise ops, as in
    `logits.squeeze().sigmoid()`. At any other use, the program asserts that their size is not 1.
    Dims count from the last, as they do in broadcasting.
    """

    def __init__(self, eager: bool) -> None:
        """Only an `eager` runtime can drop a dim at some requests, and keep it at others."""
        super().__init__()
        self._eager = eager
        self._by_tensor: dict[int, tuple[Tensor, set[int]]] = {}
        self._example = _ExampleSizes()

    def describe(self, outputs: Sequence[Tensor]) -> list[dict[str, Any]]:
        """The manifest's `signature.squeezed`."""
        return [
            {"output": number, "rank": output.dim(), "dims": sorted(dims)}
            for number, output in enumerate(outputs)
            if (dims := self._optional(output))
        ]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        leaves = pytree.tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        dims: set[int] = set()
        if name in ("squeeze", "squeeze_"):
            named = [leaf for leaf in leaves if isinstance(leaf, int)]
            dropped, dims = self._squeeze(tensors[0], named)
            if dims and not self._eager:
                func, args, kwargs = _squeezed, (tensors[0], name, dropped), {}
        elif any(map(self._optional, tensors)):
            dims = self._after(name, tensors, leaves)
        result = func(*args, **kwargs)
        if func is Tensor.__getitem__:
            self._example.note_slice(args[0], args[1], result)
        if dims:
            self._by_tensor[id(result)] = result, dims
        return result

    def _optional(self, tensor: Tensor) -> set[int]:
        return self._by_tensor[id(tensor)][1] if id(tensor) in self._by_tensor else set()

    def _after(self, name: str, tensors: Sequence[Tensor], leaves: Sequence[Any]) -> set[int]:
        """The optional dims of an op's result."""
        if name in _CASTS:
            return self._optional(tensors[0])
        if name == "flatten" and len(leaves) == 1:
            return set()
        if name in ("reshape", "view") and not isinstance(leaves[-1], torch.dtype):
            return set()
        if _is_pointwise(name.strip("_")) and (name != "where" or len(leaves) > 1):
            return self._after_broadcast(tensors)
        for tensor in tensors:
            self._assert_kept(tensor, self._optional(tensor))
        return set()

    def _after_broadcast(self, tensors: Sequence[Tensor]) -> set[int]:
        """Dropping a dim moves those before it, which then meet other dims of the other operands.

        A first dim has none before it, and broadcasting against one that is there restores it.
        """
        dims = set().union(*map(self._optional, tensors))
        for dim in sorted(dims):
            holders = [each for each in tensors if dim in self._optional(each)]
            if len(holders) < sum(each.dim() >= -dim for each in tensors):
                dims.remove(dim)
                for tensor in holders:
                    self._assert_kept(tensor, [dim] if tensor.dim() > -dim else [])
        return dims

    def _squeeze(self, tensor: Tensor, named: Sequence[int]) -> tuple[list[int], set[int]]:
        """The dims that it always drops, and the optional ones of its result.

        A size of 1 that the model names, as in `ids[:, 2:3].squeeze(1)`, must stay 1.
        """
        if named:
            self._assert_kept(tensor, self._optional(tensor))
            self._by_tensor.pop(id(tensor), None)
        dropped, optional = [], []
        for dim, size in enumerate(tensor.shape):
            if named and dim not in named and dim - tensor.dim() not in named:
                optional.append(False)
            elif _is_surely(size == 1) or (named and dim and self._example.of(size) == 1):
                assert_size(size == 1)
                dropped.append(dim)
            else:
                optional.append(not _is_surely(size != 1))
        return dropped, {dim - len(optional) for dim, may_drop in enumerate(optional) if may_drop}

    def _assert_kept(self, tensor: Tensor, dims: Iterable[int]) -> None:
        for dim in dims:
            if self._example.of(tensor.shape[dim]) == 1:
                raise Error(_SQUEEZED)
            assert_size(tensor.shape[dim] != 1)


def _squeezed(tensor: Tensor, method: str, dims: Sequence[int]) -> Any:
    if dims:
        return getattr(tensor, method)(dims)
    return tensor if method == "squeeze_" else tensor.view(tensor.shape)


def _is_surely(condition: Any) -> bool:
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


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


@cache
def _is_pointwise(name: str) -> bool:
    """Not `max`, which is pointwise for two tensors, but takes a dim too."""
    packet = getattr(torch.ops.aten, name, None) if name.isalnum() else None
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    arguments = {argument.name for op in overloads for argument in schema(op).arguments}
    return "dim" not in arguments and any(torch.Tag.pointwise in op.tags for op in overloads)
