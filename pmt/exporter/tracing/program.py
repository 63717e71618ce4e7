"""Turning a traced graph into a `Program`, whose independent lookups share one call."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from operator import getitem
from typing import Any, TypeVar

import torch
from torch import Tensor, fx

from pmt.errors import Error
from pmt.exporter.banks import Bank
from pmt.files import tree
from pmt.internals import HigherOrderOperator, OpOverload, is_mutable
from pmt.serving.lookups import encode_lookup
from pmt.serving.program import Groups, Program, graphs_of
from pmt.store.lookup import Lookup

aten = torch.ops.aten
T = TypeVar("T")

Read = Lookup[str] | str
"""A lookup without its tensors, or the name of a table that is read whole."""

# One read in a trace, by its `number`. `tables` is an empty tensor that stands for the `Tables`.
# The op has shapes, and no kernel.
_library = torch.library.Library("pmt", "FRAGMENT")
_library.define(
    "look_up(Tensor tables, int number, Tensor? ids, Tensor? offsets, Tensor? weights, "
    "SymInt[] shape, ScalarType dtype) -> Tensor"
)
_library.impl("look_up", lambda tables, *rest: tables.new_empty(rest[-2], dtype=rest[-1]), "Meta")
look_up = torch.ops.pmt.look_up.default

# A call of `Tables.search`, whose scores have that `dtype`.
_library.define(
    "search(Tensor tables, str table, Tensor queries, int k, Tensor exclude, ScalarType dtype) "
    "-> (Tensor, Tensor)"
)


def _search_shapes(
    tables: Tensor, table: str, queries: Tensor, k: int, exclude: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    shape = queries.shape[0], k
    return tables.new_empty(shape, dtype=dtype), tables.new_empty(shape, dtype=torch.int64)


_library.impl("search", _search_shapes, "Meta")
search = torch.ops.pmt.search.default


def grouped(items: Iterable[T], key: Callable[[T], Any]) -> dict[Any, list[T]]:
    groups: dict[Any, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def group_lookups(root: fx.GraphModule, reads: Sequence[Read], banks: Sequence[Bank]) -> Groups:
    """Replace the `look_up` and `search` ops, and give the groups."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    bank_of = {member.name: bank for bank in banks for member in bank.members}
    lookups = {number: each for number, each in enumerate(reads) if not isinstance(each, str)}

    def stack_of(node: Any) -> Hashable:
        """Lookups of rows in one bank, with ids of one shape, become one lookup."""
        lookup, shape = lookups[node.args[1]], node.args[2].meta["val"].shape
        # ExecuTorch cannot order the strides of a stack whose sizes depend on the data.
        stacks = lookup.mode == "rows" and not free_unbacked_symbols(shape)
        return (bank_of[lookup.tables[0]], str(shape)) if stacks else node

    def joined(stack: Sequence[Any]) -> Lookup[str]:
        own = [lookups[node.args[1]] for node in stack]
        return own[0]._replace(tables=[name for each in own for name in each.tables])

    groups: list[list[Lookup[str]]] = []
    for graph in graphs_of(root):
        for node in graph.find_nodes(op="call_function", target=look_up):
            tables, number = node.args[:2]
            if number not in lookups:
                node.op, node.target, node.args = "call_method", "whole", (tables, reads[number])
        for node in graph.find_nodes(op="call_function", target=search):
            node.op, node.target, node.args = "call_method", "search", node.args[:-1]
        for nodes, followers, barrier in list(_independent_runs(graph)):
            stacks = list(grouped(nodes, stack_of).values())
            with graph.inserting_before(barrier):
                _call_once(graph, len(groups), stacks)
            groups.append(list(map(joined, stacks)))
            for node in followers:
                barrier.prepend(node)
        for node in graph.find_nodes(op="call_function", target=look_up):
            graph.erase_node(node)
        for node in graph.find_nodes(op="call_function", target=aten.select.int):
            if not node.users:
                graph.erase_node(node)
    return groups


