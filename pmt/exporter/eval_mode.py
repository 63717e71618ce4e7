"""Shows one thread a live model as if it were in eval mode.

An export runs a copy of the model, but its code may still find the original, as through a global
variable. No hook reports the reading of an attribute. So while the copy runs, the modules' classes
get a descriptor for each attribute that `eval()` has changed, which is usually only `training`.
"""

import contextlib
import inspect
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

Changes = Mapping[tuple[type[nn.Module], str], Mapping[int, Any]]
"""For a class and the name of an attribute, its value in eval mode by the `id` of each module."""

_MISSING = object()
_lock = threading.RLock()


@contextlib.contextmanager
def as_in_eval_mode(changes: Changes) -> Iterator[None]:
    with _lock, contextlib.ExitStack() as undo:
        attributes = [_Attribute(kind, name, values) for (kind, name), values in changes.items()]
        for (kind, name), attribute in zip(changes, attributes, strict=True):
            own = vars(kind).get(name, _MISSING)
            setattr(kind, name, attribute)
            if own is _MISSING:
                undo.callback(delattr, kind, name)
            else:
                undo.callback(setattr, kind, name, own)
        yield


class _Attribute:
    """Behaves as an ordinary attribute of an instance, except on the thread that made it."""

    def __init__(self, kind: type, name: str, values: Mapping[int, Any]) -> None:
        self.name, self.values, self.thread = name, values, threading.get_ident()
        self.default: Any = inspect.getattr_static(kind, name, _MISSING)

    def __get__(self, module: Any, kind: type | None = None) -> Any:
        is_ours = not torch.compiler.is_dynamo_compiling() and threading.get_ident() == self.thread
        if is_ours and id(module) in self.values:
            return self.values[id(module)]
        if module is not None and self.name in module.__dict__:
            return module.__dict__[self.name]
        if self.default is _MISSING:
            raise AttributeError(self.name)
        is_method = hasattr(self.default, "__get__")
        return self.default.__get__(module, kind) if is_method else self.default

    def __set__(self, module: nn.Module, value: Any) -> None:
        module.__dict__[self.name] = value

    def __delete__(self, module: nn.Module) -> None:
        del module.__dict__[self.name]
