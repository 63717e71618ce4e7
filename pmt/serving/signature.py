"""A program takes and returns bare tensors. This maps a model's own signature onto them."""

from __future__ import annotations

import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from pmt.errors import Error
from pmt.files import tree
from pmt.nn.jagged import inverse_of, is_torchrec
from pmt.serving.bags import bounds_of

Location = tuple[Any, ...]
"""The keys, indices and fields that lead to a leaf, starting with the argument's name."""

NO_PACKING = (
    "packed sequences cannot be exported, since their shapes depend on the values of the lengths; "
    "run the recurrent layer on the padded batch, and pick each last output by its length"
)

_CONSTANT = None | str | int | float
_LEAF = Tensor | _CONSTANT


def _children(value: Any, place: Location) -> Iterable[tuple[Any, Any]] | None:
    """The keys and the parts of a nested argument, or None for a leaf."""
    if isinstance(value, _LEAF):
        return None
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, PackedSequence):
        raise Error(NO_PACKING)
    if isinstance(value, list | tuple):
        return enumerate(value)
    if is_torchrec(value, "KeyedJaggedTensor"):
        return _take_apart(value).items()
    if dataclasses.is_dataclass(value):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    raise TypeError(
        f"{name_of(place)} is a {type(value).__name__}; an export takes tensors, constants and "
        "KeyedJaggedTensors, in lists, tuples, dicts and dataclasses"
    )


def _take_apart(jagged: Any) -> dict[str, Any]:
    """What belongs to one key is a leaf of its own, so that no size counts the keys."""
    parts = {
        "keys": "|".join(jagged.keys()),
        "values": jagged.values(),
        "lengths": jagged.lengths(),
        "weights": jagged.weights_or_none(),
    }
    if inverse := inverse_of(jagged):
        parts["inverse_indices"] = dict(zip(*inverse, strict=True))
        if jagged.variable_stride_per_key():
            strides = torch.tensor(jagged.stride_per_key(), device="cpu")
            parts["stride_per_key"] = dict(zip(jagged.keys(), strides, strict=True))
    return parts


def _put_together(jagged: Any, parts: dict[str, Any]) -> Any:
    if inverse := parts.get("inverse_indices"):
        parts["inverse_indices"] = list(inverse), torch.stack(list(inverse.values()))
    if strides := parts.pop("stride_per_key", None):
        parts["stride_per_key_per_rank"] = torch.stack(list(strides.values())).unsqueeze(1)
    return type(jagged)(**parts | {"keys": jagged.keys(), "offsets": bounds_of(parts["lengths"])})


def replace_leaves(
    value: Any, replace: Callable[[Location, Any], Any], place: Location = ()
) -> Any:
    """Rebuild nested arguments, of the same classes, around other leaves."""
    if (children := _children(value, place)) is None:
        return replace(place, value)
    parts = {key: replace_leaves(item, replace, (*place, key)) for key, item in children}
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


def leaves(value: Any, place: Location = ()) -> dict[Location, Any]:
    found: dict[Location, Any] = {}
    for key, item in _children(value, place) or ():
        if isinstance(item, _LEAF):
            found[*place, key] = item
        else:
            found |= leaves(item, (*place, key))
    return found


def name_of(place: Location) -> str:
    return ".".join(map(str, place))


def parameters_of(forward: Callable[..., Any]) -> dict[str, Any]:
    """What it takes to call a function by position or by keyword, as the manifest holds it."""
    parameters = inspect.signature(forward).parameters.values()
    return {
        "positional": [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD],
        "defaults": {p.name: p.default for p in parameters if isinstance(p.default, _CONSTANT)},
    }


def by_name(positional: Sequence[str], args: Sequence[Any]) -> dict[str, Any]:
    """Name positional arguments. Those that go to *args are named by their position."""
    return {positional[i] if i < len(positional) else f"arg{i}": x for i, x in enumerate(args)}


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
        return tree.refuse(value, where)

    return tree.encode(output, "output", other), tensors


def check_output(layout: Any) -> None:
    """Raise at the load, and not in a request, if a manifest's account of the result is damaged."""
    numbers: list[Any] = []

    def visit(node: Any) -> None:
        tree.decode(node, tensor=numbers.append, keyed=visit)

    visit(layout)
    if not numbers or sorted(numbers) != list(range(len(numbers))):
        raise ValueError("the field 'signature.output' does not number the program's tensors")


def _unflatten(layout: Any, tensors: Sequence[Tensor]) -> Any:
    def keyed(parts: Any) -> Any:
        from torchrec.sparse.jagged_tensor import KeyedTensor

        return KeyedTensor(*_unflatten(parts, tensors))

    return tree.decode(layout, tensor=tensors.__getitem__, keyed=keyed)


def result_of(fields: Mapping[str, Any], outputs: Tensor | Sequence[Tensor]) -> Any:
    """What the live model would return, given a manifest's `signature` and a program's outputs."""
    tensors = [outputs] if isinstance(outputs, Tensor) else list(outputs)
    for each in fields.get("squeezed", ()):  # sizes of 1 that the runtime may have kept
        if (tensor := tensors[each["output"]]).dim() == each["rank"]:
            tensors[each["output"]] = tensor.squeeze(each["dims"])
    return _unflatten(fields["output"], tensors)
