"""Checking a request's arguments. Compiled runtimes trust their inputs, so pmt checks first."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from pmt.files import schema, tree
from pmt.serving import signature
from pmt.serving.conditions import UnmetCondition, evaluate, failure_message, subterms

ID_DTYPES = {torch.int32, torch.int64}
_CONSTANTS = {str: (schema.NULL, str, bool, *schema.NUMBER)}


class Inputs:
    """Turns a request's arguments into the tensors that a program takes."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        """`fields` are a manifest's `signature`."""
        self._positional, self._entries = fields["positional"], fields["inputs"]
        self._defaults = schema.check(tree.decode(fields["defaults"]), _CONSTANTS, "defaults")
        self._constants = schema.check(tree.decode(fields["constants"]), _CONSTANTS, "constants")
        self._dtypes = {each["name"]: tree.dtype_named(each["dtype"]) for each in self._entries}
        self._multiplied = {each["name"] for each in self._entries if each.get("multiplied")}
        for condition in fields.get("conditions", ()):
            failure_message(condition, self._entries)  # so that damage shows at the load
        # Requests tend to repeat both their structure and their shapes.
        self._name_of = lru_cache(maxsize=4096)(signature.name_of)
        self._check_shapes = lru_cache(maxsize=256)(partial(check_shapes, fields))

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
        named = dict(**signature.by_name(self._positional, args), **kwargs)
        found = signature.leaves(self._defaults | named)
        leaves = dict(zip(map(self._name_of, found), found.values(), strict=True))
        tensors = self._take(leaves)
        for name in leaves.keys() | self._constants.keys():
            if name not in self._constants:
                raise TypeError(f"the model was exported without the argument '{name}'")
            given, fixed = leaves.get(name, ...), self._constants[name]
            if isinstance(given, Tensor) or given != fixed:
                raise ValueError(f"'{name}' was {fixed!r} at the export, and must stay so")
        return tensors

    def bind_flat(self, named: Mapping[str, Tensor]) -> list[Tensor]:
        for name in named.keys() - self._dtypes.keys():
            raise TypeError(f"the exported model has no input '{name}', only {[*self._dtypes]}")
        return self._take(dict(named))

    def _take(self, leaves: dict[str, Any]) -> list[Tensor]:
        tensors = [
            _converted(leaves.pop(name, None), name, to, name in self._multiplied)
            for name, to in self._dtypes.items()
        ]
        self._check_shapes(*[tensor.shape for tensor in tensors])
        return tensors

    def specs(self) -> list[signature.TensorSpec]:
        shapes = [
            tuple(x if isinstance(x, int) else None for x in e["shape"]) for e in self._entries
        ]
        return list(map(signature.TensorSpec, self._dtypes, self._dtypes.values(), shapes))

    def probes(self) -> Iterator[list[Tensor]]:
        """Requests of zeros, in which each free size takes several values.

        Some have no ids, since only then do offsets and lengths of zero fit them.
        """
        usual = {}
        for entry in self._entries:
            for dim, rule in enumerate(entry["shape"]):
                if not isinstance(rule, int):
                    size = entry["example"][dim] if "example" in entry else max(rule["min"], 2)
                    usual[rule["symbol"]] = -((rule["plus"] - size) // rule["times"])
        choices = [{name: value * times for name, value in usual.items()} for times in (1, 2, 0)]
        for name, value in usual.items():
            choices += [usual | {name: other} for other in (0, 1, 2 * value)]
            choices += [choices[2] | {name: other} for other in (1, value, 2 * value)]

        def shape(entry: Mapping[str, Any], values: Mapping[str, int]) -> tuple[int, ...]:
            return tuple(
                x if isinstance(x, int) else values[x["symbol"]] * x["times"] + x["plus"]
                for x in entry["shape"]
            )

        for shapes in dict.fromkeys(tuple(shape(e, x) for e in self._entries) for x in choices):
            try:
                self._check_shapes(*shapes)
            except (ValueError, ArithmeticError):
                continue
            pairs = zip(shapes, self._dtypes.values(), strict=True)
            yield [torch.zeros(each, dtype=dtype, device="cpu") for each, dtype in pairs]

    def zeros(self) -> list[Tensor]:
        """Tensors of the example's shapes."""
        shapes = zip(self._entries, self._dtypes.values(), strict=True)
        return [torch.zeros(each["example"], dtype=dtype, device="cpu") for each, dtype in shapes]


def check_shapes(fields: Mapping[str, Any], *shapes: Sequence[int]) -> None:
    entries = fields["inputs"]
    symbols: dict[str, tuple[int, str]] = {}
    for shape, entry in zip(shapes, entries, strict=True):
        if len(shape) != (rank := len(entry["shape"])):
            raise ValueError(f"{_described(entry, shape)}, but must have {rank} dimensions")
        for dim, (size, rule) in enumerate(zip(shape, entry["shape"], strict=True)):
            if wanted := _unmet(size, rule, symbols, entry["name"]):
                raise ValueError(f"{_described(entry, shape)}, but its size {dim} must be {wanted}")
    for condition in fields.get("conditions", ()):
        if not evaluate(condition, shapes):
            numbers = sorted({each[1] for each in subterms(condition) if each[0] == "size"})
            given = " and ".join(_described(entries[n], shapes[n]) for n in numbers)
            raise UnmetCondition(f"{failure_message(condition, entries)}, but {given}")


def _described(entry: Mapping[str, Any], shape: Sequence[int]) -> str:
    return f"'{entry['name']}' has shape {list(shape)}"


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
        {value.dtype, wanted} == ID_DTYPES and torch.equal(value.to(wanted), value)
    ):
        raise TypeError(f"'{name}' must be {wanted}, as at the export, not {value.dtype}")
    if value.dtype != wanted and is_multiplied:
        raise TypeError(
            f"'{name}' must be {wanted}, as at the export: the model multiplies it, and products "
            f"overflow elsewhere in {value.dtype}"
        )
    return value.detach().to("cpu", wanted).contiguous()
