"""Many tables behind one lookup, without pooling."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pmt.internals import (
    function_mode_is_active,
    has_backward_hooks,
    reshaped,
    weights_of,
)
from pmt.nn.collection import checked_features, modules_for
from pmt.nn.embedding import Embedding, only_looks_up
from pmt.nn.jagged import by_feature, positions_of
from pmt.store.base import Store
from pmt.store.lookup import Lookup
from pmt.tensor import table_of
from pmt.tensor.deferring import defers
from pmt.tensor.lookup import in_one_store, left_to_torch, look_up


class EmbeddingCollection(nn.Module):
    """Looks up several features in one call, and gives a row for each id.

    Rows start standard normal. A table is the `pmt.Embedding` at `embeddings[name]`, and options
    that are set on it, such as `padding_idx` and `max_norm`, apply.

    Args:
        tables: Each table's (rows, dim), by its name.
        features: Each feature's table. By default each table has one feature of the same name. To
            send one key of the input into several tables, name those features "key@table", as
            TorchRec does.
        dtype: The rows' dtype.
        storage: Where the rows live, `pmt.Host()` by default.

    Raises:
        ValueError: For a bad table name, or a feature whose table is not given.
        pmt.Error: If a table does not fit in its storage.
        KeyError: From a call that lacks a feature.
        IndexError: From a call with an id that is out of range.

    Example:
        >>> items = pmt.EmbeddingCollection({"item": (500, 8)}, {"seen": "item", "next": "item"})
        >>> rows = items({"seen": torch.tensor([[41, 42, 43]]), "next": torch.tensor([44])})
        >>> rows["seen"].shape, rows["next"].shape
        (torch.Size([1, 3, 8]), torch.Size([1, 8]))
    """

    def __init__(
        self,
        tables: Mapping[str, tuple[int, int]],
        features: Mapping[str, str] | None = None,
        dtype: torch.dtype = torch.float32,
        storage: Store | None = None,
    ) -> None:
        super().__init__()
        self.features = checked_features(tables, features)
        self.embeddings = modules_for(tables, partial(Embedding, dtype=dtype, storage=storage))

    def forward(self, ids: Any) -> dict[str, Any]:
        """Give each feature's rows, in its table's dtype. Keys that no feature uses are ignored.

        A dict of ids in any shapes gives tensors of [*ids.shape, dim]. TorchRec's
        `KeyedJaggedTensor` gives `JaggedTensor`s, with each key's lengths.
        """
        features = list(self.features)
        if isinstance(ids, Mapping):
            given = list(ids.values())
            own = [given[at] for at in positions_of(list(ids.keys()), features, "the dict of ids")]
            return dict(zip(features, self._rows(own), strict=True))
        if not hasattr(ids, "length_per_key") or not hasattr(ids, "lengths"):
            raise TypeError(
                f"expected a dict of ids or a KeyedJaggedTensor, not {type(ids).__name__}"
            )
        from torchrec.sparse.jagged_tensor import JaggedTensor

        own, lengths = by_feature(ids, features)
        results = zip(features, self._rows(own), lengths, strict=True)
        return {feature: JaggedTensor(rows, lengths=sizes) for feature, rows, sizes in results}

    def _rows(self, ids: Sequence[Tensor]) -> list[Tensor]:
        modules = [self.embeddings[name] for name in self.features.values()]
        # The compiler and an export's tracer each know `F.embedding`, which the modules call.
        traced = torch.compiler.is_dynamo_compiling() or function_mode_is_active()
        if not traced and all(map(_can_be_skipped, modules)) and _can_be_joined(ids):
            weights = weights_of(modules)
            together = in_one_store(weights) and not any(map(left_to_torch, weights))
            if together and not defers(table_of(weights[0]).store):  # which joins them with others
                return _look_up_together(weights, ids)
        return [module(own) for module, own in zip(modules, ids, strict=True)]

    def extra_repr(self) -> str:
        return f"features={self.features}"


def _can_be_skipped(module: Any) -> bool:
    """Whether a lookup in its weight has the result and the gradient of calling the module."""
    return only_looks_up(module, nn.Embedding) and not (
        module.scale_grad_by_freq or module.sparse or has_backward_hooks(module)
    )


def _can_be_joined(ids: Sequence[Tensor]) -> bool:
    """Joining would promote a wrong dtype, such as a mask's, to that of the other ids."""
    return all(
        type(own) is Tensor and own.dtype in (torch.int64, torch.int32) for own in ids
    ) and all(own.device == ids[0].device for own in ids)


def _look_up_together(weights: Sequence[Tensor], ids: Sequence[Tensor]) -> Any:
    if len(ids) == 1:
        return look_up(Lookup(weights, ids[0]))
    joined = torch.cat([own.reshape(-1) for own in ids])
    results = look_up(Lookup(weights, joined, lengths=[own.numel() for own in ids]))
    # Autograd gives all results of one call a gradient, those of frozen tables too.
    return [
        reshaped(rows if weight.requires_grad else rows.detach(), (*own.shape, rows.shape[1]))
        for weight, own, rows in zip(weights, ids, results, strict=True)
    ]
