"""Fixing a model's state at one instant, and then writing it, here or in the background.

Checkpoints and exports both do that, in the same way whether or not their caller waits.
"""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pmt import background, progress
from pmt.errors import Error
from pmt.optim.steps import paused
from pmt.snapshot import PlainTable
from pmt.store import host
from pmt.store.base import Marks, Snapshot, Spec, Store, Table
from pmt.store.init import Init
from pmt.store.local.index import Watched
from pmt.store.local.snapshots import LocalSnapshot, activate
from pmt_kernels.signals import uninterrupted

T = TypeVar("T")

ALWAYS_COPIED = 64 << 20  # bytes of plain tensors, or of tables whose buffers are lent
_COPY_ATTEMPTS = 20


class TableSnapshot(NamedTuple):
    spec: Spec
    init: Init | None  # None if it is dense
    shards: list[Snapshot]
    is_lent: bool


class Capture:
    """Entering it pauses other threads' changes to the model. `write` lets them go on."""

    def __init__(
        self, model: nn.Module, optimizers: Sequence[Optimizer], wait: bool, shared: bool = False
    ) -> None:
        """`shared` says that the caller is about to meet the other trainers."""
        self._paused = partial(paused, model, optimizers, shared)
        self._wait, self._pause = wait, ExitStack()
        self._stays_paused = not wait and not background.is_available()
        self._snapshots: list[Snapshot] = []
        self._lent: list[Any] = []
        self._peers: list[progress.Peer] = []
        self._failures: list[BaseException] = []
        self._is_handed_over = False

    def __enter__(self) -> Self:
        background.wait(leave=background.MAX_PENDING - 1)
        background.warn_of_failures()
        self._pause.enter_context(self._paused())
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        with self._pause:
            if kind or not self._is_handed_over:
                self.close()

    @property
    def in_background(self) -> bool:
        return not (self._wait or self._stays_paused)

    def stay_paused(self, reason: str) -> None:
        """Write before the call returns, while other threads wait. This must precede `take`."""
        if self.in_background:
            logging.getLogger("pmt").info("wait=False has to wait, since %s", reason)
        self._stays_paused = True

    def copies(self, tensors: Mapping[str, Tensor], are_tables: bool = False) -> dict[str, Tensor]:
        """Plain tensors as they are now. Those that are too large to copy stay paused instead."""
        size = sum(tensor.numel() * tensor.itemsize for tensor in tensors.values())
        may_be_large = self.in_background and not are_tables
        if size > ALWAYS_COPIED and not (may_be_large and host.has_ample_memory(size)):
            self.stay_paused(f"{size:,} bytes of plain tensors are too many to copy")
        if self._stays_paused:
            return dict(tensors)
        # A pause does not reach another thread's ops on plain tensors, so they are read twice.
        for _ in range(_COPY_ATTEMPTS):
            copies = {name: x.detach().to("cpu", copy=True) for name, x in tensors.items()}
            suspects = tensors.items() if threading.active_count() > 1 else ()
            if (moving := next((n for n, x in suspects if _differs(x, copies[n])), None)) is None:
                return copies
        raise Error(
            f"another thread keeps writing to the plain tensor '{moving}' outside any optimizer's "
            "step, so the model has no state to fix; save or export in that thread"
        )

    def take(
        self, tables: Mapping[str, Table], marks: Mapping[str, Marks]
    ) -> dict[str, TableSnapshot]:
        """Take snapshots. Until `write`, this thread must not touch the tables again."""
        # One that was taken and never closed would stop training at its cap.
        return uninterrupted(partial(self._take, tables, marks))

    def _take(
        self, tables: Mapping[str, Table], marks: Mapping[str, Marks]
    ) -> dict[str, TableSnapshot]:
        by_store: dict[Store, list[str]] = {}
        plain = {name: own.matrix for name, own in tables.items() if isinstance(own, PlainTable)}
        shards: dict[str, list[Snapshot]] = {}
        for name, matrix in self.copies(plain, are_tables=True).items():
            snapshot = LocalSnapshot(tables[name].spec, Watched(), PlainTable(matrix).read)
            self._snapshots.append(snapshot)
            activate([snapshot], self.in_background)
            shards[name] = [snapshot]
        for name in (name for name in tables if name not in plain):
            by_store.setdefault(tables[name].store, []).append(name)
        for store, names in by_store.items():
            own = [tables[name] for name in names], [marks[name] for name in names]
            taken = store.snapshot(*own, self.in_background)
            self._snapshots += [snapshot for each in taken for snapshot in each]
            self._peers += store.peers
            shards.update(zip(names, taken, strict=True))
        found = {
            name: TableSnapshot(own.spec, own.init if own.lazy else None, shards[name], own.is_lent)
            for name, own in tables.items()
        }
        self._lent += [own.shards[0] for own in found.values() if own.is_lent]
        return found

    def write(self, title: str, action: Callable[[], T]) -> T | Future[T]:
        """Run what writes the snapshots, after this process's earlier writes."""

        def write() -> T:
            try:
                total = sum(snapshot.nbytes for snapshot in self._snapshots)
                with progress.showing(title, "saved", total, self._peers):
                    return action()
            finally:
                self.close()

        if not self.in_background:
            run = partial(background.run, write, self._resume_if_fixed)
            return run() if self._wait else background.finished(title, run)
        future = background.start(title, write)
        for snapshot in self._lent:  # they may change unseen as soon as the call returns
            if not snapshot.set_aside(None, wait=False):
                logging.getLogger("pmt").info("wait=False waits for a table whose memory is shared")
                snapshot.set_aside(None)
        self._is_handed_over = True
        return future

    def _resume_if_fixed(self) -> None:
        size = sum(snapshot.spec.nbytes for snapshot in self._lent)
        is_small = not self._stays_paused and size <= ALWAYS_COPIED
        if is_small and all(snapshot.set_aside(None, wait=False) for snapshot in self._lent):
            self._pause.close()

    def stopping_all(self, function: Callable[..., T]) -> Callable[..., T]:
        """A function for several threads, in which a failure stops the others' reading too."""

        def call(*arguments: Any) -> T:
            try:
                return function(*arguments)
            except BaseException as error:
                self._failures.append(error)
                self.close()
            raise self._failures[0]

        return call

    def close(self) -> None:
        """Free the snapshots, since all that is needed has been read."""
        for snapshot in self._snapshots:
            snapshot.close()


def _differs(tensor: Tensor, copy: Tensor) -> bool:
    if not tensor.is_cpu or tensor.layout != torch.strided or not tensor.numel():
        return False
    return not np.array_equal(_bytes_of(tensor), _bytes_of(copy))


def _bytes_of(tensor: Tensor) -> np.ndarray:
    """Through DLPack, since `numpy()` would forbid resizing the tensor for good."""
    whole = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return np.from_dlpack(whole.as_strided([whole.numel()], [1]).view(torch.uint8))
