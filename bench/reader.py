"""`pmt train` on a Criteo-style log: rows per second, time lost to the reader, and memory.

Run as `python -m bench.reader`.
"""

from __future__ import annotations

import argparse
import gzip
import itertools
import shutil
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

from bench.processes import in_fresh_process, memory
from pmt.ctr import terminal
from pmt.ctr.options import Options
from pmt.ctr.reader import ClickLog
from pmt.ctr.schema import CRITEO_DENSE, CRITEO_FEATURES
from pmt.ctr.synthetic import write_synthetic_log
from pmt.ctr.train import train


def save_forms(tsv: Path) -> list[Path]:
    """The same log as TSV, gzipped TSV and Parquet."""
    zipped, parquet = tsv.with_suffix(".tsv.gz"), tsv.with_suffix(".parquet")
    with open(tsv, "rb") as source, gzip.open(zipped, "wb", compresslevel=1) as target:
        shutil.copyfileobj(source, target)
    types = {name: pa.int32() if name in CRITEO_DENSE else pa.string() for name in CRITEO_FEATURES}
    table = csv.read_csv(
        tsv,
        csv.ReadOptions(column_names=["label", *CRITEO_FEATURES]),
        csv.ParseOptions(delimiter="\t"),
        csv.ConvertOptions(column_types=types),
    )
    pq.write_table(table, parquet)
    return [tsv, zipped, parquet]


def read_alone(files: list[str]) -> tuple[int, float, int]:
    """Rows, seconds and peak bytes, for one pass in a process that did nothing else."""
    log = ClickLog.discover(files)
    next(log.batches(1))  # loads the kernel
    started = time.perf_counter()
    rows = log.survey().rows
    seconds = time.perf_counter() - started
    return rows, seconds, memory("VmHWM")


def measure_reading(tsv: Path) -> None:
    longer = tsv.with_name("ten-times.tsv")
    longer.write_bytes(tsv.read_bytes() * 10)
    lines = []
    for file in *save_forms(tsv), longer:
        rows, seconds, peak = in_fresh_process(read_alone, [str(file)])
        lines.append([file.name, f"{rows:,}", f"{rows / seconds:,.0f}", terminal.size(peak)])
    terminal.show_table(["reading alone", "rows", "rows/s", "peak memory"], lines)


def measure_training(tsv: Path) -> None:
    write_synthetic_log(warm_up := tsv.with_name("warm-up.tsv"), 1000)
    train(Options([str(warm_up)], tsv.with_name("warm-up")))  # compiles the kernels
    lines = []
    for size, shuffle in itertools.product([Options.batch_size, 2048], [True, False]):
        started, out = time.perf_counter(), tsv.with_name(f"run-{size}-{shuffle}")
        outcome = train(Options([str(tsv)], out, batch_size=size, epochs=1, shuffle=shuffle))
        seconds = time.perf_counter() - started
        lines.append(
            [
                f"{size}{'' if shuffle else ', --no-shuffle'}",
                f"{outcome.rows / outcome.seconds:,.0f}",
                f"{outcome.waiting / outcome.seconds:.1%}",
                f"{(outcome.waiting + outcome.checking) / seconds:.1%}",
                f"{seconds:.1f}",
                f"{outcome.scores['auc']:.4f}",
            ]
        )
    headings = ["training, batch", "rows/s", "waiting", "with the first pass, of the run"]
    terminal.show_table([*headings, "seconds", "AUC"], lines)


def train_alone(file: Path) -> int:
    """Peak bytes, for one epoch in a process that did nothing else."""
    train(Options([str(file)], file.with_suffix(".run"), batch_size=2048, epochs=1))
    return memory("VmHWM")


def measure_training_memory(folder: Path, rows: int) -> None:
    """The longer log repeats the shorter, so that the tables take the same room."""
    write_synthetic_log(short := folder / "short.tsv", rows)
    (long := folder / "long.tsv").write_bytes(short.read_bytes() * 10)
    lines = [
        [f"{count:,}", terminal.size(in_fresh_process(train_alone, file))]
        for count, file in [(rows, short), (10 * rows, long)]
    ]
    terminal.show_table(["training, rows", "peak memory"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=500_000)
    with tempfile.TemporaryDirectory() as folder:
        write_synthetic_log(tsv := Path(folder, "log.tsv"), rows := parser.parse_args().rows)
        measure_training(tsv)
        print()
        measure_training_memory(Path(folder), rows * 2 // 5)
        print()
        measure_reading(tsv)


if __name__ == "__main__":
    main()
