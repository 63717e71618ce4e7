"""A message between trainer and shard: a small pickle, followed by its tensors' bytes.

Whoever receives a message owns its tensors, and may keep them without a copy.
"""

import copyreg
import io
import math
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle
import torch
from torch import Tensor

_ALIGNMENT = 64


@dataclass
class Joined:
    """Arrives as `torch.cat(parts, dim)`, but spares the sender that copy."""

    parts: Sequence[Tensor]
    dim: int = 0

    @property
    def shape(self) -> list[int]:
        shape = list(self.parts[0].shape)
        if len(self.parts) > 1:
            shape[self.dim] = sum([part.shape[self.dim] for part in self.parts])
        return shape

    def write(self, target: Tensor) -> Tensor:
        if len(self.parts) == 1:
            return target.copy_(self.parts[0].detach())
        return torch.cat([part.detach().cpu() for part in self.parts], self.dim, out=target)


@dataclass
class Shared:
    """A tensor in memory that the other end has mapped too. It arrives as that same memory."""

    offset: int
    tensor: Tensor


@dataclass
class Task:
    """Arrives as its function. Only this uses cloudpickle, which is slow but takes closures."""

    function: Callable[..., Any]

    def __reduce__(self) -> Any:
        return pickle.loads, (cloudpickle.dumps(self.function),)


class Message:
    """Objects ready to be sent: a `header`, `size` bytes of tensors, and the `shared` ones."""

    def __init__(self, *objects: object) -> None:
        self.size = 0
        self.shared: list[Shared] = []
        self._contents: list[tuple[Joined, int, list[int]]] = []
        pickler = pickle.Pickler(stream := io.BytesIO())
        own: Any = {Tensor: self._tensor, Joined: self._joined, Shared: self._shared}
        pickler.dispatch_table = copyreg.dispatch_table | own
        for item in objects:
            pickler.dump(item)
        self.header = stream.getvalue()

    def _tensor(self, item: Tensor) -> Any:
        if item.layout != torch.strided:
            return item.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return self._joined(Joined([item]))

    def _joined(self, item: Joined) -> Any:
        start, shape, dtype = self.size, item.shape, item.parts[0].dtype
        self._contents.append((item, start, shape))
        self.size += -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        return _view, (0, start, shape, dtype)

    def _shared(self, item: Shared) -> Any:
        self.shared.append(item)
        return _view, (len(self.shared), 0, list(item.tensor.shape), item.tensor.dtype)

    def write(self, buffer: Tensor) -> None:
        """Copy the tensors to a buffer of `size` bytes."""
        for joined, start, shape in self._contents:
            joined.write(_view(start, shape, joined.parts[0].dtype, buffer))

    def buffers(self) -> Iterator[Any]:
        """The bytes that `write` would give, in parts. Contiguous tensors are not copied."""
        for joined, _, shape in self._contents:
            parts: Sequence[Tensor] = joined.parts
            if joined.dim or not all(part.is_cpu and part.is_contiguous() for part in parts):
                parts = [joined.write(torch.empty(shape, dtype=parts[0].dtype, device="cpu"))]
            for part in parts:
                if count := part.numel():
                    flat = part.detach().resolve_neg().as_strided([count], [1])
                    yield flat.view(torch.uint8).numpy()
            yield bytes(-math.prod(shape) * parts[0].itemsize % _ALIGNMENT)


class Unpacker(pickle.Unpickler):
    """Gives a message's objects, one for each `load`.

    `blocks` are the bytes of its tensors, followed by those of each shared one.
    """

    def __init__(self, header: bytes | memoryview, blocks: Sequence[Tensor]) -> None:
        super().__init__(io.BytesIO(header))
        self._blocks = blocks
        self.nbytes = len(header) + blocks[0].nbytes

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) != (__name__, _view.__name__):
            return super().find_class(module, name)
        blocks = self._blocks  # not `self`, which would make a cycle and keep them alive
        return lambda block, start, shape, dtype: _view(start, shape, dtype, blocks[block])


def _view(start: int, shape: list[int], dtype: torch.dtype, buffer: Tensor) -> Tensor:
    return buffer[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
