"""The live side of a checkpoint: a model and its optimizers, by names that no wrapper changes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from pmt.internals import COMPILED_MODULE, children_of
from pmt.optim.base import FusedOptimizer
from pmt.store.base import Store
from pmt.tensor import ManagedTensor, table_of

Optimizers = Optimizer | Sequence[Optimizer] | None


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside the wrappers of data parallelism and torch.compile."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be an nn.Module, not a {type(model).__name__}")
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(model.module)
    compiled = children_of(model).get(COMPILED_MODULE)
    return model if compiled is None else unwrap(compiled)


def plain_name(name: str) -> str:
    """A state_dict key without the level that torch.compile adds to a submodule."""
    return name.replace(f"{COMPILED_MODULE}.", "")


def as_list(optimizer: Optimizers) -> list[Optimizer]:
    if optimizer is None:
        return []
    optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
    for each in optimizers:
        # TorchRec's keyed wrappers are Optimizers, but their state_dict has another form.
        if not isinstance(each, Optimizer) or hasattr(each, "save_param_groups"):
            raise TypeError(
                f"expected an optimizer or a list of them, not a {type(each).__name__}; "
                "pass the optimizers that it holds"
            )
    return optimizers


def parameter_names(model: nn.Module, optimizer: Optimizer) -> list[list[str]]:
    """The names of each group's parameters. A tied parameter goes by its first name."""
    names = {id(p): plain_name(name) for name, p in model.named_parameters()}
    groups = [group["params"] for group in optimizer.param_groups]
    for p in (p for group in groups for p in group if id(p) not in names):
        raise ValueError(
            f"the optimizer has a parameter of shape {list(p.shape)} that is not in the model; "
            "pass a module that holds all of them, such as an nn.ModuleDict"
        )
    return [[names[id(p)] for p in group] for group in groups]


def state_of(optimizer: Optimizer) -> dict[str, Any]:
    """Its state_dict, without the state that pmt's would first make for parameters that lack it."""
    makes_state = type(optimizer).state_dict is FusedOptimizer.state_dict
    return Optimizer.state_dict(optimizer) if makes_state else optimizer.state_dict()


def identity(weight: Tensor) -> int:
    """What all aliases of a table have in common."""
    return id(table_of(weight) if isinstance(weight, ManagedTensor) else weight)


def stores_of(values: Iterable[Any]) -> list[Store]:
    """The stores of the managed tensors among values, in an order that all trainers share."""
    stores = (table_of(value).store for value in values if isinstance(value, ManagedTensor))
    return list({id(store): store for store in stores}.values())
