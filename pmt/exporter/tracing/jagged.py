"""Tracing TorchRec's own collections as pmt's."""

import sys
from functools import partial
from typing import Any

from torch import nn

from pmt.errors import Error
from pmt.nn.collection import pool_features
from pmt.nn.embedding import only_looks_up
from pmt.nn.jagged import by_feature, in_order, is_torchrec


def fuse_collections(model: nn.Module) -> None:
    """Give TorchRec's own collections pmt's lookups. This changes `model`, so pass a copy.

    TorchRec turns each feature's length into a Python number, which takes half a second to trace.
    Rows need those numbers too, but not the offsets and checks that TorchRec computes with them.
    """
    for module in model.modules():
        if is_torchrec(module, "EmbeddingBagCollection") and _is_unmodified(module):
            module.forward = partial(_pooled, module)
        elif is_torchrec(module, "EmbeddingCollection") and _has_own_forward(module):
            module.forward = partial(_unpooled, module)


def _has_own_forward(collection: Any) -> bool:
    own = sys.modules["torchrec"].EmbeddingCollection.forward
    return getattr(collection.forward, "__func__", None) is own


def _is_unmodified(collection: Any) -> bool:
    bags = list(collection.embedding_bags.values())
    return (
        type(collection) is sys.modules["torchrec"].EmbeddingBagCollection
        and "forward" not in vars(collection)
        and all(only_looks_up(bag, nn.EmbeddingBag) for bag in bags)
        and len({(bag.mode, bag.weight.dtype) for bag in bags}) == 1
    )


def _pooled(collection: Any, features: Any) -> Any:
    configs = collection.embedding_bag_configs()
    bags = [collection.embedding_bags[c.name] for c in configs for _ in c.feature_names]
    ids, offsets, scales = in_order(features, [name for c in configs for name in c.feature_names])
    if collection.is_weighted() and scales is None:
        raise Error("the collection has is_weighted=True, but the KeyedJaggedTensor has no weights")
    scales = scales if collection.is_weighted() else None
    pooled = pool_features([bag.weight for bag in bags], ids, offsets, scales, bags[0].mode)
    dims = [bag.embedding_dim for bag in bags]
    return sys.modules["torchrec"].KeyedTensor(collection._embedding_names, dims, pooled.float())


def _unpooled(collection: Any, features: Any) -> dict[str, Any]:
    configs, results = collection.embedding_configs(), {}
    modules = [collection.embeddings[c.name] for c in configs for _ in c.feature_names]
    names = [name for own in collection.embedding_names_by_table() for name in own]
    parts = by_feature(features, [name for c in configs for name in c.feature_names])
    for name, module, ids, lengths in zip(names, modules, *parts, strict=True):
        rows, weights = module(input=ids).float(), ids if collection.need_indices() else None
        results[name] = sys.modules["torchrec"].JaggedTensor(rows, weights, lengths)
    return results
