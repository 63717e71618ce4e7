"""The live side of a checkpoint: optimizers, stores, and layers under `fully_shard`."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from pmt.internals import pytree
from pmt.snapshot import plain_name
from pmt.store.base import Store
from pmt.tensor import ManagedTensor, table_of

Optimizers = Optimizer | Sequence[Optimizer] | None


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


def stores_of(values: Iterable[Any]) -> list[Store]:
    """The stores of the managed tensors among values, in an order that all trainers share."""
    stores = (table_of(value).store for value in values if isinstance(value, ManagedTensor))
    return list({id(store): store for store in stores}.values())


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # which takes long to import
    return module is not None and isinstance(value, module.DTensor)


def gathered(tree: Any) -> Any:
    """Nested values with each DTensor made whole. All ranks call this together."""
    wholes: dict[int, Tensor] = {}

    def whole(value: Any) -> Tensor:
        if id(value) not in wholes:  # so that tied tensors stay tied
            wholes[id(value)] = value.detach().full_tensor()
        return wholes[id(value)]

    if not any(map(is_dtensor, pytree.tree_leaves(tree))):
        return tree
    return pytree.tree_map_only(is_dtensor, whole, tree)


def distributed_like(target: Any, whole: Any) -> Any:
    """This rank's part of a whole tensor, if `target` is a DTensor of its shape."""
    if not is_dtensor(target) or not isinstance(whole, Tensor) or whole.shape != target.shape:
        return whole
    from torch.distributed.tensor import distribute_tensor

    mesh, placements = target.device_mesh, target.placements
    return distribute_tensor(whole.clone(), mesh, placements, src_data_rank=None)
