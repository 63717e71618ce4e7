"""Reading TorchRec's `KeyedJaggedTensor`, without importing TorchRec."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pmt.errors import Error
from pmt.internals import assert_value


def is_torchrec(value: Any, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get("torchrec"), name, ()))


def inverse_of(jagged: Any) -> tuple[list[str], Tensor] | None:
    """The keys and the [keys, batch] bag numbers of a batch whose repeated bags are stored once."""
    inverse: tuple[list[str], Tensor] | None = jagged.inverse_indices_or_none()
    if inverse is not None and inverse[1].numel():
        return inverse
    if jagged.variable_stride_per_key() and len(set(jagged.stride_per_key())) > 1:
        raise Error("a KeyedJaggedTensor whose keys differ in batch size needs inverse_indices")
    return None


def in_order(jagged: Any, features: list[str]) -> tuple[Tensor, Tensor, Tensor | None]:
    """The ids, offsets and weights of some features, with one bag for each example.

    Lengths stay tensors, so that an export can trace this.
    """
    keys, ids, weights = list(jagged.keys()), jagged.values(), jagged.weights_or_none()
    inverse = inverse_of(jagged)
    if inverse is None and keys == features and len(set(keys)) == len(keys):
        return ids, jagged.offsets(), weights
    bags = _bag_numbers(
        jagged, positions_of(keys, features, "the KeyedJaggedTensor"), inverse, features
    )
    lengths = jagged.lengths().flatten().index_select(0, bags).long()
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    shifts = (jagged.offsets().index_select(0, bags) - offsets[:-1]).repeat_interleave(lengths)
    positions = torch.arange(shifts.shape[0], device=shifts.device) + shifts
    return ids[positions], offsets, None if weights is None else weights[positions]


def by_feature(jagged: Any, features: list[str]) -> tuple[list[Tensor], list[Tensor]]:
    """Each feature's ids, and its bags' lengths. Bags that are stored once stay so."""
    keys, lengths = list(jagged.keys()), jagged.lengths().flatten()
    numbers = positions_of(keys, features, "the KeyedJaggedTensor")
    if jagged.variable_stride_per_key():
        lengths = lengths.split(jagged.stride_per_key())
    else:
        lengths = lengths.view(len(keys), lengths.shape[0] // len(keys))
    ids = [jagged.values()]
    if len(keys) == 1 and torch.compiler.is_compiling():  # then no size depends on the data
        assert_value(lengths[0].sum() == ids[0].shape[0], "the lengths must add up to the ids")
    else:
        ids = ids[0].split(jagged.length_per_key())
    return [ids[number] for number in numbers], [lengths[number] for number in numbers]


def positions_of(keys: Sequence[str], features: Sequence[str], owner: str) -> list[int]:
    """Each feature's position among the keys. "key@table" is TorchRec's name for a shared key."""
    numbers = {key: number for number, key in enumerate(keys)}
    names = [name if name in numbers else name.partition("@")[0] for name in features]
    if missing := [name for name in names if name not in numbers]:
        raise KeyError(f"{owner} lacks the features {missing}")
    return [numbers[name] for name in names]


def _bag_numbers(
    jagged: Any, numbers: list[int], inverse: tuple[list[str], Tensor] | None, features: list[str]
) -> Tensor:
    """For each feature and then each example, its bag's position in the lengths."""
    count, keys, device = jagged.lengths().numel(), len(jagged.keys()), jagged.lengths().device
    if inverse is None:
        return torch.arange(count, device=device).view(keys, count // keys)[numbers].flatten()
    if jagged.variable_stride_per_key():
        sizes = torch.tensor(jagged.stride_per_key(), device=device)
    else:
        sizes = torch.full((keys,), count // keys, device=device)
    own = inverse[1][positions_of(inverse[0], features, "inverse_indices")]
    good = (own >= 0) & (own < sizes[numbers].unsqueeze(1))
    assert_value(good.all(), "inverse_indices name a bag that their key does not have")
    # A runtime that drops the assertion fails at the index, and never reads another key's bag.
    return torch.where(good, own + (sizes.cumsum(0) - sizes)[numbers].unsqueeze(1), count).flatten()
