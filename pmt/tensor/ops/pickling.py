"""Deep copies and pickles. In both, tensors that share a table go on sharing one."""

import copy
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor

from pmt.errors import Error
from pmt.internals import PARAMETER_MARK
from pmt.store import blocks, host
from pmt.store.base import CPU, Spec, Table
from pmt.store.init import Init
from pmt.tensor.handlers import overrides
from pmt.tensor.plain import alias, can_borrow, has_buffer
from pmt.tensor.strided import StridedView, TensorSpec
from pmt.tensor.tensor import ManagedTensor, attributes, is_slice, respec, table_of, wrap

# The fields of a spec that a pickle holds, by the names of its attributes there.
_PICKLED = {"_coo": "coo", "_saves_plain": "saves_plain", "_tied": "tied", "_padding": "padding"}


@overrides(Tensor.__deepcopy__)
def deepcopy(function: Any, tensor: ManagedTensor, memo: dict[Any, Any]) -> Tensor:
    if not tensor.is_leaf:
        raise Error("only a leaf of the autograd graph can be deep-copied; detach it first")
    if not tensor._spec.whole:
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)
    table = table_of(tensor)
    if table not in memo:  # so that aliases, such as the ties in a state_dict, stay aliases
        memo[table] = table_of(tensor.detach().clone())
    result = ManagedTensor(memo[table], tensor._spec).requires_grad_(tensor.requires_grad)
    vars(result).update(copy.deepcopy(attributes(tensor), memo))
    if not isinstance(tensor, torch.nn.Parameter):  # whose copies leave the gradient behind
        result.grad = copy.deepcopy(tensor.grad, memo)
    return result


class _PickledTable:
    """Stands for a table in a pickle, which stores an object once however often it meets it."""

    def __init__(self, table: Table) -> None:
        self.table = table

    def __reduce__(self) -> Any:
        table = self.table
        ids = blocks.as_tensor(table.written()) if table.lazy else None
        # The buffer itself, so that `torch.save` sees the plain tensors that share it.
        rows = table.expose() if table.in_ram else _on_cpu(StridedView.of(table, ids))
        return _unpickle_rows, (table.spec.rows, tuple(table.init), ids, rows)


def _on_cpu(strided: StridedView) -> Tensor:
    """A plain copy, made in blocks so that a table on a GPU is not first copied there."""
    values = torch.empty(strided.size, dtype=strided.table.spec.dtype, device=CPU)
    for run in strided.runs(0):
        values[run.start : run.stop] = strided.narrow(0, run).read()
    return values


_being_pickled: weakref.WeakValueDictionary[int, _PickledTable] = weakref.WeakValueDictionary()


@overrides(Tensor.__reduce_ex__)
def reduce(function: Any, tensor: ManagedTensor, protocol: int) -> Any:
    """Pickle the rows that a table holds. It comes back on `Host`, wherever it was.

    A dense table in a `state_dict` is saved as a plain tensor, so that file opens without pmt.
    So is a slice with all rows, such as the one chunk of a small table in torch's checkpoints.
    """
    table, parameter = tensor._table, isinstance(tensor, torch.nn.Parameter)
    as_plain = is_slice(tensor) or (tensor._spec.saves_plain and not table.lazy)
    if not tensor._spec.whole or (as_plain and not parameter):
        shared = tensor._spec.whole and has_buffer(tensor)
        plain = alias(tensor) if shared else tensor.full_tensor(CPU)
        return plain.detach().requires_grad_(tensor.requires_grad).__reduce_ex__(protocol)
    rows = _being_pickled.setdefault(id(table), _PickledTable(table))
    own = {name: getattr(tensor._spec, field) for name, field in _PICKLED.items()}
    own["_label"] = table.label
    return _unpickle, (rows, tensor.requires_grad, attributes(tensor) | own)


def _send(tensor: ManagedTensor) -> Any:
    """Torch shares a tensor that it sends to another process. Updates to a copy would be lost."""
    table = tensor._table
    if not table.in_ram:
        raise Error(
            f"cannot send {table.title} to another process, which would get a copy and not the "
            "same rows; make the model in that process, send pickle.dumps(model) for a copy, "
            "or let several trainers share pmt.Sharded"
        )
    table.lend()
    rows = table.expose(writes=True).detach()
    return _receive, (rows, table.label, tensor._spec, tensor.requires_grad, attributes(tensor))


def _receive(
    rows: Tensor, label: str | None, spec: TensorSpec, requires_grad: bool, others: dict[str, Any]
) -> Tensor:
    (table := host.DEFAULT.borrow(rows)).rename(label)
    vars(tensor := ManagedTensor(table, spec)).update(others)
    return tensor.requires_grad_(requires_grad)


ForkingPickler.register(ManagedTensor, _send)


# Users' files name these two functions and hold their arguments, so neither may change.


def _unpickle_rows(count: int, init: tuple[Any, ...], ids: Tensor | None, rows: Tensor) -> Tensor:
    if rows.is_meta:
        return rows.new_empty(count, rows.shape[1])
    if ids is None and can_borrow(rows, rows.dtype):
        return wrap(host.DEFAULT.borrow(rows))
    spec = Spec(count, rows.shape[1], rows.dtype)
    if ids is None:
        return wrap(host.DEFAULT.create(spec)).copy_(rows)
    tensor = wrap(host.DEFAULT_LAZY.create(spec))
    tensor._table.fill(Init(*init))
    tensor[ids.cpu()] = rows.cpu()
    return tensor


def _unpickle(rows: Tensor, requires_grad: bool, attributes: dict[str, Any]) -> Tensor:
    tensor = rows.detach().requires_grad_(requires_grad)
    others = dict(attributes)
    own = {field: others.pop(name) for name, field in _PICKLED.items() if name in others}
    label = others.pop("_label", None)
    if isinstance(tensor, ManagedTensor):
        respec(tensor, **own, registered=PARAMETER_MARK in others)._table.rename(label)
    vars(tensor).update(others)
    return tensor


torch.serialization.add_safe_globals([_unpickle_rows, _unpickle])
