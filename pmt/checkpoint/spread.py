"""Dense layers that `fully_shard` has spread over the ranks. A checkpoint holds them whole."""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor

from pmt.internals import pytree


def is_spread(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # which takes long to import
    return module is not None and isinstance(value, module.DTensor)


def gathered(tree: Any) -> Any:
    """A copy of some nested values with whole tensors. All ranks call this together."""
    wholes: dict[int, Tensor] = {}

    def whole(value: Any) -> Tensor:
        if id(value) not in wholes:  # so that ties stay ties
            wholes[id(value)] = value.detach().full_tensor()
        return wholes[id(value)]

    if not any(map(is_spread, pytree.tree_leaves(tree))):
        return tree
    return pytree.tree_map_only(is_spread, whole, tree)


def like(model: Any, whole: Any) -> Any:
    """This rank's part of a whole tensor, if `model` is spread and has its shape."""
    if not is_spread(model) or not isinstance(whole, Tensor) or whole.shape != model.shape:
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole.clone(), model.device_mesh, model.placements, src_data_rank=None)
