"""Small click logs for the tests, as rows of text cells and as files."""

import csv
import io
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pmt.ctr.batch import join
from pmt.ctr.reader import ClickLog
from pmt.ctr.schema import CRITEO_FEATURES, LogError

HEADER = ["clicked", "user", "item", "tags", "price", "age"]
DENSE = ["price", "age"]
CRITEO_HEADER = ["label", *(name.upper() for name in CRITEO_FEATURES)]


def shop_rows(count=30):
    """Rows below `HEADER`. Even users mostly click, so a model has something to learn."""
    draw = random.Random(0)
    rows = []
    for _ in range(count):
        user = draw.randrange(40)
        rows.append(
            [
                str(int(draw.random() < (0.1 if user % 2 else 0.9))),
                str(user),
                draw.choice(["café", "green tea", 'a 5" pot', "salt, fine; dry", "007", ""]),
                "|".join(draw.sample("xyz", draw.randrange(4))),
                draw.choice(["12.5", "-0.25", "1234.75", "1.125", ""]),
                str(draw.randrange(18, 90)),
            ]
        )
    return rows


def criteo_rows(count=30):
    draw = random.Random(0)
    return [
        [draw.choice("01")]
        + [draw.choice(["", "3", str(draw.randrange(-2, 5000))]) for _ in range(13)]
        + [draw.choice(["", "12345e10", f"{draw.getrandbits(32):08x}"]) for _ in range(26)]
        for _ in range(count)
    ]


def as_text(rows, separator=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, **{"lineterminator": "\n", **options}).writerows(rows)
    return text.getvalue()


def write(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(path)


def contents(log):
    """All that a log gives the model, as lists."""
    batch = join([(batch, 0, len(batch)) for batch in log.batches(7)])
    bags = [bag.tolist() for bag in np.split(batch.ids, batch.offsets[1:-1])]
    return {"labels": batch.labels.tolist(), "dense": batch.dense.tolist(), "bags": bags}


def read(*files, **options):
    return contents(ClickLog.discover(files, **options))


def refusal(file, **options):
    """The error for a file, without the file's name that it starts with."""
    with pytest.raises(LogError) as error:
        read(file, **options)
    assert str(error.value).startswith(file)
    return str(error.value).removeprefix(file)


def write_parquet(path, columns, **options):
    pq.write_table(pa.table(columns), path, **options)
    return str(path)


def fnv(text):
    """The hash as docs/commands.md gives it."""
    h = 0xCBF29CE484222325
    for byte in text.encode():
        h = (h ^ byte) * 0x100000001B3 % 2**64
    return (h ^ h >> 40) % 2**40
