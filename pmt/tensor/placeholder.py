"""The result of a lookup whose rows have not arrived. It becomes a plain tensor when they do.

The plain result exists from the start, with its place in the autograd graph, but holds garbage.
A placeholder hides it, and has no memory that anything could read. Any use of it first fills the
results of all waiting lookups, and then each placeholder takes over its result's content.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pmt import internals
from pmt.errors import Error
from pmt.internals import OpOverload, as_plain, eager, pytree, version_of, without_overrides

_FACTS = {Tensor.size, Tensor.dim, Tensor.ndimension, Tensor.numel, Tensor.__len__} | {
    getattr(Tensor, name).__get__
    for name in ("shape", "ndim", "dtype", "device", "is_cuda", "is_cpu", "requires_grad")
}
# Ops that can wait too, since neither their result's shape nor their backward needs the values.
_VIEWS = "view reshape flatten unflatten squeeze unsqueeze expand narrow select __getitem__"
_OTHERS = "t transpose permute movedim contiguous to cpu float double half bfloat16 sum mean"
_BLIND = {
    function
    for owner in (torch, Tensor)
    for name in f"{_VIEWS} {_OTHERS}".split()
    if callable(function := getattr(owner, name, None))
} | {getattr(Tensor, name).__get__ for name in ("T", "mT")}
_LITERALS = {int, bool, str, type(None), type(...), torch.dtype, torch.device}

_UNTRACKED = (
    "a lookup's result and a view of it were both in use when one of them went into an autograd "
    "function or TorchScript, and one was then changed in place, which autograd cannot follow; "
    "clone the result first"
)


class _Hidden(NamedTuple):
    placeholder: weakref.ref[Placeholder]
    node: Any  # the placeholder's `grad_fn`, unless something has given it another


class Waiting:
    """Some results that are still to be filled, and their placeholders."""

    def __init__(self) -> None:
        self._fills: list[Callable[[], object]] = []
        self._aliases: list[list[_Hidden]] = []  # for each block of memory
        self._lock = threading.RLock()
        self._error: BaseException | None = None
        self.is_open = True
        self.left_subclasses = False  # whether any placeholder had to become a `Filled`
        self._frozen_aliases: list[Tensor] = []  # which have no node to check them in backward

    def hide(self, result: Tensor, fill: Callable[[], object]) -> Tensor:
        """A placeholder for a result, into which `fill` will write the values."""
        with self._lock:
            self._fills.append(fill)
            self._aliases.append([])
            placeholder = self._placeholder(result, self._aliases[-1])
            if not self.is_open:  # another thread has used one of them
                self.finish()
        return placeholder

    def _placeholder(self, result: Tensor, aliases: list[_Hidden]) -> Placeholder:
        with without_overrides():
            own: Any = _hide(result) if result.requires_grad else _empty_like(result)
            aliases.append(_Hidden(weakref.ref(own), own.grad_fn))
            own._hides = self, result, aliases, _state_of(own)
        return own

    def derive(self, source: Placeholder, op: Callable[[Tensor], Tensor]) -> Tensor | None:
        """A placeholder for the result of one of the ops in `_BLIND`, if that can wait."""
        with self._lock, without_overrides():
            if not self.is_open or internals.dispatch_mode_is_active() or internals.is_traced():
                return None
            _, hidden, aliases, state = source._hides
            if state != _state_of(source):
                return None
            if (result := op(hidden)) is hidden:
                return source
            if internals.shares_storage(result, hidden):
                return self._placeholder(result, aliases)
            if not (result.is_cpu and hidden.is_cpu):
                return None
            target, values = result.data, hidden.data  # writing these does not concern autograd
            return self.hide(result, lambda: overwrite(target, op(values)))

    def finish(self) -> None:
        """Fill all results, and turn their placeholders into them."""
        with self._lock, internals.without_any_hooks():
            self.is_open = False
            if self._error is not None:
                raise self._error
            try:
                for fill in self._fills:
                    fill()
                for aliases in self._aliases:
                    self._reveal(aliases)
            except BaseException as error:
                stopped = Error(f"this is the result of a lookup that was stopped by {error!r}")
                self._error = error if isinstance(error, Exception) else stopped
                raise
            finally:
                self._fills, self._aliases = [], []

    def _reveal(self, aliases: list[_Hidden]) -> None:
        """`_hides` goes last, since it leads other threads to the lock."""
        alive: Any = [(each, node) for ref, node in aliases if (each := ref()) is not None]
        if all(each.grad_fn is node and internals.is_only_in_python(each) for each, node in alive):
            for each, _ in alive:
                internals.swap_contents(each, each._hides[1])
                each.__class__ = Tensor
                del each._hides
            return
        self.left_subclasses = True
        for each, node in alive:
            internals.share_storage(each, each._hides[1])
            each.__class__ = Filled
            del each._hides
            if node is not None:
                node.aliases = [internals.version_counter_of(x) for x, _ in alive if x is not each]
            elif len(alive) > 1 and not each.requires_grad:
                self._frozen_aliases.append(each)

    def check(self) -> None:
        """Raise if a write has given one alias a history that the others lack."""
        if any(each.requires_grad for each in self._frozen_aliases):
            raise Error(_UNTRACKED)


def _state_of(tensor: Tensor) -> tuple[Any, bool, bool]:
    return tensor.grad_fn, torch.is_grad_enabled(), torch.is_inference_mode_enabled()


class Filled(Tensor):
    """A placeholder that has its values, but could not become plain because C++ code held it.

    That happens to the input of an autograd function or of TorchScript. It behaves as a plain one.
    """

    __torch_function__ = internals.no_torch_function

    @classmethod
    @eager
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        _finish_all((args, kwargs))
        if torch.Tag.inplace_view in func.tags:  # it changes the tensor's own sizes
            with internals.without_any_hooks():
                return func(*args, **(kwargs or {}))
        args, kwargs = pytree.tree_map_only(Filled, as_plain, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _plain(self) -> Tensor:
        return as_plain(self).requires_grad_(self.requires_grad)

    def numpy(self, *, force: bool = False) -> Any:
        return self._plain().numpy(force=force)

    def tolist(self) -> Any:
        return self._plain().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return torch.Tensor.__deepcopy__(self.view_as(self), memo)


def _once_ready(name: str) -> Any:
    """A method of the class that a placeholder turns into. Torch's own would refuse a `Filled`."""

    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        ready(self)
        return getattr(self, name)(*args, **kwargs)

    return method


