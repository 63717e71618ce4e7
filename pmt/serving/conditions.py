"""The conditions on the inputs' sizes under which a trace gives the model's results.

A *term* is JSON: a number, `["size", input, dim]` with the input's number, or an operator followed
by its operands. A condition is a term that is true or false, such as `["!=", ["size", 0, 1], 0]`.
"is" means "==" for a size that the trace has replaced by a term of another.
"""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from pmt.errors import Error

Term = Any


def _divisor(value: Any) -> Any:
    """Dividing by 0 may end a compiled runtime's process. Another condition rules it out."""
    return value + (value == 0).long() if isinstance(value, Tensor) else value


_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "*": operator.mul,
    "/": lambda a, b: a.double() / b.double() if isinstance(a, Tensor) else a / b,
    "//": lambda a, b: a // _divisor(b),
    "%": lambda a, b: a % _divisor(b),
    "==": operator.eq,
    "is": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "and": operator.and_,
    "or": operator.or_,
    "max": lambda a, b: torch.where(a > b, a, b) if isinstance(a, Tensor) else torch.sym_max(a, b),
    "min": lambda a, b: torch.where(a < b, a, b) if isinstance(a, Tensor) else torch.sym_min(a, b),
}


class UnmetCondition(Error, ValueError):
    """A request's sizes would take the model along a path that was not traced."""


def evaluate(
    term: Term, shapes: Sequence[Sequence[Any]], lift: Callable[[Any], Any] = lambda number: number
) -> Any:
    """Compute a term from concrete or symbolic sizes. `lift` may turn each into a tensor."""
    if not isinstance(term, list):
        return lift(term)
    if term[0] == "size":
        return lift(shapes[term[1]][term[2]])
    return reduce(_OPERATORS[term[0]], [evaluate(part, shapes, lift) for part in term[1:]])


def subterms(term: Term) -> Iterator[list[Term]]:
    """The sizes and operations in a term, the innermost first."""
    if isinstance(term, list):
        for part in term[1:]:
            yield from subterms(part)
        yield term


def failure_message(condition: Term, entries: Sequence[Mapping[str, Any]]) -> str:
    """`entries` are the manifest's `signature.inputs`, which have the inputs' names."""

    def text(term: Term, nested: bool = True) -> str:
        if not isinstance(term, list):
            return str(term)
        if term[0] == "size":
            return f"{entries[term[1]]['name']}.shape[{term[2]}]"
        if term[0] not in _OPERATORS:
            raise ValueError(f"a condition cannot have the operator {term[0]!r}")
        if term[0] in ("max", "min"):
            return f"{term[0]}({', '.join(text(part, False) for part in term[1:])})"
        joined = f" {term[0]} ".join(map(text, term[1:]))
        return f"({joined})" if nested else joined

    return f"a size assertion failed: the export was traced for {text(condition, False)}"
