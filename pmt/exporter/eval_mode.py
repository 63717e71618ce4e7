"""Shows one thread a live model as if it were in eval mode.

An export runs a copy of the model, but its code may still find the original, as through a global
variable. No hook reports the reading of an attribute. So while the copy runs, the modules' classes
get a descriptor for each attribute that `eval()` may change, which is usually only `training`.
"""

import contextlib
import inspect
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from pmt_kernels.signals import uninterrupted

Attributes = Iterable[tuple[type[nn.Module], str]]

_MISSING = object()
_lock = threading.RLock()


class _Shown(threading.local):
    def __init__(self) -> None:
        # By the id of a live module or its copy: the copy and its `vars`. Torch 2.11 would compile
        # `module.__dict__[name]` as `getattr`, and so call the descriptor for ever.
        self.copies: dict[int, tuple[nn.Module, dict[str, Any]]] = {}


_shown = _Shown()


@contextlib.contextmanager
def as_in_eval_mode(copies: dict[int, nn.Module], attributes: Attributes) -> Iterator[None]:
    """For this thread, some attributes of the live modules are those of their copies."""

    def restore() -> None:
        for (kind, name), value in own.items():
            if value is not _MISSING:
                setattr(kind, name, value)
            elif name in vars(kind):
                delattr(kind, name)

    with _lock:
        own = {(kind, name): vars(kind).get(name, _MISSING) for kind, name in attributes}
        descriptors, before = {key: _Attribute(*key) for key in own}, _shown.copies
        try:
            for (kind, name), descriptor in descriptors.items():
                setattr(kind, name, descriptor)
            _shown.copies = {
                key: (new, vars(new)) for live, new in copies.items() for key in (live, id(new))
            }
            yield
        finally:
            _shown.copies = before
            uninterrupted(restore)


def _as_shown(module: nn.Module) -> tuple[nn.Module, dict[str, Any]]:
    return _shown.copies.get(id(module), (module, module.__dict__))


class _Attribute:
    """Behaves as an ordinary attribute of a module, unless this thread is shown a copy of that."""

    def __init__(self, kind: type, name: str) -> None:
        self.name = name
        self.default: Any = inspect.getattr_static(kind, name, _MISSING)

    def __get__(self, module: Any, kind: type | None = None) -> Any:
        if module is not None:
            module, attributes = _as_shown(module)
            if self.name in attributes:
                return attributes[self.name]
            if self.default is _MISSING:  # as for a parameter or a submodule
                return module.__getattr__(self.name)
        if self.default is _MISSING:
            raise AttributeError(self.name)
        is_method = hasattr(self.default, "__get__")
        return self.default.__get__(module, kind) if is_method else self.default

    def __set__(self, module: nn.Module, value: Any) -> None:
        _as_shown(module)[1][self.name] = value

    def __delete__(self, module: nn.Module) -> None:
        del _as_shown(module)[1][self.name]
