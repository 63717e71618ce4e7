"""Keeping an action's result or exception, to give it to other trainers or processes."""

import functools
import pickle
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from pmt.errors import Error

T = TypeVar("T")


def result_or_error(action: Callable[[], T]) -> T | Exception:
    try:
        return action()
    except Exception as error:
        return error


def raise_or_return(outcome: Any) -> Any:
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


def memoised(action: Callable[[], T]) -> Callable[[], T]:
    """A function whose first call runs `action`. All calls get its result or its exception."""
    pending = [action]  # popped, so that what the action refers to is freed once it has run
    outcome = functools.cache(lambda: result_or_error(pending.pop()))
    return lambda: raise_or_return(outcome())


def origin_of(error: BaseException) -> str:
    trace = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    return f"Raised in another process, at:\n{trace}"


def picklable(error: BaseException) -> BaseException:
    """The error with its traceback as a note, or a `pmt.Error` if it would not survive pickling."""
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = Error(f"{type(error).__name__}: {error}")
    copy.add_note(origin_of(error))
    return copy
