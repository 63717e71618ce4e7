"""Nested Python values as strict JSON, in place of a pickle.

Strings, finite numbers, booleans, None and lists stand for themselves. Anything else becomes an
object whose one key says what it is, such as {"tuple": [1, 2]}.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch


def refuse(value: Any, where: str) -> Any:
    raise TypeError(
        f"{where} is a {type(value).__name__}, which pmt cannot store without pickle; "
        "convert it to numbers, strings, lists and dicts"
    )


def encode(value: Any, where: str, other: Callable[[Any, str], Any] = refuse) -> Any:
    """Encode a value, leaving unknown kinds to `other`. `where` is the value's dotted path."""
    if isinstance(value, np.integer | np.floating | np.bool_):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        items = [encode(item, f"{where}.{i}", other) for i, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, Mapping):
        pairs = [
            [encode(key, f"a key of {where}"), encode(item, f"{where}.{key}", other)]
            for key, item in value.items()
        ]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    return other(value, where)


def decode(node: Any, **others: Callable[[Any], Any]) -> Any:
    """Undo `encode`. Each keyword decodes the objects that have it as their key."""
    if isinstance(node, list):
        return [decode(item, **others) for item in node]
    if not isinstance(node, dict):
        return node
    ((kind, body),) = node.items()
    if kind == "float":
        return float(body)
    if kind == "tuple":
        return tuple(decode(body, **others))
    if kind == "dict":
        return dict(decode(body, **others))
    if kind == "counter":  # in the state of MultiStepLR
        return Counter(dict(decode(body, **others)))
    return others[kind](body)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"'{name}' is not a dtype")
    return dtype
