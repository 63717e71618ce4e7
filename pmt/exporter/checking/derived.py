"""Requests like the example, with other sizes and other ids, to expose a wrong program.

Nothing says what a model's inputs mean. So the example's lookups tell which of them are ids and
offsets, and sizes that are equal in the example change together. A request that comes out invalid
is refused by the model, and not compared.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pmt.exporter.checking.preview import ids_by_feature
from pmt.exporter.checking.rehearsal import Rehearsal
from pmt.exporter.lowering.bags import bounds_of
from pmt.files import tree
from pmt.serving.inputs import ID_DTYPES

_SMALL_BATCH = 4
_MAX_GROUPS = 4  # of sizes that are changed one at a time
_STORED_IDS = 8  # of each table
_INVERSE = ".inverse_indices."
_BATCH = -1  # the key of the group of sizes that count the rows of a request


def derive(example: list[Tensor], preview: Rehearsal) -> Iterator[tuple[str, list[Tensor]]]:
    """Yield a description and the inputs of each. The preview has just run the example."""
    sizes, ids = _Sizes(example, preview), _Ids(preview)
    small = min(sizes.batch, _SMALL_BATCH) or 1
    for rows in {1, sizes.batch + 1 if sizes.batch < _SMALL_BATCH else 3} - {sizes.batch}:
        yield "one row" if rows == 1 else f"{rows} rows", sizes.resized({_BATCH: rows})
    for size in sizes.others[:_MAX_GROUPS]:
        for new in {0, 1, size + 1} - {size}:
            yield f"{new} for each size of {size}", sizes.resized({_BATCH: small, size: new})
    if sizes.others[1:]:
        yield "empty inputs", sizes.resized(dict.fromkeys(sizes.others, 0) | {_BATCH: small})
    if sizes.jagged:
        yield "empty bags", sizes.resized({_BATCH: small}, lengths=[0])
        yield "bags of other lengths", sizes.resized({_BATCH: small}, lengths=[3, 0, 1, 2, 0])

    inputs = sizes.resized({_BATCH: small})
    bounds = sizes.kept | preview.counts | {each.bounds for each in sizes.jagged}
    for label, change in ids.changes(inputs, bounds):
        yield label, [x if number in bounds else change(x) for number, x in enumerate(inputs)]


class _Jagged(NamedTuple):
    """Inputs that make up bags, by their numbers."""

    bounds: int
    form: str  # of `bounds`: "lengths", "offsets", or "closed" if they include the last one
    lengths: Tensor  # [features, batch]
    values: set[int]  # those that have a value for each id


class _Sizes:
    def __init__(self, example: list[Tensor], preview: Rehearsal) -> None:
        self._example, entries = example, preview.manifest["signature"]["inputs"]
        # FBGEMM trusts the parts of a KeyedJaggedTensor to agree, and crashes if they do not. So
        # one that stores repeated bags once keeps its structure, and only its ids change.
        names = [entry["name"] for entry in entries]
        owners = tuple(name.partition(_INVERSE)[0] + "." for name in names if _INVERSE in name)
        parts = {number for number, name in enumerate(names) if name.startswith(owners)}
        self.kept = {number for number in parts if not names[number].endswith(".values")}
        self.jagged = [each for each in _find_jagged(example, preview) if each.bounds not in parts]
        taken = parts | {n for each in self.jagged for n in (each.bounds, *each.values)}
        plain = [number for number, x in enumerate(example) if x.dim() and number not in taken]
        firsts = [each.lengths.shape[1] for each in self.jagged] + [len(example[n]) for n in plain]
        self.batch = firsts[0] if firsts else 1
        self._fixed = {n for n, x in enumerate(entries) if isinstance([*x["shape"], 0][0], int)}
        self._axes: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for number in plain:
            has_batch = False
            for dim, rule in enumerate(entries[number]["shape"]):
                if not isinstance(rule, int):
                    size = example[number].shape[dim]
                    is_batch = size == self.batch and not has_batch
                    self._axes[_BATCH if is_batch else size].append((number, dim))
                    has_batch |= is_batch
        self.others = [size for size in self._axes if size != _BATCH]

    def resized(self, sizes: Mapping[int, int], lengths: Sequence[int] = ()) -> list[Tensor]:
        """The example with new sizes for some groups. Its values repeat, as do the `lengths`."""
        inputs = list(self._example)
        for group, size in sizes.items():
            for number, dim in self._axes.get(group, ()):
                inputs[number] = _repeated(inputs[number], dim, size)
        for each in self.jagged:
            new = each.lengths
            if new.shape[1] == self.batch and each.bounds not in self._fixed:
                new = _repeated(new, 1, sizes[_BATCH])
            if lengths:
                new = _repeated(new.new_tensor(lengths), 0, new.numel()).view(new.shape)
            self._rebag(inputs, each, new)
        return inputs

    def _rebag(self, inputs: list[Tensor], jagged: _Jagged, lengths: Tensor) -> None:
        """Each feature draws on its own ids in the example, which fit its table."""
        had = jagged.lengths.sum(1)
        lengths = lengths * (had > 0)[:, None]
        counts = lengths.sum(1)
        feature = torch.repeat_interleave(counts)
        within = torch.arange(len(feature), device="cpu") - bounds_of(counts)[feature]
        for number in jagged.values:
            inputs[number] = self._example[number][bounds_of(had)[feature] + within % had[feature]]
        offsets = bounds_of(lengths.flatten())
        forms = {"lengths": lengths.flatten(), "offsets": offsets[:-1], "closed": offsets}
        inputs[jagged.bounds] = forms[jagged.form].to(inputs[jagged.bounds].dtype)


def _repeated(values: Tensor, dim: int, size: int) -> Tensor:
    if not values.shape[dim]:
        return values.new_zeros(*values.shape[:dim], size, *values.shape[dim + 1 :])
    return values.index_select(dim, torch.arange(size, device="cpu") % values.shape[dim])


def _find_jagged(example: list[Tensor], preview: Rehearsal) -> list[_Jagged]:
    fields = preview.manifest["signature"]
    entries, constants = fields["inputs"], tree.decode(fields["constants"])
    numbers = {entry["name"]: number for number, entry in enumerate(entries)}
    found: dict[int, _Jagged] = {}
    for name, number in numbers.items():  # a KeyedJaggedTensor says what its parts are
        owner = name.removesuffix(".lengths")
        if isinstance(keys := constants.get(f"{owner}.keys"), str) and owner != name:
            parts = {numbers.get(f"{owner}.{part}", -1) for part in ("values", "weights")} - {-1}
            if not len(example[number]) % (features := keys.count("|") + 1):
                lengths = example[number].long().view(features, len(example[number]) // features)
                found[number] = _Jagged(number, "lengths", lengths, parts)
    free = {n: x for n, x in enumerate(preview.given) if x.dim() == 1}
    for each in found.values():
        free = {n: x for n, x in free.items() if n not in (each.bounds, *each.values)}

    for lookup in preview.seen:
        ids, offsets, weights = lookup.ids, lookup.offsets, lookup.weights
        if offsets is None:
            continue
        closed, features = lookup.include_last_offset, len(lookup.tables)
        ends = offsets if closed else torch.cat([offsets, offsets.new_tensor([len(ids)])])
        lengths = ends.long().diff().view(features, (len(ends) - 1) // features)
        for form, bounds in ("closed" if closed else "offsets", offsets), ("lengths", ends.diff()):
            if (source := _source(bounds, free)) is not None:
                jagged = found.setdefault(source, _Jagged(source, form, lengths, set()))
                others = {n: x for n, x in free.items() if n not in found}
                sources = {_source(x, others) for x in (ids, weights) if x is not None}
                if None in sources:  # the model has computed them, as by hashing
                    sources = {n for n, x in others.items() if len(x) == len(ids)}
                jagged.values.update(n for n in sources if n is not None)
                break
    return [each for each in found.values() if each.values]


def _source(values: Tensor, inputs: Mapping[int, Tensor]) -> int | None:
    """The number of the input that is `values`, or else of one that equals it."""
    same = (number for number, each in inputs.items() if each is values)
    equal = (n for n, x in inputs.items() if x.shape == values.shape and bool((x == values).all()))
    return next(itertools.chain(same, equal), None)


class _Ids:
    """Replaces the example's ids by others that fit the smallest table that each was used in."""

    def __init__(self, preview: Rehearsal) -> None:
        tables, stored = preview.manifest["tables"], preview.stored_ids(_STORED_IDS)
        names = sorted(tables, key=lambda name: tables[name]["rows"])
        numbers = {name: number for number, name in enumerate(names)}
        self._rows = np.array([tables[name]["rows"] for name in names], np.int64)
        self._stored = np.array([stored.get(name, [0] * _STORED_IDS) for name in names], np.int64)
        found = [np.empty((2, 0), np.int64)]
        for lookup in preview.seen:
            ids, features = ids_by_feature(lookup)
            found.append(np.stack([ids, np.array([numbers[t] for t in lookup.tables])[features]]))
        pairs = np.concatenate(found, 1)
        pairs = pairs[:, np.argsort(pairs[1], kind="stable")]
        self._values, firsts = np.unique(pairs[0], return_index=True)
        self._tables = pairs[1, firsts]
        self._random = np.random.default_rng(0)

    def changes(self, inputs: list[Tensor], bounds: set[int]) -> Iterator[tuple[str, Any]]:
        """Yield descriptions, each with a function that changes one input."""
        random = self._random.integers

        def stored(ids: np.ndarray, tables: np.ndarray) -> np.ndarray:
            return self._stored[tables, random(_STORED_IDS, size=len(ids))]

        yield "ids of 0", lambda x: torch.zeros_like(x) if x.dtype in ID_DTYPES else x
        yield "other ids", lambda x: self._changed(_other_numbers(x), stored)
        yield "random ids", lambda x: self._changed(x, lambda _, t: random(self._rows[t]))
        integers = [x for n, x in enumerate(inputs) if x.dtype in ID_DTYPES and n not in bounds]
        if not all(np.isin(each.numpy(), self._values).all() for each in integers):
            # The model computes its ids from these, so nothing tells which values it takes.
            yield "the next integers", lambda x: self._changed(x, stored, lambda n: n + 1)
            yield "other integers", lambda x: self._changed(x, stored, lambda n: 7 * n + 1009)

    def _changed(self, values: Tensor, of_ids: Any, of_others: Any = np.copy) -> Tensor:
        if values.dtype not in ID_DTYPES:
            return values
        old = values.flatten().long().numpy()
        new, is_id = of_others(old), np.isin(old, self._values)
        if is_id.any():
            tables = self._tables[np.searchsorted(self._values, old[is_id])]
            new[is_id] = of_ids(old[is_id], tables) & torch.iinfo(values.dtype).max
        return torch.from_numpy(new).to(values.dtype).view(values.shape)


def _other_numbers(values: Tensor) -> Tensor:
    if values.dtype is torch.bool:
        return values.flatten().roll(1).view(values.shape) if values.numel() > 1 else ~values
    return values * 0.75 + 0.125 if values.is_floating_point() else values
