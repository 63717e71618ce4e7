"""Pausing a model's training between two steps, whichever optimizers take them.

Torch's hooks tell when a step begins and ends. A thread that is training is stopped at its first
lookup after a step, when all its optimizers and schedulers have had their turn.
"""

import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from pmt import pauses
from pmt.errors import Error
from pmt.internals import buffers_of, parameters_of, wait_for_accelerators
from pmt.store.base import Table
from pmt.tensor import ManagedTensor

# A thread counts as training for three times the interval between its steps, within these seconds.
_PATIENCE = 1.0, 30.0
_LONGEST_STEP = 600.0  # seconds
_MAX_STEPS = 16  # per optimizer, after which a thread that makes no lookups stops at any step


class _Call(dict[str, Any]):
    """A step's keyword arguments. No hook runs after a step that raises, but these are freed."""

    __slots__ = "__weakref__", "had_grad", "optimizer", "thread"
    had_grad: bool
    optimizer: Optimizer
    thread: threading.Thread


class _Latest(NamedTuple):
    """An optimizer's latest step."""

    thread: threading.Thread
    ended: float
    interval: float
    waited: float  # by pauses since then, for which its thread may have been waiting in turn


_latest = weakref.WeakKeyDictionary[Optimizer, _Latest]()  # in the order of their first steps


class _Training(pauses.Pause):
    """A pause of all that changes a model's tensors, or some optimizers' state."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        super().__init__(self._concerns)
        states = [state for each in optimizers for state in list(each.state.values())]
        values = [*_values_of(model), *(x for state in states for x in _values_in(state))]
        self._memory = {id(own): own for own in map(_owner, values) if own is not None}
        self.steps = 0  # that have ended since it was requested

    def _concerns(self, subject: Any) -> bool:
        if isinstance(subject, _Call):
            return subject.thread.is_alive() and self._concerns(subject.optimizer)
        if isinstance(subject, Optimizer):
            return self._concerns([group["params"] for group in subject.param_groups])
        if isinstance(subject, nn.Module):
            return self._concerns(_values_of(subject))
        if isinstance(subject, list | tuple):
            return any(map(self._concerns, subject))
        return id(_owner(subject)) in self._memory

    def optimizers(self) -> list[Optimizer]:
        """Those that have trained the model, in the order of their first steps."""
        alive = (reference() for reference in _latest.keyrefs())
        return [each for each in alive if each is not None and self._concerns(each)]

    def trainer(self) -> _Latest | None:
        """The model's latest step, if another thread took it and is still there."""
        steps = [_latest[each] for each in self.optimizers()]
        last = max(steps, key=lambda step: step.ended, default=None)
        is_other = last and last.thread.ident != self.thread and last.thread.is_alive()
        return last if is_other else None

    def wait_for_trainer(self) -> None:
        """Return once a thread that is training has stopped for this pause, or none is training."""
        deadline = time.monotonic() + _LONGEST_STEP
        while not self.stopped:
            others = [x for t, own in self.changes().items() if t != self.thread for x in own]
            stepping, last = any(isinstance(each, _Call) for each in others), self.trainer()
            patience = min(max(3 * last.interval, _PATIENCE[0]), _PATIENCE[1]) if last else 0
            if not stepping and not (last and time.monotonic() < last.ended + patience):
                return
            del others  # which would keep a failed step's arguments alive
            if time.monotonic() > deadline:
                raise Error(
                    f"another thread has not finished its optimizer step within {_LONGEST_STEP:g} "
                    "s, or still holds the exception that stopped it; save or export in that thread"
                )
            time.sleep(pauses.POLL_SECONDS)

    def discount(self, began: float) -> None:
        """Have this pause count neither as idling nor as part of the interval between steps."""
        now = time.monotonic()
        for optimizer in self.optimizers() if self.trainer() else ():
            last = _latest[optimizer]
            if self.stopped:
                _latest[optimizer] = last._replace(ended=now, waited=0.0)
            else:
                _latest[optimizer] = last._replace(
                    waited=last.waited + now - max(began, last.ended)
                )

    def is_inside_a_change(self) -> bool:
        """Whether this very thread is, as a signal's handler may be.

        A step turns gradients off while it writes. Its closure and its hooks run with them on.
        """
        return any(
            not isinstance(each, _Call) or (each.had_grad and not torch.is_grad_enabled())
            for each in self.changes().get(self.thread, ())
        )


@contextmanager
def paused(model: nn.Module, optimizers: Sequence[Optimizer], shared: bool) -> Iterator[None]:
    """Within this, no other thread steps, evicts, loads or writes the model's tables.

    `shared` says that the caller is about to meet the other trainers.
    """
    pause = _Training(model, optimizers)
    if pause.is_inside_a_change():
        raise Error(
            "the model is in the middle of a step or another change, which this call has "
            "interrupted, so it has no whole state; let a signal's handler set a flag, and save "
            "or export after the step"
        )
    if shared and pause.trainer():
        raise Error(
            "with several trainers, only the thread that trains may call pmt.save; "
            "pass wait=False there, to write in the background"
        )
    began = time.monotonic()
    with pause.requested():
        pause.wait_for_trainer()
        pause.enforce()
        wait_for_accelerators()
        try:
            yield
        finally:
            pause.discount(began)


def _values_in(state: Any) -> list[Any]:
    return list(state.values()) if isinstance(state, dict) else []


def _values_of(model: nn.Module) -> list[Any]:
    holders = (own for m in model.modules() for own in (vars(m), parameters_of(m), buffers_of(m)))
    return [value for own in holders for value in list(own.values()) if isinstance(value, Tensor)]


def _owner(value: object) -> Table | Tensor | None:
    if isinstance(value, ManagedTensor):
        return value._table
    return value if isinstance(value, Table | Tensor) else None


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    if is_dynamo_compiling():
        return None
    for pause in pauses.pending.copy() if pauses.pending else ():
        assert isinstance(pause, _Training)
        known = pause.optimizers()
        if pause.steps > _MAX_STEPS * len(known) or known[:1] == [optimizer]:
            pauses.stopping_point()
    call = _Call(kwargs)
    call.optimizer, call.thread = optimizer, threading.current_thread()
    call.had_grad = torch.is_grad_enabled()
    pauses.begin(threading.get_ident(), weakref.ref(call))
    return args, call


def end_step() -> None:
    pauses.end(threading.get_ident())


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if is_dynamo_compiling():
        return
    now, last = time.monotonic(), _latest.get(optimizer)
    latest = threading.current_thread(), now, now - last.ended - last.waited if last else 0.0, 0.0
    _latest[optimizer] = tuple.__new__(_Latest, latest)
    for pause in pauses.pending.copy() if pauses.pending else ():
        assert isinstance(pause, _Training)
        if pause.thread != threading.get_ident() and pause.concerns(optimizer):
            pause.due.add(threading.get_ident())
            pause.steps += 1
    end_step()


register_optimizer_step_pre_hook(_before_step)
register_optimizer_step_post_hook(_after_step)
