"""Holds back Ctrl-C and SIGTERM, so that no step is left half applied."""

import contextlib
import signal
import threading
from collections.abc import Iterator


class Interrupt:
    """While it is `deferred`, the first signal only sets `asked`, and a second one raises."""

    def __init__(self) -> None:
        self.asked = self._at_once = False

    @contextlib.contextmanager
    def deferred(self, enabled: bool) -> Iterator[None]:
        enabled = enabled and threading.current_thread() is threading.main_thread()
        with contextlib.ExitStack() as stack:
            for number in (signal.SIGINT, signal.SIGTERM) if enabled else ():
                stack.callback(signal.signal, number, signal.signal(number, self._note))
            yield
        if self.asked:
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def at_once(self) -> Iterator[None]:
        """For long work that leaves nothing to save."""
        self._at_once = True
        try:
            if self.asked:
                raise KeyboardInterrupt
            yield
        finally:
            self._at_once = False

    def _note(self, number: int, frame: object) -> None:
        if self.asked or self._at_once:
            raise KeyboardInterrupt
        self.asked = True
