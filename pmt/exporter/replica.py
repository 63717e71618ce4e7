"""A copy of a model to trace or check, so that other threads never see the live one change.

`copy.deepcopy` would copy the tables, fail on attributes such as locks, and leave closures pointing
at the original. So this copies the modules, the containers in them, and whatever else refers to
those: hooks, bound methods, partials, closures and plain objects. All the rest is shared.
"""

import copy
import dis
import enum
import gc
import inspect
import sys
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pmt.errors import Error
from pmt.exporter.eval_mode import Attributes, as_in_eval_mode
from pmt.internals import bypass_wrappers, root_of
from pmt.snapshot import identity
from pmt.tensor import is_table

Copy = Callable[[Tensor], Tensor]

_CONTAINERS = dict, list, deque, set
_ATOMS = {str, int, float, bool, type(None)}
_LIBRARIES = {"torch", "pmt", *sys.stdlib_module_names}

# The search for references to the model stops here, as an attribute may lead to a whole data set.
_MAX_DEPTH, _MAX_WIDTH = 12, 1000


def pin(model: nn.Module, tables: Container[int]) -> Copy:
    """Gives each dense parameter and buffer as it is now, and any other tensor itself.

    No pause stops another thread's forward pass, which may write buffers, as batch norm does.
    A tensor in a table's memory stays there, so that tracing can tell that the two are tied.
    """
    tensors = [x for x in (*model.parameters(), *model.buffers()) if not x.is_meta]
    tied = {_memory(x) for x in tensors if identity(x) in tables}
    copies = {x: x.detach().to("cpu", copy=True) for x in tensors if _memory(x) not in tied}
    return lambda tensor: copies.get(tensor, tensor)


class Replica:
    """`model` is the copy, in eval mode. Keep this object, which weak references in it rely on."""

    def __init__(self, model: nn.Module, replace: Copy) -> None:
        """`replace` gives what the copy has for each tensor. Tied tensors stay tied."""
        self._copies: dict[int, Any] = {}  # by the id of the original
        self._originals: list[Any] = []  # kept alive, so that no id is used again
        self._slots: list[tuple[Any, str, Any]] = []  # still to be set, once all copies exist
        modules, tensors, others = list(model.modules()), dict[int, Tensor](), []
        # FSDP's hooks gather and free memory that a copy would share with the live model.
        fsdp = sys.modules.get("torch.distributed.fsdp")
        kinds = (fsdp.FSDPModule, fsdp.FullyShardedDataParallel) if fsdp else ()
        if any(isinstance(module, kinds) for module in modules):
            raise Error("FSDP has sharded the model's layers; export a model that has them whole")
        containers = [self._new_object(module) for module in modules if not _is_scripted(module)]
        for attributes in containers:
            bypass_wrappers(attributes)
        for module in filter(_is_scripted, modules):  # its attributes are in C++
            self._note(module, copy.deepcopy(module))
        for container in containers:  # it grows as it is read
            values = container.values() if isinstance(container, dict) else ()
            for value in [*container, *values]:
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

        referrers = self._search([*others, *(value for _, _, value in self._slots)])
        # The model's own `train` method may switch modules that it has not registered.
        loose = [each for x in others if isinstance(x, nn.Module) for each in x.modules()]
        switched = [id(each) for each in loose if each.training and not _is_scripted(each)]
        touched, assigned = _touched_by_eval(modules)
        self._stale = _leading_to([*self._copies, *switched, *map(id, assigned)], referrers)
        for each in {type(module) for module in modules}:
            # Its methods keep their globals, so a hook that writes to one must not get a copy.
            for value in (x for method in _methods_of(each) for x in _globals_of(method).values()):
                if not (isinstance(value, nn.Module | Tensor) and id(value) in self._copies):
                    self._note(value, value)
        for container in containers:
            self._refill(container)
        for holder, name, value in self._slots:  # it grows as it is read
            object.__setattr__(holder, name, self._of(value))
        self.model: nn.Module = self._copies[id(model)]
        originals = (x for x in self._originals if self._copies.get(id(x), x) is not x)
        live = [x for x in originals if isinstance(x, nn.Module) and not _is_scripted(x)]
        self._modules = {id(each): self._copies[id(each)] for each in live}
        self._attributes = self._switch_to_eval(live, touched)

    def running(self) -> AbstractContextManager[None]:
        """Within this, code that finds the live model after all sees it in the copy's mode."""
        return as_in_eval_mode(self._modules, self._attributes)

    def _switch_to_eval(self, live: list[nn.Module], touched: set[str]) -> Attributes:
        """Gives the attributes in which the copy may now differ from the live modules."""
        before = {key: _attributes_of(new) for key, new in self._modules.items()}
        with _ReadOnly([x for x in self._originals if self._copies.get(id(x)) is x]):
            self.model.eval()
        found = set()
        for module in live:
            old, new = before[id(module)], _attributes_of(self._modules[id(module)])
            for name in old | new:
                value = new.get(name)
                # A submodule shows its own attributes, unless those are in C++.
                inside = _is_scripted(value) if isinstance(value, nn.Module) else name in touched
                if inside or value is not old.get(name):
                    found.add((type(module), name))
        return found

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
            return value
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


