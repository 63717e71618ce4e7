"""Comparing an export's results with a model's."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pmt.exporter.report import Difference, Report, Request, show
from pmt.files import tree
from pmt.nn.jagged import is_torchrec
from pmt.tensor.tensor import fetch

# A difference counts as rounding up to this many times the largest in `Live.noisy_runs`.
_NOISE_FACTOR = 4


class Result(NamedTuple):
    structure: Any  # as JSON, with the numbers and strings in it
    tensors: dict[str, Tensor]  # by their path in the result
    is_random: bool


def flatten(output: Any, is_random: bool = False) -> Result:
    tensors: dict[str, Tensor] = {}

    def other(value: Any, where: str) -> Any:
        if is_torchrec(value, "KeyedTensor"):
            return [value.keys(), value.length_per_key(), other(value.values(), where)]
        if is_torchrec(value, "JaggedTensor"):
            parts = {"values": value.values(), "lengths": value.lengths()}
            return tree.encode(parts | {"weights": value.weights_or_none()}, where, other)
        if not isinstance(value, Tensor):
            return tree.refuse(value, where)
        while where in tensors:  # two paths can be spelled alike, as with keys 1 and "1"
            where += "'"
        tensors[where] = fetch(value).detach().to_dense().to("cpu", copy=True)
        return where

    return Result(tree.encode(output, "output", other), tensors, is_random)


def is_inexact(values: Tensor) -> bool:
    return values.is_floating_point() or values.is_complex()


def distances(expected: Tensor, actual: Tensor) -> Tensor:
    """In float64. Two NaNs are equal, and a NaN is infinitely far from any number."""
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return expected.new_full((1,), math.inf, dtype=torch.float64)
    wide = torch.complex128 if expected.is_complex() else torch.float64
    gaps = (expected.to(wide) - actual.to(wide)).abs().nan_to_num(math.inf, math.inf)
    if not is_inexact(expected):
        gaps.clamp_(min=1)  # large integers may be equal as floats
    return gaps.masked_fill_((expected == actual) | (expected.isnan() & actual.isnan()), 0)


def past_rounding(
    expected: Result, actual: Result, noisy: Iterator[Result], approximates: bool
) -> str | None:
    """Describe the first output that differs by more than rounding explains, if there is one.

    Most results agree to their last few bits. Only for the others is `noisy` run, to see how far
    this model magnifies rounding errors. Its first two runs have no noise, and show that the model
    does not vary by itself. A runtime that `approximates` functions such as the sigmoid is exact
    only to the last bits of 1.
    """
    limits = {name: _last_bits(each, approximates) for name, each in expected.tensors.items()}
    if mismatch(expected, actual, limits) is None:
        return None
    first, again = next(noisy, None), next(noisy, None)
    if first is None or again is None or mismatch(expected, first, dict.fromkeys(limits, math.inf)):
        return mismatch(expected, actual, limits)
    repeats = mismatch(first, again, limits) is None
    excused: dict[str, Tensor] = {}
    for result in noisy if repeats else ():
        for name in limits.keys() & result.tensors.keys():
            moved = _extent(first.tensors[name], result.tensors[name], 0).nan_to_num(posinf=0)
            excused[name] = torch.maximum(excused.get(name, moved), moved)
    for name in excused.keys() & actual.tensors.keys():
        ours, moved = expected.tensors[name], excused[name]
        # A count varies by about its square root.
        most = _NOISE_FACTOR * moved if is_inexact(ours) else moved + _NOISE_FACTOR * moved.sqrt()
        if (_extent(ours, actual.tensors[name], limits[name]) <= most).all():
            limits[name] = limits[name] + math.inf
    return mismatch(expected, actual, limits)


def _extent(expected: Tensor, actual: Tensor, limit: Tensor | float) -> Tensor:
    """Two measures of how far some values are from others.

    For floats, the largest of the differences past a limit, and their sum. The sum keeps a few
    near-ties, which rounding may turn either way, from excusing all the rest. For integers, such
    as a ranking's ids, how many differ and how many are new.
    """
    gaps = distances(expected, actual)
    if is_inexact(expected) or gaps.isinf().any():
        gaps = gaps.masked_fill(gaps <= limit, 0)
        return torch.stack([gaps.max() if gaps.numel() else gaps.sum(), gaps.sum()])
    is_new = ~torch.isin(actual.long(), expected.long())
    return torch.stack([gaps.sign().sum(), is_new.sum()])


def _last_bits(values: Tensor, approximates: bool) -> Tensor:
    """The tolerance for each value, relative to both itself and the median magnitude.

    A value near zero may be a sum of larger terms. Repeats count once, as in a mask of -1e9.
    """
    if not is_inexact(values):
        return torch.zeros((), dtype=torch.float64, device="cpu")
    eps, sizes = torch.finfo(values.dtype).eps, values.abs().double().nan_to_num(0, 0)
    typical = sizes[sizes > 0].unique().median().nan_to_num(0)
    return (sizes + typical) * eps * (2 if values.itemsize <= 2 else 64) + 2 * eps * approximates


def mismatch(expected: Result, actual: Result, limits: dict[str, Any]) -> str | None:
    """Describe the first output that differs by more than its limit, if there is one."""
    if expected.structure != actual.structure:
        return _both("the result", expected.structure, actual.structure)
    for name, ours in expected.tensors.items():
        theirs = actual.tensors[name]
        if ours.dtype != theirs.dtype:
            return _both(f"the dtype of {name}", ours.dtype, theirs.dtype)
        if ours.shape != theirs.shape:
            return _both(name, show(ours), show(theirs))
        gaps = distances(ours, theirs)
        if (beyond := gaps > limits[name]).any():
            first = gaps.masked_fill(~beyond, 0).argmax()
            at = tuple(map(int, torch.unravel_index(first, gaps.shape))) if gaps.dim() else ()
            where = f"{name}{list(at)}" if at else name
            values = _both(name, show(ours), show(theirs))
            return f"{where} is {ours[at].item()!r}, and {theirs[at].item()!r} as served\n{values}"
    return None


def _both(what: str, expected: object, actual: object) -> str:
    return f"{what} of the model:  {expected}\n{what} of the export: {actual}"


class Tally:
    """The differences over some requests."""

    def __init__(self) -> None:
        self.requests = self.refused = self.random = 0
        self._worst: tuple[float, Request | None] = -1.0, None
        self._largest: dict[str, float] = defaultdict(float)
        self._sums: dict[str, float] = defaultdict(float)
        self._counts: dict[str, int] = defaultdict(int)

    def add(self, request: Request, expected: Result, answers: Iterable[Result]) -> None:
        """Count a request, which each of an export's programs may have answered."""
        self.requests += 1
        for actual in answers:
            for name, values in expected.tensors.items():
                if not values.numel():
                    continue
                gaps = distances(values, actual.tensors[name])
                largest = float(gaps.max())
                self._largest[name] = max(self._largest[name], largest)
                self._sums[name] += float(gaps.sum())
                self._counts[name] += gaps.numel()
                if largest > self._worst[0]:
                    self._worst = largest, request.cloned()

    def report(self, manifest_bytes: int, manifest: dict[str, Any]) -> Report:
        size = manifest_bytes + sum(each["bytes"] for each in manifest["files"].values())
        outputs = {
            name: Difference(largest, self._sums[name] / self._counts[name])
            for name, largest in self._largest.items()
        }
        counts = self.requests, self.refused, self.random
        return Report(size, manifest["max_error"], *counts, outputs, self._worst[1])
