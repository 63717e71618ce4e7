"""Opening each target's program in its own runtime. pmt/exporter/targets.py writes them."""

import importlib
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pmt.errors import Error
from pmt.internals import aoti

Run = Callable[[Sequence[Tensor]], Tensor | Sequence[Tensor]]


class Runtime(NamedTuple):
    file: str  # the program's name in an export
    open: Callable[[Path, Sequence[Tensor]], Run]  # loads it, and binds the mapped arrays to it


def _open_torch(path: Path, arrays: Sequence[Tensor]) -> Run:
    module = torch.export.load(path).module()
    return lambda inputs: module(*inputs, *arrays)


def _open_aoti(path: Path, arrays: Sequence[Tensor]) -> Run:
    model = aoti().aoti_load_package(str(path))
    # Torch 2.11 does not pass the cause on.
    hint = ", or the request fails another of the program's checks; "
    hint += "torch has printed which to standard error"
    return _raising_index_errors(lambda inputs: model(*inputs, *arrays), "API call failed", hint)


def _open_onnx(path: Path, arrays: Sequence[Tensor]) -> Run:
    runtime = from_extra("onnx", "onnxruntime")
    session, options = runtime.InferenceSession(path), runtime.RunOptions()
    options.log_severity_level = 4  # it would print each error as well as raise it
    names = [value.name for value in session.get_inputs()]

    def run(inputs: Sequence[Tensor]) -> list[Tensor]:
        feed = {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)}
        return [torch.from_numpy(output) for output in session.run(None, feed, options)]

    return _raising_index_errors(run, "out of data bounds")


def _open_executorch(path: Path, arrays: Sequence[Tensor]) -> Run:
    method = executorch_runtime().load_program(path).load_method("forward")
    lock = threading.Lock()

    def run(inputs: Sequence[Tensor]) -> list[Tensor]:
        with lock:  # every call uses the same buffers
            return list(method.execute([*inputs, *arrays]))

    return _raising_index_errors(run, "0x12")  # InvalidArgument, whose details go only to its log


def _raising_index_errors(run: Run, sign: str, hint: str = "") -> Run:
    """`sign` is the text by which a runtime's error for a bad index is known."""

    def translated(inputs: Sequence[Tensor]) -> Any:
        try:
            return run(inputs)
        except Exception as error:  # ONNX Runtime's errors have no common class
            if sign in str(error):
                raise IndexError(f"an id or an offset is out of range{hint}") from error
            raise

    return translated


def executorch_runtime() -> Any:
    return from_extra("executorch", "executorch.runtime").Runtime.get()


def from_extra(extra: str, module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Error(f"target='{extra}' needs pmt's '{extra}' extra: {error}") from error


RUNTIMES = {
    "torch": Runtime("model.pt2", _open_torch),
    "aoti": Runtime("model.pt2", _open_aoti),
    "onnx": Runtime("model.onnx", _open_onnx),
    "executorch": Runtime("model.pte", _open_executorch),
}
