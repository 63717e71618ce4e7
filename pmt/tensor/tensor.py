"""The tensor subclass, and how an operation finds its handler."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any, TypeGuard, TypeVar

import torch
from torch import Tensor

from pmt.errors import Error
from pmt.internals import (
    OpOverload,
    OpOverloadPacket,
    eager,
    is_composite,
    make_wrapper,
    pytree,
    redispatch,
    schema,
    without_overrides,
)
from pmt.store import blocks
from pmt.store.base import Table
from pmt.tensor.checkpointable import Checkpointable
from pmt.tensor.spec import TensorSpec, whole_spec
from pmt.tensor.window import Window

Handler = TypeVar("Handler", bound=Callable[..., Any])

# A slice up to this many values is simply fetched, so every operation works on it.
SLICE_ELEMENTS = 1 << 24

_STRIDED = torch.strided
_OPS: dict[Any, Callable[..., Any]] = {}
_FAMILIES: list[tuple[Callable[[OpOverload], bool], Callable[..., Any]]] = []
_FUNCTIONS: dict[Any, Callable[..., Any]] = {}


class ManagedTensor(Checkpointable, Tensor):
    """A matrix whose rows live in a store, or a view of one. Make it with `pmt.table`."""

    _table: Table
    _spec: TensorSpec

    @staticmethod
    def __new__(cls: type[ManagedTensor], table: Table, spec: TensorSpec) -> ManagedTensor:
        # Every backward pass makes two of these for each table, and keywords are slow to parse.
        dtype, device = table.spec.dtype, table.store.device
        self = make_wrapper(cls, spec.size, spec.stride, spec.offset, None, dtype, _STRIDED, device)
        self._table, self._spec = table, spec
        return self

    @property
    def _window(self) -> Window:
        return self._spec.window(self._table)

    @classmethod
    @eager
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """Catch the calls whose stock backward would make a dense gradient of the whole table."""
        if handler := _FUNCTIONS.get(func):
            result = handler(func, *args, **(kwargs or {}))
            if result is not NotImplemented:
                return result
        if isinstance(func, FunctionType):  # it may make such a call, as F.embedding does
            return redispatch(func, types, args, kwargs)
        with without_overrides():
            return func(*args, **(kwargs or {}))

    @classmethod
    @eager
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        handler = _OPS.get(func) or _OPS.setdefault(func, _find_handler(func))
        with without_overrides():
            result = handler(func, *args, **kwargs)
            return _without_handler(func, *args, **kwargs) if result is NotImplemented else result

    def full_tensor(self) -> Tensor:
        """Copy all the values to a plain tensor. Gradients flow back through the copy."""
        blocks.check_walk("full_tensor()", self.numel(), self._table)
        return torch.empty(self.shape, dtype=self.dtype, device=self.device).copy_(self)

    def __copy__(self) -> Tensor:
        """A shallow copy shares the rows, which the default, a round of pickling, would not."""
        alias = self.detach().requires_grad_(self.requires_grad)
        vars(alias).update(vars(self))
        return alias

    @property
    def is_sparse(self) -> bool:  # type: ignore[override]
        """Mirrors a module's `sparse=True`, by which stock optimizers choose their path."""
        return self._spec.coo and self._table.sparse


def wrap(table: Table, *, coo: bool = False) -> ManagedTensor:
    return ManagedTensor(table, whole_spec(table.spec.rows, table.spec.dim, coo))


def respec(tensor: ManagedTensor, **changes: Any) -> ManagedTensor:
    """Give a tensor a spec that differs from its own in some fields."""
    tensor._spec = tensor._spec._replace(**changes)
    return tensor


def attributes(tensor: Tensor) -> dict[str, Any]:
    """What users and torch have set on a tensor."""
    return {name: value for name, value in vars(tensor).items() if name not in ("_table", "_spec")}


def is_table(tensor: object) -> TypeGuard[ManagedTensor]:
    """Whether something is a whole managed table, and not a view of one."""
    return isinstance(tensor, ManagedTensor) and tensor._spec.whole


def table_of(tensor: Tensor) -> Table:
    if not is_table(tensor):
        found = "a view of one" if isinstance(tensor, ManagedTensor) else type(tensor).__name__
        raise Error(f"expected a managed table, but got {found}")
    return tensor._table


def rebind(tensor: ManagedTensor, table: Table) -> None:
    """Point a tensor at another table, as assigning to `.data` does."""
    with without_overrides():
        Tensor.data.__set__(tensor, new := wrap(table))  # type: ignore[attr-defined]
    if table.label is None:
        table.rename(tensor._table.label)
    old = tensor._spec
    tensor._table = table
    tensor._spec = new._spec._replace(coo=old.coo, saves_plain=old.saves_plain, tied=old.tied)


