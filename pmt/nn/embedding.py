"""Torch's two embedding modules, built with a managed weight from the start."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from pmt.internals import has_forward_hooks, parameters_of
from pmt.nn.holders import note_padding_rows
from pmt.nn.manage import keep_managed
from pmt.store.base import Store
from pmt.tensor import from_tensor, is_table, table


def _weight_for(
    rows: int, dim: int, dtype: torch.dtype | None, given: Tensor | None, storage: Store | None
) -> Tensor:
    if given is None:
        return table(rows, dim, dtype or torch.get_default_dtype(), storage)
    return given if is_table(given) and storage is None else from_tensor(given, storage)


class Embedding(nn.Embedding):
    """`nn.Embedding` with its rows in `storage`, which takes the place of `device`.

    The weight never exists as a plain tensor, so a lazy or disk table may be larger than memory.

    Args:
        storage: Where the rows live, `pmt.Host()` by default. The other arguments are torch's, and
            `device` is ignored.

    Raises:
        pmt.Error: If the table does not fit in its storage.
        IndexError: From a call with an id that is out of range. It names the id and the table.

    Example:
        >>> items = pmt.Embedding(1000, 16, padding_idx=0)
        >>> items(torch.tensor([[3, 7, 0]])).shape
        torch.Size([1, 3, 16])
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        storage: Store | None = None,
    ) -> None:
        options = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
        weight = _weight_for(num_embeddings, embedding_dim, dtype, _weight, storage)
        super().__init__(num_embeddings, embedding_dim, *options, weight, _freeze)
        keep_managed(self)
        if _weight is None:
            self.reset_parameters()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "padding_idx":  # `topk` and eviction must know of it before any lookup
            note_padding_rows(self)

    @classmethod
    def from_pretrained(
        cls, embeddings: Tensor, *args: Any, storage: Store | None = None, **kwargs: Any
    ) -> Self:
        """As torch's, but it copies `embeddings` into `storage`."""
        return super().from_pretrained(from_tensor(embeddings, storage), *args, **kwargs)


class EmbeddingBag(nn.EmbeddingBag):
    """`nn.EmbeddingBag` with its rows in `storage`, which takes the place of `device`.

    To pool many tables in one call, use `pmt.EmbeddingBagCollection`.

    Args:
        storage: Where the rows live, `pmt.Host()` by default. The other arguments are torch's, and
            `device` is ignored.

    Raises:
        pmt.Error: If the table does not fit in its storage, and from a call with bad offsets.
        IndexError: From a call with an id that is out of range. It names the id and the table.

    Example:
        >>> clicks = pmt.EmbeddingBag(1000, 16, mode="sum")
        >>> clicks(torch.tensor([3, 7, 9]), torch.tensor([0, 2])).shape
        torch.Size([2, 16])
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        storage: Store | None = None,
    ) -> None:
        weight = _weight_for(num_embeddings, embedding_dim, dtype, _weight, storage)
        options = max_norm, norm_type, scale_grad_by_freq, mode, sparse, weight
        super().__init__(num_embeddings, embedding_dim, *options, include_last_offset, padding_idx)
        keep_managed(self)
        if _weight is None:
            self.reset_parameters()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "padding_idx":  # `topk` and eviction must know of it before any lookup
            note_padding_rows(self)

    @classmethod
    def from_pretrained(
        cls, embeddings: Tensor, *args: Any, storage: Store | None = None, **kwargs: Any
    ) -> nn.EmbeddingBag:
        """As torch's, but it copies `embeddings` into `storage`."""
        return super().from_pretrained(from_tensor(embeddings, storage), *args, **kwargs)


def only_looks_up(module: Any, kind: type[nn.Module]) -> bool:
    """Whether calling a module is torch's lookup in its weight, with no padding, renorm or hook."""
    return (
        getattr(module.forward, "__func__", None) is kind.forward
        and "weight" in parameters_of(module)
        and module.padding_idx is None
        and module.max_norm is None
        and not has_forward_hooks(module)
    )
