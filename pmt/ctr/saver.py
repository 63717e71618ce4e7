"""Writes a run's checkpoints while it trains, and deletes those that it no longer needs."""

import contextlib
from collections.abc import Iterator, Sequence
from concurrent.futures import Future

import torch
from torch import nn

import pmt
from pmt.ctr.folder import RunFolder
from pmt.ctr.job import Epoch, best_of


class Saver:
    """Saves one checkpoint at a time. Every rank has one, and only that of rank 0 `prunes`."""

    def __init__(
        self, folder: RunFolder, model: nn.Module, optimizer: torch.optim.Optimizer, prunes: bool
    ) -> None:
        self._folder, self._model, self._optimizer, self._prunes = folder, model, optimizer, prunes
        self._saving: Future[None] | None = None
        self._history: list[Epoch] = []

    def start(self, step: int, history: Sequence[Epoch], extra: dict[str, object]) -> None:
        self.finish()
        self._history = list(history)
        extra = {"step": step, **extra, "history": [epoch._asdict() for epoch in history]}
        path = self._folder.checkpoint(step)
        self._saving = pmt.save(path, self._model, self._optimizer, extra=extra, wait=False)

    def finish(self) -> None:
        """Wait for the latest save. Pruning comes only then, since it removes unfinished ones."""
        saving, self._saving = self._saving, None
        if saving:
            saving.result()
            if self._prunes:
                self._folder.prune(self._best_until)

    def finish_if_written(self) -> None:
        if self._prunes and self._saving and self._saving.done():
            self.finish()

    @contextlib.contextmanager
    def finishing(self) -> Iterator[None]:
        """Also after an error, so that a recovery finds the last checkpoint."""
        try:
            yield
        except BaseException:
            with contextlib.suppress(pmt.Error):
                self.finish()
            raise
        self.finish()

    def _best_until(self, step: int) -> int:
        scored = [e for e in self._history if e.step <= step and e.logloss is not None]
        return best_of(scored).step if scored else step
