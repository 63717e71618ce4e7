"""Gathering a graph's lookups into groups, each of which is one call of the `Tables`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from operator import getitem
from typing import Any, TypeVar

import torch
from torch import fx

from pmt.internals import OpOverload, is_mutable
from pmt.serving.lookups import Lookup, look_up

aten = torch.ops.aten
T = TypeVar("T")


def graphs_of(root: fx.GraphModule) -> list[fx.Graph]:
    return [module.graph for module in root.modules() if isinstance(module, fx.GraphModule)]


def grouped(items: Iterable[T], key: Callable[[T], Any]) -> dict[Any, list[T]]:
    groups: dict[Any, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def group_lookups(
    root: fx.GraphModule, lookups: Sequence[Lookup], banks: Mapping[str, Hashable]
) -> list[list[Lookup]]:
    """Replace the `look_up` ops, and give the groups. `banks` has the bank of each table."""

    def kin(node: Any) -> Hashable:
        """Single rows of one bank, for ids of one shape, are read as a stack."""
        (kind, (table, *_), *_), ids = lookups[node.args[1]], node.args[2]
        return (banks[table], str(ids.meta["val"].shape)) if kind == "rows" else node

    groups: list[list[Lookup]] = []
    for graph in graphs_of(root):
        for node in graph.find_nodes(op="call_function", target=look_up):
            tables, number = node.args[:2]
            if lookups[number].kind == "whole":
                node.op, node.target = "call_method", "whole"
                node.args = tables, *lookups[number].tables
        for nodes, followers, barrier in list(_independent_runs(graph)):
            families = list(grouped(nodes, kin).values())
            with graph.inserting_before(barrier):
                _call_once(graph, len(groups), families)
            groups.append([_joined([lookups[n.args[1]] for n in each]) for each in families])
            for node in followers:
                barrier.prepend(node)
        for node in graph.find_nodes(op="call_function", target=look_up):
            graph.erase_node(node)
        for node in graph.find_nodes(op="call_function", target=aten.select.int):
            if not node.users:
                graph.erase_node(node)
    return groups


def _joined(family: Sequence[Lookup]) -> Lookup:
    return family[0] if len(family) == 1 else Lookup("stack", [each.tables[0] for each in family])


def _call_once(graph: fx.Graph, group: int, families: Sequence[Sequence[Any]]) -> None:
    arguments = [
        (_stack(graph, [node.args[2] for node in each]), None, None)
        if len(each) > 1
        else each[0].args[2:5]
        for each in families
    ]
    results = graph.call_method("look_up", (families[0][0].args[0], group, arguments))
    for place, family in enumerate(families):
        result = graph.call_function(getitem, (results, place))
        if len(family) == 1:
            family[0].replace_all_uses_with(result)
            continue
        parts = graph.call_function(aten.unbind.int, (result,))
        for number, node in enumerate(family):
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
    """Lookups that need none of each other, the nodes that use them, and how far all can wait."""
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
