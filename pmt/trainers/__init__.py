"""Several trainers: starting them, and running something once for all of them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from pmt.store.base import Store
from pmt.store.sharded.group import messages
from pmt.store.sharded.group.barrier import TIMEOUT, TrainerGroup
from pmt.trainers.launch import launch

__all__ = ["all_ranks", "launch", "messages", "once"]

T = TypeVar("T")


def once(stores: Sequence[Store], action: Callable[[], T], purpose: str = "act once for all") -> T:
    """`Store.run_once`, for the trainers that share any of several stores."""
    for store in stores:
        action = functools.partial(store.run_once, action, purpose)
    return action()


@contextlib.contextmanager
def all_ranks(
    stores: Sequence[Store], purpose: str
) -> Iterator[Callable[[Callable[[], Any]], Any]]:
    """Enter a block with all ranks, or raise. Yields a `once` that needs no shared store."""
    if any(store.trainers > 1 for store in stores):
        once(stores, lambda: None, purpose)
        yield functools.partial(once, stores, purpose=purpose)
        return
    group = TrainerGroup(TIMEOUT, purpose)
    try:
        group.barrier(None, purpose)
        yield functools.partial(group.run_on_first, None)
    finally:
        group.destroy()
