"""A copy of a model to trace or check, so that other threads never see the live one change.

`copy.deepcopy` would copy the tables, fail on attributes such as locks, and leave closures pointing
at the original. So this copies the modules, the containers in them, and whatever else refers to
those: hooks, bound methods, partials, closures and plain objects. All the rest is shared.
"""

from __future__ import annotations

import copy
import dis
import gc
import inspect
import sys
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pmt.errors import Error
from pmt.internals import bypass_wrappers
from pmt.snapshot import identity

_CONTAINERS = dict, list, deque, set
_ATOMS = {str, int, float, bool, type(None)}
_LIBRARIES = {"torch", "pmt", *sys.stdlib_module_names}

# The search for references to the model stops here, as an attribute may lead to a whole data set.
_MAX_DEPTH, _MAX_WIDTH = 12, 1000


class Replica:
    """`model` is the copy, in eval mode. Keep this object, which weak references in it rely on."""

    def __init__(self, model: nn.Module, replace: Callable[[Tensor], Tensor]) -> None:
        """`replace` gives what the copy has for each tensor. Tied tensors stay tied."""
        self._copies: dict[int, Any] = {}  # by the id of the original
        self._originals: list[Any] = []  # kept alive, so that no id is used again
        self._slots: list[tuple[Any, str, Any]] = []  # still to be set, once all copies exist
        modules, tensors, others = list(model.modules()), dict[int, Tensor](), []
        _refuse_fsdp(modules)
        containers = [self._new_object(module) for module in modules if not _is_scripted(module)]
        for attributes in containers:
            bypass_wrappers(attributes)
        for module in filter(_is_scripted, modules):  # its attributes are in C++
            self._note(module, copy.deepcopy(module))
        for container in containers:  # it grows as it is read
            for value in _contents(container):
                if type(value) in _ATOMS or id(value) in self._copies:
                    continue
                if isinstance(value, _CONTAINERS):
                    if new := self._new_container(value):
                        containers.append(new)
                elif isinstance(value, Tensor):
                    if identity(value) not in tensors:
                        tensors[identity(value)] = replace(value)
                    self._note(value, tensors[identity(value)])
                else:
                    others.append(value)

        classes = list({type(module) for module in modules})
        referrers = self._search([*others, *classes, *(value for _, _, value in self._slots)])
        self._stale = _leading_to(self._copies, referrers)
        self._in_training = _leading_to([id(each) for each in modules if each.training], referrers)
        for each in classes:
            self._share(each)
        for container in containers:
            self._refill(container)
        for holder, name, value in self._slots:  # it grows as it is read
            object.__setattr__(holder, name, self._of(value))
        self.model: nn.Module = self._copies[id(model)]
        self.model.eval()

    def _note(self, original: Any, new: Any) -> Any:
        self._originals.append(original)
        self._copies[id(original)] = new
        return new

    def _new_container(self, original: Any) -> Any:
        is_plain = type(original) in (OrderedDict, *_CONTAINERS)  # `copy.copy` is slow for some
        return self._note(original, original.copy() if is_plain else copy.copy(original))

    def _new_object(self, original: Any) -> dict[str, Any]:
        """Make a shallow copy without running any of its class's code, and give its `vars`."""
        kind: Any = type(original)
        if hasattr(kind, "__del__"):  # it would release what the original still uses
            kind = type(kind)(kind.__name__, (kind,), {"__del__": lambda self: None})
        is_namespace = isinstance(original, types.SimpleNamespace)
        new = (types.SimpleNamespace if is_namespace else object).__new__(kind)
        state = object.__getstate__(original)
        for name, value in state[1].items() if isinstance(state, tuple) else ():  # `__slots__`
            self._slots.append((new, name, value))
        self._note(original, new)
        if not kind.__dictoffset__:
            return {}
        vars(new).update(vars(original))
        return self._note(vars(original), vars(new))

    def _search(self, values: list[Any]) -> dict[int, list[int]]:
        """Follow references from values up to the model. Gives what refers to each object."""
        referrers, seen = defaultdict(list), set(self._copies)
        for _ in range(_MAX_DEPTH):
            level, values = {id(each): each for each in values if id(each) not in seen}, []
            seen |= level.keys()
            self._originals += level.values()
            for key, value in level.items():
                parts = _references(value)
                for part in parts if len(parts) <= _MAX_WIDTH else ():
                    if type(part) not in _ATOMS:
                        referrers[id(part)].append(key)
                        values.append(part)
        return referrers

    def _refill(self, container: Any) -> Any:
        """Point a new container at the copies of its contents."""
        if not self._stale.isdisjoint(map(id, container)):
            new = list(map(self._of, container))
            if isinstance(container, dict):  # the keys have changed, and the values follow below
                new = list(zip(new, container.values(), strict=True))
            container.clear()
            (container.update if isinstance(container, dict | set) else container.extend)(new)
        for key, value in list(container.items()) if isinstance(container, dict) else ():
            if id(value) in self._stale:
                container[key] = self._of(value)
        return container

    def _of(self, value: Any) -> Any:
        """What the copy has in place of a value."""
        if (key := id(value)) in self._copies or key not in self._stale:
            return self._copies.get(key, value)
        if type(value) in weakref.ProxyTypes:
            return weakref.proxy(self._of(*_references(value)))
        if isinstance(value, _CONTAINERS):
            return self._refill(self._new_container(value))
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, types.CellType):
            cell = self._note(value, types.CellType())
            cell.cell_contents = self._of(value.cell_contents)
            return cell
        if isinstance(value, tuple | frozenset):
            return getattr(value, "_make", type(value))(map(self._of, value))
        if isinstance(value, types.MethodType):
            return types.MethodType(self._of(value.__func__), self._of(value.__self__))
        if isinstance(value, types.BuiltinMethodType):
            return getattr(self._of(value.__self__), value.__name__)
        if isinstance(value, partial):
            return partial(self._of(value.func), *self._of(value.args), **self._of(value.keywords))
        if type(value) is weakref.ref:
            return weakref.ref(self._of(value()))
        try:
            attributes = self._new_object(value)
        except TypeError:  # its class is not written in Python
            return self._share(value)
        self._share(type(value))
        self._refill(attributes)
        return self._copies[id(value)]

    def _function(self, function: types.FunctionType) -> types.FunctionType:
        names = _globals_of(function)
        stale = {name: value for name, value in names.items() if id(value) in self._stale}
        scope = function.__globals__.copy() if stale else function.__globals__
        closure = tuple(map(self._of, function.__closure__ or ()))
        new = types.FunctionType(function.__code__, scope, function.__name__, None, closure)
        self._note(function, new)
        scope.update({name: self._of(value) for name, value in stale.items()})
        for name in "__defaults__", "__kwdefaults__", "__dict__":
            setattr(new, name, self._of(getattr(function, name)))
        return new

    def _share(self, value: Any) -> Any:
        """Through what cannot be copied, the live model would run. It must then be in eval mode.

        Iterators, queues and the like are let through, since they lead to it by way of a trainer.
        """
        has_names = isinstance(value, types.ModuleType | Mapping | threading.local)
        if id(value) in self._in_training and (callable(value) or has_names):
            raise Error(
                f"{value!r} refers to the model itself, as through a global variable or a closure, "
                "and would find it in training mode. Use `self` there, or call model.eval() first"
            )
        return value


