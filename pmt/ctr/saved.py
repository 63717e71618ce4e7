"""The settings that a run's checkpoint records, and whether a new command agrees with them."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import pmt
from pmt.checkpoint import describe, is_checkpoint
from pmt.ctr import terminal
from pmt.ctr.folder import RunFolder, checkpoint_at, step_name
from pmt.ctr.job import Epoch, best_of
from pmt.ctr.options import Options
from pmt.ctr.reader import ClickLog, column_names
from pmt.ctr.schema import LIST_SEPARATOR, LogError, Schema, choose_schema, listed, matching
from pmt.files import Location, location_of

# The values of settings that older checkpoints do not record.
_DEFAULTS: dict[str, object] = {
    "--init-from": None,
    "--admit-after": 1,
    "--max-rows": None,
    "--no-shuffle": True,
    "--split": "last",
    "--threshold": None,
    "--list-separator": LIST_SEPARATOR,
    "the length of each vector": {},
}


class SavedRun(NamedTuple):
    checkpoint: Location
    step: int
    settings: dict[str, Any]
    ignored: list[str]  # the names and patterns that --ignore gave
    epochs: int | None  # as --epochs gave it
    history: list[Epoch]

    @classmethod
    def read(cls, checkpoint: Location) -> SavedRun:
        extra = describe(checkpoint).extra
        if not isinstance(extra, dict) or not {"step", "settings"} <= set(extra):
            raise pmt.Error(f"cannot go on from {checkpoint}: it was not written by pmt train")
        settings = _DEFAULTS | extra["settings"]
        epochs = extra.get("epochs", 1), [Epoch(**epoch) for epoch in extra.get("history", [])]
        return cls(checkpoint, extra["step"], settings, extra.get("ignored", []), *epochs)

    def best(self) -> Location:
        """The checkpoint of the best epoch so far, or this one if no epoch has a score."""
        if not self.history or (best := best_of(self.history)).logloss is None:
            return self.checkpoint
        if best.step == self.step:
            return self.checkpoint
        if not is_checkpoint(checkpoint := self.checkpoint / ".." / step_name(best.step)):
            raise pmt.Error(
                f"the checkpoint of the run's best epoch, {checkpoint}, is gone; put it back, "
                f"or start a new run with --init-from {self.checkpoint}"
            )
        return checkpoint

    @classmethod
    def to_start_from(cls, run: str) -> SavedRun:
        """The checkpoint that --init-from names, or the best one of the run that it names."""
        location = location_of(run)
        if not is_checkpoint(checkpoint := checkpoint_at(location)):
            advice = "give the --out folder of an earlier run"
            raise pmt.Error(f"--init-from: {location} has no checkpoint; {advice}")
        saved = cls.read(checkpoint)
        if checkpoint != location and (checkpoint := saved.best()) != saved.checkpoint:
            saved = cls.read(checkpoint)
        if checkpoint / "../.." == location and not location.has(RunFolder.METRICS):
            terminal.say(f"{location} seems not to have finished; starting from {checkpoint}")
        return saved

    @property
    def schema(self) -> Schema:
        dense, categorical = (self.settings[f"the {r} columns"] for r in ("dense", "categorical"))
        return Schema(
            self.settings["the label"],
            tuple(dense),
            tuple(categorical),
            tuple(self.settings["the length of each vector"].items()),
            self.settings["--threshold"],
            self.settings["--list-separator"],
        )

    def inherit(self, options: Options) -> tuple[Options, ClickLog]:
        """Fill in the options that were not given, and refuse any that the model cannot take."""
        if options.dim not in (None, dim := self.settings["--dim"]):
            raise pmt.Error(
                f"--dim is {options.dim}, but the rows in {self.checkpoint} have width {dim}; "
                "leave --dim out"
            )
        file, theirs = options.files[0], self.schema
        label, dense = options.label or theirs.label, options.dense or theirs.dense
        assert label is not None
        names = column_names(file, [label, *theirs.columns], options.form)
        ignore = sorted({*options.ignore, *set(self.ignored).difference([label, *dense])})
        present = [name for name in ignore if matching(names, name) or name in options.ignore]
        expected = theirs._replace(label=label).columns
        if missing := [name for name in expected if name not in names]:
            known = {*expected, *(name for text in ignore for name in matching(names, text))}
            new = [name for name in names if name and name not in known]
            raise self._mismatch(file, {"it lacks {}": missing, "it has {} instead": new})
        ours = choose_schema(file, names, label, dense, present)
        if (ours.dense, ours.categorical) != (theirs.dense, theirs.categorical):
            raise self._mismatch(file, _differences(ours, theirs))
        threshold = options.threshold
        if threshold is None and label == theirs.label:
            threshold = theirs.threshold
        separator = options.list_separator or theirs.list_separator
        schema = theirs._replace(label=label, threshold=threshold, list_separator=separator)
        return dataclasses.replace(options, dim=dim, ignore=ignore), ClickLog(
            options.files, schema, options.form
        )

    def _mismatch(self, file: str, problems: dict[str, list[str]]) -> LogError:
        said = "; ".join(text.format(listed(names)) for text, names in problems.items() if names)
        return LogError(f"{file}: the columns do not fit the run in {self.checkpoint}: {said}")


def _differences(ours: Schema, theirs: Schema) -> dict[str, list[str]]:
    features = theirs.dense + theirs.categorical
    new = [name for name in ours.dense + ours.categorical if name not in features]
    dense = [name for name in theirs.dense if name not in ours.dense]
    categorical = [name for name in theirs.categorical if name not in ours.categorical]
    return {
        "the run has no {}, which --ignore would leave out": new,
        "the run needs {} as dense": dense,
        "the run needs {} as categorical": categorical,
    }
