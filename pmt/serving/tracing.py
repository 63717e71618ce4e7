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
from torch.export import Dim, ExportedProgram
from torch.fx.experimental import _config as shape_config

from pmt.checkpoint import tree
from pmt.errors import Error
from pmt.serving import signature
from pmt.serving.banks import Bank, identity
from pmt.serving.folder import map_array
from pmt.serving.inputs import describe_input
from pmt.serving.redirect import Redirect
from pmt.serving.signature import Place, name_of
from pmt.serving.targets import Target

aten = torch.ops.aten


class Traced(NamedTuple):
    program: ExportedProgram
    signature: dict[str, Any]  # for the manifest


def trace(
    model: nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dynamic_shapes: Any,
    banks: Sequence[Bank],
    target: Target,
) -> Traced:
    parameters = signature.parameters_of(model.forward)
    positional = signature.by_name(parameters["positional"], args)
    given = {**positional, **kwargs}
    leaves = signature.leaves({**parameters["defaults"], **given})
    places = [place for place, leaf in signature.leaves(given).items() if isinstance(leaf, Tensor)]
    if isinstance(dynamic_shapes, list | tuple):
        dynamic_shapes = dict(zip(given, dynamic_shapes, strict=False))
    dims = [_dynamic_dims(leaves[place], place, dynamic_shapes, target) for place in places]
    # Copies, since torch takes a tensor that is given twice to be the same at every call.
    inputs = [leaves[place].detach().cpu().contiguous().clone() for place in places]
    arrays = [map_array(None, array) for bank in banks for array in bank.arrays()]
    layouts = []

    def run(dense: dict[str, Tensor], tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        stream = iter(tensors)
        traced = dict(zip(places, stream, strict=False))
        named = signature.replace_leaves(given, traced.get)
        call = tuple(named.pop(name) for name in positional), named
        with Redirect(
            {b: list(islice(stream, len(b.arrays()))) for b in banks}, target.portable
        ) as mode:
            layout, outputs = signature.flatten_output(
                torch.func.functional_call(model, dense, *call)
            )
        layouts.append(layout)
        return tuple(mode.whole(output, "its caller") for output in outputs)

    # By default torch would assume that a dynamic size is at least 2.
    oblivious = shape_config.patch(backed_size_oblivious=True)
    with _undisturbed(model), torch.inference_mode(False), torch.no_grad(), oblivious:
        program = torch.export.export(
            _Program(_dense_tensors(model.eval(), banks), run),
            (*inputs, *arrays),
            dynamic_shapes=((*dims, *[None] * len(arrays)),),
            strict=False,
            prefer_deferred_runtime_asserts_over_guards=True,
        )
    _tidy(program)
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    fakes = [nodes[str(name)].meta["val"] for name in program.graph_signature.user_inputs]
    described = list(map(describe_input, map(name_of, places), fakes))
    for entry, its_dims in zip(described, dims, strict=True):
        if dynamic_shapes is None and its_dims and isinstance(entry["shape"][0], int):
            warnings.warn(
                f"the model fixes the first size of '{entry['name']}' at {entry['shape'][0]}. If "
                "it should vary, write x.shape[0] for len(x); if not, pass dynamic_shapes",
                stacklevel=2,
            )
    constants = {name_of(place): leaf for place, leaf in leaves.items() if place not in places}
    fields = {
        "positional": parameters["positional"],
        "defaults": tree.encode(parameters["defaults"], "defaults"),
        "constants": tree.encode(constants, "constants"),
        "inputs": described,
        "output": layouts[-1],
    }
    return Traced(program, fields)


class _Program(nn.Module):
    """Owns only the dense weights. Torch never sees the model, so it never copies the tables."""

    def __init__(self, dense: dict[str, Tensor], run: Callable[..., tuple[Tensor, ...]]) -> None:
        super().__init__()
        self.run = run
        self.names = {name: f"{name.replace('.', '_')}_{i}" for i, name in enumerate(dense)}
        for name, tensor in dense.items():
            self.register_buffer(self.names[name], tensor)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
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
            if isinstance(container, list):
                container[:] = content
            elif container or content:
                container.clear()
                container.update(content)


def _dynamic_dims(example: Tensor, place: Place, dynamic_shapes: Any, target: Target) -> Any:
    """What the caller asked for, or else all that may vary: a later size of 1 may broadcast."""
    if dynamic_shapes is None:
        varying = {i: size for i, size in enumerate(example.shape) if i == 0 or size != 1}
        return {i: Dim.AUTO(max=n) if target.bounded else Dim.AUTO for i, n in varying.items()}
    try:
        for key in place:
            dynamic_shapes = None if dynamic_shapes is None else dynamic_shapes[key]
    except (LookupError, TypeError):
        raise ValueError(f"dynamic_shapes has no entry for '{name_of(place)}'") from None
    return dynamic_shapes


def _tidy(program: ExportedProgram) -> None:
    """Drop what only training needs, and refuse what torch alone cannot run."""
    root = program.graph_module
    with root._set_replace_hook(program.graph_signature.get_replace_hook()):
        for module in root.modules():
            for node in list(module.graph.nodes):
                node.meta.pop("stack_trace", None)  # the paths and lines of the user's source
                if node.target in (aten.detach.default, aten.detach_.default):
                    node.replace_all_uses_with(node.args[0])
                    module.graph.erase_node(node)
                elif isinstance(node.target, torch._ops.OpOverload) and (
                    node.target.namespace not in ("aten", "prims", "quantized")
                ):
                    raise Error(
                        f"the model calls {node.target}, which is not part of torch; "
                        "an export must run with torch alone"
                    )
            module.recompile()
