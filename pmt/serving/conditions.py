"""The conditions on the inputs' sizes under which a trace stands for the model.

A *term* is JSON: a number, `["size", input, dim]` with the input's number, or an operator followed
by its operands. A condition is a term that is true or false, such as `["!=", ["size", 0, 1], 0]`.
"is" means "==" for a size that the trace has replaced by a term of another.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from pmt.errors import Error
from pmt.internals import SizeFacts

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
_BY_SYMPY_CLASS = {
    "Add": "+",
    "Mul": "*",
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], "/"),
    **dict.fromkeys(["FloorDiv", "CleanDiv"], "//"),
    **dict.fromkeys(["Mod", "PythonMod"], "%"),
    **{name: name.lower() for name in ("And", "Or", "Max", "Min")},
}


class UnmetCondition(Error, ValueError):
    """A request's sizes would take the model along a path that was not traced."""


class Sizes:
    """The dynamic sizes of a trace's inputs. Make it before the trace has run any op."""

    def __init__(self, facts: SizeFacts, fakes: Sequence[Tensor]) -> None:
        self._facts = facts
        symbols: dict[tuple[int, int], Any] = {
            (number, dim): size.node.expr
            for number, fake in enumerate(fakes)
            for dim, size in enumerate(list[Any](fake.shape))
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol
        }
        new = {symbol: facts.allow_zero(symbol) for symbol in dict.fromkeys(symbols.values())}
        self._terms = {new[symbol]: ["size", *place] for place, symbol in symbols.items()}

    def conditions(self) -> list[Term]:
        """All that the trace has assumed so far, unless it depends on the data."""
        found = []
        for symbol, size in self._terms.items():
            bounds, same = self._facts.bounds(symbol), self._facts.replaced(symbol)
            if same != symbol and same.free_symbols:
                found.append(["is", size, self._term(same)])
            elif same.is_number or bounds.is_singleton():
                found.append(["==", size, self._facts.in_example(symbol)])
            else:
                found += [[">=", size, int(bounds.lower)]] if bounds.lower > 0 else []
                found += [["<=", size, int(bounds.upper)]] if bounds.upper < 2**62 else []
        for fact in map(self._facts.replaced, self._facts.assumed()):
            # The graph asserts what depends on the data, where that is known.
            if fact.free_symbols and fact.free_symbols <= self._terms.keys():
                found += self._stated(fact)
        return merged(found)

    def _stated(self, fact: Any) -> list[Term]:
        try:
            term = self._term(fact)
        except KeyError:  # no term can say it, but it holds for the example's sizes
            fixed = sorted(fact.free_symbols, key=self._terms.__getitem__)
            return [["==", self._terms[each], self._facts.in_example(each)] for each in fixed]
        if self._facts.bounds(fact).lower:  # it is true within the bounds of the sizes
            return []
        return [*(["!=", divisor, 0] for divisor in _divisors_in(term)), term]

    def _term(self, expression: Any) -> Term:
        kind = type(expression).__name__
        if expression.is_Symbol:
            return self._terms[expression]
        if expression.is_Integer or expression.is_Float:
            return int(expression) if expression.is_Integer else float(expression)
        parts = list(map(self._term, expression.args))
        if kind == "ToFloat":
            return parts[0]
        if kind == "Pow" and isinstance(parts[1], int) and parts[1] > 1:
            return ["*", *parts[:1] * parts[1]]
        return [getattr(expression, "rel_op", None) or _BY_SYMPY_CLASS[kind], *parts]


def _divisors_in(term: Term) -> Iterator[Term]:
    """Those that vary, the innermost first."""
    if isinstance(term, list):
        for part in term[1:]:
            yield from _divisors_in(part)
        if term[0] in ("/", "//", "%") and isinstance(term[2], list):
            yield term[2]


def merged(conditions: Sequence[Term]) -> list[Term]:
    return list({str(each): each for each in conditions}.values())


def evaluate(
    term: Term, shapes: Sequence[Sequence[Any]], lift: Callable[[Any], Any] = lambda number: number
) -> Any:
    """On numbers, on a trace's sizes, or on the tensors that `lift` makes of either."""
    if not isinstance(term, list):
        return lift(term)
    if term[0] == "size":
        return lift(shapes[term[1]][term[2]])
    return reduce(_OPERATORS[term[0]], [evaluate(part, shapes, lift) for part in term[1:]])


def places_in(term: Term) -> Iterator[tuple[int, int]]:
    """The input's number and the dim of each size."""
    if isinstance(term, list) and term[0] == "size":
        yield term[1], term[2]
    elif isinstance(term, list):
        for part in term[1:]:
            yield from places_in(part)


def demand(condition: Term, entries: Sequence[Mapping[str, Any]]) -> str:
    """What to say when the condition fails. `entries` describe the inputs."""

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
