"""Tracing a live model into a `Program`, and then that program into torch's own ops."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from pmt.errors import Error
from pmt.exporter.arguments import flatten_output, parameters_of, replace_leaves
from pmt.exporter.banks import Bank
from pmt.exporter.lowering.assertions import Assertions
from pmt.exporter.lowering.torch_tables import TorchTables
from pmt.exporter.replica import Replica
from pmt.exporter.targets import Target
from pmt.exporter.tracing import sizes
from pmt.exporter.tracing.escapes import Escaped, WatchEscapes
from pmt.exporter.tracing.inputs import DynamicSizes, deduplicated, describe_input, sets_a_size
from pmt.exporter.tracing.jagged import fuse_collections
from pmt.exporter.tracing.program import group_lookups, to_program
from pmt.exporter.tracing.redirect import Redirect
from pmt.exporter.tracing.squeezes import GuardSqueezes
from pmt.files import tree
from pmt.internals import (
    OpOverload,
    SizeFacts,
    is_mutable,
    keeping_signature,
    sizes_may_be_zero_or_one,
)
from pmt.serving import signature
from pmt.serving.conditions import UnmetCondition
from pmt.serving.files import map_array
from pmt.serving.inputs import check_shapes
from pmt.serving.program import Program, graphs_of
from pmt.serving.signature import name_of
from pmt.snapshot import identity

aten = torch.ops.aten

Weights = dict[str, Tensor]

_TEXT_VARIANTS = 4  # more than two, since a hash into a few buckets may give two texts the same


class Traced(NamedTuple):
    program: Program
    weights: dict[str, Tensor]  # the dense ones, in the program's order
    signature: dict[str, Any]  # for the manifest
    example: list[Tensor]
    dims: list[Any]  # for each input, its `dynamic_shapes`
    counts: set[int]  # the inputs whose values become sizes


def trace(
    model: nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dynamic_shapes: Any,
    banks: Sequence[Bank],
    target: Target,
    batch_of_one: bool = True,
) -> Traced:
    parameters = parameters_of(model.forward)
    positional = signature.by_name(parameters["positional"], args)
    given = dict(**positional, **kwargs)
    leaves = signature.leaves({**parameters["defaults"], **given})
    paths = [path for path, leaf in signature.leaves(given).items() if isinstance(leaf, Tensor)]
    if isinstance(dynamic_shapes, list | tuple):
        dynamic_shapes = dict(zip(given, dynamic_shapes, strict=False))
    choice = dynamic_shapes, target.bounded, batch_of_one
    dims = [sizes.dynamic_dims(leaves[path], path, *choice) for path in paths]
    # Copies, since torch takes a tensor that is given twice to be the same at every call.
    example = [leaves[path].detach().cpu().contiguous().clone() for path in paths]
    names = list(map(name_of, paths))

    def bind(copy: nn.Module, dense: Weights, inputs: Sequence[Tensor]) -> Callable[[], Any]:
        named = replace_leaves(given, dict(zip(paths, inputs, strict=True)).get)
        arguments = tuple(named.pop(name) for name in positional), named
        return lambda: torch.func.functional_call(copy, dense, *arguments)

    def record(variant: int) -> _Recording:
        replica = Replica(model, _own_tensors(model, banks))
        fuse_collections(replica.model)
        return _record(replica.model, bind, names, example, dims, banks, target, variant)

    try:
        first = record(0)
    except (AssertionError, ValueError):
        # Tracing fails in several ways if a size of 1 is broadcast, as for one user and many items.
        ones = any(each.shape[:1] == (1,) for each in example)
        if dynamic_shapes is not None or not batch_of_one or not ones:
            raise
        return trace(model, args, kwargs, None, banks, target, batch_of_one=False)
    if first.escapes.gave_text and (
        (first.escapes.made_tensor and first.ignores_an_input)
        or not all(_are_alike(first, record(variant)) for variant in range(1, _TEXT_VARIANTS))
    ):
        raise Escaped("computes something from the text of a tensor's values, as by hashing it")
    if dynamic_shapes is None:
        _warn_of_unrolled_sizes(first.fields["inputs"], first.unrolled)
    if dynamic_shapes is None and batch_of_one:
        _warn_of_fixed_sizes(first.fields["inputs"])
    constants = {name_of(path): leaf for path, leaf in leaves.items() if path not in paths}
    fields = {
        "positional": parameters["positional"],
        "defaults": tree.encode(parameters["defaults"], "defaults"),
        "constants": tree.encode(constants, "constants"),
        **first.fields,
    }
    return Traced(first.program, first.weights, fields, example, dims, first.counts)


class _Recording(NamedTuple):
    program: Program
    weights: Weights
    fields: dict[str, Any]  # the fields of the signature that come from the trace
    unrolled: set[tuple[int, int]]
    counts: set[int]
    escapes: WatchEscapes
    ignores_an_input: bool


def _record(
    model: nn.Module,
    bind: Callable[[nn.Module, Weights, Sequence[Tensor]], Callable[[], Any]],
    names: Sequence[str],
    example: Sequence[Tensor],
    dims: Sequence[Any],
    banks: Sequence[Bank],
    target: Target,
    variant: int,
) -> _Recording:
    """Trace the call of the model that `bind` gives."""
    escapes, found = WatchEscapes(variant), dict[str, Any]()

    def run(
        dense: Weights, inputs: Sequence[Tensor], others: Sequence[Tensor], own: DynamicSizes
    ) -> Any:
        call, redirect = bind(model, dense, inputs), Redirect(others[0], banks, target)
        loops, squeezes = sizes.WatchLoops(inputs), GuardSqueezes(target.eager)
        with loops, squeezes, redirect, escapes:
            result = call()
        found["unrolled"], found["sizes"], found["redirect"] = loops.fixed, own, redirect
        found["output"], outputs = flatten_output(result)
        found["squeezed"] = squeezes.describe(outputs)
        return tuple(redirect.whole(output, "its caller") for output in outputs)

    dense = _dense_tensors(model, banks)
    exported = _export(run, dense, example, dims, [torch.empty(0, device="cpu")])
    nodes = _inputs_of(exported)[: len(names)]
    counts = {number for number, node in enumerate(nodes) if sets_a_size(node)}
    fields = {
        "inputs": list(map(describe_input, names, nodes, example)),
        "conditions": found["sizes"].conditions(),
        "output": found["output"],
        "squeezed": found["squeezed"],
    }
    try:
        check_shapes(fields, *(each.shape for each in example))
    except ValueError as error:
        raise UnmetCondition(f"the exported program would not take the example: {error}") from None
    ignores = escapes.gave_text and _ignores_an_input(exported, len(names))
    bank_of = {member.name: bank for bank in banks for member in bank.members}
    _tidy(exported)
    groups = group_lookups(exported.graph_module, found["redirect"].reads, bank_of)
    weights = _take_weights(exported)
    found["redirect"].renorms.check(list(weights.values()))
    program = to_program(exported.graph_module, groups)
    return _Recording(program, weights, fields, found["unrolled"], counts, escapes, ignores)


def _are_alike(first: _Recording, other: _Recording) -> bool:
    try:
        torch.testing.assert_close(first.weights, other.weights, rtol=0, atol=0, equal_nan=True)
    except AssertionError:
        return False
    return str([first.program.fields, first.fields]) == str([other.program.fields, other.fields])


def _ignores_an_input(exported: ExportedProgram, inputs: int) -> bool:
    """Whether no output is computed from the values of some input."""
    needed = set(exported.graph.find_nodes(op="output"))
    for node in reversed(exported.graph.nodes):
        writes = isinstance(node.target, OpOverload) and is_mutable(node.target)
        if (node in needed or writes) and node.target != aten.sym_size.int:
            needed.update(node.all_input_nodes)
    return not {node.name for node in needed} >= set(exported.graph_signature.user_inputs[:inputs])


def to_torch_ops(traced: Traced, banks: Sequence[Bank], target: Target) -> ExportedProgram:
    """Trace the program into one that takes (inputs, arrays). This may add to its conditions."""
    entries, conditions = traced.signature["inputs"], traced.signature["conditions"]

    def run(
        dense: Weights, inputs: Sequence[Tensor], arrays: Sequence[Tensor], own: DynamicSizes
    ) -> Any:
        assertions = Assertions(entries, inputs, target)
        inputs = assertions.checked_inputs(conditions)
        known = own.conditions()
        stream = iter(arrays)
        by_bank = {bank: list(islice(stream, len(bank.arrays()))) for bank in banks}
        # A graph's code calls a function by its name, which a bound method cannot give it.
        program = Program(traced.program.fields, lambda *args: assertions.add_traced(*args))
        tables = TorchTables(by_bank, target)
        with sizes.EmptyMeans() if target.portable else nullcontext():
            outputs = program.bind(tables, dense.values())(*inputs)
        further = [each for each in own.conditions() if each not in known]
        assertions.add(further)
        conditions[:] = deduplicated([*conditions, *further])
        outputs = assertions.guarded(outputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    arrays = [map_array(None, array) for bank in banks for array in bank.arrays()]
    exported = _export(run, traced.weights, traced.example, traced.dims, arrays)
    _tidy(exported)
    return exported


_Body = Callable[[Weights, Sequence[Tensor], Sequence[Tensor], DynamicSizes], Any]
"""Takes the dense weights, the inputs, other tensors whose shapes are fixed, and the sizes."""


def _export(
    run: _Body,
    dense: dict[str, Tensor],
    inputs: Sequence[Tensor],
    dims: Sequence[Any],
    others: Sequence[Tensor],
) -> ExportedProgram:
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    traces: list[SizeFacts] = []

    def follow(dense: Weights, tensors: Sequence[Tensor]) -> Any:
        traces.append(facts := SizeFacts(tensors))
        own, rest = tensors[: len(inputs)], tensors[len(inputs) :]
        varying = DynamicSizes(facts, own)
        with sizes.AllowSmallSizes(facts):
            return run(dense, own, rest, varying)

    with torch.inference_mode(False), torch.no_grad(), sizes_may_be_zero_or_one():
        try:
            exported = torch.export.export(
                _Module(follow, dense),
                (*inputs, *others),
                dynamic_shapes=((*dims, *[None] * len(others)),),
                strict=False,
                prefer_deferred_runtime_asserts_over_guards=True,
            )
        except GuardOnDataDependentSymNode as error:
            raise Error(
                "the model branches or loops on the values of a tensor, which an export cannot "
                "trace; use torch.where, a mask or torch.cond there. The traceback shows the line"
            ) from error
        except ZeroDivisionError as error:
            if all(each.numel() for each in inputs):
                raise
            raise Error(
                "tracing divided by a size of 0; give an example that is not empty"
            ) from error
    traces[-1].finish()
    return exported


class _Module(nn.Module):
    """Owns only the dense weights. Torch never sees the model, so it never copies the tables."""

    def __init__(self, run: Callable[[Weights, Sequence[Tensor]], Any], dense: Weights) -> None:
        super().__init__()
        self.run = run
        self.names = {name: f"{name.replace('.', '_')}_{i}" for i, name in enumerate(dense)}
        for name, tensor in dense.items():
            self.register_buffer(self.names[name], tensor)

    def forward(self, *tensors: Tensor) -> Any:
        dense = {name: getattr(self, own) for name, own in self.names.items()}
        return self.run(dense, tensors)


def _inputs_of(program: ExportedProgram) -> list[fx.Node]:
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    return [nodes[str(name)] for name in program.graph_signature.user_inputs]


def _warn_of_fixed_sizes(entries: Sequence[Mapping[str, Any]]) -> None:
    for entry in entries:
        if entry["shape"] and isinstance(size := entry["shape"][0], int):
            warnings.warn(
                f"the model fixes the first size of '{entry['name']}' at {size}. If it should "
                "vary, write x.shape[0] for len(x), and give an example with at least 2; "
                "if not, pass dynamic_shapes",
                stacklevel=4,
            )


def _warn_of_unrolled_sizes(
    entries: Sequence[Mapping[str, Any]], unrolled: set[tuple[int, int]]
) -> None:
    for number, dim in sorted(unrolled):
        name, size = entries[number]["name"], entries[number]["example"][dim]
        warnings.warn(
            f"the export takes '{name}' only with {size} as its size {dim}, because a loop or a "
            "recurrent layer runs over that size. Pad requests to it, and pass dynamic_shapes "
            "to say that it is meant to be fixed",
            stacklevel=4,
        )


def _own_tensors(model: nn.Module, banks: Sequence[Bank]) -> Callable[[Tensor], Tensor]:
    """Tracing writes to no real tensor, so a replica can share the model's. But a module's own
    `train` method may write to them, as when LoRA merges its weights, and then gets clones."""
    if all(type(module).train is nn.Module.train for module in model.modules()):
        return lambda tensor: tensor
    tables = {identity(member.weight) for bank in banks for member in bank.members}
    return lambda tensor: tensor if identity(tensor) in tables else tensor.detach().clone()


def _dense_tensors(model: nn.Module, banks: Sequence[Bank]) -> dict[str, Tensor]:
    tables = {identity(member.weight) for bank in banks for member in bank.members}
    named = chain(model.named_parameters(), model.named_buffers())
    return {name: t.detach().cpu() for name, t in named if identity(t) not in tables}


def _tidy(exported: ExportedProgram) -> None:
    """Drop what serving does not need."""
    with keeping_signature(exported):
        for graph in graphs_of(exported.graph_module):
            reshapes_in_place = any(map(_reshapes_in_place, graph.nodes))
            for node in reversed(graph.nodes):
                node.meta.pop("stack_trace", None)  # the paths and lines of this machine's source
                if _is_alias(node) and not reshapes_in_place:
                    node.replace_all_uses_with(node.args[0])
                    graph.erase_node(node)
                elif _is_unused_size(node):
                    graph.erase_node(node)
    for module in exported.graph_module.modules():
        if isinstance(module, fx.GraphModule):
            module.recompile()


def _is_alias(node: fx.Node) -> bool:
    if node.target == aten.slice.Tensor:  # as the colon of `ids[:, 0]` leaves
        return node.args[2:] == (0, sys.maxsize)
    return node.target in (aten.detach.default, aten.detach_.default)


def _reshapes_in_place(node: fx.Node) -> bool:
    """Such an op changes an alias and not its source."""
    return torch.Tag.inplace_view in getattr(node.target, "tags", ()) and not _is_alias(node)


def _take_weights(exported: ExportedProgram) -> dict[str, Tensor]:
    """Give the graph the inputs of a `Program`, and return the weights among them."""
    graph, tensors, weights = exported.graph, exported.state_dict | exported.constants, {}
    inputs = graph.find_nodes(op="placeholder")
    if len(inputs) > 1:
        inputs[0].prepend(inputs[-1])
    for node, spec in zip(inputs, exported.graph_signature.input_specs, strict=True):
        if spec.target and node.users:
            weights[spec.target] = tensors[spec.target].detach().cpu()
        elif spec.target:
            graph.erase_node(node)
    return weights


def _is_unused_size(node: fx.Node) -> bool:
    size = node.meta.get("val")
    is_size = isinstance(size, torch.SymInt) and "unbacked_bindings" not in node.meta
    return node.op == "call_function" and is_size and not node.users
