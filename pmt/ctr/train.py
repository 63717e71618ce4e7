"""`pmt train`: checks the log and the folder, runs the trainers, and restarts them after a loss."""

import ctypes
import functools
import logging
import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path

import pmt
from pmt.ctr import terminal
from pmt.ctr.feed import Feed
from pmt.ctr.folder import RunFolder
from pmt.ctr.job import Job
from pmt.ctr.model import DLRM, Storage
from pmt.ctr.options import Options
from pmt.ctr.plan import check_resume, plan
from pmt.ctr.results import Outcome, conclude
from pmt.ctr.saved import SavedRun
from pmt.ctr.trainer import Trainer
from pmt.files import location_of, locked

MAX_RECOVERIES = 3

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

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
        job = plan(options, resumed)
        checking = time.perf_counter() - started
        if resumed:
            check_resume(job, resumed)
            resumed.best()  # it may be exported in the end, so it must still be there
        elif options.resume:
            terminal.say(f"{folder.path} has no checkpoint, so training starts at the first row")

        outcome = _attempt_until_done(job, folder, finish)
        rows = {"rows_train": job.rows_train, "rows_holdout": job.rows_holdout}
        folder.write_metrics(outcome.scores | rows)
    return outcome._replace(checking=checking)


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
    if job.options.trainers > 1:  # Ray Train would show every INFO record of its workers
        logging.getLogger("pmt").setLevel(logging.WARNING)
    _keep_freed_memory()
    with _storage(job.options) as storage, closing(Feed(job)) as feed:
        trainer = Trainer(job, feed, storage, checkpoint)
        trainer.fit()
        if trainer.rank:
            return None
        outcome = conclude(trainer)
        if finish:
            finish(trainer.model)
        return outcome


def _keep_freed_memory() -> None:
    """glibc would give a step's activations back to the system, and fault them in for the next."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)


def _storage(options: Options) -> AbstractContextManager[Storage]:
    local = pmt.Disk(options.disk, lazy=True) if options.disk else pmt.Host(lazy=True)
    return pmt.Sharded(options.shards, on=local) if options.shards else nullcontext(local)
