"""Taking a model's nested arguments and results apart, and putting them together again."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from pmt.exporter.lowering.bags import bounds_of
from pmt.files import tree
from pmt.nn.jagged import is_torchrec
from pmt.serving.signature import KeyPath, children_of


def _put_together(jagged: Any, parts: dict[str, Any]) -> Any:
    if inverse := parts.get("inverse_indices"):
        parts["inverse_indices"] = list(inverse), torch.stack(list(inverse.values()))
    if strides := parts.pop("stride_per_key", None):
        parts["stride_per_key_per_rank"] = torch.stack(list(strides.values())).unsqueeze(1)
    return type(jagged)(**parts | {"keys": jagged.keys(), "offsets": bounds_of(parts["lengths"])})


def replace_leaves(value: Any, replace: Callable[[KeyPath, Any], Any], path: KeyPath = ()) -> Any:
    """Rebuild nested arguments, of the same classes, around other leaves."""
    if (children := children_of(value, path)) is None:
        return replace(path, value)
    parts = {key: replace_leaves(item, replace, (*path, key)) for key, item in children}
    if isinstance(value, Mapping):
        return parts
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(parts.values())
    if is_torchrec(value, "KeyedJaggedTensor"):
        return _put_together(value, parts)
    value = copy.copy(value)
    for name, item in parts.items():
        object.__setattr__(value, name, item)  # also if it is frozen
    return value


def cloned(values: Any) -> Any:
    """A program may write to its inputs, and a loader may fill the same tensors again."""
    return replace_leaves(values, lambda _, x: x.clone() if torch.is_tensor(x) else x)


def flatten_output(output: Any) -> tuple[Any, list[Tensor]]:
    """A model's result as JSON, and the tensors that the JSON refers to by number."""
    tensors: list[Tensor] = []

    def other(value: Any, where: str) -> Any:
        if isinstance(value, Tensor):
            tensors.append(value)
            return {"tensor": len(tensors) - 1}
        if is_torchrec(value, "KeyedTensor"):
            parts = [value.keys(), value.length_per_key(), value.values(), value.key_dim()]
            return {"keyed": tree.encode(parts, where, other)}
        if is_torchrec(value, "JaggedTensor"):
            parts = [value.values(), value.weights_or_none(), value.lengths()]
            return {"jagged": tree.encode(parts, where, other)}
        return tree.refuse(value, where)

    return tree.encode(output, "output", other), tensors
