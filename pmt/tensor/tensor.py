"""The tensor subclass, which passes each operation to its handler."""

from __future__ import annotations

import math
from collections.abc import Iterable
from types import FunctionType
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pmt import internals
from pmt.errors import Error
from pmt.internals import (
    PARAMETER_MARK,
    OpOverload,
    eager,
    forbid_data_ptr,
    is_mutable,
    make_wrapper,
    redispatch,
    without_overrides,
)
from pmt.pauses import changing
from pmt.store import blocks
from pmt.store.base import CPU, Table
from pmt.tensor.checkpointable import Checkpointable
from pmt.tensor.handlers import ACROSS_DEVICES, ANY_OP, COMPILED, FUNCTIONS, OPS, aten, find_handler
from pmt.tensor.placeholder import Placeholder
from pmt.tensor.strided import StridedView, TensorSpec, whole_spec
from pmt.tensor.taps import new_tap

# A slice up to this many values is simply fetched, so every operation works on it.
SLICE_ELEMENTS = 1 << 24

_STRIDED, _DETACH = torch.strided, aten.detach.default
_GRAD: Any = Tensor.grad


class ManagedTensor(Checkpointable, Tensor):
    """A matrix whose rows live in a store, or a view of one.

    Make one with `pmt.table`, `pmt.from_tensor` or `pmt.manage`. An operation on it gives what it
    would on a plain tensor, or raises `pmt.Error`. A lookup's gradient holds only the rows that
    were used. `full_tensor()` gives a plain copy, for the operations that need all rows at once.

    Example:
        >>> w = pmt.table(1000, 8).requires_grad_()
        >>> w[torch.tensor([3, 5, 5])].sum().backward()
        >>> pmt.held_ids(w.grad)
        tensor([3, 5])
    """

    _table: Table
    _spec: TensorSpec
    _tap = internals.graph_input(new_tap)
    data = internals.set_eagerly(Tensor.data)
    requires_grad = internals.set_eagerly(Tensor.requires_grad)
    # The compiler would crash at tracing these.
    __iadd__ = internals.eager_method(Tensor.__iadd__)
    __isub__ = internals.eager_method(Tensor.__isub__)
    __imul__ = internals.eager_method(Tensor.__imul__)
    __itruediv__ = internals.eager_method(Tensor.__itruediv__)
    register_hook = internals.eager_method(Tensor.register_hook)

    @staticmethod
    def __new__(cls: type[ManagedTensor], table: Table, spec: TensorSpec) -> ManagedTensor:
        # Every backward pass makes two of these for each table, and keywords are slow to parse.
        dtype, device = table.spec.dtype, table.store.device
        self = make_wrapper(cls, spec.size, spec.stride, spec.offset, None, dtype, _STRIDED, device)
        self._table, self._spec = table, spec
        if table.buffer is None:
            forbid_data_ptr(self)
        else:
            internals.share_storage(self, table.buffer)
        return self

    @property
    def _strided(self) -> StridedView:
        return self._spec.strided(self._table)

    @classmethod
    @internals.inlined_or_eager
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """Catch the calls for which torch's backward would make a gradient of the whole table."""
        if is_dynamo_compiling():
            return _in_graph(func, types, args, kwargs)
        if len(types) > 1 and Placeholder in types:  # which calls again, once it has its values
            return NotImplemented
        in_python = isinstance(func, FunctionType)
        if not in_python and (_off_cpu(args) or (kwargs and _off_cpu(kwargs.values()))):
            result = FUNCTIONS[ACROSS_DEVICES](func, *args, **(kwargs or {}))
            if result is not NotImplemented:
                return result
        if handler := FUNCTIONS.get(func):
            result = handler(func, *args, **(kwargs or {}))
            if result is not NotImplemented:
                return result
        if in_python:  # it may make such a call, as F.embedding does
            return redispatch(func, types, args, kwargs)
        with without_overrides():
            return func(*args, **(kwargs or {}))

    @classmethod
    @eager
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is _DETACH and PARAMETER_MARK not in (tensor := args[0]).__dict__:
            # Fast path for autograd, which detaches each gradient that it puts into `.grad`.
            with without_overrides():
                if not torch.is_inference_mode_enabled() and not tensor.is_inference():
                    return _make(cls, tensor._table, tensor._spec)
        kwargs = kwargs or {}
        handler = OPS.get(func) or OPS.setdefault(func, find_handler(func))
        with without_overrides():
            if is_mutable(func):  # it may write block by block, which a save must not see halfway
                return changing((*args[:1], *kwargs.values()), _handle, handler, func, args, kwargs)
            result = handler(func, *args, **kwargs)
            return OPS[ANY_OP](func, *args, **kwargs) if result is NotImplemented else result

    def full_tensor(self, device: torch.device | str | None = None) -> Tensor:
        """Copy all the values to a plain tensor. Gradients flow back through the copy.

        Args:
            device: The copy's device; the table's by default.

        Raises:
            pmt.Error: If the table is lazy and has more than 2**32 values.

        Example:
            >>> pmt.table(1, 2).full_tensor()
            tensor([[0., 0.]])
        """
        blocks.check_walk("full_tensor()", self.numel(), self._table)
        return torch.empty(self.shape, dtype=self.dtype, device=device or self.device).copy_(self)

    def __copy__(self) -> Tensor:
        """A shallow copy shares the rows. The default one would pickle them, and so copy them."""
        alias = self.detach().requires_grad_(self.requires_grad)
        vars(alias).update(vars(self))
        return alias

    # Optimizers ask for this several times a step, and so it skips `__torch_function__`.
    @property
    @eager
    def grad(self) -> Tensor | None:
        with without_overrides():
            gradient: Tensor | None = get_grad(self)
        if gradient is not None:
            self._table.trained = True
            is_plain = type(gradient) is Tensor and gradient.is_cpu
            if is_plain and self._spec.whole and internals.current_streams():
                self.grad = gradient = _as_table(gradient, self._table)
        return gradient

    @grad.setter
    @eager
    def grad(self, value: Tensor | None) -> None:
        with without_overrides():
            set_grad(self, value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    @property
    def is_sparse(self) -> bool:  # type: ignore[override]
        """Mirrors a module's `sparse=True`, by which torch's optimizers choose their path."""
        return self._spec.coo and self._table.sparse


def _handle(handler: Any, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    result = handler(op, *args, **kwargs)
    return OPS[ANY_OP](op, *args, **kwargs) if result is NotImplemented else result


def _in_graph(func: Any, types: Any, args: Any, kwargs: dict[str, Any] | None) -> Any:
    """What `torch.compile` makes of a call. It takes a managed tensor for an ordinary object."""
    if func in COMPILED:
        result = COMPILED[func](func, *args, **(kwargs or {}))
        if result is not NotImplemented:
            return result
    return internals.call_outside_graph(ManagedTensor.__torch_function__, func, types, args, kwargs)


def _as_table(gradient: Tensor, weight: Table) -> Tensor:
    """A plain gradient as a table, over the same memory if it can be.

    Once a GPU is in use, GradScaler may send its scale from there without waiting for it to
    arrive. Only an op on a managed tensor gives pmt the chance to wait.
    """
    spec, sparse = weight.spec._replace(dtype=gradient.dtype), gradient.is_sparse
    managed = wrap(weight.store.create(spec, lazy=sparse or weight.lazy, colocate_with=weight))
    if sparse or gradient.requires_grad:
        managed.copy_(gradient)
    else:
        managed.set_(gradient)  # type: ignore[call-overload]
    return respec(managed, coo=sparse)


def _off_cpu(values: Iterable[Any]) -> bool:
    """Whether any of a call's arguments is on another device than the CPU. It must be quick."""
    for value in values:
        if type(value) is ManagedTensor:
            if value._table.store.device != CPU:
                return True
        elif isinstance(value, Tensor):
            if not value.is_cpu:
                return True
        elif type(value) in (list, tuple) and _off_cpu(value):
            return True
    return False


_make = ManagedTensor.__new__  # calling the class would also run Tensor's `__init__`


def wrap(table: Table, coo: bool = False) -> ManagedTensor:
    return _make(ManagedTensor, table, whole_spec(table.spec.rows, table.spec.dim, coo))


def respec(tensor: ManagedTensor, **changes: Any) -> ManagedTensor:
    """Give a tensor a spec that differs from its own in some fields."""
    tensor._spec = tensor._spec._replace(**changes)
    return tensor


def note_padding(weight: object, *rows: int | None) -> None:
    """Remember a table's padding rows, which eviction spares and `topk` leaves out."""
    if is_table(weight) and (count := weight._table.spec.rows):
        known = weight._spec.padding
        valid = {row % count for row in rows if row is not None and -count <= row < count}
        if new := valid.difference(known):
            respec(weight, padding=(*known, *new))


def padding_of(weight: Tensor) -> tuple[int, ...]:
    return weight._spec.padding if is_table(weight) else ()


# Reads and writes `.grad` at C's speed, but only within `without_overrides`.
get_grad, set_grad = _GRAD.__get__, _GRAD.__set__


def attributes(tensor: Tensor) -> dict[str, Any]:
    """The Python attributes that users and torch have set on a tensor."""
    return {name: value for name, value in vars(tensor).items() if name not in ("_table", "_spec")}


def is_table(tensor: object) -> TypeGuard[ManagedTensor]:
    """Whether something is a whole managed table, and not a view of one."""
    return isinstance(tensor, ManagedTensor) and tensor._spec.whole


def table_of(tensor: Tensor) -> Table:
    if not is_table(tensor):
        found = "a view of one" if isinstance(tensor, ManagedTensor) else type(tensor).__name__
        raise Error(f"expected a managed table, but got {found}")
    return tensor._table


def become(tensor: ManagedTensor, table: Table, spec: TensorSpec) -> None:
    """Give a tensor another table or another spec, as assigning to `.data` does."""
    with without_overrides():
        Tensor.data.__set__(tensor, ManagedTensor(table, spec))  # type: ignore[attr-defined]
    kept = "coo", "saves_plain", "registered", "tied", "model_device", "padding"
    tensor._table = table
    tensor._spec = spec._replace(**{name: getattr(tensor._spec, name) for name in kept})


def rebind(tensor: ManagedTensor, table: Table) -> None:
    """Make a tensor the whole of another table."""
    if table.label is None:
        table.rename(tensor._table.label)
    become(tensor, table, whole_spec(table.spec.rows, table.spec.dim))


def is_slice(tensor: object) -> bool:
    """Whether something is a managed slice that is small enough to treat as a plain tensor."""
    if not isinstance(tensor, ManagedTensor):
        return False
    return tensor._spec.sliced and math.prod(tensor._spec.size) <= SLICE_ELEMENTS


def is_large(tensor: object) -> TypeGuard[ManagedTensor]:
    """Whether something is a managed tensor that must be handled in blocks."""
    return isinstance(tensor, ManagedTensor) and not is_slice(tensor)


def fetch(tensor: Tensor) -> Tensor:
    """Copy a managed tensor to a plain one, outside autograd. Return any other as it is."""
    if not isinstance(tensor, ManagedTensor):
        return tensor
    strided = tensor._strided
    if strided.numel <= 1:
        return strided.read()
    parts = list(strided.read_blocks())
    return parts[0] if len(parts) == 1 else torch.cat(parts, strided.lead)


def refuse(what: str, tensor: ManagedTensor) -> Error:
    table = tensor._table
    advice = "index the rows that you need, or call .full_tensor() for a plain copy of all of them"
    if what == "data_ptr()":
        advice += ". In place of torch.distributed.checkpoint's async_save, use pmt.save"
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        advice += ". For several trainers, use pmt.DistributedDataParallel with pmt.Sharded"
    return Error(
        f"{what} is not supported on a managed table whose rows are not in one buffer, as those "
        f"of {table.title} in {table.store!r} are not; {advice}"
    )
