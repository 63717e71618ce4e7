"""Testing an export against the live model: before its commit, or once it exists."""

import contextlib
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pmt import pauses
from pmt.errors import CheckpointError, Error, ShardError
from pmt.exporter.arguments import cloned, replace_leaves
from pmt.exporter.banks import Member, find_banks
from pmt.exporter.checking.comparison import Result, Tally, flatten, mismatch, past_rounding
from pmt.exporter.checking.derived import derive
from pmt.exporter.checking.live import Live, same_random_numbers
from pmt.exporter.checking.preview import DraftPreview
from pmt.exporter.checking.rehearsal import Rehearsal
from pmt.exporter.quantize import QUANTIZERS
from pmt.exporter.report import Report, Request
from pmt.exporter.targets import TARGETS
from pmt.files import PathLike, location_of
from pmt.serving.exported import load_exported
from pmt.serving.folder import FORMAT
from pmt.serving.signature import by_name, name_of, result_of
from pmt.snapshot import unwrap


def check_export(
    model: nn.Module,
    path: PathLike,
    requests: Iterable[Sequence[Any] | Mapping[str, Any]],
    atol: float | None = None,
) -> Report:
    """Compare the results of an export with those of the live model, which is never changed.

    Args:
        model: The model, with its rows in any storage. A copy of it runs, in eval mode.
        path: The folder or URL of an export, which may be a delta.
        requests: Each is a tuple of arguments, or a dict of keyword arguments.
        atol: The largest difference to allow. By default that is what rounding explains, and there
            is no limit for a quantised export, whose report shows what quantising costs.

    Returns:
        A `Report` of the export's size and the differences, which prints as a table.

    Raises:
        pmt.Error: A result differs by more than that, or a request is not answered.
        pmt.CheckpointError: The export is missing or damaged.

    Example:
        >>> model = pmt.Embedding(100, 8)
        >>> _ = pmt.export(model, (torch.tensor([3, 1, 4]),), "export")
        >>> pmt.check_export(model, "export", [(torch.arange(100),)]).max_difference
        0.0
    """
    if atol is not None and not atol >= 0:
        raise ValueError(f"atol must not be negative, but is {atol}")
    folder, model, tally = location_of(path), unwrap(model), Tally()
    served, manifest = load_exported(folder), FORMAT.read_committed(folder)
    # Quantising may cost any amount, but it does not turn a number into NaN.
    limit = sys.float_info.max if atol is None and manifest["quantize"] else atol
    live, approximates = Live(model, find_banks(model, None)), not TARGETS[manifest["target"]].eager
    for request in as_requests(requests):
        pauses.stopping_point()  # and not in a running replica, whose lock an export needs
        with torch.inference_mode(False), torch.no_grad():
            _, args, kwargs = request.cloned()
            if not tally.requests:
                exact = live.variant(None)
            with _answering("the model", request):
                expected = live.run(request, exact)
            with _answering("the export", request), same_random_numbers():
                actual = flatten(served(*args, **kwargs))
            if limit is None:
                noisy = live.noisy_runs(request, None)
                problem = past_rounding(expected, actual, noisy, approximates)
            else:
                problem = mismatch(expected, actual, dict.fromkeys(expected.tensors, limit))
        if problem:
            by = "" if atol is None else f" by more than atol={atol:g}"
            problem += "\nThe model draws random numbers in eval mode." * expected.is_random
            raise _differs(f"the export {folder} differs from the model{by}", request, problem)
        tally.add(request, expected, [actual])
    if not tally.requests:
        raise ValueError("check_export needs at least one request")
    return tally.report(folder.size(FORMAT.manifest), manifest)


def as_requests(requests: Iterable[Any]) -> Iterator[Request]:
    if not isinstance(requests, Iterable):
        raise TypeError(f"requests are a list of tuples of arguments, not {requests!r}")
    for number, each in enumerate(requests):
        if isinstance(each, Mapping):
            yield Request(f"request {number}", (), dict(each))
        elif isinstance(each, list | tuple):
            yield Request(f"request {number}", tuple(each), {})
        else:
            raise TypeError(
                f"request {number} is a {type(each).__name__}, but a request is a tuple of "
                "arguments, such as (ids,), and requests are a list of those"
            )


@dataclass
class _Trial:
    request: Request
    is_derived: bool
    inputs: list[Tensor]
    expected: Result  # of the live model
    reference: Result  # of the model on the rows as they are stored
    answers: list[Result] = field(default_factory=list)
    is_random: bool = False


def try_out(preview: DraftPreview, example: Request, may_draw: bool) -> None:
    """Run the example with no comparison, since a converter takes more than its runtime can run."""
    with _answering(preview.target_name, example), same_random_numbers(may_draw):
        inputs = preview.inputs.bind(example.args, example.kwargs)
        if preview.has_kernels:
            preview.run_program(cloned(inputs))
        preview.open_target()(cloned(inputs))