def _refuse_fsdp(modules: Iterable[nn.Module]) -> None:
    """Its hooks gather and free memory that a copy would share with the live model."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    kinds = (fsdp.FSDPModule, fsdp.FullyShardedDataParallel) if fsdp else ()
    if any(isinstance(module, kinds) for module in modules):
        raise Error("FSDP has sharded the model's layers; export a model that has them whole")


def _is_scripted(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule)


def _contents(container: Any) -> Iterable[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else container


def _leading_to(targets: Iterable[int], referrers: Mapping[int, list[int]]) -> set[int]:
    """The ids of the targets, and of all objects from which references lead to one."""
    found, new = set[int](), set(targets)
    while new:
        found |= new
        new = {each for key in new & referrers.keys() for each in referrers[key]} - found
    return found


def _references(value: Any) -> list[Any]:
    """The objects that code can get to through a value."""
    if type(value) in weakref.ProxyTypes:  # a bound method shows what a proxy stands for
        try:
            return [value.__init__.__self__]
        except (ReferenceError, AttributeError):
            return []
    if isinstance(value, Tensor):
        return []
    if isinstance(value, type):
        return _methods_of(value)
    if isinstance(value, types.ModuleType):
        return [each for each in [*vars(value).values()] if issubclass(type(each), nn.Module)]
    if isinstance(value, types.FunctionType):
        own = value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)
        return [*own, *_globals_of(value).values()]
    if isinstance(value, weakref.ref):
        return [value()]
    return gc.get_referents(value)


def _methods_of(kind: type) -> list[Any]:
    """The methods and class attributes that a call of an instance may use."""
    found, names = [], ["__call__", "forward"]
    bases = [vars(base) for base in kind.__mro__ if not _is_library(base)]
    for name in names:  # it grows as it is read
        for method in (base[name] for base in bases if name in base):
            found.append(method)
            function = method.fget if isinstance(method, property) else method
            if isinstance(function, types.FunctionType):
                code = getattr(inspect.unwrap(function), "__code__", function.__code__)
                names += {name for each in _codes(code) for name in each.co_names} - {*names}
    return found


def _globals_of(function: types.FunctionType) -> dict[str, Any]:
    """The global variables that a user's function reads."""
    codes, scope = () if _is_library(function) else _codes(function.__code__), function.__globals__
    ops = (op for code in codes for op in dis.get_instructions(code))
    return {op.argval: scope.get(op.argval) for op in ops if op.opname == "LOAD_GLOBAL"}


def _codes(code: types.CodeType) -> list[types.CodeType]:
    """A function's code, and that of the lambdas and comprehensions in it."""
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return [code, *(found for each in inner for found in _codes(each))]


def _is_library(value: type | types.FunctionType) -> bool:
    return str(value.__module__).partition(".")[0] in _LIBRARIES
