"""Writing an export."""

import contextlib
import json
import os
import secrets
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Literal, TypedDict, Unpack, overload

import torch
from torch import nn

from pmt import background, pauses
from pmt.capture import Capture
from pmt.errors import Error
from pmt.exporter.banks import Bank, find_banks
from pmt.exporter.checking.check import DraftCheck, as_requests, try_out
from pmt.exporter.checking.comparison import Tally
from pmt.exporter.checking.live import Live, draws_random_numbers
from pmt.exporter.checking.preview import DraftPreview
from pmt.exporter.checking.rehearsal import Rehearsal
from pmt.exporter.deltas import BaseExport
from pmt.exporter.quantize import QUANTIZERS
from pmt.exporter.replica import pin
from pmt.exporter.report import Report, Request
from pmt.exporter.targets import TARGETS, archived
from pmt.exporter.tracing.trace import to_torch_ops, trace
from pmt.files import Location, PathLike, location_of, tree
from pmt.files.commit import drafting, replaceable
from pmt.nn.holders import note_padding_rows
from pmt.serving.compiled import obstacle
from pmt.serving.files import PROGRAM, WEIGHTS
from pmt.serving.folder import FORMAT
from pmt.serving.runtimes import RUNTIMES
from pmt.snapshot import identity, mark_of, unwrap
from pmt.store.base import Marks
from pmt.tensor import ManagedTensor

# Tracing changes torch's settings for all threads, so no other export traces or checks meanwhile.
_tracing = threading.RLock()


class _Options(TypedDict, total=False):
    kwargs: Mapping[str, Any] | None
    dynamic_shapes: Any
    quantize: str | None
    target: str
    extra: Any
    base: PathLike | None
    check: bool | Iterable[Any]


