"""What a program demands of its inputs. Compiled runtimes trust theirs, so pmt checks first."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, fx

from pmt.files import schema, tree
from pmt.serving import signature
from pmt.serving.conditions import UnmetCondition, demand, evaluate, places_in

_ID_DTYPES = {torch.int32, torch.int64}
_CONSTANTS = {str: (schema.NULL, str, bool, *schema.NUMBER)}

# Ops whose results may wrap around in int32, and ops that make a size of a value.
_PRODUCTS = {"mul", "pow", "square", "lshift", "ilshift", "bitwise_left_shift"}
_SIZINGS = {"item", "local_scalar_dense", "bincount"}


def describe_input(name: str, node: fx.Node, example: Tensor) -> dict[str, Any]:
    fake = node.meta["val"]
    dtype, shape = tree.dtype_name(fake.dtype), list(map(_size, fake.shape))
    entry = {"name": name, "dtype": dtype, "shape": shape, "example": list(example.shape)}
    products = (user for _, user in _integer_uses(node, {fake.dtype}) if _op(user) in _PRODUCTS)
    return entry | {"multiplied": any(_dtype(each) is fake.dtype for each in products)}


def sets_a_size(node: fx.Node) -> bool:
    """Whether the model makes a size of an input's values, as of the lengths of histories."""
    return any(
        _op(user) in _SIZINGS or (_op(user) == "repeat_interleave" and value in user.args[:2][-1:])
        for value, user in _integer_uses(node, _ID_DTYPES)
    )


def _integer_uses(node: fx.Node, dtypes: set[torch.dtype]) -> Iterator[tuple[fx.Node, fx.Node]]:
    """Each use of an input's integers, and of those of `dtypes` that are computed from them."""
    values = [node] if _dtype(node) in _ID_DTYPES else []
    seen = set(values)
    for value in values:  # it grows as it is read
        for user in value.users:
            yield value, user
            if user not in seen and _dtype(user) in dtypes:
                seen.add(user)
                values.append(user)


def _op(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0].strip("_")


def _dtype(node: fx.Node) -> torch.dtype | None:
    value = node.meta.get("val")
    return getattr(value[0] if isinstance(value, list | tuple) and value else value, "dtype", None)


def _size(size: int | torch.SymInt) -> int | dict[str, Any]:
    """A fixed size, or `times * symbol + plus` with the least and the most that it may be."""
    if isinstance(size, int):
        return size
    bounds = size.node.shape_env.bound_sympy(size.node.expr)
    if bounds.lower == bounds.upper:
        return int(bounds.lower)
    plus, term = size.node.expr.as_coeff_Add()
    times, symbol = term.as_coeff_Mul()
    return {
        "symbol": str(symbol),
        "times": int(times),
        "plus": int(plus),
        "min": int(max(bounds.lower, 0)),
        "max": int(bounds.upper) if bounds.upper < 2**62 else None,
    }


class Inputs:
    """Turns a request's arguments into the tensors that a program takes."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        """`fields` are a manifest's `signature`."""
        self._positional, self._entries = fields["positional"], fields["inputs"]
        self._defaults = schema.checked(tree.decode(fields["defaults"]), _CONSTANTS, "defaults")
        self._constants = schema.checked(tree.decode(fields["constants"]), _CONSTANTS, "constants")
        self._dtypes = {each["name"]: tree.dtype_named(each["dtype"]) for each in self._entries}
        self._multiplied = {each["name"] for each in self._entries if each.get("multiplied")}
        for condition in fields.get("conditions", ()):
            demand(condition, self._entries)  # damage shows at the load, and not in a request
        # Requests tend to repeat both their structure and their shapes.
        self._name_of = lru_cache(maxsize=4096)(signature.name_of)
        self._check_shapes = lru_cache(maxsize=256)(partial(check_shapes, fields))

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
        named = dict(**signature.by_name(self._positional, args), **kwargs)
        found = signature.leaves(self._defaults | named)
        leaves = dict(zip(map(self._name_of, found), found.values(), strict=True))
        tensors = [
            _converted(leaves.pop(name, None), name, to, name in self._multiplied)
            for name, to in self._dtypes.items()
        ]
        self._check_shapes(*[tensor.shape for tensor in tensors])
        for name in leaves.keys() | self._constants.keys():
            if name not in self._constants:
                raise TypeError(f"the model was exported without the argument '{name}'")
            given, fixed = leaves.get(name, ...), self._constants[name]
            if isinstance(given, Tensor) or given != fixed:
                raise ValueError(f"'{name}' was {fixed!r} at the export, and must stay so")
        return tensors

    def zeros(self) -> list[Tensor]:
        """Tensors of the example's shapes."""
        shapes = zip(self._entries, self._dtypes.values(), strict=True)
        return [torch.zeros(each["example"], dtype=dtype, device="cpu") for each, dtype in shapes]


def check_shapes(fields: Mapping[str, Any], *shapes: Sequence[int]) -> None:
    entries = fields["inputs"]
    symbols: dict[str, tuple[int, str]] = {}
    for shape, entry in zip(shapes, entries, strict=True):
        if len(shape) != len(entry["shape"]):
            raise _misshapen(entry, shape, f"must have {len(entry['shape'])} dimensions")
        for dim, (size, rule) in enumerate(zip(shape, entry["shape"], strict=True)):
            if wanted := _unmet(size, rule, symbols, entry["name"]):
                raise _misshapen(entry, shape, f"its size {dim} must be {wanted}")
    for condition in fields.get("conditions", ()):
        if not evaluate(condition, shapes):
            numbers = sorted({number for number, _ in places_in(condition)})
            given = [f"'{entries[n]['name']}' has shape {list(shapes[n])}" for n in numbers]
            raise UnmetCondition(f"{demand(condition, entries)}, but {' and '.join(given)}")


def _misshapen(entry: Mapping[str, Any], shape: Sequence[int], wanted: str) -> ValueError:
    return ValueError(f"'{entry['name']}' has shape {list(shape)}, but {wanted}")


def _unmet(size: int, rule: Any, symbols: dict[str, tuple[int, str]], name: str) -> str | None:
    if isinstance(rule, int):
        return None if size == rule else str(rule)
    if size < rule["min"]:
        return f"at least {rule['min']}"
    if rule["max"] is not None and size > rule["max"]:
        return f"at most {rule['max']}"
    value, rest = divmod(size - rule["plus"], rule["times"])
    known, source = symbols.setdefault(rule["symbol"], (value, name))
    if known != value:
        return f"{known * rule['times'] + rule['plus']} to go with '{source}'"
    return f"{rule['plus']} more than a multiple of {rule['times']}" if rest else None


def _converted(value: Any, name: str, wanted: torch.dtype, is_multiplied: bool) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"the exported model needs a tensor for '{name}'")
    if value.dtype is wanted and value.is_cpu and not value.requires_grad:
        return value.contiguous()
    if value.dtype != wanted and not (
        {value.dtype, wanted} == _ID_DTYPES and torch.equal(value.to(wanted), value)
    ):
        raise TypeError(f"'{name}' must be {wanted}, as at the export, not {value.dtype}")
    if value.dtype != wanted and is_multiplied:
        raise TypeError(
            f"'{name}' must be {wanted}, as at the export: the model multiplies it, and products "
            f"overflow elsewhere in {value.dtype}"
        )
    return value.detach().to("cpu", wanted).contiguous()
