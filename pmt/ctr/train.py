"""`pmt train`: checks the log and the folder, runs the trainers, and restarts them after a loss."""

import functools
import os
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from fractions import Fraction
from pathlib import Path

import pmt
from pmt.ctr import terminal
from pmt.ctr.folder import RunFolder
from pmt.ctr.model import DLRM, Storage
from pmt.ctr.options import Options
from pmt.ctr.reader import ClickLog
from pmt.ctr.saved import SavedRun
from pmt.ctr.schema import LIST_SEPARATOR, LogError
from pmt.ctr.trainer import Job, Outcome, Trainer
from pmt.files import location_of, locked

MAX_RECOVERIES = 3

Finish = Callable[[DLRM], None]
"""A callback that gets the trained model before its storage is closed."""


def train(options: Options, finish: Finish | None = None) -> Outcome:
    folder = RunFolder(options.out)
    if options.init_from:
        run = location_of(options.init_from)
        if run == location_of(folder.path) or location_of(folder.checkpoints) in (run, run / ".."):
            raise pmt.Error(
                f"--init-from and --out are both {folder.path}; give today's run a folder of its "
                "own, or continue that one with --resume alone"
            )
    with locked(folder.path, writer="run"):
        latest = folder.latest()
        if latest and not options.resume:
            raise pmt.Error(
                f"{folder.path} already holds a run; continue it with --resume, "
                "choose another --out, or delete it"
            )
        if not latest and (folder.export.exists() or folder.metrics.exists()):
            raise pmt.Error(f"{folder.path} has results but no checkpoint; choose another --out")
        try:
            resumed = SavedRun.read(location_of(latest)) if latest else None
        except pmt.CheckpointError as error:
            raise pmt.CheckpointError(f"{error}; delete {latest} to resume before it") from None
        started = time.perf_counter()
        job = _plan(options, resumed)
        checking = time.perf_counter() - started
        if resumed:
            _check_resume(job, resumed)
        elif options.resume:
            terminal.say(f"{folder.path} has no checkpoint, so training starts at the first row")

        outcome = _attempt_until_done(job, folder, finish)
        rows = {"rows_train": job.rows_train, "rows_holdout": job.rows_holdout}
        folder.write_metrics(outcome.scores | rows)
    return outcome._replace(checking=checking)


def _plan(options: Options, resumed: SavedRun | None) -> Job:
    init_from = options.init_from and str(location_of(options.init_from))
    origin = None
    if resumed and resumed.settings["--init-from"]:  # the run that it started from may be gone
        init_from = init_from or resumed.settings["--init-from"]
        options, log = resumed.inherit(options)
    elif options.init_from and not resumed:
        earlier = SavedRun.to_start_from(options.init_from)
        origin = earlier.checkpoint
        options, log = earlier.inherit(options)
    else:
        roles = options.label, options.dense, options.ignore
        separator = options.list_separator or LIST_SEPARATOR
        log = ClickLog.discover(options.files, *roles, options.threshold, separator)
    with terminal.progress("Checking the log") as advance:
        rows, positives, checksum = log.survey(advance)
    rows_train = int(rows * (1 - Fraction(str(options.holdout))))
    if not rows_train:
        raise LogError(f"{', '.join(options.files)}: {rows} row(s) leave none to train on")
    if not resumed:
        for warning in log.warnings():
            terminal.warn(warning)
        if (threshold := log.schema.threshold) is not None and positives in (0, rows):
            terminal.warn(f"with --threshold {threshold:g}, every label is {int(positives > 0)}")
    settings: dict[str, object] = {
        "--init-from": init_from,
        "the label": log.schema.label,
        "the dense columns": list(log.schema.dense),
        "the categorical columns": list(log.schema.categorical),
        "the length of each vector": dict(log.schema.vectors),
        "--threshold": log.schema.threshold,
        "--list-separator": log.schema.list_separator,
        "the number of rows": rows,
        "the checksum of the rows": checksum,
        "--dim": options.width,
        "--lr": options.lr,
        "--batch-size": options.batch_size,
        "--holdout": options.holdout,
        "--seed": options.seed,
        "--admit-after": options.admit_after,
        "--max-rows": options.max_rows,
    }
    if options.max_rows:  # rows are evicted before each save
        settings["--checkpoint-every"] = options.checkpoint_every
    return Job(options, log, rows_train, rows - rows_train, settings, sys.stderr.isatty(), origin)


def _check_resume(job: Job, resumed: SavedRun) -> None:
    """Refuse to continue unless the result will be that of a run that never stopped."""
    latest = resumed.checkpoint
    for name, value in job.settings.items():
        if (saved := resumed.settings.get(name)) != value:
            raise pmt.Error(f"cannot resume {latest}: {name} was {saved!r}, and is now {value!r}")
    if (epochs := -(-resumed.step // job.steps_per_epoch)) > job.options.epochs:
        raise pmt.Error(f"cannot resume {latest}: it needs --epochs {epochs} or more")


def _attempt_until_done(job: Job, folder: RunFolder, finish: Finish | None) -> Outcome:
    options, recoveries = job.options, 0
    if options.address:
        os.environ["RAY_ADDRESS"] = options.address  # where `Sharded` and `launch` look for it
    while True:
        attempt = functools.partial(_attempt, job, folder.latest(), finish)
        try:
            outcome = pmt.launch(attempt, options.trainers) if options.trainers > 1 else attempt()
        except pmt.ShardError as error:
            if options.address:
                import ray

                if not ray.is_initialized():  # the cluster was never reached, so nothing was lost
                    raise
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


def _storage(options: Options) -> AbstractContextManager[Storage]:
    local = pmt.Disk(options.disk, lazy=True) if options.disk else pmt.Host(lazy=True)
    return pmt.Sharded(options.shards, on=local) if options.shards else nullcontext(local)
