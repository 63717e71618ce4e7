"""A traced model as JSON: torch's ops, and calls of the `Tables` that run its lookups.

It takes the tables, then the dense weights, then the inputs. Unlike an `ExportedProgram`, it loads
in milliseconds and can be compared with another, so a server can follow a model without stalling.
"""

import pkgutil
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, fx

from pmt.files import tree
from pmt.internals import assert_size, traced_size_assertion
from pmt.serving.lookups import Tables, decode_lookup, is_stacked
from pmt.store.lookup import Lookup

Check = Callable[[Any, str], None]
Groups = Sequence[Sequence[Lookup[str]]]


class Program:
    def __init__(self, fields: dict[str, Any], check: Check | None = None) -> None:
        """`fields` are those of program.json. `check` replaces the assertions on sizes."""
        self.fields = fields
        self.groups = [[decode_lookup(**lookup) for lookup in group] for group in fields["groups"]]
        self.module = module = _decode(fields["steps"], check, self.groups)
        self._forward = module.forward
        nodes = [node for graph in graphs_of(module) for node in graph.nodes]
        self.whole_tables = {node.args[1] for node in nodes if node.target == "whole"}
        self.searched_tables = {node.args[1] for node in nodes if node.target == "search"}

    def bind(self, tables: Tables, weights: Iterable[Tensor]) -> Callable[..., Any]:
        """A function from the inputs to the outputs."""
        return partial(self._forward, _Calls(tables, self.groups), *weights)


class _Calls:
    """A program's first argument. Stored ones call `look_up`, `whole` and `search` by name."""

    def __init__(self, tables: Tables, groups: Groups) -> None:
        self._start, self.whole, self.search = tables.start, tables.whole, tables.search
        # The fields of each lookup that come before its three tensors, and those after them.
        self._groups = [[(each[:1], each[4:]) for each in group] for group in groups]

    def look_up(self, group: int, tensors: Sequence[tuple[Any, ...]]) -> list[Tensor]:
        """`tensors` has the ids, offsets and weights of each lookup in the group."""
        pairs = zip(self._groups[group], tensors, strict=True)
        # Twice as fast as calling `Lookup`, which counts in a small request.
        lookups = [tuple.__new__(Lookup, head + own + tail) for (head, tail), own in pairs]
        return self._start(group, lookups).wait()


def graphs_of(root: fx.GraphModule) -> list[fx.Graph]:
    return [module.graph for module in root.modules() if isinstance(module, fx.GraphModule)]


def _decode(steps: list[Any], check: Check | None, groups: Groups) -> fx.GraphModule:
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
            subgraphs[name] = _decode(parts[0], None, groups)
            nodes.append(graph.create_node("get_attr", name))
        else:
            target, args, kwargs = decode(parts)
            target = (check or _assert) if target is traced_size_assertion else target
            nodes.append(graph.create_node(kind, target, args, kwargs))
    for call in graph.find_nodes(op="call_method", target="look_up"):
        _take_results(call, groups[call.args[1]])
    return fx.GraphModule(subgraphs, graph)


def _take_results(call: fx.Node, lookups: Sequence[Lookup[str]]) -> None:
    """A stored program takes one result for each lookup, and unbinds that of a stacked one.

    Make it index the list that `Pending.wait` gives, which has a result for each stacked table.
    """
    counts = (len(each.tables) if is_stacked(each) else 1 for each in lookups)
    starts = list(accumulate(counts, initial=0))
    for result in list[Any](call.users):
        number = result.args[1]
        result.args = call, starts[number]
        if is_stacked(lookups[number]):
            (unbind,) = result.users
            for part in list(unbind.users):
                part.args = call, starts[number] + part.args[1]
            call.graph.erase_node(unbind)
            call.graph.erase_node(result)


def _assert(condition: bool, message: str) -> None:
    """Unlike the op that it stands for, this teaches the condition to a trace of the program."""
    if condition is not True:
        assert_size(condition, lambda: message)
