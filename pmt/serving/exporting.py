"""Writing an export."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from pmt.checkpoint import live, tree
from pmt.checkpoint.places import PathLike, place_at
from pmt.errors import CheckpointError, Error
from pmt.serving.banks import find_banks
from pmt.serving.folder import map_array, replaceable, replacing
from pmt.serving.quantize import QUANTIZERS
from pmt.serving.targets import TARGETS
from pmt.serving.tracing import trace


class Report(NamedTuple):
    bytes: int  # of the whole export
    max_error: float  # the most that quantising moved any value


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
) -> Report:
    """Write the folder or URL `path`, from which `model(*args, **kwargs)` is served without pmt.

    The model is traced in eval mode, and left as it was. Every size that it lets vary is dynamic,
    unless `dynamic_shapes`, in torch.export's form, says otherwise. `quantize` is "int8" or "int4",
    and `target` is "torch", "aoti", "onnx" or "executorch". `extra` is stored for the caller:
    numbers and strings, in lists, tuples and dicts. With several trainers, only one calls this.
    """
    if not isinstance(args, list | tuple):
        raise TypeError(f"args must be a tuple of example arguments, not a {type(args).__name__}")
    if target not in TARGETS:
        raise ValueError(f"target must be one of {', '.join(TARGETS)}, not {target!r}")
    if quantize is not None and quantize not in QUANTIZERS:
        raise ValueError(f"quantize must be None, {' or '.join(QUANTIZERS)}, not {quantize!r}")
    folder, runtime, extra = place_at(path), TARGETS[target], tree.encode(extra, "extra")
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
    arrays = [array for bank in banks for array in bank.arrays()]
    program, signature, example = trace(model, args, kwargs or {}, dynamic_shapes, banks, runtime)
    try:
        with replacing(folder) as draft:
            names = [entry["name"] for entry in signature["inputs"]]
            serialized = runtime.serialize(program, names, arrays)
            digests = {runtime.file: draft.data.write(runtime.file, [serialized], len(serialized))}
            tables: dict[str, Any] = {}
            for bank in banks:
                digests |= bank.write(draft.data)
                tables |= bank.describe()
            if runtime.portable:  # its converter takes more than its runtime can run
                with draft.data.on_disk(digests) as local:
                    try:
                        mapped = [map_array(local / array.file, array) for array in arrays]
                        runtime.open(local / runtime.file, mapped)(example)
                    except Exception as error:
                        raise Error(f"target='{target}' cannot run the example: {error}") from error
            max_error = max((table["max_error"] for table in tables.values()), default=0.0)
            fields = {
                "target": target,
                "torch": str(torch.__version__),
                "signature": signature,
                "arrays": [{**a._asdict(), "dtype": tree.dtype_name(a.dtype)} for a in arrays],
                "tables": tables,
                "quantize": quantize,
                "max_error": max_error,
                "files": digests,
                "extra": extra,
            }
            size = draft.commit(fields) + sum(digest["bytes"] for digest in digests.values())
            return Report(size, max_error)
    except OSError as error:
        raise CheckpointError(f"cannot export to {folder}: {error}") from error
