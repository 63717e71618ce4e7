"""Many tables behind one lookup."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pmt.errors import Error
from pmt.internals import (
    call_outside_graph,
    children_of,
    function_mode_is_active,
    inlined_or_eager,
    weights_of,
)
from pmt.nn.embedding import EmbeddingBag
from pmt.nn.jagged import in_order
from pmt.store.bags import as_integers, check_weights, checked_offsets
from pmt.store.base import Store
from pmt.store.lookup import Lookup
from pmt.tensor import table_of
from pmt.tensor.deferring import look_up_one
from pmt.tensor.graph import fits_in_graph, look_up_in_graph
from pmt.tensor.lookup import in_one_store, left_to_torch, refuse_tracing
from pmt.tensor.tensor import fetch


class EmbeddingBagCollection(nn.Module):
    """Pools several features in one kernel launch, or in one message to each shard.

    Rows start standard normal. A table's weight is `embedding_bags[name].weight`, and the
    collection takes no option from that module.

    Args:
        tables: Each table's (rows, dim), by its name.
        features: Each feature's table. By default each table has one feature of the same name. To
            send one key of a `KeyedJaggedTensor` into several tables, name those features
            "key@table", as TorchRec does.
        mode: "sum", "mean" or "max", for all tables.
        dtype: The rows' dtype.
        storage: Where the rows live, `pmt.Host()` by default.

    Raises:
        ValueError: For an unknown mode, a bad table name, or a feature whose table is not given.
        pmt.Error: If a table does not fit in its storage, and from a call with bad offsets.
        IndexError: From a call with an id that is out of range.

    Example:
        >>> tables = pmt.EmbeddingBagCollection({"user": (100, 4), "item": (500, 8)})
        >>> ids = torch.tensor([7, 9, 41, 42, 43])  # users [7], [9]; items [41, 42], [43]
        >>> tables(ids, torch.tensor([0, 1, 2, 4, 5])).shape
        torch.Size([2, 12])
    """

    def __init__(
        self,
        tables: Mapping[str, tuple[int, int]],
        features: Mapping[str, str] | None = None,
        mode: str = "sum",
        dtype: torch.dtype = torch.float32,
        storage: Store | None = None,
    ) -> None:
        super().__init__()
        if mode not in ("sum", "mean", "max"):
            raise ValueError(f"mode must be 'sum', 'mean' or 'max', not {mode!r}")
        self.features, self.mode = checked_features(tables, features), mode
        options: Any = {"mode": mode, "include_last_offset": True, "dtype": dtype}
        self.embedding_bags = modules_for(tables, partial(EmbeddingBag, **options, storage=storage))

    def forward(
        self, ids: Any, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Any:
        """Give [batch, sum of the features' dims].

        `ids` holds every bag of the first feature, then every bag of the second, and so on, and
        `offsets` has features * batch + 1 entries. Or pass TorchRec's `KeyedJaggedTensor` alone,
        and get a `KeyedTensor`; its weights and its `inverse_indices` are used if it has them.
        The result has the tables' dtype, to which float32 `per_sample_weights` are converted.
        """
        bags = children_of(self.embedding_bags)
        for name, bag in bags.items():
            if bag.padding_idx is not None or bag.max_norm is not None:
                raise Error(
                    f"table {name!r} has padding_idx or max_norm, which a collection does not "
                    "apply; look it up with a pmt.EmbeddingBag of its own"
                )
        weights = weights_of([bags[name] for name in self.features.values()])
        if offsets is not None:
            return self._pool(weights, ids, offsets, per_sample_weights)
        if not hasattr(ids, "inverse_indices_or_none") or per_sample_weights is not None:
            raise TypeError("expected ids and offsets, or a KeyedJaggedTensor alone")
        from torchrec.sparse.jagged_tensor import KeyedTensor

        pooled = self._pool(weights, *in_order(ids, list(self.features)))
        dims = [weight.shape[1] for weight in weights]
        return KeyedTensor(list(self.features), dims, pooled)

    def _pool(
        self, weights: Sequence[Tensor], ids: Tensor, offsets: Tensor, scales: Tensor | None
    ) -> Any:
        if scales is not None and scales.dtype is torch.float32 is not weights[0].dtype:
            scales = scales.to(weights[0].dtype)
        return pool_features(weights, ids, offsets, scales, self.mode)

    def extra_repr(self) -> str:
        return f"features={self.features}, mode={self.mode!r}"


def checked_features(tables: Mapping[str, Any], given: Mapping[str, str] | None) -> dict[str, str]:
    """A collection's table for each feature."""
    features = {name: name for name in tables} if given is None else dict(given)
    if not features:
        raise ValueError("a collection needs at least one table and one feature")
    for feature, name in features.items():
        if name not in tables:
            raise ValueError(f"feature {feature!r} uses table {name!r}, which is not given")
    return features


def modules_for(tables: Mapping[str, tuple[int, int]], make: Callable[..., Any]) -> nn.ModuleDict:
    """A collection's module for each table, which `make(rows, dim)` gives."""
    modules = nn.ModuleDict()
    for name, (rows, dim) in tables.items():
        if not name or "." in name:
            raise ValueError(f"a table's name cannot be empty or hold a dot, as {name!r} does")
        children_of(modules)[name] = module = make(rows, dim)
        table_of(module.weight).rename(name)
    return modules


@inlined_or_eager
def pool_features(
    weights: Sequence[Any], ids: Tensor, offsets: Tensor, scales: Tensor | None, mode: Any
) -> Any:
    """The collection's lookup, with one weight for each feature. Export replaces it as a whole."""
    if torch.compiler.is_dynamo_compiling():
        if fits_in_graph(lookup := Lookup(weights, ids, offsets, scales, mode)):
            return look_up_in_graph(lookup)
        return call_outside_graph(pool_features, weights, ids, offsets, scales, mode)
    if function_mode_is_active():
        arguments = weights, ids, offsets, scales, mode
        return torch.overrides.handle_torch_function(pool_features, weights, *arguments)
    if in_one_store(weights) and not left_to_torch(weights[0]):
        return look_up_one(Lookup(weights, ids, offsets, scales, mode))
    refuse_tracing()
    as_integers("ids", fetch(ids))
    ends, _ = checked_offsets(Lookup(weights, ids, fetch(offsets)))
    if scales is not None:  # the slices below would hide a wrong shape
        check_weights(scales, ids, scales.dtype, mode)
    batch = (len(ends) - 1) // len(weights)
    pooled = []
    for feature, weight in enumerate(weights):
        own = offsets[feature * batch : (feature + 1) * batch + 1].to(ids.dtype)
        part = slice(int(own[0]), int(own[-1]))
        bags = ids[part], weight, own[:-1] - part.start
        own_scales = None if scales is None else scales[part]
        pooled.append(F.embedding_bag(*bags, mode=mode, per_sample_weights=own_scales))
    return torch.cat(pooled, 1)
