"""What a run will do: its columns and rows, and whether a checkpoint agrees with them."""

import dataclasses
import sys
from fractions import Fraction

import pmt
from pmt.ctr import terminal
from pmt.ctr.job import Job
from pmt.ctr.label_order import LabelOrder
from pmt.ctr.options import Options
from pmt.ctr.reader import ClickLog
from pmt.ctr.saved import SavedRun
from pmt.ctr.scaling import fit_scales
from pmt.ctr.schema import LIST_SEPARATOR, LogError, check_size
from pmt.files import location_of


def plan(options: Options, resumed: SavedRun | None) -> Job:
    init_from = options.init_from and str(location_of(options.init_from))
    origin = None
    if resumed:
        shuffle = options.shuffle and not resumed.settings["--no-shuffle"]
        epochs = options.epochs or resumed.epochs
        options = dataclasses.replace(options, shuffle=shuffle, epochs=epochs)
        init_from = init_from or resumed.settings["--init-from"]  # that run may be gone
        options, log = resumed.inherit(options)
    elif options.init_from:
        earlier = SavedRun.to_start_from(options.init_from)
        origin = earlier.checkpoint
        earlier.require_width(options)
        options, log = earlier.inherit(options)
    else:
        log = _open_afresh(options)
    check_size(options.files[0], log.schema)
    order = LabelOrder()
    with terminal.progress("Checking the log") as advance:
        rows, positives, checksum, sample = log.survey(advance, order.add)
    rows_train = int(rows * (1 - Fraction(str(options.holdout))))
    if not rows_train:
        raise LogError(f"{', '.join(options.files)}: {rows} row(s) leave none to train on")
    if not resumed:
        order.check(options, rows_train)
    if not resumed and not origin:  # or else the checkpoint has them
        log.schema = log.schema._replace(scales=fit_scales(log.schema, sample))
    if not resumed:
        for warning in log.warnings(sample):
            terminal.warn(warning)
        if (threshold := log.schema.threshold) is not None and positives in (0, rows):
            terminal.warn(f"with --threshold {threshold:g}, every label is {int(positives > 0)}")
    settings: dict[str, object] = {
        "--init-from": init_from,
        "the label": log.schema.label,
        "the dense columns": list(log.schema.dense),
        "the categorical columns": list(log.schema.categorical),
        "the length of each vector": dict(log.schema.vectors),
        "the columns left out": dict(log.schema.left_out),
        "the columns added": list(log.schema.added),
        "the model's version": log.schema.version,
        "--positive": log.schema.positive,
        "--threshold": log.schema.threshold,
        "--list-separator": log.schema.list_separator,
        "the number of rows": rows,
        "the checksum of the rows": checksum,
        "--dim": options.width,
        "--lr": options.lr,
        "--batch-size": options.batch_size,
        "--holdout": options.holdout,
        "--split": options.split,
        "--no-shuffle": not options.shuffle,
        "--seed": options.seed,
        "--admit-after": options.admit_after,
        "--max-rows": options.max_rows,
    }
    if options.max_rows:  # rows are evicted before each save
        settings["--checkpoint-every"] = options.checkpoint_every
        if options.shuffle:  # within each file
            settings["the number of files"] = len(options.files)
    return Job(options, log, rows_train, rows - rows_train, settings, sys.stderr.isatty(), origin)


def _open_afresh(options: Options) -> ClickLog:
    roles = options.label, options.dense, options.ignore
    separator = options.list_separator or LIST_SEPARATOR
    log = ClickLog.discover(
        options.files, *roles, options.threshold, separator, options.form, options.categorical
    )
    log.schema = log.schema._replace(positive=options.positive, encoding=options.encoding)
    with terminal.progress("Reading the columns") as advance:
        log.choose_roles(options.categorical, advance)
    return log


def check_resume(job: Job, resumed: SavedRun) -> None:
    """Refuse to continue unless the result will be that of a run that never stopped."""
    latest = resumed.checkpoint
    for name, value in job.settings.items():
        if (saved := resumed.settings.get(name)) != value:
            raise pmt.Error(f"cannot resume {latest}: {name} was {saved!r}, and is now {value!r}")
    if (epochs := -(-resumed.step // job.steps_per_epoch)) > job.epochs:
        raise pmt.Error(f"cannot resume {latest}: it needs --epochs {epochs} or more")
