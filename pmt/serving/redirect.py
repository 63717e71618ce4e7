"""While a model is traced, turns whatever it does with a table into ops on the table's bank."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pmt.checkpoint.live import identity
from pmt.errors import Error
from pmt.internals import assert_size, pytree, root_of
from pmt.nn.collection import pool_features
from pmt.serving.banks import Bank
from pmt.serving.lookups import (
    Lookup,
    Options,
    as_dtype,
    bounds_of,
    checked_bounds,
    count_of,
    segments,
)
from pmt.serving.unwritten import Unwritten
from pmt.tensor import ManagedTensor

# The most values of a lazy or quantised table that a program may compute at every call.
MAX_COMPUTED = 1 << 26
_MAX_GATHERED = 1 << 16  # rows; a longer slice is a view of the whole table

_ALIASES = {"contiguous", "detach", "detach_"}
_METADATA = {
    *("device", "dim", "dtype", "element_size", "is_floating_point", "is_nested", "is_sparse"),
    *("is_cpu", "is_cuda", "is_meta", "layout", "ndim", "numel", "requires_grad", "shape", "size"),
    "__len__",
}


class Redirect(TorchFunctionMode):
    """The tables themselves are never touched, so tracing reads no rows wherever they are."""

    def __init__(self, arrays: Mapping[Bank, Sequence[Tensor]], portable: bool) -> None:
        super().__init__()
        self.portable, self.unwritten = portable, Unwritten()
        self._lent: dict[int, tuple[Tensor, Lookup]] = {}  # matrices that stand for tables
        self.lookups = {
            identity(member.weight): Lookup(bank, arrays[bank], portable, self.unwritten, [member])
            for bank in arrays
            for member in bank.members
        }

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, _name_of(func)
        if name == "_set_grad_enabled":  # nothing that is served needs a gradient
            return None
        if func == Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0]  # torch.export loses track of a tensor here
        if name == "__repr__" and self._find(
            args[0]
        ):  # torch 2.11 prints the modules that it traces
            return "a table"
        if name in _METADATA:
            return func(*args, **kwargs)
        if self.unwritten.awaited(pytree.tree_leaves((args, kwargs))):
            self.unwritten.fill()
        if name == "asynchronous_complete_cumsum":  # FBGEMM's op, behind TorchRec's offsets
            return bounds_of(args[0])
        if func is pool_features:
            return self._pool_features(*args, **kwargs)
        if func in (F.embedding, F.embedding_bag) and (lookup := self._find(args[1])):
            handler = self._embedding if func is F.embedding else self._embedding_bag
            return handler(lookup, args[0], *args[2:], **kwargs)
        if args and (name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))):
            self._refuse_write(args[0], name)
        if args and (lookup := self._find(args[0])):
            if name in _ALIASES:
                return args[0]
            if (ids := _rows_named(name, *args, **kwargs)) is not None:
                rows = self._embedding(lookup, ids)
                key = pytree.tree_leaves(args[1:])[:1]
                is_view = name == "__getitem__" and not any(map(_is_ids, key))
                return self._lend(rows, lookup) if is_view else rows
        if name == "type_as" or name.startswith("new_"):  # which read only the last one's dtype
            at = int(name == "type_as")
            if self._find(args[at]):
                args = (*args[:at], torch.empty(0, dtype=args[at].dtype), *args[at + 1 :])
        args, kwargs = pytree.tree_map_only(Tensor, lambda t: self.whole(t, name), (args, kwargs))
        return func(*args, **kwargs)

    def _find(self, value: Any) -> Lookup | None:
        lookup = self.lookups.get(identity(value))
        if lookup is None and isinstance(value, ManagedTensor):
            raise Error(
                "the model uses a managed tensor that none of its modules holds; "
                "register it as a parameter or a buffer to export it"
            )
        return lookup

    def whole(self, tensor: Tensor, name: str) -> Tensor:
        """A table as a matrix, for ops other than lookups. Other tensors stay as they are."""
        if not (lookup := self._find(tensor)):
            return tensor
        bank, (member,) = lookup.bank, lookup.members
        if (bank.distribution or bank.quantizer) and member.spec.rows * bank.dim > MAX_COMPUTED:
            raise Error(
                f"the model passes all of table '{member.name}' to {name}, but a "
                f"{'lazy' if bank.distribution else 'quantised'} table of this size can only be "
                "looked up by id in an export"
            )
        return self._lend(lookup.whole(), lookup)

    def _lend(self, rows: Tensor, lookup: Lookup) -> Tensor:
        self._lent[id(root_of(rows))] = root_of(rows), lookup
        return rows

    def _refuse_write(self, target: Any, name: str) -> None:
        if isinstance(target, Tensor) and name not in _ALIASES:
            _, lookup = self._lent.get(id(root_of(target)), (None, self._find(target)))
            if lookup:
                raise Error(
                    f"the model calls {name} on table '{lookup.members[0].name}' in eval mode, "
                    "but the tables of an export never change"
                )

    def _embedding(
        self,
        lookup: Lookup,
        ids: Tensor,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        **for_backward: Any,
    ) -> Tensor:
        return lookup.rows(_long(ids), Options(max_norm=max_norm, norm_type=norm_type))

    def _embedding_bag(
        self,
        lookup: Lookup,
        input: Tensor,
        *,
        offsets: Tensor | None,
        max_norm: float | None,
        norm_type: float,
        mode: str,
        per_sample_weights: Tensor | None,
        include_last_offset: bool,
        padding_idx: int | None,
        **for_backward: Any,
    ) -> Tensor:
        ids = _long(input).flatten()
        if input.dim() == 2 and offsets is None:
            bounds = torch.arange(input.shape[0] + 1) * input.shape[1]
        elif input.dim() == 1 and offsets is not None:
            bounds = _long(offsets)
            bounds = bounds if include_last_offset else torch.cat([bounds, count_of(ids)])
            bounds = checked_bounds(bounds, ids, self.portable)
        else:
            raise ValueError("a bag takes 1-D ids with offsets, or 2-D ids without")
        if padding_idx is not None:
            padding_idx %= lookup.members[0].spec.rows
        weights = _weights(per_sample_weights, input, mode)
        return lookup.pool(ids, bounds, weights, Options(mode, padding_idx, max_norm, norm_type))

    def _pool_features(
        self,
        tables: Sequence[Tensor],
        ids: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None,
        mode: str,
    ) -> Tensor:
        """One lookup for each bank, so that the graph does not grow with the features."""
        if ids.dim() != 1 or offsets.dim() != 1:
            raise ValueError("a collection takes 1-D ids and offsets")
        lookups = [self.lookups[identity(table)] for table in tables]
        weights, ids = _weights(per_sample_weights, ids, mode), _long(ids)
        batch = (offsets.shape[0] - 1) // len(tables)
        assert_size(offsets.shape[0] == len(tables) * batch + 1)
        bounds = checked_bounds(_long(offsets), ids, self.portable, len(tables) * batch)
        feature = segments(bounds.index_select(0, torch.arange(len(tables) + 1) * batch), ids)
        banks: dict[Bank, list[int]] = {}
        for number, lookup in enumerate(lookups):
            banks.setdefault(lookup.bank, []).append(number)

        parts = []
        for bank, features in banks.items():
            share = ids, bounds, weights, feature
            if len(banks) > 1:
                share = _select_features(features, len(tables), batch, *share)
            members = [lookups[number].members[0] for number in features]
            lookup = lookups[features[0]]._replace(members=members, which=share[3])
            pooled = lookup.pool(*share[:3], Options(mode))
            self.unwritten.fill()
            order = torch.arange(batch).unsqueeze(1) + torch.arange(len(features)) * batch
            parts.append(F.embedding(order, pooled).view(batch, len(features) * bank.dim))
        if len(parts) == 1:
            return parts[0]
        starts = [0, *accumulate(lookup.bank.dim for lookup in lookups)]
        columns = [c for fs in banks.values() for f in fs for c in range(starts[f], starts[f + 1])]
        places = sorted(range(len(columns)), key=columns.__getitem__)
        return torch.cat(parts, 1).index_select(1, torch.tensor(places))


def _select_features(
    features: Sequence[int],
    total: int,
    batch: int,
    ids: Tensor,
    bounds: Tensor,
    weights: Tensor | None,
    feature: Tensor,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    """The same input for only some of the features, which are numbered anew."""
    places = {number: place for place, number in enumerate(features)}
    feature = torch.tensor([places.get(f, -1) for f in range(total)]).index_select(0, feature)
    kept = (feature >= 0).nonzero().flatten()
    bags = (torch.tensor(features).unsqueeze(1) * batch + torch.arange(batch)).flatten()
    lengths = bounds.index_select(0, bags + 1) - bounds.index_select(0, bags)
    return ids[kept], bounds_of(lengths), None if weights is None else weights[kept], feature[kept]


def _rows_named(name: str, table: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    """The ids that a call picks, if all that it does is to pick whole rows."""
    if name == "index_select":
        given = dict(zip(("dim", "index"), args, strict=False)) | kwargs
        return given["index"] if given["dim"] in (0, -2) else None
    if name != "__getitem__":
        return None
    key, *rest = args[0] if isinstance(args[0], tuple) and args[0] else args
    if not all(isinstance(item, slice) and item == slice(None) for item in rest):
        return None
    if _is_ids(key):
        return torch.where(key < 0, key + len(table), key)
    if type(key) is int:
        return torch.full((), range(len(table))[key])
    parts = (key.start, key.stop, key.step) if isinstance(key, slice) else [key]
    if isinstance(key, slice) and all(part is None or type(part) is int for part in parts):
        rows = range(len(table))[key]
        if len(rows) <= _MAX_GATHERED and rows.step > 0:
            return torch.arange(len(rows)) * rows.step + rows.start
    return None


def _name_of(func: Callable[..., Any]) -> str:
    name = getattr(func, "__name__", "")
    return func.__self__.__name__ if name == "__get__" else name  # type: ignore[attr-defined]


def _is_ids(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.int32, torch.int64)


def _long(ids: Tensor) -> Tensor:
    if not _is_ids(ids):
        raise TypeError(f"ids and offsets must be int32 or int64, not {ids.dtype}")
    return as_dtype(ids, torch.int64)


def _weights(weights: Tensor | None, ids: Tensor, mode: str) -> Tensor | None:
    if weights is None:
        return None
    if mode != "sum" or weights.shape != ids.shape:
        raise ValueError("per_sample_weights need mode='sum', and the shape of the ids")
    return weights.flatten()
