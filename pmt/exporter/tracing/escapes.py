"""Noticing where a traced tensor's values escape into Python, where they are only symbols.

Torch refuses a branch on such a symbol, but not its conversion to text. Whatever the model computes
from that text becomes a constant of the program.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode

from pmt.errors import Error
from pmt.internals import is_fake, pytree

_RAW = {"__array__", "__dlpack__", "numpy"}
_FROM_PYTHON = {"as_tensor", "asarray", "new_tensor", "tensor"}


class Escaped(Error, TypeError):
    """Also a `TypeError`, which is what code that tries to hash a value expects."""

    def __init__(self, how: str) -> None:
        super().__init__(
            f"the model {how}. An export cannot follow a tensor's values through Python; compute "
            "with torch's ops there, or do that step before the model is called"
        )


class WatchEscapes(TorchFunctionMode):
    """Formats every traced value as a placeholder, whose text depends on `variant`.

    A model may print that. If traces with two variants differ, it has computed with it.
    """

    def __init__(self, variant: int) -> None:
        super().__init__()
        self.gave_text = False
        self.made_tensor = False  # from Python data, after a value was formatted
        self._text = f"<traced{'.' * variant} value {variant}>"

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        if name in ("__format__", "__repr__") and is_fake(args[0]):
            return self.text()
        if name in _RAW and is_fake(args[0]):
            raise Escaped("turns a tensor into a NumPy array")
        self.made_tensor |= self.gave_text and name in _FROM_PYTHON
        result = func(*args, **(kwargs or {}))
        return pytree.tree_map(self.watched, result) if name in ("item", "tolist") else result

    def text(self) -> str:
        self.gave_text = True
        return _Text(self._text)

    def watched(self, value: Any) -> Any:
        if not (kind := _WATCHED.get(type(value))):
            return value
        number = kind(value.node)
        number.watcher = self
        return number


class _Text(str):
    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Escaped("hashes, compares or looks up the text of a tensor's value")

    __hash__ = __eq__ = __ne__ = encode = _refuse


class _Number:
    """What `item` gives, and what is computed from that."""

    watcher: WatchEscapes

    def __repr__(self) -> str:
        return self.watcher.text()

    def __format__(self, spec: str) -> str:
        return self.watcher.text()

    def __hash__(self) -> int:
        raise Escaped("hashes a tensor's value, or looks it up in a dict or a set")


def _watching(base: type) -> type:
    def passing_on(method: Callable[..., Any]) -> Callable[..., Any]:
        return lambda self, *others: self.watcher.watched(method(self, *others))

    binary = "add sub mul truediv floordiv mod pow and or xor lshift rshift"
    names = [f"__{side}{name}__" for name in binary.split() for side in ("", "r")]
    names += ["__abs__", "__neg__", "__pos__", "__round__"]
    methods = {name: passing_on(getattr(base, name)) for name in names if hasattr(base, name)}
    return type(base.__name__, (_Number, base), methods)


_WATCHED = {base: _watching(base) for base in (torch.SymInt, torch.SymFloat, torch.SymBool)}