def is_slice(tensor: object) -> bool:
    """Whether something is a managed slice that is small enough to treat as a plain tensor."""
    if not isinstance(tensor, ManagedTensor):
        return False
    return tensor._spec.sliced and math.prod(tensor._spec.size) <= SLICE_ELEMENTS


def is_large(tensor: object) -> TypeGuard[ManagedTensor]:
    """Whether something is a managed tensor that must be handled in blocks."""
    return isinstance(tensor, ManagedTensor) and not is_slice(tensor)


def fetch(tensor: Tensor) -> Tensor:
    """The values of a managed tensor as a plain one, outside autograd; any other as it is."""
    if not isinstance(tensor, ManagedTensor):
        return tensor
    window = tensor._window
    if window.numel <= 1 or len(runs := list(window.runs(window.lead))) == 1:
        return window.read()
    return torch.cat([window.narrow(window.lead, run).read() for run in runs], window.lead)


def store_back(tensor: ManagedTensor, values: Tensor) -> None:
    window = tensor._window
    if window.numel <= 1:
        return window.write(values)
    axis = window.lead
    for run in window.runs(axis):
        window.narrow(axis, run).write(values.narrow(axis, run.start, len(run)))


def implements(*ops: OpOverload | OpOverloadPacket) -> Callable[[Handler], Handler]:
    """Register `handler(op, *args, **kwargs)` for ATen ops. It may return `NotImplemented`."""

    def register(handler: Handler) -> Handler:
        for op in ops:
            overloads: Iterable[Any] = [op]
            if isinstance(op, OpOverloadPacket):
                overloads = (getattr(op, name) for name in op.overloads())
            _OPS.update(dict.fromkeys(overloads, handler))
        return handler

    return register


def implements_all(belongs: Callable[[OpOverload], bool]) -> Callable[[Handler], Handler]:
    """Register a handler for a whole family of ops, except for those that have their own."""

    def register(handler: Handler) -> Handler:
        _FAMILIES.append((belongs, handler))
        return handler

    return register


def overrides(*functions: Any) -> Callable[[Handler], Handler]:
    """Register `handler(function, *args, **kwargs)` above autograd, for torch's Python API."""

    def register(handler: Handler) -> Handler:
        _FUNCTIONS.update(dict.fromkeys(functions, handler))
        return handler

    return register


def _find_handler(op: OpOverload) -> Callable[..., Any]:
    if is_composite(op):  # composite ops arrive whole under inference_mode
        return lambda op, /, *args, **kwargs: op.decompose(*args, **kwargs)
    return next((handler for belongs, handler in _FAMILIES if belongs(op)), _without_handler)


def named_arguments(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call by their names in the op's schema, with defaults filled in."""
    names = [argument.name for argument in schema(op).arguments]
    defaults = {argument.name: argument.default_value for argument in schema(op).arguments}
    return defaults | dict(zip(names, args, strict=False)) | kwargs


def written_arguments(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    named = named_arguments(op, args, kwargs)
    written = [named[argument.name] for argument in schema(op).arguments if argument.is_write]
    return [leaf for leaf in pytree.tree_leaves(written) if isinstance(leaf, Tensor)]


def refuse(what: object) -> Error:
    return Error(
        f"{what} is not supported on a managed table; index the rows that you need, "
        "or call .full_tensor() for a plain copy of all of them"
    )


def _without_handler(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """Run any op on slices, through plain copies that are written back. Refuse it on tables."""
    leaves = pytree.arg_tree_leaves(*args, **kwargs)
    managed = {id(leaf): leaf for leaf in leaves if isinstance(leaf, ManagedTensor)}
    if op.is_view or torch.Tag.inplace_view in op.tags or not all(map(is_slice, managed.values())):
        raise refuse(op)
    copies = {key: fetch(tensor) for key, tensor in managed.items()}
    if not schema(op).is_mutable:  # some ops keep what their backward needs only if asked to
        for key, copy in copies.items():
            copy.requires_grad_(managed[key].requires_grad)
    plain = pytree.tree_map_only(ManagedTensor, lambda t: copies[id(t)], (args, kwargs))
    result = op(*plain[0], **plain[1])
    originals = {}
    for tensor in written_arguments(op, args, kwargs):
        if isinstance(tensor, ManagedTensor):
            values = copies[id(tensor)]
            if values.shape != tensor._window.size:
                raise Error(f"{op} cannot resize a slice of a managed table")
            store_back(tensor, values)
            originals[id(values)] = tensor
    return pytree.tree_map_only(Tensor, lambda t: originals.get(id(t), t), result)
