"""Tracing a live model into a program of stock ops: (inputs, then arrays) -> outputs."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from pmt.checkpoint import tree
from pmt.checkpoint.live import identity
from pmt.errors import Error
from pmt.internals import OpOverload, keeping_signature, sizes_may_be_zero_or_one
from pmt.serving import signature, sizes
from pmt.serving.banks import Bank
from pmt.serving.folder import map_array
from pmt.serving.inputs import check_inputs, describe_input
from pmt.serving.jagged import fuse_collections
from pmt.serving.redirect import Redirect
from pmt.serving.signature import Place, name_of
from pmt.serving.targets import Target

aten = torch.ops.aten


class Traced(NamedTuple):
    program: ExportedProgram
    signature: dict[str, Any]  # for the manifest
    example: list[Tensor]


def trace(
    model: nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dynamic_shapes: Any,
    banks: Sequence[Bank],
    target: Target,
    batch_of_one: bool = True,
) -> Traced:
    parameters = signature.parameters_of(model.forward)
    positional = signature.by_name(parameters["positional"], args)
    given = dict(**positional, **kwargs)
    leaves = signature.leaves({**parameters["defaults"], **given})
    places = [place for place, leaf in signature.leaves(given).items() if isinstance(leaf, Tensor)]
    if isinstance(dynamic_shapes, list | tuple):
        dynamic_shapes = dict(zip(given, dynamic_shapes, strict=False))
    choice = dynamic_shapes, target.bounded, batch_of_one
    dims = [sizes.dynamic_dims(leaves[place], place, *choice) for place in places]
    # Copies, since torch takes a tensor that is given twice to be the same at every call.
    inputs = [leaves[place].detach().cpu().contiguous().clone() for place in places]
    arrays = [map_array(None, array) for bank in banks for array in bank.arrays()]
    layouts = []

    def run(dense: dict[str, Tensor], tensors: Sequence[Tensor]) -> Any:
        stream = iter(tensors)
        traced = dict(zip(places, stream, strict=False))
        named = signature.replace_leaves(given, traced.get)
        call = tuple(named.pop(name) for name in positional), named
        by_bank = {bank: list(islice(stream, len(bank.arrays()))) for bank in banks}
        redirect = Redirect(by_bank, target.portable)
        with sizes.AllowSizeOne(tensors):
            with sizes.GuardSqueezes(), redirect:
                result = torch.func.functional_call(model, dense, *call)
            layout, outputs = signature.flatten_output(result)
            outputs = [redirect.whole(output, "its caller") for output in outputs]
            redirect.unwritten.fill()
        layouts.append(layout)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    with (
        _undisturbed(model),
        torch.inference_mode(False),
        torch.no_grad(),
        sizes_may_be_zero_or_one(),
    ):
        fuse_collections(model)
        program = torch.export.export(
            _Program(_dense_tensors(model.eval(), banks), run),
            (*inputs, *arrays),
            dynamic_shapes=((*dims, *[None] * len(arrays)),),
            strict=False,
            prefer_deferred_runtime_asserts_over_guards=True,
        )
    _tidy(program)
    described = _describe_inputs(program, places, warn=dynamic_shapes is None and batch_of_one)
    try:
        check_inputs(dict(zip(map(name_of, places), inputs, strict=True)), described)
    except ValueError as error:  # a size of 1 was broadcast, as for one user and many items
        if dynamic_shapes is not None or not batch_of_one:
            raise Error(f"the exported program would not take the example: {error}") from None
        return trace(model, args, kwargs, None, banks, target, batch_of_one=False)
    constants = {name_of(place): leaf for place, leaf in leaves.items() if place not in places}
    fields = {
        "positional": parameters["positional"],
        "defaults": tree.encode(parameters["defaults"], "defaults"),
        "constants": tree.encode(constants, "constants"),
        "inputs": described,
        "output": layouts[-1],
    }
    return Traced(program, fields, inputs)


def _describe_inputs(program: ExportedProgram, places: list[Place], warn: bool) -> list[Any]:
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    fakes = [nodes[str(name)].meta["val"] for name in program.graph_signature.user_inputs]
    entries = list(map(describe_input, map(name_of, places), fakes))
    for entry in entries:
        if warn and entry["shape"] and isinstance(size := entry["shape"][0], int):
            warnings.warn(
                f"the model fixes the first size of '{entry['name']}' at {size}. If it should "
                "vary, write x.shape[0] for len(x), and give an example with at least 2; "
                "if not, pass dynamic_shapes",
                stacklevel=4,
            )
    return entries


class _Program(nn.Module):
    """Owns only the dense weights. Torch never sees the model, so it never copies the tables."""

    def __init__(self, dense: dict[str, Tensor], run: Callable[..., Any]) -> None:
        super().__init__()
        self.run = run
        self.names = {name: f"{name.replace('.', '_')}_{i}" for i, name in enumerate(dense)}
        for name, tensor in dense.items():
            self.register_buffer(self.names[name], tensor)

    def forward(self, *inputs: Tensor) -> Any:
        return self.run({name: getattr(self, own) for name, own in self.names.items()}, inputs)


def _dense_tensors(model: nn.Module, banks: Sequence[Bank]) -> dict[str, Tensor]:
    tables = {identity(member.weight) for bank in banks for member in bank.members}
    named = chain(model.named_parameters(), model.named_buffers())
    return {name: t.detach().cpu() for name, t in named if identity(t) not in tables}


@contextmanager
def _undisturbed(model: nn.Module) -> Iterator[None]:
    """Put back every module's attributes: its mode, and whatever `forward` caches in it."""
    attributes = [vars(module) for module in model.modules()]
    inner = [value for each in attributes for value in each.values()]
    containers = attributes + [value for value in inner if isinstance(value, list | dict)]
    contents = list(map(copy.copy, containers))
    try:
        yield
    finally:
        for container, content in zip(containers, contents, strict=True):
            if _identities(container) == _identities(content):
                continue
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(content)


def _identities(container: list[Any] | dict[Any, Any]) -> list[int]:
    return list(map(id, chain(*container.items()) if isinstance(container, dict) else container))


def _tidy(program: ExportedProgram) -> None:
    """Drop what only training needs, and refuse what torch alone cannot run."""
    root = program.graph_module
    with keeping_signature(program):
        for module in root.modules():
            for node in list(module.graph.nodes):
                node.meta.pop("stack_trace", None)  # the paths and lines of the user's source
                if node.target in (aten.detach.default, aten.detach_.default):
                    node.replace_all_uses_with(node.args[0])
                    module.graph.erase_node(node)
                elif isinstance(node.target, OpOverload) and (
                    node.target.namespace not in ("aten", "prims", "quantized")
                ):
                    raise Error(
                        f"the model calls {node.target}, which is not part of torch; "
                        "an export must run with torch alone"
                    )
            module.recompile()
