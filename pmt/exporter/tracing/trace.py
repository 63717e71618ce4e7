"""Tracing a live model into a `Program`, and then that program into torch's own ops."""

import inspect
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from pmt.errors import Error
from pmt.exporter.arguments import flatten_output, replace_leaves
from pmt.exporter.banks import Bank
from pmt.exporter.lowering.assertions import Assertions
from pmt.exporter.lowering.torch_tables import TorchTables
from pmt.exporter.replica import Copy, Replica
from pmt.exporter.report import Request
from pmt.exporter.targets import Target
from pmt.exporter.tracing import sizes
from pmt.exporter.tracing.escapes import Escaped, WatchEscapes
from pmt.exporter.tracing.inputs import DynamicSizes, deduplicated, describe_input, sets_a_size
from pmt.exporter.tracing.jagged import fuse_collections
from pmt.exporter.tracing.program import group_lookups, to_program
from pmt.exporter.tracing.redirect import Redirect
from pmt.exporter.tracing.renorms import check_renorms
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
from pmt.serving.signature import CONSTANT, name_of
from pmt.snapshot import identity

aten = torch.ops.aten

Weights = dict[str, Tensor]
Tensors = Sequence[Tensor]

_TEXT_VARIANTS = 4  # more than two, since a hash into a few buckets may give two texts the same


class Traced(NamedTuple):
    program: Program
    weights: Weights  # the dense ones, in the program's order
    signature: dict[str, Any]  # for the manifest
    example: list[Tensor]
    dims: list[Any]  # for each input, its `dynamic_shapes`
    counts: set[int]  # the inputs whose values become sizes
    unrolled: set[tuple[int, int]]  # the sizes that a loop has fixed
    ignores_an_input: bool


def trace(
    model: nn.Module,
    pinned: Copy,
    request: Request,
    dynamic_shapes: Any,
    banks: Sequence[Bank],
    target: Target,
) -> Traced:
    parameters = inspect.signature(model.forward).parameters.values()
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    defaults = {p.name: p.default for p in parameters if isinstance(p.default, CONSTANT)}
    positional = signature.by_name(names, request.args)
    given = dict(**positional, **request.kwargs)
    leaves = signature.leaves(defaults | given)
    paths = [path for path, leaf in signature.leaves(given).items() if isinstance(leaf, Tensor)]
    constants = {name_of(path): leaf for path, leaf in leaves.items() if path not in paths}
    if isinstance(dynamic_shapes, list | tuple):
        dynamic_shapes = dict(zip(given, dynamic_shapes, strict=False))
    # Copies, since torch takes a tensor that is given twice to be the same at every call.
    example = [leaves[path].detach().cpu().contiguous().clone() for path in paths]

    def record(escapes: WatchEscapes, batch_of_one: bool) -> Traced:
        choice = dynamic_shapes, target.bounded, batch_of_one
        dims = [sizes.dynamic_dims(leaves[path], path, *choice) for path in paths]
        (replica, dense), found = _copy(model, pinned, banks), dict[str, Any]()

        def run(dense: Weights, inputs: Tensors, others: Tensors, own: DynamicSizes) -> Any:
            named = replace_leaves(given, dict(zip(paths, inputs, strict=True)).get)
            args = tuple(map(named.pop, positional))
            redirect = Redirect(others[0], banks, target)
            loops, squeezes = sizes.WatchLoops(inputs), GuardSqueezes(target.eager)
            with replica.running(), loops, squeezes, redirect, escapes:
                result = torch.func.functional_call(replica.model, dense, args, named)
            found["unrolled"], found["sizes"], found["redirect"] = loops.fixed, own, redirect
            found["output"], outputs = flatten_output(result)
            found["squeezed"] = squeezes.describe(outputs)
            found["outputs"] = list(map(_describe_output, outputs))
            return tuple(redirect.whole(output, "its caller") for output in outputs)

        exported = _export(run, dense, example, dims, [torch.empty(0, device="cpu")])
        nodes = exported.graph.find_nodes(op="placeholder")[-len(paths) - 1 : -1]
        counts = {number for number, node in enumerate(nodes) if sets_a_size(node)}
        fields = {
            "positional": names,
            "defaults": tree.encode(defaults, "defaults"),
            "constants": tree.encode(constants, "constants"),
            "inputs": list(map(describe_input, map(name_of, paths), nodes, example)),
            "conditions": found["sizes"].conditions(),
            "output": found["output"],
            "outputs": found["outputs"],
            "squeezed": found["squeezed"],
        }
        try:
            check_shapes(fields, *(each.shape for each in example))
        except ValueError as error:
            message = f"the exported program would not take the example: {error}"
            raise UnmetCondition(message) from None
        ignores = escapes.gave_text and _ignores_an_input(exported, nodes)
        _tidy(exported)
        groups = group_lookups(exported.graph_module, found["redirect"].reads, banks)
        weights = _take_weights(exported)
        check_renorms(found["redirect"].norms, list(weights.values()))
        program = to_program(exported.graph_module, groups)
        return Traced(program, weights, fields, example, dims, counts, found["unrolled"], ignores)

    try:
        first = record(escapes := WatchEscapes(0), batch_of_one := True)
    except (AssertionError, ValueError):
        # Tracing fails in several ways if a size of 1 is broadcast, as for one user and many items.
        if dynamic_shapes is not None or not any(each.shape[:1] == (1,) for each in example):
            raise
        first = record(escapes := WatchEscapes(0), batch_of_one := False)
    variants = (record(WatchEscapes(n), batch_of_one) for n in range(1, _TEXT_VARIANTS))
    if escapes.gave_text and (
        (escapes.made_tensor and first.ignores_an_input)
        or not all(_are_alike(first, other) for other in variants)
    ):
        raise Escaped("computes something from the text of a tensor's values, as by hashing it")
    for warning in _fixed_sizes(first, batch_of_one) if dynamic_shapes is None else ():
        warnings.warn(warning, stacklevel=3)
    return first


