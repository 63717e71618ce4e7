"""Deferring the signals that stop a program."""

import _signal  # type: ignore[import-not-found]  # the wrappers in `signal` take ten times as long
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_STOPS = _signal.SIGINT, _signal.SIGTERM, _signal.SIGUSR1


def uninterrupted(action: Callable[[], T]) -> T:
    """Defer Ctrl-C until an action has ended, unless it is pressed a second time.

    Handlers of SIGTERM and SIGUSR1 are deferred too, since they are likely to save the model.
    """
    if threading.get_ident() != threading.main_thread().ident:
        return action()
    handlers = {stop: own for stop in _STOPS if callable(own := _signal.getsignal(stop))}
    held: dict[int, Any] = {}
    holding = True

    def hold(number: int, frame: Any) -> None:
        if holding and (number not in held or number != _signal.SIGINT):
            held[number] = frame
        else:
            held.pop(number, None)
            handlers[number](number, frame)

    try:
        for number in handlers:
            _signal.signal(number, hold)
        return action()
    finally:
        holding = False
        for number, handler in handlers.items():
            _signal.signal(number, handler)
        while held:
            number, frame = held.popitem()
            handlers[number](number, frame)
