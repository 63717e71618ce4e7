"""Giving values to the tables of a model that was built on the meta device."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pmt.internals import version_of
from pmt.nn.jagged import is_torchrec


def count_writes(weight: Tensor) -> int:
    """A meta tensor has no values, but it counts the writes that do not go through `.data`."""
    return 0 if weight.is_inference() else version_of(weight)


@torch.no_grad()
def initialise(model: nn.Module, unset: Mapping[str, tuple[Any, int]]) -> None:
    """`unset` has, by name, each module whose weight was meta, and that weight's `count_writes`."""
    configs = dict(_torchrec_tables(model))
    lost = []
    for name, (module, writes) in unset.items():
        start = count_writes(module.weight)
        module.reset_parameters()
        repeated = count_writes(module.weight) - start
        if module in configs:
            collection, config = configs[module]
            config.init_fn(module.weight)
            if is_torchrec(collection, "EmbeddingCollection"):  # only it runs `init_fn` on meta
                repeated = count_writes(module.weight) - start
            collection._device = module.weight.device  # or its `reset_parameters` does nothing
        if writes > repeated:
            lost.append(name or "the model")
    if lost:
        warnings.warn(
            f"the weights of {lost} were initialised again on the meta device, which keeps no "
            "values, and now have those of reset_parameters(); initialise them after pmt.manage",
            stacklevel=4,
        )


def _torchrec_tables(model: nn.Module) -> Iterator[tuple[nn.Module, tuple[Any, Any]]]:
    """Each module that a TorchRec collection owns, with that collection and the module's config."""
    collection: Any
    for collection in model.modules():
        if is_torchrec(collection, "EmbeddingBagCollection"):
            modules, configs = collection.embedding_bags, collection.embedding_bag_configs()
        elif is_torchrec(collection, "EmbeddingCollection"):
            modules, configs = collection.embeddings, collection.embedding_configs()
        else:
            continue
        yield from ((modules[config.name], (collection, config)) for config in configs)
