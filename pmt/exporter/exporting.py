"""Writing an export."""

from __future__ import annotations

import contextlib
import json
import secrets
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from pmt.checkpoint import live
from pmt.errors import CheckpointError, Error
from pmt.exporter.checking.check import as_requests, check_draft, try_out
from pmt.exporter.checking.preview import Preview
from pmt.exporter.deltas import Base
from pmt.exporter.report import Report, Request
from pmt.exporter.targets import TARGETS, archived
from pmt.exporter.tracing.trace import Traced, to_torch_ops, trace
from pmt.files import PathLike, location_of, tree
from pmt.serving.banks import Bank, find_banks
from pmt.serving.compiled import obstacle
from pmt.serving.files import PROGRAM, WEIGHTS
from pmt.serving.folder import replaceable, replacing
from pmt.serving.quantize import QUANTIZERS
from pmt.serving.runtimes import RUNTIMES
from pmt.tensor import table_of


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
) -> Report:
    """Write the folder or URL `path`, from which `model(*args, **kwargs)` is served without pmt.

    The model is traced in eval mode, and left as it was. Every size that it lets vary is dynamic,
    unless `dynamic_shapes`, in torch.export's form, says otherwise. `quantize` is "int8" or "int4",
    and `target` is "torch", "aoti", "onnx" or "executorch". `extra` is stored for the caller:
    numbers and strings, in lists, tuples and dicts. With several trainers, only one calls this.

    With `base`, an earlier export of the same tables, the result is a delta: the dense weights,
    and the rows that have changed or gone since. Only `load_exported` serves a delta.

    Before it commits, it compares what it has written with the live model: on the example, on
    requests with other sizes and ids, and on any in `check`, each a tuple of arguments. If they
    differ, it raises `pmt.Error`, and an earlier export at `path` stays. A quantised export is
    compared with the model on quantised rows. `check=False` skips this.

    The report has the export's size and the differences, and prints as a table.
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
    requests = [] if isinstance(check, bool) else list(as_requests(check))
    folder, runtime, extra = location_of(path), TARGETS[target], tree.encode(extra, "extra")
    replaceable(folder)

    model = live.unwrap(model)
    banks = find_banks(model, QUANTIZERS[quantize] if quantize else None)
    for bank in banks:
        if bank.distribution and runtime.portable:
            raise Error(
                f"target='{target}' cannot hold the lazy table '{bank.members[0].name}': finding "
                "and computing its rows takes a sorted search and 64-bit hashing, which that "
                "runtime lacks. Use target='torch' or 'aoti'"
            )
    previous = None if base is None else Base(location_of(base), folder)
    if previous:
        previous.check_fits(banks, quantize)
        if problem := obstacle(_describe(banks, quantize)):
            raise Error(f"this model cannot have a delta: {problem}")
    traced = trace(model, args, kwargs or {}, dynamic_shapes, banks, runtime)
    programs = _for_kernels(traced) if runtime.eager else {}
    mark = _mark_tables(banks, previous)
    try:
        with replacing(folder) as draft:
            stock = None if previous else to_torch_ops(traced, banks, runtime)
            if stock:
                names = [entry["name"] for entry in traced.signature["inputs"]]
                arrays = [array for bank in banks for array in bank.arrays()]
                programs[RUNTIMES[target].file] = runtime.serialize(stock, names, arrays)
            digests = {name: draft.data.write(name, [x], len(x)) for name, x in programs.items()}
            for bank in banks:
                digests |= bank.write(draft.data)
            fields = {
                "target": target,
                "torch": str(torch.__version__),
                "base": previous and previous.reference,
                "mark": mark,
                "signature": traced.signature,
                **_describe(banks, quantize),
                "files": digests,
                "extra": extra,
            }
            with contextlib.ExitStack() as stack:
                chain = [*(previous.files() if previous else ()), (draft.data, fields)]
                preview = partial(Preview, chain, traced, stock, stack)
                found = {}
                if check is not False:
                    found = check_draft(model, banks, preview(), example, requests)
                elif runtime.portable:
                    try_out(preview(), example)
            size = draft.commit(fields) + sum(digest["bytes"] for digest in digests.values())
            return Report(size, fields["max_error"], **found)
    except OSError as error:
        raise CheckpointError(f"cannot export to {folder}: {error}") from error


def _mark_tables(banks: Sequence[Bank], base: Base | None) -> str:
    """Before any row is read, so that a later delta misses no write. Gives the mark's name."""
    mark = secrets.token_hex(8)
    for bank in banks:
        if base:
            base.find_changes(bank, mark)
        elif bank.distribution:
            for member in bank.members:
                table_of(member.weight).mark(member.mark(mark))
    return mark


def _for_kernels(traced: Traced) -> dict[str, bytes]:
    return {
        PROGRAM: json.dumps(traced.program.fields, separators=(",", ":")).encode(),
        WEIGHTS: archived(partial(torch.save, list(traced.weights.values()))),
    }


def _describe(banks: Sequence[Bank], quantize: str | None) -> dict[str, Any]:
    arrays = [array for bank in banks for array in bank.arrays()]
    tables = {name: entry for bank in banks for name, entry in bank.describe().items()}
    return {
        "arrays": [{**array._asdict(), "dtype": tree.dtype_name(array.dtype)} for array in arrays],
        "tables": tables,
        "quantize": quantize,
        "max_error": max((table["max_error"] for table in tables.values()), default=0.0),
    }
