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
from pmt.ctr.schema import (
    LIST_SEPARATOR,
    LogError,
    Schema,
    listed,
    matching,
    named_columns,
    ordered,
    usual_row_ids,
)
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
    "--positive": None,
    "the columns left out": {},
    "the columns added": [],
    "the model's version": 1,
}


class SavedRun(NamedTuple):
    checkpoint: Location
    step: int
    settings: dict[str, Any]
    ignored: list[str]  # the names and patterns that --ignore gave
    epochs: int | None  # as --epochs gave it
    history: list[Epoch]
    encoding: str | None

    @classmethod
    def read(cls, checkpoint: Location) -> SavedRun:
        extra = describe(checkpoint).extra
        if not isinstance(extra, dict) or not {"step", "settings"} <= set(extra):
            raise pmt.Error(f"cannot go on from {checkpoint}: it was not written by pmt train")
        settings = _DEFAULTS | extra["settings"]
        epochs = extra.get("epochs", 1), [Epoch(**epoch) for epoch in extra.get("history", [])]
        ignored, encoding = extra.get("ignored", []), extra.get("encoding")
        return cls(checkpoint, extra["step"], settings, ignored, *epochs, encoding)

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
            self.settings["--positive"],
            tuple(self.settings["the columns left out"].items()),
            tuple(self.settings["the columns added"]),
            version=self.settings["the model's version"],
            encoding=self.encoding,
        )

    def require_width(self, options: Options) -> None:
        if options.dim not in (None, dim := self.settings["--dim"]):
            raise pmt.Error(
                f"--dim is {options.dim}, but the rows in {self.checkpoint} have width {dim}; "
                "leave --dim out"
            )

    def inherit(self, options: Options) -> tuple[Options, ClickLog]:
        """Fill in the options that were not given, and refuse columns that do not fit the model."""
        theirs = self.schema
        label = options.label or theirs.label
        assert label is not None
        schema = theirs._replace(
            label=label,
            list_separator=options.list_separator or theirs.list_separator,
            encoding=options.encoding or theirs.encoding,
        )
        if label != theirs.label or (options.threshold, options.positive) != (None, None):
            schema = schema._replace(threshold=options.threshold, positive=options.positive)
        added = self._added_columns(options, schema)
        schema = schema._replace(
            categorical=schema.categorical + added,
            added=schema.added + added,
            left_out=tuple(pair for pair in schema.left_out if pair[0] not in added),
        )
        ignore = sorted({*options.ignore, *self.ignored}.difference(schema.columns))
        dim = options.dim or self.settings["--dim"]
        log = ClickLog(options.files, schema, options.form)
        return dataclasses.replace(options, dim=dim, ignore=ignore), log

    def _added_columns(self, options: Options, schema: Schema) -> tuple[str, ...]:
        """The columns that --categorical adds to the run's. Any other difference is refused."""
        file, features = options.files[0], schema._replace(label=None).columns
        names = column_names(file, schema.columns, options.form.for_model(schema))
        unused = {
            name for text in [*self.ignored, *options.ignore] for name in matching(names, text)
        }
        known = {"", *schema.columns, *unused, *dict(schema.left_out), *usual_row_ids(names)}
        new = [name for name in names if name not in known]
        if missing := [name for name in schema.columns if name not in names]:
            raise self._mismatch(file, {"it lacks {}": missing, "it has {} instead": new})
        assert schema.label is not None
        given = options.dense, options.ignore, options.categorical
        dense, ignore, categorical = named_columns(file, names, schema.label, *given)
        gone = {schema.label, *ignore}
        problems = {
            "the run has no {}, which --ignore would leave out and --categorical would add": [
                name for name in dict.fromkeys(new + dense) if name not in (*features, *categorical)
            ],
            "the run needs {} as dense": [
                name
                for name in schema.dense
                if name in gone or (name in categorical and name not in schema.categorical)
            ],
            "the run needs {} as categorical": [
                name
                for name in schema.categorical
                if name in gone or (name in dense and name not in schema.dense)
            ],
        }
        if any(problems.values()):
            raise self._mismatch(file, problems)
        return ordered(set(categorical).difference(features))

    def _mismatch(self, file: str, problems: dict[str, list[str]]) -> LogError:
        said = "; ".join(text.format(listed(names)) for text, names in problems.items() if names)
        return LogError(f"{file}: the columns do not fit the run in {self.checkpoint}: {said}")
