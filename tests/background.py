"""Holding up background writes, and training in another thread."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

from pmt import background


@contextlib.contextmanager
def held_up():
    """The writes that are started within this block begin only at its end."""
    over = threading.Event()
    background.start("waiting", over.wait)
    try:
        yield
    finally:
        over.set()


def while_repeating(step, action):
    """Call `step(number)` in this thread until `action` has ended in another. Give its result."""
    step(0)
    with ThreadPoolExecutor(1) as other:
        future, number = other.submit(action), 1
        while not future.done():
            step(number)
            number += 1
    return future.result()
