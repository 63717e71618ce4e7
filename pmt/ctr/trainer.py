"""One trainer's work: steps, checkpoints, the holdout and the export."""

import contextlib
import itertools
import math
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import pmt
from pmt.ctr import terminal
from pmt.ctr.batch import LogBatch, join
from pmt.ctr.folder import RunFolder
from pmt.ctr.metrics import Metrics
from pmt.ctr.model import DLRM, Probabilities, Storage
from pmt.ctr.options import Options
from pmt.ctr.predict import describe_inputs
from pmt.ctr.reader import ClickLog
from pmt.ctr.schema import LogError, describe_roles
from pmt.ctr.stopwatch import Stopwatch
from pmt.files import Location

MIN_EVICTION_INTERVAL = 100  # steps
_CHECKED_BATCHES = 4


class Job(NamedTuple):
    """What every trainer is given."""

    options: Options
    log: ClickLog
    rows_train: int
    rows_holdout: int
    settings: dict[str, object]  # goes into each checkpoint, for --resume to compare
    on_terminal: bool  # whether the command's stderr is a terminal
    origin: Location | None = None  # the checkpoint of another run, from which step 0 starts

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.rows_train // self.options.batch_size)

    def rows_before(self, step: int) -> int:
        epochs, steps = divmod(step, self.steps_per_epoch)
        return epochs * self.rows_train + steps * self.options.batch_size

    def saves_after(self, step: int) -> bool:
        last = self.options.epochs * self.steps_per_epoch
        return step == last or step % self.options.checkpoint_every == 0

    def evicts_after(self, step: int) -> bool:
        """Whether to evict. That changes the result, so it must not depend on when a run stopped.

        So the save on Ctrl-C does not evict. Every epoch ends with an eviction, because a run that
        has finished, and evicted, may be resumed with more epochs.
        """
        if self.options.max_rows is None:
            return False
        # An eviction visits every row, so a larger table has them less often.
        interval = max(MIN_EVICTION_INTERVAL, self.options.max_rows // self.options.batch_size)
        return step % interval == 0 or step % self.steps_per_epoch == 0 or self.saves_after(step)

    def batches(self, start: int) -> Iterator[LogBatch]:
        """The training rows from `start` on, and then the holdout, with no batch across both."""
        size, split = self.options.batch_size, self.rows_train
        end = split + self.rows_holdout
        cuts = range(start, split, size), range(split, end, size), [end]
        batches = self.log.between(itertools.chain(*cuts))
        for first, last in itertools.pairwise(itertools.chain(*cuts)):
            batch = next(batches, None)
            if batch is None or len(batch) < last - first:
                raise LogError("the log has lost rows since training began")
            yield batch


class Outcome(NamedTuple):
    scores: dict[str, float | None]  # on the holdout, by their names in metrics.json
    summary: dict[str, str]  # what the command prints
    rows: int  # of the steps that were timed, which are all in which nothing may have compiled
    seconds: float  # for those steps
    waiting: float  # the part of those seconds spent waiting for the reader
    checking: float = 0.0  # seconds for the first pass over the log


class Trainer:
    """Starts from `checkpoint`, the job's origin, or afresh. All ranks make the same calls."""

    def __init__(self, job: Job, storage: Storage, checkpoint: Path | None) -> None:
        self.job, self.options = job, job.options
        self.folder = RunFolder(job.options.out)
        self.rank = dist.get_rank() if self.options.trainers > 1 else 0
        torch.manual_seed(self.options.seed)
        self.model = DLRM(job.log.schema, self.options.width, storage)
        self.optimizer = self.model.optimizer(self.options.lr, self.options.admit_after)
        self.step, self.waiting = 0, 0.0
        self._saving: Future[None] | None = None
        self.inherited = self.evicted = 0  # rows of all tables, over the whole run and its resumes
        # Scoring continues the last epoch's pass, so the training rows are not parsed again.
        self._stream = job.batches(job.rows_train)
        if checkpoint:
            extra = self._load(checkpoint)
            self.step = extra["step"]
            self.inherited, self.evicted = extra.get("inherited", 0), extra.get("evicted", 0)
        elif job.origin:
            self._load(job.origin)
            self.inherited = self._held()

    def _load(self, checkpoint: Path | Location) -> Any:
        """Take the weights and the optimizer's state, but keep this run's settings."""
        own = [dict(group) for group in self.optimizer.param_groups]
        extra = pmt.load(checkpoint, self.model, self.optimizer)
        for group, settings in zip(self.optimizer.param_groups, own, strict=True):
            group.update(settings)
        return extra

    def _held(self) -> int:
        return sum(shard.rows for table in pmt.stats(self.model).values() for shard in table)

    def run(self) -> Outcome | None:
        """Only rank 0 scores, exports and has an outcome."""
        job, schema, stopwatch = self.job, self.job.log.schema, Stopwatch()
        self._fit(stopwatch)
        if self.rank:
            return None
        rows, seconds = stopwatch.rows, stopwatch.seconds
        speed = f" at {rows / seconds:,.0f} rows/s" if rows else ""
        origin, held = job.settings["--init-from"], self._held()
        inherited = f"{self.inherited:,} inherited, " if origin else ""
        admitted = held + self.evicted - self.inherited
        threshold = "" if schema.threshold is None else f" >= {schema.threshold:g}"
        metrics, sample = self._score()
        auc, logloss = metrics.auc, metrics.logloss
        scores = {"auc": auc, "logloss": logloss}
        summary = {
            **({"started from": str(origin)} if origin else {}),
            "label": f"{schema.label!r}{threshold}",
            **describe_roles(schema),
            "trained on": f"{job.rows_train:,} rows{speed}",
            "held out": f"{job.rows_holdout:,} rows",
            "table rows": f"{inherited}{admitted:,} admitted, {self.evicted:,} evicted, "
            f"{held:,} held",
            "AUC": "needs both labels in the holdout" if auc is None else f"{auc:.4f}",
            "log loss": "needs a holdout" if logloss is None else f"{logloss:.4f}",
            **self._export(sample or [next(job.batches(0))]),
        }
        if self.options.quantize:
            served = self._score_export()
            scores |= {"served_auc": served.auc, "served_logloss": served.logloss}
            shown = {"served AUC": served.auc, "served log loss": served.logloss}
            summary |= {name: f"{x:.4f}" for name, x in shown.items() if x is not None}
        return Outcome(scores, summary, rows, seconds, self.waiting)

    def _export(self, sample: list[LogBatch]) -> dict[str, str]:
        """Write the export, check it on `sample`, and give its lines of the summary."""
        row = next(self.job.log.batches(1))
        report = pmt.export(
            Probabilities(self.model),
            join([(row, 0, 1)] * 2).inputs(),  # with one row, tracing would fix the batch size
            self.folder.export,
            quantize=self.options.quantize,
            extra=describe_inputs(self.job.log.schema),
            check=[batch.inputs() for batch in sample],
        )
        rows = f"{sum(map(len, sample)):,} {'held-out' if self.job.rows_holdout else 'training'}"
        return {
            "export": f"{self.folder.export} ({terminal.size(report.bytes)})",
            "export check": f"differs from the live model by at most {report.max_difference:.1e}, "
            f"on {rows} rows",
        }

    def _fit(self, stopwatch: Stopwatch) -> None:
        job, last = self.job, self.options.epochs * self.job.steps_per_epoch
        several = self.options.trainers > 1
        module = pmt.DistributedDataParallel(self.model) if several else self.model
        through_ray = several and job.on_terminal and not self.rank
        bar = terminal.progress_lines if through_ray else terminal.progress
        with (
            bar("Training", job.rows_before(last), job.rows_before(self.step)) as advance,
            _deferred_interrupt(enabled=not several) as interrupt,
            self._finishing_saves(),
            stopwatch.running(),
        ):
            batches = itertools.pairwise(itertools.chain(self._batches(last), [None]))
            for number, (batch, following) in enumerate(batches):
                assert batch is not None
                if following is not None and self.options.disk:
                    pmt.prefetch(self.model.tables, *self._share(following).inputs()[1:])
                self._learn(module, batch)
                advance(len(batch))
                # Nothing waits for a shard's first update, until the second step does.
                stopwatch.lap("step" if number else "first step", len(batch))
                if not stopwatch.rows:
                    self.waiting = 0.0
                if job.evicts_after(self.step):
                    evicted = pmt.evict(self.model, self.optimizer, keep=self.options.max_rows)
                    self.evicted += evicted
                    stopwatch.lap("eviction" if evicted else "eviction of nothing")
                if (stop := interrupt.is_set()) or job.saves_after(self.step):
                    self._save()
                    stopwatch.lap("save")
                elif self._saving and self._saving.done() and not self.rank:
                    self._finish_save()
                if stop:
                    break
        if interrupt.is_set():
            raise KeyboardInterrupt

    def _batches(self, last: int) -> Iterator[LogBatch]:
        step, per_epoch = self.step, self.job.steps_per_epoch
        while step < last:
            self._stream = self.job.batches(self.job.rows_before(step) % self.job.rows_train)
            for _ in range(step % per_epoch, per_epoch):
                step += 1
                asked = time.perf_counter()
                batch = next(self._stream)
                self.waiting += time.perf_counter() - asked
                yield batch

    def _share(self, batch: LogBatch) -> LogBatch:
        """This trainer's rows of a batch."""
        if (trainers := self.options.trainers) == 1:
            return batch
        start, stop = (len(batch) * rank // trainers for rank in (self.rank, self.rank + 1))
        return join([(batch, start, stop)])

    def _learn(self, module: nn.Module, batch: LogBatch) -> None:
        rows, trainers, batch = len(batch), self.options.trainers, self._share(batch)
        logits, labels = module(*batch.inputs()), torch.as_tensor(batch.labels)
        # Gradients are averaged over ranks, whose shares of a batch may differ.
        loss = F.binary_cross_entropy_with_logits(logits, labels, reduction="sum") * trainers / rows
        self._require_finite(loss.item())
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.step += 1

    def _save(self) -> None:
        extra = {
            "step": self.step,
            "settings": self.job.settings,
            "ignored": list(self.options.ignore),
            "inherited": self.inherited,
            "evicted": self.evicted,
        }
        self._finish_save()
        path = self.folder.checkpoint(self.step)
        self._saving = pmt.save(path, self.model, self.optimizer, extra=extra, wait=False)

    def _finish_save(self) -> None:
        """Wait for the latest save. Pruning comes only then, since it removes unfinished ones."""
        saving, self._saving = self._saving, None
        if saving:
            saving.result()
            if not self.rank:
                self.folder.prune()

    @contextlib.contextmanager
    def _finishing_saves(self) -> Iterator[None]:
        """Also after an error, so that a recovery finds the last checkpoint."""
        try:
            yield
        except BaseException:
            with contextlib.suppress(pmt.Error):
                self._finish_save()
            raise
        self._finish_save()

    @torch.no_grad()
    def _score(self) -> tuple[Metrics, list[LogBatch]]:
        """The holdout's metrics, and its first batches, on which to check the export."""
        metrics, sample = Metrics(), list[LogBatch]()
        with terminal.progress("Scoring the holdout", self.job.rows_holdout) as advance:
            for batch in self._stream:
                logits = self.model(*batch.inputs())
                self._require_finite(logits.sum().item())
                metrics.add(logits.numpy(), batch.labels)
                if len(sample) < _CHECKED_BATCHES:
                    sample.append(batch)
                advance(len(batch))
        return metrics, sample

    def _score_export(self) -> Metrics:
        metrics, served = Metrics(), pmt.load_exported(self.folder.export)
        with terminal.progress("Scoring the export", self.job.rows_holdout) as advance:
            for batch in self.job.batches(self.job.rows_train):
                # In float32, a probability may have been rounded to 0 or 1.
                probabilities = served(*batch.inputs()).double().clamp(2.0**-150, 1 - 2.0**-25)
                metrics.add(probabilities.logit().float().numpy(), batch.labels)
                advance(len(batch))
        return metrics

    def _require_finite(self, value: float) -> None:
        if not math.isfinite(value):
            raise pmt.Error(f"training diverged by step {self.step}; start again with a lower --lr")


@contextlib.contextmanager
def _deferred_interrupt(enabled: bool) -> Iterator[threading.Event]:
    """Turn the first Ctrl-C or SIGTERM into a flag, so that no step is left half applied."""
    interrupt = threading.Event()

    def note(number: int, frame: object) -> None:
        if interrupt.is_set():
            raise KeyboardInterrupt
        interrupt.set()

    enabled = enabled and threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM) if enabled else ():
            stack.callback(signal.signal, number, signal.signal(number, note))
        yield interrupt
