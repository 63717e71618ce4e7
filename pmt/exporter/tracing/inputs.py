"""What a trace has learnt about its inputs, as the manifest's `signature` holds it."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from pmt.files import tree
from pmt.internals import SizeFacts
from pmt.serving.conditions import Term, subterms
from pmt.serving.inputs import ID_DTYPES

# Ops whose results may wrap around in int32, and ops that turn a value into a size.
_PRODUCTS = {"mul", "pow", "square", "lshift", "ilshift", "bitwise_left_shift"}
_SIZINGS = {"item", "local_scalar_dense", "bincount"}
_BY_SYMPY_CLASS = {
    "Add": "+",
    "Mul": "*",
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], "/"),
    **dict.fromkeys(["FloorDiv", "CleanDiv"], "//"),
    **dict.fromkeys(["Mod", "PythonMod"], "%"),
    **{name: name.lower() for name in ("And", "Or", "Max", "Min")},
}


def describe_input(name: str, node: fx.Node, example: Tensor) -> dict[str, Any]:
    fake = node.meta["val"]
    dtype, shape = tree.dtype_name(fake.dtype), list(map(_size, fake.shape))
    entry = {"name": name, "dtype": dtype, "shape": shape, "example": list(example.shape)}
    products = (user for _, user in _integer_uses(node, {fake.dtype}) if _op(user) in _PRODUCTS)
    return entry | {"multiplied": any(_dtype(each) is fake.dtype for each in products)}


def sets_a_size(node: fx.Node) -> bool:
    """Whether some tensor's size depends on an input's values, such as lengths of histories."""
    return any(
        _op(user) in _SIZINGS or (_op(user) == "repeat_interleave" and value in user.args[:2][-1:])
        for value, user in _integer_uses(node, ID_DTYPES)
    )


def _integer_uses(node: fx.Node, dtypes: set[torch.dtype]) -> Iterator[tuple[fx.Node, fx.Node]]:
    """Each use of an input's integers, and of those of `dtypes` that are computed from them."""
    values = [node] if _dtype(node) in ID_DTYPES else []
    seen = set(values)
    for value in values:  # it grows as it is read
        for user in value.users:
            yield value, user
            if user not in seen and _dtype(user) in dtypes:
                seen.add(user)
                values.append(user)


def _op(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0].strip("_")


def _dtype(node: fx.Node) -> torch.dtype | None:
    value = node.meta.get("val")
    return getattr(value[0] if isinstance(value, list | tuple) and value else value, "dtype", None)


def _size(size: int | torch.SymInt) -> int | dict[str, Any]:
    """A fixed size, or `times * symbol + plus` with the least and the most that it may be."""
    if isinstance(size, int):
        return size
    bounds = size.node.shape_env.bound_sympy(size.node.expr)
    if bounds.lower == bounds.upper:
        return int(bounds.lower)
    plus, term = size.node.expr.as_coeff_Add()
    times, symbol = term.as_coeff_Mul()
    return {
        "symbol": str(symbol),
        "times": int(times),
        "plus": int(plus),
        "min": int(max(bounds.lower, 0)),
        "max": int(bounds.upper) if bounds.upper < 2**62 else None,
    }


class DynamicSizes:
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
        self._terms = {new[symbol]: ["size", *where] for where, symbol in symbols.items()}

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
                found += self._conditions_for(fact)
        return deduplicated(found)

    def _conditions_for(self, fact: Any) -> list[Term]:
        try:
            term = self._term(fact)
        except KeyError:  # no term can express it, so fix its sizes at the example's
            fixed = sorted(fact.free_symbols, key=self._terms.__getitem__)
            return [["==", self._terms[each], self._facts.in_example(each)] for each in fixed]
        if self._facts.bounds(fact).lower:  # it is true within the bounds of the sizes
            return []
        divisors = (each[2] for each in subterms(term) if each[0] in ("/", "//", "%"))
        return [*(["!=", each, 0] for each in divisors if isinstance(each, list)), term]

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


def deduplicated(conditions: Sequence[Term]) -> list[Term]:
    return list({str(each): each for each in conditions}.values())
