"""`pmt train`: checks the log and the folder, then starts trainers until one attempt finishes."""

from __future__ import annotations

import contextlib
import functools
import sys
import time
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import pmt
from pmt.checkpoint import describe
from pmt.ctr import terminal
from pmt.ctr.folder import RunFolder
from pmt.ctr.model import DLRM, Storage
from pmt.ctr.options import Options
from pmt.ctr.reader import ClickLog
from pmt.ctr.schema import LogError, listed
from pmt.ctr.trainer import Job, Outcome, Trainer
from pmt.store.sharded import connect

MAX_RECOVERIES = 3

Finish = Callable[[DLRM], None]
"""Gets the trained model while its tables still exist."""


class Result(NamedTuple):
    job: Job
    outcome: Outcome
    checking: float  # seconds for the first pass over the log

    def summary(self) -> dict[str, str]:
        job, outcome, schema = self.job, self.outcome, self.job.log.schema
        speed = f" at {outcome.rows / outcome.seconds:,.0f} rows/s" if outcome.rows else ""
        error = f", largest error {outcome.export_error:.2g}" if job.options.quantize else ""
        return {
            "label": repr(schema.label),
            "dense": listed(schema.dense, 6) or "none",
            "categorical": listed(schema.categorical, 6),
            "trained on": f"{job.rows_train:,} rows{speed}",
            "held out": f"{job.rows_holdout:,} rows",
            "AUC": "needs both labels in the holdout"
            if outcome.auc is None
            else f"{outcome.auc:.4f}",
            "log loss": "needs a holdout" if outcome.logloss is None else f"{outcome.logloss:.4f}",
            "export": f"{RunFolder(job.options.out).export} "
            f"({terminal.size(outcome.export_bytes)}{error})",
        }


def train(options: Options, finish: Finish | None = None) -> Result:
    log = ClickLog.discover(options.files, options.label, options.dense, options.ignore)
    folder = RunFolder(options.out)
    with folder.locked():
        latest = folder.latest()
        if latest and not options.resume:
            raise pmt.Error(
                f"{folder.path} already holds a run; continue it with --resume, "
                "choose another --out, or delete it"
            )
        if not latest and (folder.export.exists() or folder.metrics.exists()):
            raise pmt.Error(f"{folder.path} has results but no checkpoint; choose another --out")
        started = time.perf_counter()
        job = _plan(options, log)
        checking = time.perf_counter() - started
        if latest:
            _check_resume(job, latest)
        elif options.resume:
            terminal.say(f"{folder.path} has no checkpoint, so training starts at the first row")

        outcome = _attempt_until_done(job, folder, finish)
        rows = {"rows_train": job.rows_train, "rows_holdout": job.rows_holdout}
        folder.write_metrics({"auc": outcome.auc, "logloss": outcome.logloss, **rows})
    return Result(job, outcome, checking)


def _plan(options: Options, log: ClickLog) -> Job:
    with terminal.progress("Checking the log") as advance:
        rows, checksum = log.survey(advance)
    rows_train = int(rows * (1 - Fraction(str(options.holdout))))
    if not rows_train:
        raise LogError(f"{', '.join(options.files)}: {rows} row(s) leave none to train on")
    settings: dict[str, object] = {
        "the label": log.schema.label,
        "the dense columns": list(log.schema.dense),
        "the categorical columns": list(log.schema.categorical),
        "the number of rows": rows,
        "the checksum of the rows": checksum,
        "--dim": options.dim,
        "--lr": options.lr,
        "--batch-size": options.batch_size,
        "--holdout": options.holdout,
        "--seed": options.seed,
    }
    return Job(options, log, rows_train, rows - rows_train, settings, sys.stderr.isatty())


def _check_resume(job: Job, latest: Path) -> None:
    """Refuse to continue unless the result will be that of a run that never stopped."""
    try:
        extra = describe(latest).extra
    except pmt.CheckpointError as error:
        raise pmt.CheckpointError(f"{error}; delete {latest} to resume before it") from None
    if not isinstance(extra, dict) or "settings" not in extra:
        raise pmt.Error(f"cannot resume {latest}: it was not written by pmt train")
    for name, value in job.settings.items():
        if (saved := extra["settings"].get(name)) != value:
            raise pmt.Error(f"cannot resume {latest}: {name} was {saved!r}, and is now {value!r}")
    if (epochs := -(-extra["step"] // job.steps_per_epoch)) > job.options.epochs:
        raise pmt.Error(f"cannot resume {latest}: it needs --epochs {epochs} or more")


def _attempt_until_done(job: Job, folder: RunFolder, finish: Finish | None) -> Outcome:
    options, recoveries = job.options, 0
    if options.address:
        connect(options.address)
    while True:
        attempt = functools.partial(_attempt, job, folder.latest(), finish)
        try:
            outcome = pmt.launch(attempt, options.trainers) if options.trainers > 1 else attempt()
        except pmt.ShardError as error:
            if (recoveries := recoveries + 1) > MAX_RECOVERIES:
                raise pmt.ShardError(f"{error}; gave up, but --resume can try again") from None
            terminal.say(
                f"{error}; going back to {folder.latest() or 'the first row'} "
                f"(recovery {recoveries} of {MAX_RECOVERIES})"
            )
        else:
            assert outcome
            return outcome


def _attempt(job: Job, checkpoint: Path | None, finish: Finish | None) -> Outcome | None:
    with _storage(job.options) as storage:
        trainer = Trainer(job, storage, checkpoint)
        outcome = trainer.run()
        if outcome and finish:
            finish(trainer.model)
        return outcome


@contextlib.contextmanager
def _storage(options: Options) -> Iterator[Storage]:
    local = pmt.Disk(options.disk, lazy=True) if options.disk else pmt.Host(lazy=True)
    if options.shards:
        with pmt.Sharded(options.shards, on=local) as sharded:
            yield sharded
    else:
        yield local
