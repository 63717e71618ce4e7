"""Rows that a GPU reads and updates. `Gpu` and `Uvm` differ only in how they allocate."""

import functools
import importlib
from abc import abstractmethod
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from pmt.errors import Error
from pmt.store.base import Rule, Spec
from pmt.store.local import snapshots
from pmt.store.local.capacity import reserve
from pmt.store.local.memory import Heap, Memory
from pmt.store.local.store import LocalStore
from pmt.store.locks import locked
from pmt_kernels.rows import Format


class DeviceStore(LocalStore):
    """Rows are only ever touched on `device`.

    They reach the CPU through torch's copies, which wait for the GPU's earlier work.
    """

    exposes_rows = journals_updates = False

    def __init__(self, device: str | torch.device = "cuda") -> None:
        self._asked = str(device)  # a copy on a shard finds its own "cuda"
        self.device = self._open(torch.device(device))

    def _open(self, device: torch.device) -> torch.device:
        """Check that the store can work on a device, and give the device with its index."""
        name = f"pmt.{type(self).__name__}"
        if device.type != "cuda":
            raise Error(f"{name} needs a CUDA device, not '{device}'; use pmt.Host() on the CPU")
        if not torch.cuda.is_available():
            cause = "finds no GPU" if torch.version.cuda else "was built without CUDA"
            raise Error(f"{name} needs CUDA, and this torch ({torch.__version__}) {cause}")
        index = torch.cuda.current_device() if device.index is None else device.index
        if index >= (count := torch.cuda.device_count()):
            raise Error(f"{name} cannot use '{device}': this process sees {count} GPUs")
        self.backend(None)
        from pmt.store.gpu.launching import check_tools

        check_tools(name)
        return torch.device("cuda", index)

    @abstractmethod
    def _bytes(self, size: int) -> Tensor:
        """Allocate uninitialised bytes."""

    def _allocate(self, size: int) -> Memory:
        return Heap(self._bytes, size)

    def prepare(self, rule: Rule, updates: Sequence[Any]) -> Callable[[], None]:
        """The kernels need scratch memory, and may have to be compiled. Both happen here."""
        tables = [table for update in updates for table in (update.gradient, *update.changed)]

        def prepare() -> Any:
            reserve(rule, [update for update in updates if update.grows])
            return self.backend(None).prepare(rule, updates)

        def update() -> None:
            if not snapshots.active:
                return launch()
            parts = (
                None if rule.moves_held else getattr(u.gradient, "parts", None) for u in updates
            )
            work = [pair for pair in zip(updates, parts, strict=True) if pair[1] != ()]
            with snapshots.before_updates(rule, work):
                launch()

        launch = locked(tables, prepare)
        return functools.partial(locked, tables, update)

    def backend(self, format: Format | None) -> ModuleType:
        try:
            return importlib.import_module("pmt.store.gpu.backend")
        except (ImportError, AttributeError) as error:  # an older Triton lacks some names
            raise Error(f"pmt.{type(self).__name__} needs Triton 3.6 or later: {error}") from error


class Gpu(DeviceStore):
    """Keeps rows, and their optimizer state, in the memory of a GPU.

    Lookups and updates run there, so give it ids that are on the same device.

    Args:
        device: The CUDA device.

    Raises:
        pmt.Error: If CUDA, Triton or a C compiler is missing. Making a table raises it if the
            table does not fit.

    Example:
        >>> items = pmt.Embedding(10**6, 64, storage=pmt.Gpu("cuda:0"))  # doctest: +SKIP
    """

    def __repr__(self) -> str:
        return f"Gpu({str(self.device)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._asked,)

    def _bytes(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def _allocate_dense(self, spec: Spec) -> Memory:
        try:
            return super()._allocate_dense(spec)
        except torch.OutOfMemoryError as error:
            raise Error(
                f"a table of {spec.rows:,} x {spec.dim} does not fit in the memory of "
                f"{self.device}; pmt.Uvm(), pmt.Host() and pmt.Sharded(n) hold larger tables"
            ) from error
