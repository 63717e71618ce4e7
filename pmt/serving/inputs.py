"""What a program demands of its inputs. Compiled runtimes trust theirs, so pmt checks first."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pmt.checkpoint import tree

_ID_DTYPES = {torch.int32, torch.int64}


def describe_input(name: str, fake: Tensor) -> dict[str, Any]:
    return {"name": name, "dtype": tree.dtype_name(fake.dtype), "shape": [*map(_size, fake.shape)]}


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


def check_inputs(given: Mapping[str, Any], entries: Sequence[Mapping[str, Any]]) -> list[Tensor]:
    tensors = [_converted(given.get(e["name"]), e["name"], e["dtype"]) for e in entries]
    symbols: dict[str, tuple[int, str]] = {}
    for tensor, entry in zip(tensors, entries, strict=True):
        found = f"'{entry['name']}' has shape {list(tensor.shape)}"
        if tensor.dim() != len(entry["shape"]):
            raise ValueError(f"{found}, but must have {len(entry['shape'])} dimensions")
        for dim, (size, rule) in enumerate(zip(tensor.shape, entry["shape"], strict=True)):
            if demand := _unmet(size, rule, symbols, entry["name"]):
                raise ValueError(f"{found}, but its size {dim} must be {demand}")
    return tensors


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


def _converted(value: Any, name: str, dtype: str) -> Tensor:
    wanted = tree.dtype_named(dtype)
    if not isinstance(value, Tensor):
        raise TypeError(f"the exported model needs a tensor for '{name}'")
    if value.dtype != wanted and not (
        {value.dtype, wanted} == _ID_DTYPES and torch.equal(value.to(wanted), value)
    ):
        raise TypeError(f"'{name}' must be {wanted}, as at the export, not {value.dtype}")
    return value.detach().to("cpu", wanted).contiguous()
