"""Writing a program for each target.

To add a target, give it an entry in `TARGETS` here, and one of the same name in `RUNTIMES` in
pmt/serving/runtimes.py, which opens its file.
"""

import io
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram

from pmt.errors import Error
from pmt.internals import aoti
from pmt.serving.runtimes import executorch_runtime, from_extra
from pmt.serving.stored import Array


class Target(NamedTuple):
    # Gives the file of a program that takes the named inputs, and then the arrays.
    serialize: Callable[[ExportedProgram, Sequence[str], Sequence[Array]], bytes]
    eager: bool = False  # it runs torch's own ops in their order, the quantised ones too
    portable: bool = False  # it lacks torch's assertions, bags, sorted search and views of bits
    bounded: bool = False  # it plans its memory ahead, so every size needs an upper limit


def _to_torch(program: ExportedProgram, *unused: object) -> bytes:
    program.example_inputs = None  # they would be saved, with arrays as large as the tables
    return archived(lambda archive: torch.export.save(program, archive))


def _to_aoti(program: ExportedProgram, *unused: object) -> bytes:
    return archived(lambda to: aoti().aoti_compile_and_package(program, package_path=to))


def _to_onnx(program: ExportedProgram, inputs: Sequence[str], arrays: Sequence[Array]) -> bytes:
    ir = from_extra("onnx", "onnxscript").ir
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


def _to_executorch(program: ExportedProgram, *unused: object) -> bytes:
    exir = from_extra("executorch", "executorch.exir")
    # Its own check rejects arithmetic on sizes that it does support. Ours follows below.
    edge = exir.to_edge(program, compile_config=exir.EdgeCompileConfig(_check_ir_validity=False))
    # Inputs stay in the caller's memory, so that the tables are not copied at each call.
    planning = exir.passes.MemoryPlanningPass(alloc_graph_input=False)
    lowered = edge.to_executorch(exir.ExecutorchBackendConfig(memory_planning_pass=planning))
    (plan,) = lowered.executorch_program.execution_plan
    needed = {f"{op.name}.{op.overload}".rstrip(".") for op in plan.operators}
    if missing := needed - executorch_runtime().operator_registry.operator_names:
        raise Error(
            f"ExecuTorch has no kernel for {', '.join(sorted(missing))}"
            + (", which max pooling needs" if "scatter_reduce" in str(missing) else "")
        )
    return lowered.buffer


def archived(save: Callable[[io.BytesIO], object]) -> bytes:
    save(archive := io.BytesIO())
    return archive.getvalue()


TARGETS = {
    "torch": Target(_to_torch, eager=True),
    "aoti": Target(_to_aoti),
    "onnx": Target(_to_onnx, portable=True),
    "executorch": Target(_to_executorch, portable=True, bounded=True),
}