class _ReadOnly(TorchFunctionMode):
    """Keeps a module's own `train` method from changing the tensors that the live model has too."""

    def __init__(self, shared: list[Any]) -> None:
        super().__init__()
        self._shared = [each for each in shared if isinstance(each, Tensor)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        name = f"{func.__self__.__name__}_" if name == "__set__" else name
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        target = [*args, *kwargs.values()][0] if writes else kwargs.get("out")
        if not isinstance(target, Tensor) or _memory(target) not in map(_memory, self._shared):
            return func(*args, **kwargs)
        if name in ("requires_grad_", "grad_"):  # the copy never trains
            return target
        raise Error(
            "the model writes to a table as it goes into eval mode, as when LoRA merges its "
            "weights, and an export must not change the model. Call model.eval() first"
        )


def _memory(tensor: Tensor) -> int:
    """What a tensor has in common with its views and its `.data`."""
    root = root_of(tensor)
    if type(root) in (Tensor, nn.Parameter) and root.layout == torch.strided:
        return root.untyped_storage().data_ptr() or id(root)
    return identity(root) if is_table(root) else id(root)


def _is_scripted(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule)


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
    if isinstance(value, Tensor | type | types.ModuleType):  # these are never copied
        return []
    if isinstance(value, types.FunctionType):
        own = value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)
        return [*own, *_globals_of(value).values()]
    if isinstance(value, weakref.ref):
        return [value()]
    return gc.get_referents(value)


def _attributes_of(module: nn.Module) -> dict[str, Any]:
    options = {"recurse": False, "remove_duplicate": False}
    tensors = *module.named_parameters("", **options), *module.named_buffers("", **options)
    return dict([*vars(module).items(), *module.named_children(), *tensors])


def _touched_by_eval(modules: list[nn.Module]) -> tuple[set[str], list[Any]]:
    """The names in the modules' own `train` and `eval`, and the objects that those assign to."""
    names, stored = set[str](), set[str]()

    def read(kind: type, entries: Iterable[str]) -> None:
        methods = (x for x in _methods_of(kind, entries) if isinstance(x, types.FunctionType))
        for code in (code for method in methods for code in _codes(method.__code__)):
            names.update(code.co_names)
            stored.update(x.argval for x in dis.get_instructions(code) if x.opname == "STORE_ATTR")

    for kind in {type(module) for module in modules}:
        read(kind, ["train", "eval"])
    values = [value for each in modules for name, value in vars(each).items() if name in names]
    seen, plain = set[int](), []
    for value in values:  # it grows as it is read
        if id(value) in seen or isinstance(value, nn.Module | Tensor | type | types.ModuleType):
            continue
        seen.add(id(value))
        if isinstance(value, (tuple, *_CONTAINERS)):
            values += _references(value) if len(value) <= _MAX_WIDTH else ()
        elif type(value).__dictoffset__ and not isinstance(value, enum.Enum):
            read(type(value), names)
            plain.append(value)
            values += [part for name, part in vars(value).items() if name in names]
    return names, [each for each in plain if not stored.isdisjoint(dir(each))]


def _methods_of(kind: type, entries: Iterable[str] = ("__call__", "forward")) -> list[Any]:
    """The methods and class attributes that a call of some methods of an instance may use."""
    found, names = [], list(entries)
    bases = [vars(base) for base in kind.__mro__ if not _is_library(base)]
    for name in names:  # it grows as it is read
        for method in (base[name] for base in bases if name in base):
            if isinstance(method, property):
                method = method.fget
            elif hasattr(type(method), "cache_info"):  # its keys refer to the instances
                method = method.__wrapped__
            found.append(method)
            if isinstance(method, types.FunctionType):
                found.append(inner := inspect.unwrap(method))
                names += _names_in(getattr(inner, "__code__", method.__code__)) - {*names}
    return found


def _globals_of(function: Any) -> dict[str, Any]:
    """The global variables that a user's function reads."""
    if not isinstance(function, types.FunctionType) or _is_library(function):
        return {}
    ops = (op for code in _codes(function.__code__) for op in dis.get_instructions(code))
    return {x.argval: function.__globals__.get(x.argval) for x in ops if x.opname == "LOAD_GLOBAL"}


def _names_in(code: types.CodeType) -> set[str]:
    return {name for each in _codes(code) for name in each.co_names}


def _codes(code: types.CodeType) -> list[types.CodeType]:
    """A function's code, and that of the lambdas and comprehensions in it."""
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return [code, *(found for each in inner for found in _codes(each))]


def _is_library(value: type | types.FunctionType) -> bool:
    return str(value.__module__).partition(".")[0] in _LIBRARIES
