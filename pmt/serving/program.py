"""A traced model as JSON: torch's ops, and calls of the `Tables` that run its lookups.

It takes the tables, then the dense weights, then the inputs. Unlike an `ExportedProgram`, it loads
in milliseconds and can be compared with another, so a server can follow a model without stalling.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from pmt.errors import Error
from pmt.files import tree
from pmt.internals import HigherOrderOperator, OpOverload, assert_size, traced_size_assertion
from pmt.serving.grouping import graphs_of
from pmt.serving.lookups import Lookup

Check = Callable[[Any, str], None]


class Program:
    def __init__(self, fields: dict[str, Any], check: Check | None = None) -> None:
        """`check` takes the place of the assertions on sizes."""
        self.fields = fields
        self.groups = [[Lookup(**lookup) for lookup in group] for group in fields["groups"]]
        module = _decode(fields["steps"], check)
        self.run = module.forward
        nodes = (node for graph in graphs_of(module) for node in graph.nodes)
        self.whole_tables = {node.args[1] for node in nodes if node.target == "whole"}

    @classmethod
    def of(cls, module: fx.GraphModule, groups: Sequence[Sequence[Lookup]]) -> Program:
        lookups = [[lookup._asdict() for lookup in group] for group in groups]
        return cls({"groups": lookups, "steps": _encode(module)})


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


def _decode(steps: list[Any], check: Check | None) -> fx.GraphModule:
    graph, nodes, subgraphs = fx.Graph(), list[fx.Node](), {}
    decode = partial(
        tree.decode,
        step=nodes.__getitem__,
        device=torch.device,
        complex=complex,
        named=pkgutil.resolve_name,
    )
    for kind, *parts in steps:
        name = f"step{len(nodes)}"
        if kind == "input":
            nodes.append(graph.placeholder(name))
        elif kind == "graph":
            subgraphs[name] = _decode(parts[0], None)
            nodes.append(graph.create_node("get_attr", name))
        else:
            target, args, kwargs = decode(parts)
            target = (check or _assert) if target is traced_size_assertion else target
            nodes.append(graph.create_node(kind, target, args, kwargs))
    return fx.GraphModule(subgraphs, graph)


def _assert(condition: bool, message: str) -> None:
    """Unlike the op that it stands for, this teaches the condition to a trace of the program."""
    if condition is not True:
        assert_size(condition, lambda: message)