def _describe_output(output: Tensor) -> dict[str, Any]:
    from torch.fx.experimental.symbolic_shapes import is_concrete_int  # which loads sympy

    shape = [int(size) if is_concrete_int(size) else None for size in output.shape]
    return {"dtype": tree.dtype_name(output.dtype), "shape": shape}


def _copy(model: nn.Module, pinned: Copy, banks: Sequence[Bank]) -> tuple[Replica, Weights]:
    """A copy of the model to trace, and its dense weights.

    Tracing writes to no real tensor, so the copy can share the pinned ones. But a module's own
    `train` or `eval` method may write to them, as when LoRA merges its weights, and gets clones.
    """
    tables = {identity(member.weight) for bank in banks for member in bank.members}
    methods = {(type(module).train, type(module).eval) for module in model.modules()}
    shares = methods == {(nn.Module.train, nn.Module.eval)}
    replica = Replica(
        model,
        lambda t: pinned(t) if shares or identity(t) in tables else pinned(t).detach().clone(),
    )
    fuse_collections(replica.model)
    named = chain(replica.model.named_parameters(), replica.model.named_buffers())
    return replica, {name: t.detach().cpu() for name, t in named if identity(t) not in tables}


def _are_alike(one: Traced, other: Traced) -> bool:
    try:
        torch.testing.assert_close(one.weights, other.weights, rtol=0, atol=0, equal_nan=True)
    except AssertionError:
        return False
    return str([one.program.fields, one.signature]) == str([other.program.fields, other.signature])


def _ignores_an_input(exported: ExportedProgram, inputs: Sequence[fx.Node]) -> bool:
    """Whether no output is computed from the values of some input."""
    needed = set(exported.graph.find_nodes(op="output"))
    for node in reversed(exported.graph.nodes):
        writes = isinstance(node.target, OpOverload) and is_mutable(node.target)
        if (node in needed or writes) and node.target != aten.sym_size.int:
            needed.update(node.all_input_nodes)
    return not needed.issuperset(inputs)


def to_torch_ops(traced: Traced, banks: Sequence[Bank], target: Target) -> ExportedProgram:
    """Trace the program into one that takes (inputs, arrays). This may add to its conditions."""
    entries, conditions = traced.signature["inputs"], traced.signature["conditions"]

    def run(dense: Weights, inputs: Tensors, arrays: Tensors, own: DynamicSizes) -> Any:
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


def _export(
    run: Callable[..., Any], dense: Weights, inputs: Tensors, dims: Sequence[Any], others: Tensors
) -> ExportedProgram:
    """Trace `run(dense, inputs, others, sizes)`. The shapes of the `others` are fixed."""
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    traces: list[SizeFacts] = []

    def follow(dense: Weights, tensors: Tensors) -> Any:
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

    def __init__(self, run: Callable[[Weights, Tensors], Any], dense: Weights) -> None:
        super().__init__()
        self.run = run
        self.names = {name: f"{name.replace('.', '_')}_{i}" for i, name in enumerate(dense)}
        for name, tensor in dense.items():
            self.register_buffer(self.names[name], tensor)

    def forward(self, *tensors: Tensor) -> Any:
        dense = {name: getattr(self, own) for name, own in self.names.items()}
        return self.run(dense, tensors)


def _fixed_sizes(traced: Traced, batch_may_vary: bool) -> Iterator[str]:
    """Warnings of sizes that the program fixes, and that the caller may expect to vary."""
    entries = traced.signature["inputs"]
    for number, dim in sorted(traced.unrolled):
        name, size = entries[number]["name"], entries[number]["example"][dim]
        yield (
            f"the export takes '{name}' only with {size} as its size {dim}, because a loop or a "
            "recurrent layer runs over that size. Pad requests to it, and pass dynamic_shapes "
            "to say that it is meant to be fixed"
        )
    for entry in entries:
        if batch_may_vary and entry["shape"] and isinstance(size := entry["shape"][0], int):
            yield (
                f"the model fixes the first size of '{entry['name']}' at {size}. If it should "
                "vary, write x.shape[0] for len(x), and give an example with at least 2; "
                "if not, pass dynamic_shapes"
            )


def _tidy(exported: ExportedProgram) -> None:
    """Drop what serving does not need."""
    with keeping_signature(exported):
        for graph in graphs_of(exported.graph_module):
            # An op that reshapes in place changes an alias and not its source.
            tags = (getattr(node.target, "tags", ()) for node in graph.nodes if not _is_alias(node))
            reshapes_in_place = any(torch.Tag.inplace_view in each for each in tags)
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
