"""Telling a terminal how far a long save, load or export has come.

It prints whole lines, which do not disturb a program's own progress bar.
"""

import contextlib
import os
import secrets
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Literal

from pmt.errors import Error

SECONDS = 2.0  # before the first line, and at least between two
_PROCESS = secrets.token_hex(8)

Peer = Callable[[Callable[[], Any]], Any]
"""Runs a function in another process."""

Work = Literal["saved", "verified", "loaded"]

_bytes = Counter[Work]()


def advance(work: Work, size: int) -> None:
    _bytes[work] += size


def _count(work: Work) -> tuple[str, int]:
    return _PROCESS, _bytes[work]


def _is_wanted() -> bool:
    with contextlib.suppress(AttributeError, ValueError):  # there is no stderr, or it is closed
        return sys.stderr.isatty() and os.environ.get("PMT_PROGRESS") != "0"
    return False


@contextlib.contextmanager
def showing(title: str, work: Work, total: int, peers: Sequence[Peer] = ()) -> Iterator[None]:
    """Print a line for each tenth of `total` bytes that this process and its peers count."""
    if not total or not _is_wanted():
        yield
        return
    running, shown = threading.Lock(), -1

    def moved() -> int:
        count = partial(_count, work)
        return sum(dict([count(), *(peer(count) for peer in peers)]).values())

    def show(percent: int) -> None:
        sys.stderr.write(f"pmt: {title}: {percent}% of {total / 1e9:,.2f} GB\n")

    def watch() -> None:
        nonlocal shown
        with contextlib.suppress(Error):  # the work itself reports a lost shard
            while not running.acquire(timeout=SECONDS):
                percent = min(99, 100 * (moved() - start) // total)
                if percent // 10 > shown // 10 and running.locked():
                    show(shown := percent)

    start = moved()
    with running:
        threading.Thread(target=watch, name="pmt-progress", daemon=True).start()
        yield
    if shown >= 0:
        show(shown := 100)
