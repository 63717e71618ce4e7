"""Times training without the compilation of kernels."""

import contextlib
import time
from collections.abc import Hashable, Iterator

from numba.core import event


class Stopwatch:
    """Adds up laps of work, and their rows, but for those in which something may have compiled.

    Numba reports what this process compiles or loads. A shard's compilations cannot be seen from
    here, so the first lap of each kind is left out too. Work that no shard takes part in has the
    kind None.
    """

    def __init__(self) -> None:
        self.rows, self.seconds = 0, 0.0
        self._kinds: set[Hashable] = {None}
        self._compilations = event.RecordingListener()
        self._since = time.perf_counter()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with event.install_listener("numba:compiler_lock", self._compilations):
            self._since = time.perf_counter()
            yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._since += time.perf_counter() - started

    def lap(self, kind: Hashable, rows: int = 0) -> None:
        now = time.perf_counter()
        if kind in self._kinds and not self._compilations.buffer:
            self.rows += rows
            self.seconds += now - self._since
        self._kinds.add(kind)
        self._compilations.buffer.clear()
        self._since = now
