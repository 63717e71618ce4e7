"""One export, ready to serve. A request uses one version from start to end."""

from __future__ import annotations

import io
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pmt.errors import Error, ShardError
from pmt.files import tree
from pmt.files.manifest import reading
from pmt.serving.files import PROGRAM, WEIGHTS, Files
from pmt.serving.folder import FORMAT
from pmt.serving.inputs import ID_DTYPES, Inputs
from pmt.serving.lookups import BAD_ID, BAD_OFFSETS, bad_id
from pmt.serving.program import Program
from pmt.serving.rows import ServedRows
from pmt.serving.signature import TensorInfo, check_output, output_names, result_of, tensors_of

_WARM_UP_CALLS = 10  # Python specialises a function's code after eight calls


class Version:
    """What `Exported.version` is: a callable with the model's signature, which no update changes.

    Its rows stay in memory for as long as it is held. Calls raise as those of `Exported` do.

    Attributes:
        extra: What `export` was given as `extra`.
        checksum: That of the export's manifest, which differs between any two exports.
        path: The folder or URL that it came from, as a string.
        inputs: A `TensorInfo` for each tensor in the arguments. One inside an argument is named by
            its path, such as "batch.ids" or "features.lengths".

    Example:
        >>> _ = pmt.export(pmt.Embedding(100, 8), (torch.tensor([3, 1, 4]),), "export", extra=1)
        >>> version = pmt.load_exported("export").version
        >>> version(torch.tensor([1, 5])).shape, version.extra
        (torch.Size([2, 8]), 1)
    """

    def __init__(self, files: Files, rows: ServedRows, earlier: Version | None) -> None:
        self.path, self._rows, manifest = str(files.folder), rows, files.manifest
        self._program: Program | None = None
        self._entries = manifest["tables"]
        self.checksum: str = manifest["checksum"]
        with reading(files.folder, FORMAT.manifest):
            self.extra = tree.decode(manifest["extra"])
            self._signature, self._inputs = manifest["signature"], Inputs(manifest["signature"])
            check_output(self._signature["output"])
            self.inputs = self._inputs.specs()
            self._output_names = output_names(self._signature["output"])
            if run := files.run_target:
                self._run = self._run_leniently = torch.no_grad()(lambda *inputs: run(inputs))
                return
            fields = json.loads(files.mapped[PROGRAM].numpy().tobytes())
            weights = torch.load(io.BytesIO(files.mapped[WEIGHTS].numpy().data), weights_only=True)
            known = earlier._program if earlier else None
            self._program = program = known if known and known.fields == fields else Program(fields)
            self._tables = rows.tables(manifest, program)
            self._run = program.bind(self._tables, weights)
            self._run_leniently = program.bind(self._tables.lenient(), weights)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return result_of(self._signature, _outputs(self._run, self._inputs.bind(args, kwargs)))

    def run(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Call the model without the nesting of its arguments and its result.

        Args:
            inputs: A tensor for each name in `inputs`. Constants are as they were at the export.

        Returns:
            A tensor for each name in `outputs`, in that order.

        Raises:
            TypeError: A name is missing or unknown, or a tensor has the wrong dtype.
            ValueError: Offsets or shapes are bad.
            IndexError: An id is out of range.

        Example:
            >>> _ = pmt.export(pmt.Embedding(100, 8), (torch.tensor([3, 1, 4]),), "export")
            >>> version = pmt.load_exported("export").version
            >>> version.run({"input": torch.tensor([1, 5])})["output"].shape
            torch.Size([2, 8])
        """
        outputs = _outputs(self._run, self._inputs.bind_flat(inputs))
        return dict(zip(self._output_names, tensors_of(self._signature, outputs), strict=True))

    @cached_property
    def outputs(self) -> list[TensorInfo]:
        """A `TensorInfo` for each tensor in the result.

        A lone tensor is named "output", those of a tuple "output.0" and so on, and those of a dict
        by their keys.
        """
        if (entries := self._signature.get("outputs")) is None:
            return self._observe_outputs()
        return [
            TensorInfo(name, tree.dtype_named(each["dtype"]), tuple(each["shape"]))
            for name, each in zip(self._output_names, entries, strict=True)
        ]

    def _observe_outputs(self) -> list[TensorInfo]:
        """Earlier releases did not record them. A size is fixed if no request changes it."""
        results, cause = [], None
        for inputs in self._inputs.probes():
            try:
                results.append(tensors_of(self._signature, self._run_leniently(*inputs)))
            except ShardError:
                raise
            except Exception as error:  # the model may refuse zeros, in any way
                cause = error
        if not results:
            raise Error(
                f"{self.path} does not record the dtypes of its outputs, and its model refuses a "
                "request of zeros; export it again"
            ) from cause
        varied = len(results) > 1 or all(None not in each.shape for each in self.inputs)
        specs = []
        for name, *seen in zip(self._output_names, *results, strict=True):
            rank = max(each.dim() for each in seen)
            sizes = zip(*(each.shape for each in seen if each.dim() == rank), strict=True)
            shape = [x[0] if varied and x[0] and len(set(x)) == 1 else None for x in sizes]
            specs.append(TensorInfo(name, seen[0].dtype, tuple(shape)))
        return specs

    def holds(self, table: str, ids: Tensor) -> Tensor:
        """As `Exported.holds`, for this version.

        Example:
            >>> _ = pmt.export(pmt.Embedding(100, 8), (torch.tensor([3, 1, 4]),), "export")
            >>> pmt.load_exported("export").version.holds("weight", torch.tensor([7]))
            tensor([True])
        """
        if (entry := self._entries.get(table)) is None:
            raise KeyError(f"the export has no table {table!r}, only {[*self._entries]}")
        if ids.dtype not in ID_DTYPES:
            raise TypeError(f"ids must be int32 or int64, not {ids.dtype}")
        flat, rows = ids.cpu().long().numpy().ravel(), entry["rows"]
        if len(bad := flat[(flat < 0) | (flat >= rows)]):
            raise IndexError(bad_id(table, rows, int(bad[0])))
        held = self._rows.held(entry["files"][0], flat + entry["first_key"])
        return torch.from_numpy(held).view(ids.shape).to(ids.device)

    def _compile(self) -> None:
        if self._program:
            self._tables.compile()

    def _warm_up(self) -> None:
        """Torch sets up threads and libraries at their first use. The model may refuse zeros."""
        with suppress(Exception):
            for _ in range(_WARM_UP_CALLS):
                self._run_leniently(*self._inputs.zeros())


def _outputs(run: Callable[..., Any], inputs: Sequence[Tensor]) -> Any:
    try:
        return run(*inputs)
    except RuntimeError as error:
        if BAD_ID in str(error):
            raise IndexError(str(error)) from None
        if BAD_OFFSETS in str(error):
            raise ValueError(str(error)) from None
        raise
