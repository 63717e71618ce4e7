"""Ranges in `torch.profiler`'s traces, such as "pmt::lookup user, item"."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch.profiler import record_function

from pmt.internals import is_profiling
from pmt.store.base import Table

T = TypeVar("T")

_MAX_NAMES = 4


def profiled(what: str, tables: Iterable[Table], action: Callable[..., T], *args: Any) -> T:
    """Run `action(*args)`, in a range if a profiler is on."""
    if not is_profiling():
        return action(*args)
    names = [t.label or f"{t.spec.rows}x{t.spec.dim}" for t in dict.fromkeys(tables)]
    more = f" and {len(names) - _MAX_NAMES} more" * (len(names) > _MAX_NAMES)
    with record_function(f"pmt::{what} {', '.join(names[:_MAX_NAMES])}{more}"):
        return action(*args)
