"""Unpooled lookups, built from pooled ones, so that a store has to implement only those."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pmt.internals import reshaped
from pmt.store.bags import Bags, checked_bags
from pmt.store.lookup import Forward, Lookup


class RowsAsBags(Forward[Any]):
    """One feature's rows, as bags of one id. Padding is an empty bag, and so gets no gradient."""

    def __init__(
        self, lookup: Lookup[Any], pool: Callable[[Any, Bags, torch.device], Forward[Any]]
    ) -> None:
        tables, bags, device = lookup.tables, checked_bags(lookup), lookup.ids.device
        self._shape = *lookup.ids.shape, tables[0].spec.dim
        self._pooled, self._padding = pool(tables, bags, device), None
        if bags.ids.numel() < lookup.ids.numel():
            row = checked_bags(Lookup(tables, torch.tensor([lookup.padding_idx], device="cpu")))
            self._padding = bags.offsets.diff() == 0, pool(tables, row, device)

    def wait(self) -> list[Tensor]:
        [rows] = self._pooled.wait()
        if self._padding:
            (is_padding, row), self._padding = self._padding, None
            rows = torch.where(is_padding.to(rows.device)[:, None], row.wait()[0], rows)
        return [reshaped(rows, self._shape)]

    def backward(self, gradients: Sequence[Any], tables: Sequence[Any]) -> dict[Any, Any]:
        shape = torch.Size(self._shape[:-1]).numel(), self._shape[-1]
        return self._pooled.backward([gradients[0].reshape(shape)], tables)


class RowsByFeature(Forward[Any]):
    """Several features' rows. All their lookups are started before any is waited for."""

    def __init__(self, lookup: Lookup[Any], start: Callable[[Lookup[Any]], Forward[Any]]) -> None:
        tables, lengths = lookup.tables, lookup.lengths
        ids = lookup.ids.unbind() if lengths is None else lookup.ids.split(list(lengths))
        self._features = [
            (table, start(Lookup([table], own, padding_idx=lookup.padding_idx)))
            for table, own in zip(tables, ids, strict=True)
        ]

    def wait(self) -> list[Tensor]:
        return [forward.wait()[0] for _, forward in self._features]

    def backward(self, gradients: Sequence[Any], tables: Sequence[Any]) -> dict[Any, Any]:
        results: dict[Any, Any] = {}
        for (table, forward), gradient in zip(self._features, gradients, strict=True):
            if gradient is not None and table in tables:
                own = forward.backward([gradient], [table])[table]
                if results.setdefault(table, own) is not own:
                    results[table].accumulate(own)
        return results
