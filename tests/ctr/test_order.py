"""The order in which rows are trained on, and which are held out."""

import contextlib
import errno
import os
import random
import tracemalloc
from itertools import count

import numpy as np
import pytest

from pmt.cli import main
from pmt.ctr import shuffle
from pmt.ctr.batch import LogBatch, rebatch
from pmt.ctr.feed import Feed
from pmt.ctr.job import Job
from pmt.ctr.label_order import LabelOrder
from pmt.ctr.options import Options
from pmt.ctr.reader import ClickLog
from pmt.ctr.schema import LogError, Schema
from tests.ctr.logs import HEADER, as_text, shop_rows, write
from tests.ctr.runs import ROWS, metrics_of, train


def numbered(start, stop):
    """Row n has n as its dense value, n % 3 times as an id, and -n as another id."""
    rows = np.arange(start, stop)
    lengths = np.stack([rows % 3, np.ones_like(rows)])
    values = rows.astype(np.float32)
    return LogBatch.from_lengths(
        values % 2, values[:, None], [rows.repeat(rows % 3), -rows], lengths
    )


def numbers(batches):
    return [int(n) for batch in batches for n in batch.dense[:, 0]]


@pytest.mark.parametrize("chunk", [1 << 30, 100_000, 1500], ids=["memory", "piles", "deeper"])
def test_rows_come_whole_and_in_the_order_of_their_keys(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(shuffle, "CHUNK_BYTES", chunk)
    keys = np.random.PCG64(0).random_raw(4000)
    blocks = ((numbered(n, n + 100), keys[n : n + 100]) for n in range(0, 4000, 100))
    found = []
    for batch in shuffle.sort_by_key(blocks, tmp_path):
        rows = np.array(numbers([batch]))
        assert batch.ids.tolist() == [*rows.repeat(rows % 3), *-rows]
        assert batch.lengths().tolist() == [list(rows % 3), [1] * len(rows)]
        assert batch.labels.tolist() == list(rows % 2)
        assert not list(tmp_path.iterdir())
        found += list(rows)
    assert found == list(keys.argsort())


def test_memory_does_not_grow_with_the_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(shuffle, "CHUNK_BYTES", 1 << 20)

    def peak(rows):
        keys = np.random.PCG64(0)
        blocks = ((numbered(n, n + 1000), keys.random_raw(1000)) for n in range(0, rows, 1000))
        tracemalloc.start()
        try:
            assert sum(map(len, shuffle.sort_by_key(blocks, tmp_path))) == rows
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(1_000_000) < 1.2 * peak(100_000)


@pytest.fixture
def feed(tmp_path):
    """Feeds of 10,000 numbered rows in two files, 8,000 of them to train on."""
    files = [
        write(tmp_path / f"{n}.csv", as_text([["y", "n", "c"], *([i % 2, i, "a"] for i in rows)]))
        for n, rows in enumerate([range(3000), range(3000, 10_000)])
    ]
    log = ClickLog(files, Schema("y", ("n",), ("c",)))
    with contextlib.ExitStack() as stack:

        def make(**options):
            job = Job(
                Options(files, tmp_path, batch_size=100, **options), log, 8000, 2000, {}, False
            )
            return stack.enter_context(contextlib.closing(Feed(job)))

        yield make


def use_small_blocks(monkeypatch):
    blocks = ClickLog.blocks
    monkeypatch.setattr(ClickLog, "blocks", lambda log: rebatch(blocks(log), count(0, 777)))


def test_the_order_follows_from_the_seed_and_the_epoch_alone(feed, monkeypatch):
    first, second, other = (
        numbers(feed(seed=seed).training(step)) for seed, step in [(0, 0), (0, 80), (1, 0)]
    )
    assert sorted(first) == sorted(second) == sorted(other) == list(range(8000))
    assert abs(np.corrcoef([range(8000), first, second, other]) - np.eye(4)).max() < 0.05
    monkeypatch.setattr(shuffle, "CHUNK_BYTES", 20_000)
    use_small_blocks(monkeypatch)
    assert numbers(feed().training(80 + 7)) == second[700:]


def test_no_shuffle_keeps_the_order_of_the_files(feed):
    rows = feed(shuffle=False)
    assert numbers(rows.training(0)) + numbers(rows.holdout()) == list(range(10_000))


def test_with_max_rows_each_file_is_shuffled_by_itself(feed):
    rows = numbers(feed(max_rows=5).training(0))
    assert sorted(rows[:3000]) == list(range(3000)) != rows[:3000]
    assert sorted(rows[3000:]) == list(range(3000, 8000)) != rows[3000:]


def test_a_random_split_holds_out_the_same_rows_in_every_epoch(feed, monkeypatch):
    held = numbers(feed(split="random").holdout())
    assert len(held) == 2000
    assert np.histogram(held, 10, (0, 10_000))[0] == pytest.approx(200, abs=50)
    assert held != numbers(feed(split="random", seed=1).holdout())
    use_small_blocks(monkeypatch)
    rows = feed(split="random")
    for step in 0, 80:
        assert sorted(numbers(rows.training(step)) + held) == list(range(10_000))
        assert numbers(rows.holdout()) == held


@pytest.mark.usefixtures("without_export")
def test_sorting_the_training_rows_by_any_column_keeps_the_auc(tmp_path):
    rows, aucs = shop_rows(4000), []
    for column in [None, *range(len(HEADER))]:
        training = sorted(rows[:2000], key=lambda row: "" if column is None else row[column])
        file = write(tmp_path / "log", as_text([HEADER, *training, *rows[2000:]]))
        out = tmp_path / str(column)
        assert main(["train", file, "--out", str(out), "--holdout", "0.5", "--epochs", "2"]) == 0
        aucs.append(metrics_of(out)["auc"])
    assert aucs[0] > 0.85
    assert aucs == pytest.approx([aucs[0]] * len(aucs), abs=0.01)


@pytest.mark.usefixtures("without_export")
def test_a_file_sorted_by_label_needs_a_random_split(tmp_path, capsys):
    file = write(tmp_path / "log", as_text([HEADER, *sorted(ROWS)]))
    assert train(file, tmp_path / "run") == 1
    message = capsys.readouterr().err
    assert "sorted by label" in message and "--split random" in message
    assert not (tmp_path / "run").exists()
    assert train(file, tmp_path / "run", "--split", "random") == 0
    assert metrics_of(tmp_path / "run")["auc"] > 0.8


def check(*parts, files=("log",), **options):
    """Check labels that come in parts, each with a number of rows and a chance of being 1."""
    draw, order = random.Random(0), LabelOrder()
    for rows, chance in parts:
        order.add(np.array([draw.random() < chance for _ in range(rows)], np.float32))
    order.check(Options(files, None, **options), sum(rows for rows, _ in parts) * 4 // 5)


@pytest.mark.parametrize(
    "parts",
    [
        [(15, 1), (15, 0)],
        [(9997, 0), (3, 1)],
        [(100, 1), (200_000, 0)],
        [(800, 0.5), (200, 0)],
        [(160_000, 0.01), (40_000, 0.5)],
    ],
)
def test_a_holdout_unlike_the_training_rows_is_refused(parts):
    with pytest.raises(LogError, match="--split random"):
        check(*parts)
    check(*parts, split="random")


@pytest.mark.parametrize(
    "parts",
    [
        [(2, 1), (3, 0)],
        [(1000, 0)],
        [(800, 0.005), (200, 0)],
        [(160_000, 0.02), (40_000, 0.06)],
        [(400, 0), (400, 1), (200, 0.5)],
    ],
)
def test_chance_and_drift_are_let_through(parts):
    check(*parts)


def test_a_file_for_each_label_cannot_be_trained_in_order():
    with pytest.raises(LogError, match="--max-rows"):
        check((500, 1), (500, 0), files=["ones", "zeros"], split="random", max_rows=10)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_is_named(log, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("tempfile.TemporaryFile", lambda dir: open("/dev/full", "r+b"))  # noqa: SIM115
    assert train(log, tmp_path) == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert f"parsed rows in {tmp_path}: {os.strerror(errno.ENOSPC)}" in message
