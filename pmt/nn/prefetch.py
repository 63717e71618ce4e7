"""Telling a storage which rows a later lookup will need."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pmt.internals import eager, parameters_of, without_overrides
from pmt.nn.collection import EmbeddingBagCollection
from pmt.nn.jagged import is_torchrec, positions_of
from pmt.nn.sequences import EmbeddingCollection
from pmt.store.base import Store, Table
from pmt.tensor import is_table, table_of

_Features = list[tuple[str, Any]]  # each one's name and module


@eager
def prefetch(module: nn.Module, *args: Any, **kwargs: Any) -> None:
    """Start to read the rows of a later lookup from `pmt.Disk`, and return without waiting.

    Call it a batch ahead, so that the reads overlap the present step. It is only a hint: it changes
    no result, does nothing on other storages, and leaves bad ids for the lookup to refuse.

    Args:
        module: An `Embedding`, an `EmbeddingBag` or a collection, of pmt, torch or TorchRec.
        *args: The arguments that it will be called with.
        **kwargs: Likewise.

    Raises:
        TypeError: If `module` is none of those, or has no argument.

    Example:
        >>> items = pmt.Embedding(2**40, 8, storage=pmt.Disk("rows", lazy=True))
        >>> pmt.prefetch(items, torch.tensor([5, 2**39]))
    """
    features = _features_of(module)
    if not (given := [*args, *(kwargs[name] for name in _ARGUMENTS if name in kwargs)]):
        raise TypeError("prefetch needs the ids that the module will be called with")
    if not any(tables := [_table_to_prefetch(own) for _, own in features]):
        return
    by_store: dict[Store, list[tuple[Table, Tensor]]] = defaultdict(list)
    with without_overrides(), contextlib.suppress(KeyError):
        for table, ids in zip(tables, _ids_of(module, features, *given), strict=False):
            if table and _are_integers(ids):
                ids = ids.reshape(-1).to("cpu", torch.int64)
                by_store[table.store].append((table, ids[(ids >= 0) & (ids < table.spec.rows)]))
    for store, own in by_store.items():
        store.prefetch(*zip(*own, strict=True))


_ARGUMENTS = "input", "ids", "features", "offsets"  # of the modules' `forward`


def _are_integers(ids: Any) -> bool:
    is_plain = type(ids) is Tensor and ids.layout == torch.strided and not ids.is_nested
    return is_plain and ids.dtype in (torch.int64, torch.int32) and not ids.is_meta


def _table_to_prefetch(module: nn.Module) -> Table | None:
    weight = parameters_of(module).get("weight")
    return table_of(weight) if is_table(weight) and table_of(weight).store.prefetches else None


def _features_of(module: Any) -> _Features:
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return [("", module)]
    if isinstance(module, EmbeddingBagCollection):
        return [(name, module.embedding_bags[table]) for name, table in module.features.items()]
    if isinstance(module, EmbeddingCollection):
        return [(name, module.embeddings[table]) for name, table in module.features.items()]
    if is_torchrec(module, "EmbeddingBagCollection"):
        return _configured(module.embedding_bag_configs(), module.embedding_bags)
    if is_torchrec(module, "EmbeddingCollection"):
        return _configured(module.embedding_configs(), module.embeddings)
    raise TypeError(
        f"prefetch takes an embedding module or a collection, not a {type(module).__name__}; "
        "call it for each of those in the model, with that one's ids"
    )


def _configured(configs: Iterable[Any], modules: Any) -> _Features:
    return [(name, modules[each.name]) for each in configs for name in each.feature_names]


def _ids_of(
    module: Any, features: _Features, ids: Any, offsets: Any = None, *_: Any
) -> Sequence[Any]:
    """Each feature's ids, or fewer if the input is bad."""
    names = [name for name, _ in features]
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return [ids]
    if isinstance(ids, Mapping):
        keys, by_key = list(ids), list(ids.values())
    elif hasattr(ids, "length_per_key"):
        keys, by_key = list(ids.keys()), ids.values().split(ids.length_per_key())
    elif all(_are_integers(x) and x.dim() == 1 for x in (ids, offsets)):
        starts = offsets[:: max(1, (len(offsets) - 1) // len(names))].tolist()
        return [ids[start:stop] for start, stop in itertools.pairwise(starts)]
    else:
        return []
    return [by_key[at] for at in positions_of(keys, names, "the input")]
