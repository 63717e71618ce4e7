"""A program takes and returns bare tensors. This maps a model's own signature onto them."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from pmt.errors import Error
from pmt.files import tree
from pmt.nn.jagged import inverse_of, is_torchrec

KeyPath = tuple[Any, ...]
"""The keys, indices and fields that lead to a leaf, starting with the argument's name."""

NO_PACKING = (
    "packed sequences cannot be exported, since their shapes depend on the values of the lengths; "
    "run the recurrent layer on the padded batch, and pick each last output by its length"
)

CONSTANT = None | str | int | float
_LEAF = Tensor | CONSTANT


class TensorSpec(NamedTuple):
    """A tensor that an export takes or gives. In its `shape`, None is a size that may vary.

    Example:
        >>> _ = pmt.export(pmt.Embedding(100, 8), (torch.tensor([3, 1, 4]),), "export")
        >>> pmt.load_exported("export").version.outputs
        [TensorSpec(name='output', dtype=torch.float32, shape=(None, 8))]
    """

    name: str
    dtype: torch.dtype
    shape: tuple[int | None, ...]


def children_of(value: Any, path: KeyPath) -> Iterable[tuple[Any, Any]] | None:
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
        f"{name_of(path)} is a {type(value).__name__}; an export takes tensors, constants and "
        "KeyedJaggedTensors, in lists, tuples, dicts and dataclasses"
    )


def _take_apart(jagged: Any) -> dict[str, Any]:
    """Each key's indices and stride are separate leaves, so no size depends on the keys."""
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


def leaves(value: Any, path: KeyPath = ()) -> dict[KeyPath, Any]:
    found: dict[KeyPath, Any] = {}
    for key, item in children_of(value, path) or ():
        if isinstance(item, _LEAF):
            found[*path, key] = item
        else:
            found |= leaves(item, (*path, key))
    return found


def name_of(path: KeyPath) -> str:
    return ".".join(map(str, path))


def by_name(positional: Sequence[str], args: Sequence[Any]) -> dict[str, Any]:
    """Name positional arguments. Those that go to *args are named by their position."""
    return {positional[i] if i < len(positional) else f"arg{i}": x for i, x in enumerate(args)}


def check_output(layout: Any) -> None:
    """Raise at the load, and not in a request, if the manifest's `signature.output` is damaged."""
    numbers: list[Any] = []

    def visit(node: Any) -> None:
        tree.decode(node, tensor=numbers.append, keyed=visit, jagged=visit)

    visit(layout)
    if not numbers or sorted(numbers) != list(range(len(numbers))):
        raise ValueError("the field 'signature.output' does not number the program's tensors")


def output_names(layout: Any) -> list[str]:
    """A distinct name for each of a program's outputs, from its place in the model's result."""

    def decode(node: Any) -> Any:
        return tree.decode(node, tensor=numbered, keyed=keyed, jagged=jagged)

    def numbered(number: int) -> Tensor:
        return torch.tensor(number, device="cpu")

    def keyed(parts: Any) -> Any:
        return {"values": decode(parts)[2]}

    def jagged(parts: Any) -> Any:
        return dict(zip(("values", "weights", "lengths"), decode(parts), strict=False))

    result = decode(layout)
    is_dict = isinstance(layout, dict) and "dict" in layout
    found = leaves(result if is_dict else {"output": result}).items()
    paths = {int(leaf): path for path, leaf in found if isinstance(leaf, Tensor)}
    names: dict[str, None] = {}
    for number in range(len(paths)):
        name = name_of(paths[number])
        while name in names:  # such as the keys 1 and "1"
            name += "_"
        names[name] = None
    return list(names)


def _unflatten(layout: Any, tensors: Sequence[Tensor]) -> Any:
    def keyed(parts: Any) -> Any:
        from torchrec.sparse.jagged_tensor import KeyedTensor

        return KeyedTensor(*_unflatten(parts, tensors))

    def jagged(parts: Any) -> Any:
        from torchrec.sparse.jagged_tensor import JaggedTensor

        return JaggedTensor(*_unflatten(parts, tensors))

    return tree.decode(layout, tensor=tensors.__getitem__, keyed=keyed, jagged=jagged)


def tensors_of(fields: Mapping[str, Any], outputs: Tensor | Sequence[Tensor]) -> list[Tensor]:
    """A program's outputs, in the shapes that the live model gives them."""
    tensors = [outputs] if isinstance(outputs, Tensor) else list(outputs)
    for each in fields.get("squeezed", ()):  # sizes of 1 that the runtime may have kept
        if (tensor := tensors[each["output"]]).dim() == each["rank"]:
            tensors[each["output"]] = tensor.squeeze(each["dims"])
    return tensors


def result_of(fields: Mapping[str, Any], outputs: Tensor | Sequence[Tensor]) -> Any:
    """What the live model would return, given a manifest's `signature` and a program's outputs."""
    return _unflatten(fields["output"], tensors_of(fields, outputs))
