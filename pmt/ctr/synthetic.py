"""A made-up click log in Criteo's layout, with a pattern that a model can learn."""

from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from pmt.ctr.schema import CRITEO_DENSE, CRITEO_FEATURES

_BLOCK_ROWS = 1 << 15
_EMPTY = 0.1  # the share of feature cells that are left empty


def write_synthetic_log(path: Path, rows: int, seed: int = 0) -> None:
    """Each value has a hidden weight, and a row's chance of a click follows from their sum."""
    random = np.random.default_rng(seed)
    slopes = random.normal(0, 0.15, len(CRITEO_DENSE))
    sizes = np.geomspace(4, 100_000, len(CRITEO_FEATURES) - len(CRITEO_DENSE)).astype(int)
    weights = [random.normal(0, 0.4, [size]) for size in sizes]
    words = [pa.array(random.bytes(4 * size).hex(" ", 4).split()) for size in sizes]
    layout = csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")

    with open(path, "wb") as file:
        for start in range(0, rows, _BLOCK_ROWS):
            count = min(_BLOCK_ROWS, rows - start)
            logits, cells = np.full(count, -1.5), []
            for slope in slopes:
                values, empty = random.lognormal(2, 1.5, count), random.random(count) < _EMPTY
                logits += slope * (np.log1p(values) - 2) * ~empty
                cells.append(pa.array(values.astype(np.int64) - 1, mask=empty))
            for weight, word in zip(weights, words, strict=True):
                ranks = (len(weight) ** random.random(count)).astype(np.int64) - 1  # Zipf's law
                empty = random.random(count) < _EMPTY
                logits += weight[ranks] * ~empty
                cells.append(word.take(pa.array(ranks, mask=empty)))
            labels = (random.logistic(size=count) < logits).astype(np.int8)
            csv.write_csv(pa.table([labels, *cells], ["label", *CRITEO_FEATURES]), file, layout)
