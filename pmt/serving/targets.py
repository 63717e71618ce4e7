"""The runtimes that can serve an export: how a program is written for each, and opened again."""

from __future__ import annotations

import importlib
import io
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from pmt.errors import Error
from pmt.internals import aoti
from pmt.serving.stored import Array

Run = Callable[[Sequence[Tensor]], Tensor | Sequence[Tensor]]

_BAD_INDEX = "an id or an offset is out of range"


class Target(ABC):
    file: str
    eager = False  # it runs torch's own ops in their order, the quantised ones too
    portable = False  # it lacks torch's assertions, bags, sorted search and views of bits
    bounded = False  # it plans its memory ahead, so every size needs an upper limit

    @abstractmethod
    def serialize(
        self, program: ExportedProgram, inputs: Sequence[str], arrays: Sequence[Array]
    ) -> bytes:
        """The file of a program that takes the named inputs, and then the arrays."""

    @abstractmethod
    def open(self, path: Path, arrays: Sequence[Tensor]) -> Run:
        """Load a program, and bind the mapped arrays to it."""


class Torch(Target):
    file = "model.pt2"
    eager = True

    def serialize(
        self, program: ExportedProgram, inputs: Sequence[str], arrays: Sequence[Array]
    ) -> bytes:
        program.example_inputs = None  # they would be saved, with arrays as large as the tables
        return archived(lambda archive: torch.export.save(program, archive))

    def open(self, path: Path, arrays: Sequence[Tensor]) -> Run:
        module = torch.export.load(path).module()
        return lambda inputs: module(*inputs, *arrays)


class Aoti(Target):
    file = "model.pt2"

    def serialize(
        self, program: ExportedProgram, inputs: Sequence[str], arrays: Sequence[Array]
    ) -> bytes:
        return archived(lambda to: aoti().aoti_compile_and_package(program, package_path=to))

    def open(self, path: Path, arrays: Sequence[Tensor]) -> Run:
        model = aoti().aoti_load_package(str(path))

        def run(inputs: Sequence[Tensor]) -> Any:
            try:
                return model(*inputs, *arrays)
            except RuntimeError as error:
                if "API call failed" in str(error):  # torch 2.11 does not pass the cause on
                    raise IndexError(
                        f"{_BAD_INDEX}, or the request fails another of the program's checks; "
                        "torch has printed which to standard error"
                    ) from error
                raise

        return run


class Onnx(Target):
    file = "model.onnx"
    portable = True

    def serialize(
        self, program: ExportedProgram, inputs: Sequence[str], arrays: Sequence[Array]
    ) -> bytes:
        ir = _from_extra("onnx", "onnxscript").ir
        names = [*inputs, *(array.file for array in arrays)]
        try:
            converted: Any = torch.onnx.export(program, input_names=names, verbose=False)
        except torch.onnx.OnnxExporterError as error:
            raise Error(f"ONNX cannot hold this model: {error.__cause__ or error}") from error
        graph = converted.model.graph
        for array in reversed(arrays):  # from inputs to external data, which the runtime maps
            value = graph.inputs.pop()
            shape = ir.Shape(array.shape)
            value.const_value = ir.ExternalTensor(
                array.file, 0, array.nbytes, value.dtype, shape=shape, name=value.name
            )
            graph.register_initializer(value)
        return ir.to_proto(converted.model).SerializeToString()

    def open(self, path: Path, arrays: Sequence[Tensor]) -> Run:
        runtime = _from_extra("onnx", "onnxruntime")
        session, options = runtime.InferenceSession(path), runtime.RunOptions()
        options.log_severity_level = 4  # it would print each error as well as raise it
        names = [value.name for value in session.get_inputs()]

        def run(inputs: Sequence[Tensor]) -> list[Tensor]:
            feed = {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)}
            try:
                return [torch.from_numpy(output) for output in session.run(None, feed, options)]
            except Exception as error:  # its errors have no common class
                if "out of data bounds" in str(error):
                    raise IndexError(_BAD_INDEX) from error
                raise

        return run


class ExecuTorch(Target):
    file = "model.pte"
    portable = bounded = True

    def serialize(
        self, program: ExportedProgram, inputs: Sequence[str], arrays: Sequence[Array]
    ) -> bytes:
        exir = _from_extra("executorch", "executorch.exir")
        # Its own check rejects arithmetic on sizes that it does support. Ours follows below.
        edge = exir.to_edge(
            program, compile_config=exir.EdgeCompileConfig(_check_ir_validity=False)
        )
        # Inputs stay in the caller's memory, so that the tables are not copied at each call.
        planning = exir.passes.MemoryPlanningPass(alloc_graph_input=False)
        lowered = edge.to_executorch(exir.ExecutorchBackendConfig(memory_planning_pass=planning))
        (plan,) = lowered.executorch_program.execution_plan
        needed = {f"{op.name}.{op.overload}".rstrip(".") for op in plan.operators}
        if missing := needed - self._runtime().operator_registry.operator_names:
            raise Error(
                f"ExecuTorch has no kernel for {', '.join(sorted(missing))}"
                + (", which max pooling needs" if "scatter_reduce" in str(missing) else "")
            )
        return lowered.buffer

    def open(self, path: Path, arrays: Sequence[Tensor]) -> Run:
        method = self._runtime().load_program(path).load_method("forward")
        # Every call uses the same buffers.
        lock = threading.Lock()

        def run(inputs: Sequence[Tensor]) -> list[Tensor]:
            try:
                with lock:
                    return list(method.execute([*inputs, *arrays]))
            except RuntimeError as error:
                if "0x12" in str(error):  # InvalidArgument, whose details go only to its log
                    raise IndexError(_BAD_INDEX) from error
                raise

        return run

    def _runtime(self) -> Any:
        return _from_extra("executorch", "executorch.runtime").Runtime.get()


def archived(save: Callable[[io.BytesIO], object]) -> bytes:
    save(archive := io.BytesIO())
    return archive.getvalue()


def _from_extra(extra: str, module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Error(f"target='{extra}' needs pmt's '{extra}' extra: {error}") from error


TARGETS = {"torch": Torch(), "aoti": Aoti(), "onnx": Onnx(), "executorch": ExecuTorch()}
