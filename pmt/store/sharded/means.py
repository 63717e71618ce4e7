"""A shard's side of the gradients that several trainers share: the means of their own."""

import functools
import weakref
from collections.abc import Iterator, Sequence

from torch import Tensor

from pmt.store import blocks
from pmt.store.base import RowOp, Table
from pmt.store.local.backward import Backward, Part
from pmt.store.local.gradient import Gradient
from pmt.store.local.store import LocalStore

RowChanges = tuple[tuple[RowOp, float], ...]
"""All that a trainer has done to a mean since it was taken, such as scaling it."""

_applied = weakref.WeakKeyDictionary[Table, int]()  # how many changes each mean has had


def change(store: LocalStore, means: Sequence[Table], changes: RowChanges) -> None:
    """Make the changes on which the trainers agree. A step that failed may have made some."""
    for number, (op, value) in enumerate(changes):
        if behind := [mean for mean in means if _applied.get(mean, 0) <= number]:
            store.change_rows(behind, op, value)
            _applied.update(dict.fromkeys(behind, number + 1))


def average(
    store: LocalStore, gradients: Sequence[Sequence[Table]], trainers: int
) -> Iterator[Table]:
    """For each table, the mean of the gradients that some of the trainers have, in rank order.

    A sparse mean only lists their parts, which a step then sums and applies in one pass.
    """
    divided = functools.cache(lambda backward: backward.divided(trainers))
    for own in gradients:
        if own.count(own[0]) == trainers:  # all still hold an earlier mean, unchanged
            yield own[0]
        elif all(gradient.sparse for gradient in own):
            parts = [(divided(b), feature) for each in own for b, feature in _parts_of(each)]
            yield store.gradient_of(own[0], tuple(parts))
        else:
            yield _dense_mean(store, own, trainers)


def _parts_of(gradient: Table) -> Sequence[Part]:
    if isinstance(gradient, Gradient) and (parts := gradient.share_parts()) is not None:
        return parts
    ids = blocks.as_tensor(gradient.written())
    return [(Backward.of_rows(ids, gradient.read(ids)), 0)]


def _dense_mean(store: LocalStore, gradients: Sequence[Table], trainers: int) -> Table:
    rows, dim = gradients[0].spec[:2]
    blocks.check_walk("averaging this gradient", rows * dim, *gradients)
    total = store.create(gradients[0].spec, lazy=False, colocate_with=gradients[0])
    for ids in blocks.split(range(rows), dim):
        shares = (gradient.read(ids) / trainers for gradient in gradients)
        total.write(ids, functools.reduce(Tensor.add_, shares))
    return total


def private_copy(store: LocalStore, mean: Table, keep_rows: bool, changes: RowChanges) -> Table:
    """A gradient that one trainer may change, while the others still hold the mean."""
    own = store.gradient_of(mean, ()) if mean.lazy else store.create(mean.spec, lazy=False)
    if keep_rows and mean.sparse:
        # Sum its parts now, or rounding would depend on whether another trainer had read it yet.
        mean.written()
        own.accumulate(mean)
    elif keep_rows:
        blocks.copy(own, mean)
    for op, value in changes[_applied.get(mean, 0) :] if keep_rows else ():
        store.change_rows([own], op, value)
    return own
