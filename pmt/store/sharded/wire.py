"""A message between trainer and shard: a small pickle, and its tensors' bytes beside it."""

from __future__ import annotations

import functools
import io
import math
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle
import torch
from torch import Tensor

_ALIGNMENT = 64


@dataclass
class Joined:
    """Arrives as `torch.cat(parts, dim)`, without having been copied together before it left."""

    parts: Sequence[Tensor]
    dim: int = 0


class Parcel(cloudpickle.Pickler):
    """Objects ready to be sent: `header`, and `size` bytes that `write` produces."""

    def __init__(self, *objects: object) -> None:
        stream = io.BytesIO()
        super().__init__(stream)
        self.size = 0
        self._contents: list[tuple[Joined, tuple[int, list[int], torch.dtype]]] = []
        for item in objects:
            self.dump(item)
        self.header = stream.getvalue()

    def reducer_override(self, item: Any) -> Any:
        if type(item) is Tensor and item.layout == torch.strided:
            joined, shape = Joined([item]), list(item.shape)
        elif type(item) is Joined:
            joined, shape = item, list(item.parts[0].shape)
            shape[item.dim] = sum(part.shape[item.dim] for part in item.parts)
        else:
            return super().reducer_override(item)
        dtype = joined.parts[0].dtype
        place = (self.size, shape, dtype)
        self._contents.append((joined, place))
        self.size += -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        return _view, place

    @torch.no_grad()
    def write(self, buffer: Tensor) -> None:
        for joined, place in self._contents:
            target = _view(*place, buffer)
            if len(joined.parts) == 1:
                target.copy_(joined.parts[0])
            else:
                torch.cat([part.cpu() for part in joined.parts], joined.dim, out=target)


class Unpacker(pickle.Unpickler):
    """Gives a parcel's objects, one for each `load`. Borrowed tensors are views of `buffer`."""

    def __init__(self, header: bytes, buffer: Tensor, *, borrow: bool) -> None:
        super().__init__(io.BytesIO(header))
        self._buffer, self._borrow = buffer, borrow

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) != (__name__, _view.__name__):
            return super().find_class(module, name)
        view = functools.partial(_view, buffer=self._buffer)
        return view if self._borrow else lambda *place: view(*place).clone()


def _view(start: int, shape: list[int], dtype: torch.dtype, buffer: Tensor) -> Tensor:
    return buffer[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)


def new_buffer(size: int) -> Tensor:
    with torch.inference_mode(False):  # it outlives the mode in which it was made
        return torch.empty(size, dtype=torch.uint8, device="cpu")
