"""Serving an export through the signature of the model that it came from."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pmt.checkpoint import files, tree
from pmt.checkpoint.files import PathLike
from pmt.errors import CheckpointError
from pmt.serving import signature
from pmt.serving.banks import Array
from pmt.serving.folder import FORMAT, map_array
from pmt.serving.inputs import check_inputs
from pmt.serving.lookups import BAD_ID, BAD_OFFSETS
from pmt.serving.targets import TARGETS, Run


class Exported:
    """A callable with the exported model's signature. `extra` is what `export` was given."""

    def __init__(self, manifest: dict[str, Any], run: Run) -> None:
        self.extra = tree.decode(manifest["extra"])
        self._run, self._signature = run, manifest["signature"]
        self._defaults = tree.decode(self._signature["defaults"])
        self._constants = tree.decode(self._signature["constants"])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        named = signature.by_name(self._signature["positional"], args)
        found = signature.leaves({**self._defaults, **dict(**named, **kwargs)})
        leaves = {signature.name_of(place): leaf for place, leaf in found.items()}
        inputs = check_inputs(leaves, self._signature["inputs"])
        for entry in self._signature["inputs"]:
            del leaves[entry["name"]]
        for name in leaves.keys() | self._constants.keys():
            if name not in self._constants:
                raise TypeError(f"the model was exported without the argument '{name}'")
            given, fixed = leaves.get(name, ...), self._constants[name]
            if isinstance(given, Tensor) or given != fixed:
                raise ValueError(f"'{name}' was {fixed!r} at the export, and must stay so")
        try:
            with torch.no_grad():
                outputs = self._run(inputs)
        except RuntimeError as error:
            if BAD_ID in str(error):
                raise IndexError(str(error)) from None
            if BAD_OFFSETS in str(error):
                raise ValueError(str(error)) from None
            raise
        outputs = [outputs] if isinstance(outputs, Tensor) else outputs
        return signature.unflatten_output(self._signature["output"], outputs)


def load_exported(path: PathLike) -> Exported:
    """Open an export in the runtime that it was made for. Its tables are mapped, not read.

    An export is a program, so load only those that you trust.
    """
    folder = Path(os.path.realpath(path))
    manifest = FORMAT.read(folder)
    with files.reading(folder / FORMAT.manifest):
        target, digests = TARGETS[manifest["target"]], manifest["files"]
        files.verify(folder, {target.file: digests[target.file]})
        arrays = []
        for entry in manifest["arrays"]:
            array = Array(entry["file"], tree.dtype_named(entry["dtype"]), entry["shape"])
            file = files.locate(folder, array.file, digests[array.file]["bytes"])
            arrays.append(map_array(file, array))
    exported = Exported(manifest, target.open(folder / target.file, arrays))
    if FORMAT.read(folder) != manifest:
        raise CheckpointError(f"{folder} was replaced while it was being loaded; load it again")
    return exported
