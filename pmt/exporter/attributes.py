"""What a model keeps in its modules' attributes, which a trace or a check must leave as it was."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

from torch import nn

Container = list[Any] | deque[Any] | dict[Any, Any]

_CONTAINERS = list, deque, dict


def containers_of(model: nn.Module) -> list[Container]:
    """Each module's attributes, and the lists and dicts in those, such as that of its buffers."""
    found: list[Container] = [vars(module) for module in model.modules()]
    seen = set(map(id, found))
    for container in found:  # it grows as it is read
        for value in container.values() if isinstance(container, dict) else container:
            if isinstance(value, _CONTAINERS) and id(value) not in seen:
                seen.add(id(value))
                found.append(value)
    return found


def items_of(container: Container) -> Iterable[tuple[Any, Any]]:
    return container.items() if isinstance(container, dict) else enumerate(container)


@contextmanager
def undisturbed(model: nn.Module) -> Iterator[None]:
    """Put back every module's attributes: its mode, and whatever `forward` caches in it."""
    saved = [(each, copy.copy(each) if each else ()) for each in containers_of(model)]
    try:
        yield
    finally:
        for container, content in saved:
            if (container or content) and _identities(container) != _identities(content):
                container.clear()
                (container.update if isinstance(container, dict) else container.extend)(content)


def _identities(container: Iterable[Any]) -> list[int]:
    return list(map(id, chain(*container.items()) if isinstance(container, dict) else container))
