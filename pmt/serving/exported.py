"""Serving an export through the signature of the model that it came from."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pmt.checkpoint import tree
from pmt.checkpoint.manifest import again_if_replaced, reading
from pmt.checkpoint.places import PathLike, Place, place_at
from pmt.serving import signature
from pmt.serving.banks import Array
from pmt.serving.folder import FORMAT, files_of, map_array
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

    From a URL it is first downloaded to temporary files, which last as long as the result.
    An export is a program, so load only those that you trust.
    """
    return again_if_replaced(partial(_load, place_at(path)))


def _load(folder: Place) -> Exported:
    manifest = FORMAT.read(folder)
    with FORMAT.following(folder, manifest), ExitStack() as stack:
        with reading(folder, FORMAT.manifest):
            target, digests = TARGETS[manifest["target"]], manifest["files"]
            data = files_of(folder, manifest)
            arrays = [
                Array(entry["file"], tree.dtype_named(entry["dtype"]), entry["shape"])
                for entry in manifest["arrays"]
            ]
            data.verify({target.file: digests[target.file]})
            needed = [target.file, *(array.file for array in arrays)]
            local = stack.enter_context(data.on_disk({name: digests[name] for name in needed}))
            mapped = [map_array(local / array.file, array) for array in arrays]
        exported = Exported(manifest, target.open(local / target.file, mapped))
    if data == folder:  # else the data folder's random name shows that the files belong together
        FORMAT.check_current(folder, manifest)
    return exported
