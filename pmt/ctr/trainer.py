"""One trainer's work: the steps of each epoch, and its score on the holdout."""

import itertools
import math
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import pmt
from pmt.ctr import terminal
from pmt.ctr.batch import LogBatch, join
from pmt.ctr.feed import Feed
from pmt.ctr.folder import RunFolder
from pmt.ctr.interrupt import Interrupt
from pmt.ctr.job import Epoch, Job, best_of
from pmt.ctr.metrics import Metrics
from pmt.ctr.model import DLRM, Storage
from pmt.ctr.saver import Saver
from pmt.ctr.stopwatch import Stopwatch
from pmt.files import Location


class Trainer:
    """Starts from `checkpoint`, the job's origin, or afresh. All ranks make the same calls."""

    def __init__(self, job: Job, feed: Feed, storage: Storage, checkpoint: Path | None) -> None:
        self.job, self.options, self.feed = job, job.options, feed
        self.folder = RunFolder(job.options.out)
        self.rank = dist.get_rank() if self.options.trainers > 1 else 0
        torch.manual_seed(self.options.seed)
        self.model = DLRM(job.log.schema, self.options.width, storage)
        self.optimizer = self.model.optimizer(
            self.options.lr, self.options.admit_after, self.options.batch_size
        )
        self.saver = Saver(self.folder, self.model, self.optimizer, prunes=not self.rank)
        # Without tables on shards, saving is not collective, and the ranks would race.
        self._saves = not self.rank or bool(job.log.schema.categorical)
        self.stopwatch, self.waiting = Stopwatch(), 0.0
        self.step, self.history = 0, list[Epoch]()
        self.inherited = self.evicted = 0  # rows of all tables, over the whole run and its resumes
        if checkpoint:
            extra = self._load(checkpoint)
            self.step = extra["step"]
            self.history = [Epoch(**epoch) for epoch in extra.get("history", [])]
            self.inherited, self.evicted = extra.get("inherited", 0), extra.get("evicted", 0)
        elif job.origin:
            self._load(job.origin, strict=not job.log.schema.added)
            self.inherited = self.held()
        self._first_step, self._interrupt = self.step + 1, Interrupt()

    def _load(self, checkpoint: Path | Location, strict: bool = True) -> Any:
        """Take the weights and the optimizer's state, but keep this run's settings."""
        own = [dict(group) for group in self.optimizer.param_groups]
        with warnings.catch_warnings():  # about the weights of added columns, which start afresh
            warnings.filterwarnings("ignore", "the checkpoint .* differs from the model")
            extra = pmt.load(checkpoint, self.model, self.optimizer, strict=strict)
        for group, settings in zip(self.optimizer.param_groups, own, strict=True):
            group.update(settings)
        return extra

    def held(self) -> int:
        return sum(shard.rows for table in pmt.stats(self.model).values() for shard in table)

    def fit(self) -> None:
        """Train until the job ends, and leave the model as it was after its best epoch."""
        job, several = self.job, self.options.trainers > 1
        module = pmt.DistributedDataParallel(self.model) if several else self.model
        with self._interrupt.deferred(enabled=not several), self.saver.finishing():
            scored = self.history[-1].step if self.history else 0
            if self.step % job.steps_per_epoch == 0 and self.step != scored:
                self._score()  # Ctrl-C cut that short, or an earlier release saved no scores
                if scored:  # or --init-from would take an earlier epoch without knowing of this one
                    self._save()
            while not self._interrupt.asked and not job.ends_at(self.step, self.history):
                with self.stopwatch.running():
                    self._train_epoch(module)
                    if self.step % job.steps_per_epoch == 0:
                        with self.stopwatch.paused():
                            self._score()
                    self._save()
        if (best := best_of(self.history)).step != self.step and self._saves:
            self.evicted = self._load(self.folder.checkpoint(best.step)).get("evicted", 0)

    def _train_epoch(self, module: nn.Module) -> None:
        """Take the steps until the epoch ends or Ctrl-C comes. The caller saves the last one."""
        job = self.job
        epoch, done = divmod(self.step, job.steps_per_epoch)
        reading = terminal.progress("Reading", job.rows_train + job.rows_holdout)
        with self._interrupt.at_once(), reading as advance:
            batches = self._timed(self.feed.training(self.step, advance))
            first = next(batches)
        self.stopwatch.lap(None)
        through_ray = self.options.trainers > 1 and job.on_terminal and not self.rank
        bar = terminal.progress_lines if through_ray else terminal.progress
        title = f"Training, epoch {epoch + 1}"
        with bar(title, job.rows_train, done * self.options.batch_size) as advance:
            for batch, following in itertools.pairwise(itertools.chain([first], batches, [None])):
                assert batch is not None
                if following is not None and self.options.disk and len(following.ids):
                    pmt.prefetch(self.model.tables, *self._share(following).inputs()[1:])
                self._learn(module, batch)
                advance(len(batch))
                # Nothing waits for a shard's first update, until the second step does.
                kind = "first step" if self.step == self._first_step else "step"
                self.stopwatch.lap(kind, len(batch))
                self._evict_if_due()
                if following is None or self._interrupt.asked:
                    break
                if job.saves_after(self.step):
                    self._save()
                else:
                    self.saver.finish_if_written()

    def _timed(self, batches: Iterator[LogBatch]) -> Iterator[LogBatch]:
        asked = time.perf_counter()
        for batch in batches:
            self.waiting += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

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

    def _evict_if_due(self) -> None:
        if self.job.evicts_after(self.step):
            evicted = pmt.evict(self.model, self.optimizer, keep=self.options.max_rows)
            self.evicted += evicted
            self.stopwatch.lap("eviction" if evicted else "eviction of nothing")

    def _save(self) -> None:
        extra: dict[str, object] = {
            "settings": self.job.settings,
            "ignored": list(self.options.ignore),
            "encoding": self.job.log.schema.encoding,
            "epochs": self.options.epochs,
            "inherited": self.inherited,
            "evicted": self.evicted,
        }
        if self._saves:
            self.saver.start(self.step, self.history, extra)
        self.stopwatch.lap("save")

    @torch.no_grad()
    def _score(self) -> None:
        """Add the epoch that has just ended to the history. The ranks share the holdout."""
        metrics, trainers = Metrics(), self.options.trainers
        with terminal.progress("Scoring the holdout", self.job.rows_holdout) as advance:
            for batch in itertools.islice(self.feed.holdout(), self.rank, None, trainers):
                if self._interrupt.asked:
                    return
                logits = self.model(*batch.inputs())
                self._require_finite(logits.sum().item())
                metrics.add(logits.numpy(), batch.labels)
                advance(len(batch))
        if trainers > 1:
            metrics.sum_over_ranks()
        epoch = self.step // self.job.steps_per_epoch
        self.history.append(Epoch(epoch, self.step, metrics.auc, metrics.logloss))

    def _require_finite(self, value: float) -> None:
        if not math.isfinite(value):
            raise pmt.Error(f"training diverged by step {self.step}; start again with a lower --lr")
