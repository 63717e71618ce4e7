"""The symbolic sizes of a trace."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor


class SizeFacts:
    """What a trace has come to assume about sizes, as sympy expressions."""

    def __init__(self, fakes: Sequence[Tensor]) -> None:
        mode: Any = torch._guards.detect_fake_mode(fakes)
        self._env, self._renamed = mode.shape_env, dict[Any, Any]()

    def allow_zero(self, symbol: Any) -> Any:
        """Replace a size's symbol by one that may be 0, and give that.

        Torch declares its symbols positive, so sympy decides `size == 0` and `max(size, 1)` before
        the trace hears of the question.
        """
        env = self._env
        new = type(symbol)(f"{symbol.name}0000", integer=True, nonnegative=True)
        for name in ("backed_var_to_val", "var_to_range", "var_to_range_sloc", "var_to_sources"):
            if symbol in (known := getattr(env, name)):
                known[new] = known[symbol]
        env._set_replacement(symbol, new, "may be zero")
        self._renamed[symbol] = new
        return new

    def finish(self) -> None:
        """Torch gives the bounds in `dynamic_shapes` to its own symbols, after the trace."""
        for symbol, new in self._renamed.items():
            self._env.var_to_range[new] &= self._env.var_to_range[symbol]

    def assumed(self) -> list[Any]:
        """All but what has become a symbol's bounds or its replacement."""
        deferred = [each for group in self._env.deferred_runtime_asserts.values() for each in group]
        return [each.expr for each in (*self._env.guards, *deferred)]

    def replaced(self, expression: Any) -> Any:
        return self._env.replace(expression)

    def bounds(self, expression: Any) -> Any:
        """Its `lower` and `upper` bound, by the bounds of its symbols alone."""
        return self._env.bound_sympy(expression)

    def in_example(self, symbol: Any) -> int | None:
        """None if the symbol depends on the data."""
        value = self._env.backed_var_to_val.get(symbol)
        return None if value is None else int(value)

    @contextlib.contextmanager
    def forgetting(self, is_needless: Callable[[Any], bool]) -> Iterator[None]:
        """Undo some of the assumptions made within, so that asking again assumes them anew."""
        env = self._env
        counts = {key: len(group) for key, group in env.deferred_runtime_asserts.items()}
        before, axioms = env.num_deferred_runtime_asserts, dict(env.axioms)
        yield
        if env.num_deferred_runtime_asserts == before:
            return
        kept = []
        for key, group in env.deferred_runtime_asserts.items():
            first = counts.get(key, 0)
            group[first:] = [each for each in group[first:] if not is_needless(each.expr)]
            kept += group[first:]
        if len(kept) == env.num_deferred_runtime_asserts - before:
            return
        for each in kept:
            axioms.update(env.get_implications(env.simplify(each.expr)))
        env.axioms, env._resimplify_floor_div_axioms = axioms, True
        env.num_deferred_runtime_asserts += 1  # which voids most of the cached answers
        env._update_version_counter()
        env._inner_evaluate_expr.cache_clear()
        env.guard_or_defer_runtime_assert.cache_clear()


def sizes_may_be_zero_or_one() -> contextlib.AbstractContextManager[Any]:
    """By default, tracing takes every dynamic size to be at least 2."""
    from torch.fx.experimental import _config

    return _config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]
