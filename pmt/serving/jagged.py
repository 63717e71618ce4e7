"""TorchRec's classes, recognised without importing TorchRec."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

from torch import nn

from pmt.internals import has_forward_hooks
from pmt.nn.collection import in_order, pool_features


def is_torchrec(value: Any, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get("torchrec"), name, ()))


def fuse_collections(model: nn.Module) -> None:
    """Give TorchRec's own collections pmt's single lookup. The caller undoes this after tracing.

    Theirs makes a Python number of each feature's length, which takes half a second to trace.
    """
    for module in model.modules():
        if is_torchrec(module, "EmbeddingBagCollection") and _is_stock(module):
            module.forward = partial(_forward, module)


def _is_stock(collection: Any) -> bool:
    bags = list(collection.embedding_bags.values())
    return (
        type(collection) is sys.modules["torchrec"].EmbeddingBagCollection
        and len({(bag.mode, bag.weight.dtype) for bag in bags}) == 1
        and all(bag.padding_idx is None and bag.max_norm is None for bag in bags)
        and not any(map(has_forward_hooks, bags))
    )


def _forward(collection: Any, features: Any) -> Any:
    configs = collection.embedding_bag_configs()
    bags = [collection.embedding_bags[c.name] for c in configs for _ in c.feature_names]
    ids, offsets, scales = in_order(features, [name for c in configs for name in c.feature_names])
    scales = scales if collection.is_weighted() else None
    pooled = pool_features([bag.weight for bag in bags], ids, offsets, scales, bags[0].mode)
    dims = [bag.embedding_dim for bag in bags]
    return sys.modules["torchrec"].KeyedTensor(collection._embedding_names, dims, pooled.float())
