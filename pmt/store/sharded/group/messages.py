"""What the trainers tell one another, as JSON followed by the bytes of its tensors.

Their gloo ports have no password, so a message must not be able to run code, as a pickle can.
Reading one imports nothing, and calls only the constructors of built-in and registered types.
"""

import contextlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pmt.errors import Error
from pmt.store.base import Spec
from pmt.store.init import Init
from pmt.store.sharded.outcomes import origin_of

_Split = Callable[[Any], Iterable[Any]]

_LENGTH_BYTES = 8
_DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}


class _Kind(NamedTuple):
    type: type
    split: _Split
    join: Callable[..., Any]


_kinds: dict[str, _Kind] = {}


def register(kind: type, split: _Split = tuple, join: Callable[..., Any] | None = None) -> None:
    """Allow a type in messages. `join(*split(value))` is a copy. The defaults suit a NamedTuple."""
    _kinds[kind.__name__] = _Kind(kind, split, join or kind)


def encode(value: Any) -> Tensor:
    """A message, as uint8. An object that occurs twice in `value` arrives as one object."""
    tensors: list[Tensor] = []
    seen: dict[int, tuple[int, Any]] = {}  # it keeps the objects alive, so that ids stay unique

    def node(item: Any) -> Any:
        if item is None or isinstance(item, str | int | float):
            return item
        if id(item) in seen:
            return ["again", seen[id(item)][0]]
        if isinstance(item, Tensor):
            flat = item.detach().cpu().contiguous().as_strided([item.numel()], [1])
            tensors.append(flat.view(torch.uint8))
            result = ["Tensor", str(item.dtype), tensors[-1].numel(), *item.shape]
        else:
            name = _name_of(item)
            result = [name, *map(node, _kinds[name].split(item))]
        seen[id(item)] = len(seen), item
        return result

    text = json.dumps(node(value)).encode()
    head = bytearray(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
    return torch.cat([torch.frombuffer(head, dtype=torch.uint8), *tensors])


def decode(message: Tensor) -> Any:
    seen: list[Any] = []
    rest = message

    def take(size: int) -> Tensor:
        nonlocal rest
        taken, rest = rest.split([size, len(rest) - size])
        return taken

    def value(node: Any) -> Any:
        if not isinstance(node, list):
            return node
        name, *parts = node
        if name == "again":
            return seen[parts[0]]
        if name == "Tensor":
            dtype, size, *shape = parts
            seen.append(take(size).clone().view(_DTYPES[dtype]).view(shape))
        else:
            seen.append(_kinds[name].join(*map(value, parts)))
        return seen[-1]

    try:
        length = int.from_bytes(take(_LENGTH_BYTES).numpy().tobytes(), "little")
        return value(json.loads(take(length).numpy().tobytes()))
    except (ValueError, LookupError, TypeError, RuntimeError) as error:
        raise Error(
            f"cannot read another trainer's message ({error!r}); all need the same version of pmt"
        ) from error


def _name_of(item: Any) -> str:
    for kind in type(item).__mro__:
        if kind.__name__ in _kinds and _kinds[kind.__name__].type is kind:
            return kind.__name__
    raise TypeError(f"a {type(item).__name__} cannot be sent to the other trainers")


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | int | float)


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _split_error(error: Exception) -> tuple[Any, ...]:
    fields = {name: value for name, value in vars(error).items() if _is_plain(value)}
    fields["__notes__"] = [*fields.get("__notes__", ()), origin_of(error)]
    names = [_full_name(kind) for kind in type(error).__mro__]
    return names, str(error), error.args if _is_plain(error.args) else (), fields


def _join_error(
    names: list[str], text: str, args: tuple[Any, ...], fields: dict[str, Any]
) -> Exception:
    """An error of the same class and text, so that all trainers take the same `except` branch.

    If this process lacks that class, or cannot give it that text, a base class stands in.
    """
    known = {_full_name(kind): kind for kind in _with_subclasses(Exception)}
    for name in filter(known.__contains__, names):
        shown = text if name == names[0] else f"{names[0].rpartition('.')[2]}: {text}"
        for given in (args, (shown,)):
            with contextlib.suppress(Exception):
                error = _without_init(known[name], given)
                vars(error).update(fields)
                if str(error) == shown or given is not args:
                    return error
    return Error(text)


def _with_subclasses(kind: type[Exception]) -> Iterator[type[Exception]]:
    yield kind
    for child in kind.__subclasses__():
        yield from _with_subclasses(child)


def _without_init(kind: Any, args: tuple[Any, ...]) -> Exception:
    """Make an exception with its built-in base class's constructor, so that no other code runs."""
    base = next(each for each in kind.__mro__ if each.__module__ == "builtins")
    error: Exception = base.__new__(kind, *args)
    base.__init__(error, *args)
    return error


register(list, join=lambda *items: list(items))
register(tuple, join=lambda *items: items)
register(set, join=lambda *items: set(items))
register(dict, dict.items, lambda *pairs: dict(pairs))
register(Counter, dict.items, lambda *pairs: Counter(dict(pairs)))
register(range, lambda span: (span.start, span.stop, span.step))
register(torch.dtype, lambda dtype: [str(dtype)], _DTYPES.__getitem__)
register(Exception, _split_error, _join_error)
register(Spec)
register(Init)
