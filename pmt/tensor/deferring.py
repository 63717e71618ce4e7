"""Within a model's forward pass, lookups in a remote store wait until one of them is used.

Each is started at its call, so a bad id raises there, and it reads the rows as they are then. Only
the wait is put off, which lets the store send them all in one message.
"""

import contextlib
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pmt import internals
from pmt.internals import compiler_is_on, pytree
from pmt.store.base import Store, Table
from pmt.store.lookup import Forward, Lookup
from pmt.tensor.lookup import look_up
from pmt.tensor.placeholder import Filled, Waiting, overwrite

# The compiler cannot take a placeholder. For each model, the numbers of the lookups after which it
# has been found to run. Those wait at once, or else every pass would be compiled again.
_before_compiler = weakref.WeakKeyDictionary[nn.Module, set[int]]()


class _Pass:
    """One call of a model's `forward`."""

    def __init__(self, model: nn.Module) -> None:
        self.lookups, self.waits_after = 0, _before_compiler.setdefault(model, set())
        self.latest, self._earlier = Waiting(), list[Waiting]()

    @property
    def waiting(self) -> Waiting:
        if not self.latest.is_open:
            self._earlier += [self.latest] * self.latest.left_subclasses
            self.latest = Waiting()
        return self.latest

    def finish(self) -> bool:
        """Wait for its lookups, and say whether any result is a `Filled`."""
        if self.latest.is_open:
            self.latest.finish()
        for each in *self._earlier, self.latest:
            each.check()
        return bool(self._earlier) or self.latest.left_subclasses


class _Thread(threading.local):
    def __init__(self) -> None:
        # The innermost is last. Torch calls no hook after Ctrl-C, so a pass may never end.
        self.passes = weakref.WeakKeyDictionary[nn.Module, _Pass]()


_thread = _Thread()


def defer_lookups(model: nn.Module) -> None:
    """Give a model the hooks that mark its forward pass."""
    if not internals.has_forward_hook(model, _begin):
        model.register_forward_pre_hook(_begin)
        model.register_forward_hook(_end, prepend=True, always_call=True)


def stop_deferring(model: nn.Module) -> None:
    internals.remove_forward_hooks(model, [_begin, _end])


def _begin(model: nn.Module, args: Any) -> None:
    """Pickled models name this function and the next, so they may not move."""
    if torch.compiler.is_dynamo_compiling() or compiler_is_on():
        return
    for earlier in _take_passes(model):  # it was interrupted, or the model calls itself
        with contextlib.suppress(Exception):  # whatever uses a result raises it again
            earlier.finish()
    internals.before_compiling(_on_compile)
    _thread.passes[model] = _Pass(model)


def _end(model: nn.Module, args: Any, output: Any) -> Any:
    if torch.compiler.is_dynamo_compiling() or compiler_is_on():
        return None
    left_subclasses = [each.finish() for each in _take_passes(model)]
    if any(left_subclasses) and Filled in map(type, pytree.tree_leaves(output)):
        return pytree.tree_map_only(Filled, lambda each: each.view_as(each), output)
    return None


def _take_passes(model: nn.Module) -> list[_Pass]:
    """Remove a model's pass, and those that began within it."""
    passes, taken = _thread.passes, []
    while model in passes:
        taken.append(passes.popitem()[1])
    return taken


def _on_compile(*_: Any) -> None:
    for each in _thread.passes.values():
        if each.lookups and each.latest.is_open:
            each.waits_after.add(each.lookups)
            with contextlib.suppress(Exception):  # whatever uses a result raises it again
                each.finish()


def defers(store: Store) -> bool:
    """A mode, such as that of selective checkpointing, must see the ops as the model has them."""
    return store.remote and bool(_thread.passes) and not internals.dispatch_mode_is_active()


def look_up_one(lookup: Lookup[Any], by_frequency: bool = False, coo: bool = False) -> Tensor:
    """Like `look_up`, for a lookup with one result. That may be a placeholder."""
    if not defers(lookup.tables[0]._table.store) or not (passes := [*_thread.passes.values()]):
        return look_up(lookup, by_frequency, coo)[0]
    current = passes[-1]
    deferred, waiting = _Deferred(), current.waiting
    [result] = look_up(lookup, by_frequency, coo, deferred.start)
    placeholder = waiting.hide(result, deferred.fill)
    current.lookups += 1
    if current.lookups in current.waits_after:
        waiting.finish()
    return placeholder


class _Deferred(Forward[Table]):
    """A store's lookup, whose `wait` gives only the memory for its result."""

    def start(self, lookup: Lookup[Table]) -> Forward[Table]:
        tables, ids, offsets = lookup[:3]
        self._forward = tables[0].store.start(lookup)
        if lookup.mode == "rows":
            batch = tuple(ids.shape)
        elif offsets is None:
            batch = (ids.shape[0],)
        else:
            batch = ((offsets.numel() - lookup.include_last_offset) // len(tables),)
        shape = *batch, sum([table.spec.dim for table in tables])
        self._result = ids.new_empty(shape, dtype=tables[0].spec.dtype)
        self._stream = None if ids.is_cpu else internals.stream_of(ids.device)
        return self

    def wait(self) -> list[Tensor]:
        result, self._result = self._result, self._result.data  # which has no part in autograd
        return [result]

    def fill(self) -> None:
        """On a GPU, the copy is waited for, since another stream may think that it has happened."""
        if self._stream is None:
            overwrite(self._result, *self._forward.wait())
        else:
            with self._stream:
                overwrite(self._result, *self._forward.wait())
            self._stream.synchronize()
        del self._result

    def backward(self, gradients: Sequence[Any], tables: Sequence[Table]) -> dict[Table, Table]:
        return self._forward.backward(gradients, tables)