class DraftCheck:
    """Raises if an export that is not yet committed differs from the model.

    The model answers first, at the instant that the export holds. The files answer once they exist.
    A request goes first to the program with pmt's kernels, which checks every id and offset. The
    model and a compiled program may trust theirs, and so get only what that has answered.
    """

    def __init__(self, live: Live, preview: DraftPreview, may_draw: bool) -> None:
        self._live, self._preview = live, preview
        self._seeded = partial(same_random_numbers, may_draw)
        self._fields, self._trials = preview.manifest["signature"], list[_Trial]()
        self._quantize, self._tally = preview.manifest["quantize"], Tally()

    @torch.inference_mode(False)
    @torch.no_grad()
    def ask_model(self, rehearsal: Rehearsal, example: Request, requests: list[Request]) -> None:
        """Afterwards it needs nothing of the live model, unless the kernels cannot serve it."""
        live = self._live

        def as_stored(member: Member, ids: Tensor, rows: Tensor) -> Tensor:
            """A lazy table's initial rows are computed, and not quantised."""
            _, stored = QUANTIZERS[self._quantize].pack(rows)
            return torch.where(rehearsal.holds(member.name, ids)[:, None], stored, rows)

        def ask(request: Request, is_derived: bool) -> None:
            with _answering("the export", request), self._seeded():
                inputs = cloned(rehearsal.inputs.bind(request.args, request.kwargs))
                if rehearsal.has_kernels:
                    result_of(self._fields, rehearsal.run_program(cloned(inputs)))
            with _answering("the model", request):
                expected = live.run(request, exact)
                reference = expected if stored is exact else live.run(request, stored)
            self._trials.append(_Trial(request, is_derived, inputs, expected, reference))

        # Without the kernels, overlays do that checking.
        exact = live.variant(None if rehearsal.has_kernels else _unchanged)
        stored = live.variant(as_stored) if self._quantize else exact
        ask(example, is_derived=False)
        for label, inputs in list(derive(self._trials[0].inputs, rehearsal)):
            try:
                ask(self._like(example, label, inputs), is_derived=True)
            except UnansweredRequest:
                self._tally.refused += 1
        for request in requests:
            ask(request, is_derived=False)
        self._change = stored.change
        if rehearsal.has_kernels:
            self._live = live.fixed(self._preview)
            self._change = _unchanged if self._quantize else None

    @torch.inference_mode(False)
    @torch.no_grad()
    def ask_export(self) -> Tally:
        preview, tally = self._preview, self._tally
        trials = [x for x in self._trials if not preview.has_kernels or self._run_program(x)]
        if preview.has_target:  # last, since all the rows have been fetched by now
            self._run_target(trials)
        for trial in self._trials:
            if trial.is_random:
                tally.random += 1
            elif trial.answers:
                tally.add(trial.request, trial.expected, trial.answers)
            else:
                tally.refused += 1
        return tally

    def _run_program(self, trial: _Trial) -> bool:
        """Whether it is answered."""
        with contextlib.suppress(*[UnansweredRequest] * trial.is_derived):
            with _answering("the export", trial.request), self._seeded():
                outputs = self._preview.run_program(cloned(trial.inputs))
                actual = flatten(result_of(self._fields, outputs))
            if self._preview.target.eager:  # the other targets do not serve that program
                self._compare(trial, "the export", actual)
            return True
        return False

    def _run_target(self, trials: list[_Trial]) -> None:
        name = self._preview.target_name
        with _answering(name, trials[0].request):
            run = self._preview.open_target()
        for trial in trials:
            with contextlib.suppress(*[UnansweredRequest] * trial.is_derived):
                with _answering(name, trial.request), self._seeded():
                    actual = flatten(result_of(self._fields, run(cloned(trial.inputs))))
                self._compare(trial, name, actual)

    def _compare(self, trial: _Trial, name: str, actual: Result) -> None:
        noisy = self._live.noisy_runs(trial.request, self._change)
        problem = past_rounding(trial.reference, actual, noisy, not self._preview.target.eager)
        if not problem:
            trial.answers.append(actual)
        elif trial.reference.is_random:
            trial.is_random = True
        else:
            rows = " on its quantised rows" * bool(self._quantize)
            headline = f"nothing was exported, since {name} differs from the model{rows}"
            raise _differs(headline, trial.request, problem)

    def _like(self, example: Request, label: str, inputs: Sequence[Tensor]) -> Request:
        names = [entry["name"] for entry in self._fields["inputs"]]
        new = dict(zip(names, inputs, strict=True))
        positional = by_name(self._fields["positional"], example.args)
        named = replace_leaves(positional | example.kwargs, lambda at, x: new.get(name_of(at), x))
        return Request(f"the example with {label}", tuple(map(named.pop, positional)), named)


def _unchanged(member: Member, ids: Tensor, rows: Tensor) -> Tensor:
    return rows


class UnansweredRequest(Error):
    """The model or the export has raised an error for a request."""


@contextlib.contextmanager
def _answering(who: str, request: Request) -> Iterator[None]:
    try:
        yield
    except (ShardError, CheckpointError, OSError, MemoryError):  # not the request's fault
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise UnansweredRequest(f"{who} cannot run {request.label}: {cause}") from error


def _differs(headline: str, request: Request, problem: str) -> Error:
    return Error(f"{headline}, for {request}\n{textwrap.indent(problem, '  ')}")
