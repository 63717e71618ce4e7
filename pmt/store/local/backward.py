"""A gradient as it leaves autograd: one row for each bag, not yet summed by id."""

from __future__ import annotations

import functools
import weakref
from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pmt.internals import copy_on_write, read_address
from pmt.store.bags import Bags, one_per_bag
from pmt.store.base import CPU
from pmt.store.transfer import moved
from pmt_kernels import records, terms

MODES = {"sum": records.SUM, "mean": records.MEAN, "max": records.MAX}

_ONE_FEATURE = array("q", [0])
_COPIED_AT_ONCE = 64 << 10  # bytes; up to here, a contiguous copy is faster than copy-on-write
_MAX_SHARED = 64 << 20  # bytes of a storage that a view of it may keep alive
_MAX_SHARED_BY_SMALL = 2 << 20  # the same for a view of at most `_COPIED_AT_ONCE`


class Backward:
    """A lookup and the gradient of its output, which all its tables share. It never changes.

    `gradient` is [batch, sum of dims], with a last stride of 1, and each feature starts at its
    entry of `columns`. With "max", `winners` has that shape too, and holds the position in its bag
    of each value. In a mean over several trainers, `divisor` is their number.
    """

    gradients: Sequence[weakref.ref[Any]] = ()  # those that it was made for, if there are several

    def __init__(
        self,
        bags: Bags,
        columns: array[int],
        gradient: Tensor,
        winners: Tensor | None = None,
        divisor: int = 1,
    ) -> None:
        self.bags, self.columns, self.gradient, self.winners = bags, columns, gradient, winners
        self.divisor = divisor
        ids, offsets, weights, mode = bags
        batch, width = gradient.shape
        self.batch, self.size = batch, ids.numel()
        record = terms.pack_backward(
            ids=read_address(ids),
            offsets=read_address(offsets),
            weights=0 if weights is None else read_address(weights),
            batch=batch,
            mode=MODES[mode],
            columns=columns.buffer_info()[0],
            gradient=read_address(gradient),
            stride=gradient.stride()[0] * gradient.itemsize,
            winners=0 if winners is None else read_address(winners),
            width=width,
            divisor=divisor,
        )
        self._record = array("q", record)
        self.address = self._record.buffer_info()[0]

    @classmethod
    def of_rows(cls, ids: Tensor, gradient: Tensor) -> Backward:
        """One gradient row for each id. Both tensors are kept, so nothing may write them again."""
        bags = tuple.__new__(Bags, (ids, one_per_bag(ids.numel()), None, "sum"))
        return cls(bags, _ONE_FEATURE, gradient)

    def divided(self, by: int) -> Backward:
        return Backward(self.bags, self.columns, self.gradient, self.winners, self.divisor * by)

    @functools.cached_property
    def starts(self) -> list[int]:
        return self.bags.starts(len(self.columns)) if len(self.columns) > 1 else [0, self.size]

    def count(self, feature: int) -> int:
        """The number of a feature's ids."""
        if len(self.columns) == 1:
            return self.size
        return self.starts[feature + 1] - self.starts[feature]

    def offsets(self, feature: int) -> Tensor:
        """A feature's own batch + 1 positions in the ids."""
        return self.bags.offsets[feature * self.batch : (feature + 1) * self.batch + 1]

    def ids(self, feature: int) -> Tensor:
        return self.bags.ids[self.starts[feature] : self.starts[feature + 1]]


Part = tuple[Backward, int]
"""What one feature of one lookup adds to a table's gradient."""


def count_ids(parts: Sequence[Part]) -> int:
    return sum([backward.count(feature) for backward, feature in parts])


def ids_of(parts: Sequence[Part]) -> Tensor:
    """All the parts' ids, with repeats, on the CPU."""
    ids = [moved(backward.ids(feature), CPU) for backward, feature in parts]
    return ids[0] if len(ids) == 1 else torch.cat(ids)


def cheap_copy(tensor: Tensor) -> Tensor:
    """A copy of a matrix, with a last stride of 1.

    Where it can, torch shares the memory until either side writes, which hardly ever happens.
    Read it by `address`: `data_ptr` and `numpy` count as writes, and so make the copy.
    """
    own, size = tensor.detach() if tensor.requires_grad else tensor, tensor.nbytes
    large = size > _COPIED_AT_ONCE
    worth_sharing = large or not own.is_contiguous()
    if worth_sharing and type(own) is Tensor and own.is_cpu and own.stride()[1] == 1:
        memory = own.untyped_storage()
        # Memory that NumPy can see is not resizable, and could be written behind torch's back.
        # And a write to a whole data set must not copy it for the sake of one batch.
        fits = memory.nbytes() <= (max(2 * size, _MAX_SHARED) if large else _MAX_SHARED_BY_SMALL)
        if fits and memory.resizable() and not memory.is_shared():
            try:
                return copy_on_write(own)
            except RuntimeError:  # memory of an allocator that cannot share
                pass
    return own.clone(memory_format=torch.contiguous_format)


def address(tensor: Tensor | None) -> int:
    """Where a kernel may read a tensor, or 0 for none."""
    return 0 if tensor is None else read_address(tensor)
