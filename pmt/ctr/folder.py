"""The folder that a training run writes."""

import itertools
import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path

from pmt.checkpoint import is_checkpoint
from pmt.files import Location, location_of

KEPT_CHECKPOINTS = 3
_STEP = re.compile(r"step-\d{9}")


def step_name(step: int) -> str:
    return f"step-{step:09d}"


def checkpoint_at(location: Location) -> Location:
    """The newest checkpoint in a run's folder or in its checkpoints/, or else `location` itself."""
    if not is_checkpoint(location):
        for folder in location / "checkpoints", location:
            if latest := _newest(folder, 1):
                return folder / latest[0]
    return location


def _newest(folder: Location, count: int) -> list[str]:
    """The names of the last `count` complete checkpoints in a folder, newest first."""
    steps = sorted(filter(_STEP.fullmatch, folder.names()), reverse=True)
    return list(itertools.islice((name for name in steps if is_checkpoint(folder / name)), count))


class RunFolder:
    METRICS = "metrics.json"  # written last, so it marks a finished run

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.export = path / "export"
        self.metrics = path / self.METRICS

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / step_name(step)

    def latest(self) -> Path | None:
        names = _newest(location_of(self.checkpoints), 1)
        return self.checkpoints / names[0] if names else None

    def prune(self, best_until: Callable[[int], int]) -> None:
        """Delete all but the newest checkpoints, and what killed saves have left.

        A run may be resumed from any that stays, so the best step until each of them stays too.
        """
        folder = location_of(self.checkpoints)
        kept = _newest(folder, KEPT_CHECKPOINTS)
        kept += [step_name(best_until(int(name.removeprefix("step-")))) for name in kept]
        folder.remove(name for name in folder.names() if _STEP.fullmatch(name) and name not in kept)

    def write_metrics(self, metrics: Mapping[str, object]) -> None:
        partial = self.metrics.with_suffix(".partial")
        partial.write_text(json.dumps(metrics, indent=2) + "\n")
        partial.replace(self.metrics)