class Placeholder(Filled):
    _hides: tuple[Waiting, Tensor, list[_Hidden], tuple[Any, bool, bool]]

    @classmethod
    @eager
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _BLIND and args and _are_literals((*args[1:], *kwargs.values())):
            hides = getattr(first := args[0], "_hides", None)
            result = hides and hides[0].derive(first, lambda x: func(x, *args[1:], **kwargs))
            if result is not None:
                return result
        if func in _FACTS or not _finish_all((args, kwargs)):
            with without_overrides():
                return func(*args, **kwargs)
        return func(*args, **kwargs)

    numpy, tolist = _once_ready("numpy"), _once_ready("tolist")
    __reduce_ex__, __deepcopy__ = _once_ready("__reduce_ex__"), _once_ready("__deepcopy__")


def _are_literals(values: Any) -> bool:
    return all(
        type(value) in _LITERALS
        or (type(value) in (tuple, torch.Size) and _are_literals(value))
        or (type(value) is slice and _are_literals((value.start, value.stop, value.step)))
        for value in values
    )


def _placeholders_in(value: Any) -> Iterator[Placeholder]:
    if type(value) is Placeholder:
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _placeholders_in(item)


def _finish_all(values: Any) -> bool:
    """Let the placeholders among a call's arguments get their values, and say if there were any."""
    found = False
    for each in _placeholders_in(values):
        if hides := vars(each).get("_hides"):
            hides[0].finish()
        found = True
    return found


def overwrite(result: Tensor, values: Tensor) -> None:
    """Fill a result, which may have been made in another mode than the present one."""
    (torch.inference_mode()(result.copy_) if result.is_inference() else result.copy_)(values)


def ready(tensor: Tensor) -> None:
    """Call this before reading a tensor's memory in a way that no subclass sees."""
    _finish_all(tensor)


def _empty_like(result: Tensor) -> Placeholder:
    layout = result.shape, result.stride(), result.storage_offset(), None
    own = internals.make_wrapper(Placeholder, *layout, result.dtype, torch.strided, result.device)
    internals.forbid_data_ptr(own)
    return own


class _Hide(torch.autograd.Function):
    """An autograd function takes its inputs' nodes before any hook runs, so each needs one."""

    @staticmethod
    def forward(ctx: Any, result: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return _empty_like(result)

    @staticmethod
    @eager
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        if any(map(version_of, getattr(ctx, "aliases", ()))):
            raise Error(_UNTRACKED)
        return gradient


_hide = internals.applier(_Hide)