def _call_once(graph: fx.Graph, group: int, stacks: Sequence[Sequence[Any]]) -> None:
    arguments = [
        (_stack(graph, [node.args[2] for node in each]), None, None)
        if len(each) > 1
        else each[0].args[2:5]
        for each in stacks
    ]
    results = graph.call_method("look_up", (stacks[0][0].args[0], group, arguments))
    for position, stack in enumerate(stacks):
        result = graph.call_function(getitem, (results, position))
        if len(stack) == 1:
            stack[0].replace_all_uses_with(result)
            continue
        parts = graph.call_function(aten.unbind.int, (result,))
        for number, node in enumerate(stack):
            node.replace_all_uses_with(graph.call_function(getitem, (parts, number)))


def _stack(graph: fx.Graph, nodes: Sequence[Any]) -> fx.Node:
    """Neighbouring columns of one tensor, as in `ids[:, field]`, are stacked already."""
    if all(node.target == aten.select.int for node in nodes):
        source, dim, first = nodes[0].args
        if isinstance(first, int) and first >= 0:
            columns = [(source, dim, first + number) for number in range(len(nodes))]
            if [node.args for node in nodes] == columns:
                own = graph.call_function(aten.narrow.default, (source, dim, first, len(nodes)))
                return graph.call_function(aten.movedim.int, (own, dim, 0))
    return graph.call_function(aten.stack.default, (list(nodes),))


def _independent_runs(graph: fx.Graph) -> Iterator[tuple[list[Any], list[fx.Node], fx.Node]]:
    """Yield independent lookups, the nodes that use them, and the node that all must precede."""
    waiting: dict[fx.Node, None] = {}
    for node in graph.nodes:
        depends = any(each in waiting for each in node.all_input_nodes)
        if waiting and (_is_barrier(node) or (depends and node.target == look_up)):
            lookups = [each for each in waiting if each.target == look_up]
            yield lookups, [each for each in waiting if each.target != look_up], node
            waiting, depends = {}, False
        if depends or node.target == look_up:
            waiting[node] = None


def _is_barrier(node: fx.Node) -> bool:
    """Whether it ends the graph or may write to a tensor, as anything in a subgraph may."""
    if isinstance(node.target, OpOverload):
        return is_mutable(node.target)
    return node.op == "output" or any(each.op == "get_attr" for each in node.all_input_nodes)


def to_program(module: fx.GraphModule, groups: Groups) -> Program:
    lookups = [list(map(encode_lookup, group)) for group in groups]
    return Program({"groups": lookups, "steps": _encode(module)})


def _encode(module: fx.GraphModule) -> list[Any]:
    numbers = {node: number for number, node in enumerate(module.graph.nodes)}

    def other(value: Any, where: str) -> Any:
        if isinstance(value, fx.Node):
            return {"step": numbers[value]}
        if isinstance(value, torch.device):
            return {"device": str(value)}
        if isinstance(value, complex):
            return {"complex": repr(value)}
        return {"named": _name_of(value)}

    def step(node: fx.Node) -> list[Any]:
        if node.op == "placeholder":
            return ["input"]
        if node.op == "get_attr":
            return ["graph", _encode(getattr(module, str(node.target)))]
        target, args, kwargs = tree.encode([node.target, node.args, node.kwargs], node.name, other)
        return [node.op, target, args, kwargs]

    return list(map(step, numbers))


def _name_of(value: Any) -> str:
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return str(value).replace(".", ":")
    if isinstance(value, OpOverload | HigherOrderOperator):
        if value.namespace not in ("aten", "prims", "quantized", "higher_order"):
            raise Error(
                f"the model calls {value}, which is not part of torch; "
                "an export must run with torch alone"
            )
        return f"torch:ops.{value.namespace}.{value.__name__}"
    return f"{value.__module__}:{value.__name__}"
