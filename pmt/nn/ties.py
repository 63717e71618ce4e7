"""Finding what shares a weight's values in a model, so that moving it cuts no tie."""

from __future__ import annotations

import inspect
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from pmt.errors import Error
from pmt.tensor import ManagedTensor
from pmt.tensor.strided import reach


class Ties:
    def __init__(self, model: nn.Module) -> None:
        self._by_memory: dict[object, list[tuple[str, Tensor]]] = defaultdict(list)
        for named in (model.named_parameters, model.named_buffers):
            for name, tensor in named(remove_duplicate=False):
                self._by_memory[_memory(tensor)].append((name, tensor))

    def sharers(self, weight: Tensor, owner: str) -> list[Tensor]:
        """The parameter under each name that is this weight, or another object over its values."""
        sharers: list[Tensor] = []
        for name, other in self._by_memory[_memory(weight)]:
            ours, theirs = _span(weight), _span(other)
            if isinstance(other, nn.Parameter) and _geometry(other) == _geometry(weight):
                sharers.append(other)
            elif ours.start < theirs.stop and theirs.start < ours.stop:
                raise Error(
                    f"cannot manage {owner!r}: {name!r} shares its weight's memory, and would stop "
                    "doing so; make that the same parameter, or a clone"
                )
        return sharers


def is_tied_in_load(weight: ManagedTensor, value: Tensor) -> bool:
    """Whether the running `load_state_dict` has this weight, or its new value, under two names.

    Torch shows a hook only its own module and keys, so the rest is read from the caller's frame.
    The state counts too, because the load may have replaced the weight's other holder by now.
    """
    frame = inspect.currentframe()
    while frame and frame.f_code is not nn.Module.load_state_dict.__code__:
        frame = frame.f_back
    if frame is None:
        return False
    model, state = frame.f_locals["self"], frame.f_locals["state_dict"]
    holders = [each for _, each in model.named_parameters(remove_duplicate=False)]
    values = [each for each in state.values() if isinstance(each, Tensor)]
    return _occurrences(weight, holders) > 1 or _occurrences(value, values) > 1


def _occurrences(tensor: Tensor, tensors: list[Tensor]) -> int:
    memory = _memory(tensor)
    return sum(_memory(each) == memory and _geometry(each) == _geometry(tensor) for each in tensors)


def _memory(tensor: Tensor) -> object:
    if isinstance(tensor, ManagedTensor):
        return tensor._table
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return (plain and tensor.untyped_storage().data_ptr()) or ("no memory", id(tensor))


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def _span(tensor: Tensor) -> range:
    """The bytes from a tensor's first value to its last."""
    first = int(tensor.storage_offset())
    last = first + reach(tensor.shape, tensor.stride())
    return range(first * tensor.itemsize, (last + 1) * tensor.itemsize)
