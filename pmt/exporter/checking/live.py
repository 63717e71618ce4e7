"""Running copies of a live model for a check, in eval mode and on the CPU."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pmt.exporter.arguments import replace_leaves
from pmt.exporter.banks import Bank, Member
from pmt.exporter.checking.comparison import Result, flatten, is_inexact
from pmt.exporter.checking.overlay import Change, Overlay, Source
from pmt.exporter.replica import Copy, Replica
from pmt.exporter.report import Request
from pmt.serving.program import Program, graphs_of
from pmt.snapshot import identity
from pmt.tensor import retrieval, table_of, wrap
from pmt.tensor.handlers import named_arguments
from pmt.tensor.tensor import fetch, note_padding, padding_of

_NOISY_RUNS = 3


class Variant(NamedTuple):
    """A copy of the model, which keeps its state from one request to the next."""

    replica: Replica
    change: Change | None  # of the rows that it reads
    dense: Copy  # makes its dense weights and its inputs


def draws_random_numbers(program: Program) -> bool:
    """Dropout, attention and recurrent layers count only if their arguments turn that on."""
    for node in (node for graph in graphs_of(program.module) for node in graph.nodes):
        op: Any = node.target
        if torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()):
            options = named_arguments(op, node.args, dict(node.kwargs))
            is_off = options.get("train", options.get("training")) is False
            if not is_off and options.get("dropout_p") != 0:
                return True
    return False


@contextlib.contextmanager
def same_random_numbers(may_draw: bool = True) -> Iterator[Callable[[], bool]]:
    """Restore torch's generator afterwards. Yields a test of whether it has been used.

    All threads share it, so it is left alone for code that is known not to draw from it.
    """
    if not may_draw:
        yield lambda: False
        return
    start = torch.get_rng_state()

    def has_drawn() -> bool:
        return not torch.equal(torch.get_rng_state(), start)

    try:
        yield has_drawn
    finally:
        if has_drawn():
            torch.set_rng_state(start)


def _same(tensor: Tensor) -> Tensor:
    return tensor


class Live:
    """Runs the model's own code, on copies of its modules and dense tensors.

    Its tables are the real ones, unless their rows are to read differently, are on a GPU, or would
    be written by `max_norm`. Then an `Overlay` stands in.
    """

    _copy: Replica | None = None  # of which `_model` is the model, if that is not the live one
    _source: Source | None = None

    def __init__(
        self, model: nn.Module, banks: Sequence[Bank], may_draw: bool = True, pinned: Copy = _same
    ) -> None:
        self._model, self._banks, self._may_draw, self._pinned = model, banks, may_draw, pinned

    @property
    def _members(self) -> dict[int, Member]:
        return {identity(each.weight): each for bank in self._banks for each in bank.members}

    def fixed(self, source: Source) -> Self:
        """The model as it is now, whatever happens to it later, with its rows from `source`."""
        members, new = self._members, copy.copy(self)

        def own(tensor: Tensor) -> Tensor:
            if tensor.is_meta or identity(tensor) in members:
                return tensor
            return self._pinned(tensor).detach().to("cpu", copy=True)

        new._copy = Replica(self._model, own)
        new._model, new._source, new._pinned = new._copy.model, source, _same
        return new

    def variant(self, change: Change | None, dense: Copy = Tensor.clone) -> Variant:
        members, source = self._members, self._source

        def own(tensor: Tensor) -> Tensor:
            if (member := members.get(identity(tensor))) is None:
                return tensor if tensor.is_meta else dense(self._pinned(tensor).detach().cpu())
            if not tensor.is_floating_point():
                return tensor.cpu()
            if not (change or source) and tensor.is_cpu:
                return tensor
            note_padding(overlay := wrap(Overlay(member, change, source)), *padding_of(tensor))
            return overlay

        return Variant(Replica(self._model, own), change, dense)

    def run(self, request: Request, variant: Variant) -> Result:
        args, kwargs = replace_leaves(
            (request.args, request.kwargs),
            lambda _, x: variant.dense(x.detach().cpu()) if isinstance(x, Tensor) else x,
        )
        in_eval_mode = self._copy.running() if self._copy else contextlib.nullcontext()
        with same_random_numbers(self._may_draw) as has_drawn:
            with variant.replica.running(), in_eval_mode, _KeepRows(self._members):
                output = variant.replica.model(*args, **kwargs)
            return flatten(output, has_drawn())

    def noisy_runs(self, request: Request, change: Change | None) -> Iterator[Result]:
        """The result twice, and then with every weight and input off by its rounding error."""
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
            rows = change(member, ids, rows) if change else rows
            # Initial values and quantised rows are computed in float32, whatever the table's dtype.
            narrow = rows.dtype is torch.float64 and (member.init or change)
            dtype = torch.float32 if narrow else rows.dtype
            errors = noise(rows, dtype)
            if rows.itemsize > 2:  # in a sum of equal rows, the errors add up and do not cancel
                _, which, counts = ids.unique(return_inverse=True, return_counts=True)
                errors += (noise(rows[: len(counts)], dtype) * counts[:, None] / 32)[which]
            return (rows + errors * rows.abs().amax(1, keepdim=True).clamp(least)).to(rows.dtype)

        with contextlib.suppress(Exception):  # the model may refuse such values
            for _ in range(2):
                yield self.run(request, self.variant(change))
            for _ in range(_NOISY_RUNS):
                yield self.run(request, self.variant(noisy_rows, noisy))
            # Rows of zeros give exact ties, which each runtime ranks in its own way. But a model
            # may also mask by them, so noise in them says nothing about its floats.
            tied = self.run(request, self.variant(partial(noisy_rows, least=1), noisy))
            ranks = {name: x for name, x in tied.tensors.items() if not is_inexact(x)}
            yield tied._replace(tensors=ranks)


class _KeepRows(TorchFunctionMode):
    """Gives an `Overlay` to a lookup with `max_norm`, which would rewrite the table's rows.
    It also has `topk` search an overlay in the rows that its table holds.

    Like any mode, it also turns off torch's fused attention, and for this thread alone. That gives
    padded positions other values than training and an export do.
    """

    def __init__(self, members: Mapping[int, Member]) -> None:
        super().__init__()
        self._members = members

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is retrieval.find_best and isinstance(table := table_of(args[0]), Overlay):
            return _search_overlay(table, *args)
        if kwargs.get("max_norm") is not None:
            members = (self._members.get(identity(each)) for each in args)
            args = [wrap(Overlay(m, None)) if m else x for m, x in zip(members, args, strict=True)]
        return func(*args, **kwargs)


def _search_overlay(
    table: Overlay, w: Tensor, queries: Tensor, k: int, exclude: Tensor | None
) -> retrieval.TopK:
    exclude = retrieval.left_out(queries, exclude, padding_of(w))
    return retrieval.search(table.searched(), fetch(queries), k, exclude)
