"""The lookups of a traced model, each as one opaque op, and how they are gathered into groups."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor, fx

from pmt.internals import OpOverload, is_mutable

BAD_ID = "an id is out of range"
BAD_OFFSETS = "offsets must start at 0, never decrease, and fit the number of ids"


class Lookup(NamedTuple):
    """What is fixed about a lookup.

    "rows" takes ids of any shape, "bags" what `F.embedding_bag` takes, and "features" what a
    collection does. "whole" takes nothing, and gives the table as a matrix.
    """

    kind: Literal["rows", "bags", "features", "whole"]
    tables: Sequence[str]  # one for each feature
    mode: str = "sum"
    padding_idx: int | None = None
    include_last_offset: bool = False


Arguments = Sequence[Any]
"""A lookup's ids, offsets and per-sample weights, each of which may be None."""


class Tables(Protocol):
    """What a program takes as its first argument, to run its lookups."""

    def look_up(self, group: int, arguments: Sequence[Arguments]) -> list[Tensor]:
        """The result of each lookup in a group."""

    def whole(self, table: str) -> Tensor: ...


def bad_id(table: str, rows: int) -> str:
    return f"{BAD_ID} for table '{table}' ({rows} rows)"


# `tables` is an empty tensor that stands for the `Tables`. The op has shapes, and no kernel.
_library = torch.library.Library("pmt", "FRAGMENT")
_library.define(
    "look_up(Tensor tables, int number, Tensor? ids, Tensor? offsets, Tensor? weights, "
    "SymInt[] shape, ScalarType dtype) -> Tensor"
)
_library.impl("look_up", lambda tables, *rest: tables.new_empty(rest[-2], dtype=rest[-1]), "Meta")
look_up = torch.ops.pmt.look_up.default


def graphs_of(root: fx.GraphModule) -> list[fx.Graph]:
    return [module.graph for module in root.modules() if isinstance(module, fx.GraphModule)]


def group_lookups(root: fx.GraphModule, lookups: Sequence[Lookup]) -> list[list[Lookup]]:
    """Turn the graph's `look_up` ops into calls of `Tables`, as few as can be. Gives the groups."""
    groups: list[list[Lookup]] = []
    for graph in graphs_of(root):
        for node in graph.find_nodes(op="call_function", target=look_up):
            tables, number = node.args[:2]
            if lookups[number].kind == "whole":
                node.op, node.target = "call_method", "whole"
                node.args = tables, *lookups[number].tables
        for nodes, followers, barrier in list(_independent_runs(graph)):
            with graph.inserting_before(barrier):
                arguments = nodes[0].args[0], len(groups), [node.args[2:5] for node in nodes]
                results = graph.call_method("look_up", arguments)
                groups.append([lookups[node.args[1]] for node in nodes])
                for place, node in enumerate(nodes):
                    node.replace_all_uses_with(
                        graph.call_function(operator.getitem, (results, place))
                    )
            for node in followers:
                barrier.prepend(node)
        for node in graph.find_nodes(op="call_function", target=look_up):
            graph.erase_node(node)
    return groups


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
