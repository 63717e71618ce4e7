"""Writing an export."""

import contextlib
import json
import secrets
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from pmt.errors import Error
from pmt.exporter.banks import Bank, find_banks
from pmt.exporter.checking.check import DraftCheck, as_requests, try_out
from pmt.exporter.checking.comparison import Tally
from pmt.exporter.checking.preview import Preview
from pmt.exporter.deltas import BaseExport
from pmt.exporter.quantize import QUANTIZERS
from pmt.exporter.report import Report, Request
from pmt.exporter.targets import TARGETS, archived
from pmt.exporter.tracing.trace import to_torch_ops, trace
from pmt.files import PathLike, location_of, tree
from pmt.files.commit import drafting, replaceable
from pmt.serving.compiled import obstacle
from pmt.serving.files import PROGRAM, WEIGHTS
from pmt.serving.folder import FORMAT
from pmt.serving.runtimes import RUNTIMES
from pmt.snapshot import unwrap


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
    """Write an export, from which `model(*args, **kwargs)` is served with or without pmt.

    With several trainers, only one calls this.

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

    Returns:
        A report of the export's size and of the differences, which prints as a table.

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
    folder, runtime, extra = location_of(path), TARGETS[target], tree.encode(extra, "extra")
    replaceable(folder, FORMAT)

    model = unwrap(model)
    banks = find_banks(model, QUANTIZERS[quantize] if quantize else None)
    for bank in banks:
        if bank.distribution and runtime.portable:
            raise Error(
                f"target='{target}' cannot hold the lazy table '{bank.members[0].name}': finding "
                "and computing its rows takes a sorted search and 64-bit hashing, which that "
                "runtime lacks. Use target='torch' or 'aoti'"
            )
    previous, reference = None, None
    if base is not None:
        previous, reference = FORMAT.open_base(location_of(base), folder, BaseExport)
        previous.check_fits(banks, quantize)
        if problem := obstacle(_describe(banks, quantize)):
            raise Error(f"this model cannot have a delta: {problem}")
    traced = trace(model, example, dynamic_shapes, banks, runtime)
    programs = {}
    if runtime.eager:  # `load_exported` serves these, with pmt's kernels
        programs[PROGRAM] = json.dumps(traced.program.fields, separators=(",", ":")).encode()
        programs[WEIGHTS] = archived(partial(torch.save, list(traced.weights.values())))
    mark = secrets.token_hex(8)
    for bank in banks:
        if previous:
            previous.find_changes(bank, mark)
        else:
            for member in bank.members:
                member.take_snapshot(mark)
    with drafting(folder, FORMAT) as draft:
        standalone = None if previous else to_torch_ops(traced, banks, runtime)
        if standalone:
            names = [entry["name"] for entry in traced.signature["inputs"]]
            arrays = [array for bank in banks for array in bank.arrays()]
            programs[RUNTIMES[target].file] = runtime.serialize(standalone, names, arrays)
        digests = {name: draft.data.write(name, [x], len(x)) for name, x in programs.items()}
        for bank in banks:
            digests |= bank.write(draft.data)
        fields = {
            "target": target,
            "torch": str(torch.__version__),
            "base": reference,
            "mark": mark,
            "signature": traced.signature,
            **_describe(banks, quantize),
            "files": digests,
            "extra": extra,
        }
        with contextlib.ExitStack() as stack:
            bases = previous.links if previous else []
            chain = [*((FORMAT.files_of(*link), link[1]) for link in bases), (draft.data, fields)]
            preview, tally = partial(Preview, chain, traced, standalone, stack), Tally()
            if check is not False:
                tally = DraftCheck(model, banks, preview()).run(example, requests)
            elif runtime.portable:
                try_out(preview(), example)
        return tally.report(draft.commit(fields), fields)


def _describe(banks: Sequence[Bank], quantize: str | None) -> dict[str, Any]:
    arrays = [array for bank in banks for array in bank.arrays()]
    tables = {name: entry for bank in banks for name, entry in bank.describe().items()}
    return {
        "arrays": [{**array._asdict(), "dtype": tree.dtype_name(array.dtype)} for array in arrays],
        "tables": tables,
        "quantize": quantize,
        "max_error": max((table["max_error"] for table in tables.values()), default=0.0),
    }
