"""Finding what shares a weight's values in a model, so that moving it cuts no tie."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from pmt.errors import Error
from pmt.tensor import ManagedTensor
from pmt.tensor.strided import reach


class Ties:
    """A model's parameters and buffers, grouped by the memory that they use."""

    def __init__(self, model: nn.Module) -> None:
        self._by_memory: dict[object, list[tuple[str, Tensor]]] = defaultdict(list)
        for named in (model.named_parameters, model.named_buffers):
            for name, tensor in named(remove_duplicate=False):
                self._by_memory[_memory(tensor)].append((name, tensor))

    def sharers(self, weight: Tensor, owner: str) -> list[Tensor]:
        """The parameters that have exactly this weight's memory, once for each of their names."""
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


def is_repeated(tensor: Tensor, among: Iterable[object]) -> bool:
    """Whether more than one of some values has exactly a tensor's memory."""
    memory = _memory(tensor)
    sharers = [each for each in among if isinstance(each, Tensor) and _memory(each) == memory]
    return sum(_geometry(each) == _geometry(tensor) for each in sharers) > 1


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
