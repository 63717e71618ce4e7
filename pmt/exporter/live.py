"""Running a live model for a check: in eval mode, on the CPU, and without changing it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pmt.exporter.attributes import Container, containers_of, items_of, undisturbed
from pmt.exporter.banks import Bank, Member
from pmt.exporter.comparison import Result, flatten, is_inexact
from pmt.exporter.overlay import Change, Overlay
from pmt.exporter.report import Request
from pmt.serving import signature
from pmt.snapshot import identity
from pmt.tensor import wrap

_NOISY_RUNS = 3


class _Slot(NamedTuple):
    """Where a module keeps a tensor."""

    holder: Container
    name: Any
    tensor: Tensor


class Variant(NamedTuple):
    """What takes the place of a model's tensors in a run."""

    tensors: dict[int, Tensor]  # by the `identity` of the model's own
    change: Change | None  # of the rows that are read


@contextlib.contextmanager
def running(model: nn.Module) -> Iterator[None]:
    """Every use of a `Live` is within this.

    Torch's fused attention, which runs only without gradients, gives padded positions other values
    than training and an export do.
    """
    was_fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with undisturbed(model), torch.inference_mode(False), torch.no_grad():
            model.eval()
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fused)


@contextlib.contextmanager
def same_random_numbers() -> Iterator[Callable[[], bool]]:
    """Put the generator back afterwards. It gives a test of whether any number has been drawn."""
    start = torch.get_rng_state()

    def has_drawn() -> bool:
        return not torch.equal(torch.get_rng_state(), start)

    try:
        yield has_drawn
    finally:
        if has_drawn():
            torch.set_rng_state(start)


class Live:
    """The model's own code runs, on copies of its dense tensors.

    Its tables are the real ones, unless their rows are to read differently, are on a GPU, or would
    be written by `max_norm`. Then an `Overlay` stands in.
    """

    def __init__(self, model: nn.Module, banks: Sequence[Bank]) -> None:
        self._model = model
        self._members = {identity(each.weight): each for bank in banks for each in bank.members}
        self._slots = [
            _Slot(holder, name, value)
            for holder in containers_of(model)
            for name, value in items_of(holder)
            if isinstance(value, Tensor)
        ]
        self._renormed = {
            identity(module.weight)
            for module in model.modules()
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None
        }

    def find_renormed(self, request: Request) -> None:
        """A model may also pass `max_norm` to a function, which only a run can show."""
        with contextlib.suppress(Exception), _NoMaxNorm(self._renormed):
            self.run(request, self.variant())

    def variant(
        self, change: Change | None = None, dense: Callable[[Tensor], Tensor] = Tensor.clone
    ) -> Variant:
        tensors: dict[int, Tensor] = {}
        for _, _, tensor in self._slots:
            if (key := identity(tensor)) in tensors:
                continue
            if (member := self._members.get(key)) is None:
                tensors[key] = tensor if tensor.is_meta else dense(tensor.detach().cpu())
            elif not tensor.is_floating_point():
                tensors[key] = tensor.cpu()
            elif change or key in self._renormed or not tensor.is_cpu:
                tensors[key] = wrap(Overlay(member, change))
            else:
                tensors[key] = tensor
        return Variant(tensors, change)

    def run(
        self, request: Request, variant: Variant, dense: Callable[[Tensor], Tensor] = Tensor.clone
    ) -> Result:
        def own(place: signature.Location, leaf: Any) -> Any:
            return dense(leaf.detach().cpu()) if isinstance(leaf, Tensor) else leaf

        args, kwargs = signature.replace_leaves((request.args, request.kwargs), own)
        given = [variant.tensors[identity(slot.tensor)] for slot in self._slots]
        for (holder, name, _), tensor in zip(self._slots, given, strict=True):
            holder[name] = tensor
        with same_random_numbers() as has_drawn:
            result = flatten(self._model(*args, **kwargs), has_drawn())
        # State that the model has replaced lasts to the next request, as if written in place.
        for (holder, name, own_tensor), tensor in zip(self._slots, given, strict=True):
            new = holder.get(name) if isinstance(holder, dict) else tensor
            if new is not tensor and isinstance(new, Tensor):
                variant.tensors[identity(own_tensor)] = new
        return result

    def noisy_runs(self, request: Request, variant: Variant) -> Iterator[Result]:
        """The result once more, and then with every weight and input off by its rounding error."""
        generator = torch.Generator().manual_seed(0)

        def noise(values: Tensor, dtype: torch.dtype) -> Tensor:
            size = torch.finfo(dtype).eps * (1 if dtype.itemsize <= 2 else 8)
            return torch.randn(values.shape, generator=generator, device="cpu").double() * size

        def noisy(values: Tensor) -> Tensor:
            if not values.is_floating_point() or values.layout != torch.strided:
                return values.clone()
            moved = (values * (1 + noise(values, values.dtype))).to(values.dtype)
            return torch.where(values == values.round(), values, moved)  # those may be ids

        def noisy_rows(member: Member, ids: Tensor, rows: Tensor, least: float = 0) -> Tensor:
            rows = variant.change(member, ids, rows) if variant.change else rows
            # Initial values and quantised rows are computed in float32, whatever the table's dtype.
            narrow = rows.dtype is torch.float64 and (member.init or variant.change)
            errors = noise(rows, torch.float32 if narrow else rows.dtype)
            if rows.itemsize > 2:  # in a sum of equal rows, the errors add up and do not cancel
                _, which, counts = ids.unique(return_inverse=True, return_counts=True)
                shared = noise(rows[: len(counts)], torch.float32 if narrow else rows.dtype)
                errors += (shared * counts[:, None] / 32)[which]
            return (rows + errors * rows.abs().amax(1, keepdim=True).clamp(least)).to(rows.dtype)

        with contextlib.suppress(Exception):  # the model may refuse such values
            yield self.run(request, self.variant(variant.change))
            for _ in range(_NOISY_RUNS):
                yield self.run(request, self.variant(noisy_rows, noisy), noisy)
            # Rows of zeros give exact ties, which each runtime ranks in its own way. But a model
            # may also mask by them, so noise in them says nothing about its floats.
            tied = self.run(request, self.variant(partial(noisy_rows, least=1), noisy), noisy)
            ranks = {name: x for name, x in tied.tensors.items() if not is_inexact(x)}
            yield tied._replace(tensors=ranks)


class _NoMaxNorm(TorchFunctionMode):
    """Notes the weights that are looked up with `max_norm`, and looks them up without it."""

    def __init__(self, found: set[int]) -> None:
        super().__init__()
        self._found = found

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("max_norm") is not None:
            self._found.update(identity(each) for each in args if isinstance(each, Tensor))
            kwargs = kwargs | {"max_norm": None}
        return func(*args, **kwargs)