@overload
def export(
    model: nn.Module,
    args: Sequence[Any],
    path: PathLike,
    *,
    wait: Literal[True] = True,
    **options: Unpack[_Options],
) -> Report: ...
@overload
def export(
    model: nn.Module,
    args: Sequence[Any],
    path: PathLike,
    *,
    wait: Literal[False],
    **options: Unpack[_Options],
) -> Future[Report]: ...
def export(
    model: nn.Module,
    args: Sequence[Any],
    path: PathLike,
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    quantize: str | None = None,
    target: str = "torch",
    extra: Any = None,
    base: PathLike | None = None,
    check: bool | Iterable[Any] = True,
    wait: bool = True,
) -> Report | Future[Report]:
    """Write an export, from which `model(*args, **kwargs)` is served with or without pmt.

    It holds the model of one instant, whatever other threads do meanwhile. With several trainers,
    only one calls this.

    Args:
        model: The model. It is traced in eval mode, and left as it was.
        args: Example arguments.
        path: A folder or a URL. An earlier export there is replaced, or stays if this one fails.
        kwargs: Example keyword arguments.
        dynamic_shapes: As in `torch.export`. By default, every size that can vary is dynamic.
        quantize: "int8" or "int4", for the tables' rows.
        target: The runtime: "torch", "aoti", "onnx" or "executorch".
        extra: Stored for the caller: numbers and strings, in lists, tuples and dicts.
        base: An earlier export of the same tables. The result is a delta, which only
            `load_exported` serves: the dense weights, and the rows that changed or went since.
        check: Whether to compare the export with the live model before the commit, on the example
            and on requests with other sizes and ids. A list adds requests, each a tuple of
            arguments. A quantised export is compared with the model on quantised rows.
        wait: If false, return once the model has been traced and has answered the check's requests.
            The rows are written and the answers compared while training goes on.

    Returns:
        A report of the export's size and of the differences, which prints as a table. With
        `wait=False`, a `concurrent.futures.Future` of it.

    Raises:
        pmt.Error: The model cannot be exported, or the export differs from it.
        pmt.CheckpointError: `path` cannot be written, or `base` is damaged or does not fit.

    Example:
        >>> report = pmt.export(pmt.Embedding(100, 8), (torch.tensor([1, 2]),), "export")
        >>> pmt.load_exported("export")(torch.tensor([5, 6, 7])).shape
        torch.Size([3, 8])
    """
    if not isinstance(args, list | tuple):
        raise TypeError(f"args must be a tuple of example arguments, not a {type(args).__name__}")
    if target not in TARGETS:
        raise ValueError(f"target must be one of {', '.join(TARGETS)}, not {target!r}")
    if quantize is not None and quantize not in QUANTIZERS:
        raise ValueError(f"quantize must be None, {' or '.join(QUANTIZERS)}, not {quantize!r}")
    if base is not None and target != "torch":
        raise ValueError(f"a delta is served by pmt's kernels, so it cannot have target={target!r}")
    example = Request("the example", tuple(args), dict(kwargs or {}))
    requests = [] if isinstance(check, bool) else [each.cloned() for each in as_requests(check)]
    folder, runtime = location_of(path), TARGETS[target]
    if base is not None:
        background.wait()
    if background.is_idle():  # or the folder may be changing; the write checks it too
        replaceable(folder, FORMAT)

    note_padding_rows(model := unwrap(model))
    # The caller's modes reach neither a server nor the thread that finishes the check.
    with (
        Capture(model, [], wait) as capture,
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        extra = tree.encode(extra, "extra")
        banks = find_banks(model, QUANTIZERS[quantize] if quantize else None)
        for bank in banks:
            if bank.distribution and runtime.portable:
                raise Error(
                    f"target='{target}' cannot hold the lazy table '{bank.members[0].name}': "
                    "finding and computing its rows takes a sorted search and 64-bit hashing, "
                    "which that runtime lacks. Use target='torch' or 'aoti'"
                )
        members = {member.name: member for bank in banks for member in bank.members}
        previous, reference = None, None
        if base is not None:
            previous, reference = FORMAT.open_base(location_of(base), folder, BaseExport)
            previous.check_fits(banks, quantize)
            if problem := obstacle(_describe(banks, quantize)):
                raise Error(f"this model cannot have a delta: {problem}")
            for name, member in members.items():
                member.base_mark = previous.mark_of(name)

        # A shard's last step may be waiting for an earlier write, and that one for the lock.
        managed = (m.table for m in members.values() if isinstance(m.weight, ManagedTensor))
        for store, table in {table.store: table for table in managed}.items():
            store.stats(table, None)
        pauses.stopping_point()  # or a lookup would stop for another export, which needs the lock
        with _tracing:
            pinned = pin(model, {identity(member.weight) for member in members.values()})
            traced = trace(model, pinned, example, dynamic_shapes, banks, runtime)
            if traced.program.searched_tables and (problem := obstacle(_describe(banks, quantize))):
                raise Error(f"a model that calls pmt.topk cannot be served: {problem}")
            programs = {}
            if runtime.eager:  # `load_exported` serves these, with pmt's kernels
                programs[PROGRAM] = json.dumps(
                    traced.program.fields, separators=(",", ":")
                ).encode()
                programs[WEIGHTS] = archived(partial(torch.save, list(traced.weights.values())))
            standalone = None if previous else to_torch_ops(traced, banks, runtime)
            if standalone:
                names = [entry["name"] for entry in traced.signature["inputs"]]
                arrays = [array for bank in banks for array in bank.arrays()]
                programs[RUNTIMES[target].file] = runtime.serialize(standalone, names, arrays)
            fields: dict[str, Any] = {
                "target": target,
                "torch": str(torch.__version__),
                "base": reference,
                "mark": secrets.token_hex(8),
                "signature": traced.signature,
                **_describe(banks, quantize),
                "extra": extra,
            }
            test: Callable[[], Tally | None] = Tally
            preview = None
            if check is not False or runtime.portable:
                preview, example = DraftPreview(fields, traced, standalone), example.cloned()
                draws = draws_random_numbers(traced.program)
                if draws or not preview.has_kernels:
                    capture.stay_paused("the check needs torch's generator or the live tables")
                test = partial(try_out, preview, example, draws)
                if check is not False:
                    checker = DraftCheck(Live(model, banks, draws, pinned), preview, draws)
                    checker.ask_model(Rehearsal(fields, traced, banks), example, requests)
                    test = checker.ask_export

        marks = {n: Marks(mark_of(fields["mark"], n), m.base_mark) for n, m in members.items()}
        for name, own in capture.take({n: m.table for n, m in members.items()}, marks).items():
            if own.init != members[name].init:
                raise Error(f"table '{name}' changed while it was being exported")
            members[name].shards = own.shards
        work = capture, folder, banks, previous, programs, fields, preview, test
        return capture.write(f"exporting {folder}", partial(_write, *work))


def _write(
    capture: Capture,
    folder: Location,
    banks: Sequence[Bank],
    previous: BaseExport | None,
    programs: Mapping[str, bytes],
    fields: dict[str, Any],
    preview: DraftPreview | None,
    test: Callable[[], Tally | None],
) -> Report:
    """Write the files, `test` them through `preview`, and commit. The live model plays no part."""
    for bank in banks:
        if previous:
            previous.find_changes(bank)
    with drafting(folder, FORMAT) as draft, contextlib.ExitStack() as stack:
        with contextlib.closing(capture):  # before a failed draft is removed under its writers
            digests = {name: draft.data.write(name, [x], len(x)) for name, x in programs.items()}
            for bank in banks:
                digests |= bank.write(draft.data)
        fields = fields | _describe(banks, fields["quantize"]) | {"files": digests}
        tally = None
        if preview:
            bases = [(FORMAT.files_of(*x), x[1]) for x in previous.links] if previous else []
            preview.open([*bases, (draft.data, fields)], stack)
            with _tracing:
                tally = test()
            stack.close()
        return (tally or Tally()).report(draft.commit(fields), fields)


def _describe(banks: Sequence[Bank], quantize: str | None) -> dict[str, Any]:
    arrays = [array for bank in banks for array in bank.arrays()]
    tables = {name: entry for bank in banks for name, entry in bank.describe().items()}
    return {
        "arrays": [{**array._asdict(), "dtype": tree.dtype_name(array.dtype)} for array in arrays],
        "tables": tables,
        "quantize": quantize,
        "max_error": max((table["max_error"] for table in tables.values()), default=0.0),
    }


def _after_fork() -> None:
    global _tracing
    _tracing = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)
