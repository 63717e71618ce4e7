"""What a run leaves once it has trained: the export, the scores and the summary."""

import itertools
import math
from typing import Any, NamedTuple

import pmt
from pmt.ctr import terminal
from pmt.ctr.batch import join
from pmt.ctr.job import Epoch, best_of
from pmt.ctr.metrics import Metrics
from pmt.ctr.model import Probabilities
from pmt.ctr.predict import describe_inputs
from pmt.ctr.schema import describe_roles
from pmt.ctr.trainer import Trainer

_CHECKED_BATCHES = 4


class Outcome(NamedTuple):
    scores: dict[str, Any]  # on the holdout, by their names in metrics.json
    summary: dict[str, str]  # what the command prints
    rows: int  # of the steps that were timed, which are all in which nothing may have compiled
    seconds: float  # for those steps, and for shuffling
    waiting: float  # the part of those seconds spent waiting for the reader and the shuffle
    checking: float = 0.0  # seconds for the first pass over the log


def conclude(trainer: Trainer) -> Outcome:
    """Export the model of a trainer that has finished, which is that of its best epoch."""
    job, schema, history = trainer.job, trainer.job.log.schema, trainer.history
    rows, seconds = trainer.stopwatch.rows, trainer.stopwatch.seconds
    speed = f" at {rows / seconds:,.0f} rows/s" if rows else ""
    origin, held = job.settings["--init-from"], trainer.held()
    inherited = f"{trainer.inherited:,} inherited, " if origin else ""
    admitted = held + trainer.evicted - trainer.inherited
    threshold = "" if schema.threshold is None else f" >= {schema.threshold:g}"
    positive = "" if schema.positive is None else f" is {schema.positive!r}"
    best, constant = best_of(history), _constant_logloss(trainer)
    scores: dict[str, Any] = {
        "auc": best.auc,
        "logloss": best.logloss,
        "constant_logloss": constant,
        "best_epoch": best.epoch,
        "epochs": [epoch._asdict() for epoch in history],
    }
    baseline = "" if constant is None else f" (a constant prediction has {constant:.4f})"
    chosen = ", at random" if job.options.split == "random" else ""
    summary = {
        **({"started from": str(origin)} if origin else {}),
        "label": f"{schema.label!r}{threshold}{positive}",
        **describe_roles(schema),
        "trained on": f"{job.rows_train:,} rows{speed}",
        "held out": f"{job.rows_holdout:,} rows{chosen}",
        **_epochs(history),
        "table rows": f"{inherited}{admitted:,} admitted, {trainer.evicted:,} evicted, "
        f"{held:,} held",
        "AUC": "needs both labels in the holdout" if best.auc is None else f"{best.auc:.4f}",
        "log loss": "needs a holdout" if best.logloss is None else f"{best.logloss:.4f}{baseline}",
        **_export(trainer),
    }
    if job.options.quantize:
        served = _score_export(trainer)
        scores |= {"served_auc": served.auc, "served_logloss": served.logloss}
        shown = {"served AUC": served.auc, "served log loss": served.logloss}
        summary |= {name: f"{x:.4f}" for name, x in shown.items() if x is not None}
    return Outcome(scores, summary, rows, seconds, trainer.waiting)


def _epochs(history: list[Epoch]) -> dict[str, str]:
    if (best := best_of(history)).logloss is None:
        return {"epochs": str(best.epoch)}
    return {
        f"epoch {epoch.epoch}": f"log loss {epoch.logloss:.4f}"
        + ("" if epoch.auc is None else f", AUC {epoch.auc:.4f}")
        + (" (exported)" if epoch is best else "")
        for epoch in history
    }


def _constant_logloss(trainer: Trainer) -> float | None:
    """That of giving every held-out row the training rows' rate, which a model has to beat."""
    if not trainer.job.rows_holdout:
        return None
    training, holdout = trainer.feed.rates()
    least = 0.5 / trainer.job.rows_train  # keeps it finite if training saw one label only
    rate = min(max(training, least), 1 - least)
    return -holdout * math.log(rate) - (1 - holdout) * math.log1p(-rate)


def _export(trainer: Trainer) -> dict[str, str]:
    """Write the export, check it on some batches, and give its lines of the summary."""
    job = trainer.job
    if job.rows_holdout:
        sample = list(itertools.islice(trainer.feed.holdout(), _CHECKED_BATCHES))
    else:
        sample = [next(job.log.batches(job.options.batch_size))]
    row = next(job.log.batches(1))
    report = pmt.export(
        Probabilities(trainer.model),
        join([(row, 0, 1)] * 2).inputs(),  # with one row, tracing would fix the batch size
        trainer.folder.export,
        quantize=job.options.quantize,
        extra=describe_inputs(job.log.schema),
        check=[batch.inputs() for batch in sample],
    )
    rows = f"{sum(map(len, sample)):,} {'held-out' if job.rows_holdout else 'training'}"
    return {
        "export": f"{trainer.folder.export} ({terminal.size(report.bytes)})",
        "export check": f"differs from the live model by at most {report.max_difference:.1e}, "
        f"on {rows} rows",
    }


def _score_export(trainer: Trainer) -> Metrics:
    metrics, served = Metrics(), pmt.load_exported(trainer.folder.export)
    with terminal.progress("Scoring the export", trainer.job.rows_holdout) as advance:
        for batch in trainer.feed.holdout():
            # In float32, a probability may have been rounded to 0 or 1.
            probabilities = served(*batch.inputs()).double().clamp(2.0**-150, 1 - 2.0**-25)
            metrics.add(probabilities.logit().float().numpy(), batch.labels)
            advance(len(batch))
    return metrics
