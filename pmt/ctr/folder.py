"""The folder that a training run writes."""

from __future__ import annotations

import contextlib
import json
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from pmt.checkpoint import is_checkpoint
from pmt.files import Location, location_of
from pmt.files.lock import locked

KEPT_CHECKPOINTS = 3
_STEP = re.compile(r"step-\d{9}")


def latest_step(checkpoints: Location) -> str | None:
    """The name of the newest whole checkpoint in a run's folder of them."""
    steps = sorted(filter(_STEP.fullmatch, checkpoints.names()), reverse=True)
    return next((name for name in steps if is_checkpoint(checkpoints / name)), None)


def checkpoint_at(place: Location) -> Location:
    """The newest checkpoint of a run's folder or of its checkpoints/, or else `place` itself."""
    if not is_checkpoint(place):
        for steps in place / "checkpoints", place:
            if latest := latest_step(steps):
                return steps / latest
    return place


class RunFolder:
    METRICS = "metrics.json"  # written last, so it marks a finished run

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.export = path / "export"
        self.metrics = path / self.METRICS

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Make the folder, and keep other runs out of it. If it stays empty, remove it again."""
        existed = self.path.is_dir()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            with locked(self.path, writer="run"):
                yield
        finally:
            if not existed and not any(self.path.iterdir()):
                self.path.rmdir()

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:09d}"

    def latest(self) -> Path | None:
        name = latest_step(location_of(self.checkpoints))
        return self.checkpoints / name if name else None

    def prune(self) -> None:
        """Delete all but the newest checkpoints, and what killed saves have left."""
        kept = sorted(filter(is_checkpoint, self._steps()))[-KEPT_CHECKPOINTS:]
        for path in set(self._steps()).difference(kept):
            shutil.rmtree(path)

    def write_metrics(self, metrics: Mapping[str, object]) -> None:
        partial = self.metrics.with_suffix(".partial")
        partial.write_text(json.dumps(metrics, indent=2) + "\n")
        partial.replace(self.metrics)

    def _steps(self) -> list[Path]:
        return [p for p in self.checkpoints.glob("*") if _STEP.fullmatch(p.name)]
