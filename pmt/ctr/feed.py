"""The rows that a run trains on, in each epoch's order, and those that it holds out."""

import itertools
from collections.abc import Iterator

import numpy as np

from pmt.ctr.batch import LogBatch, rebatch
from pmt.ctr.job import Job
from pmt.ctr.reader import ahead
from pmt.ctr.schema import LogError
from pmt.ctr.shuffle import Keyed, Pile, sort_by_key
from pmt.ctr.terminal import Advance

# A resumed run must find the same rows in the same order, so none of these can change.
_SPLIT_WINDOW = 4096  # rows, of which a random split holds out an exact share
_ORDER, _SPLIT = 0, 1  # streams of random numbers


class Feed:
    """Reads the log once an epoch. The first whole pass also puts the holdout aside."""

    def __init__(self, job: Job) -> None:
        self.job, self.options = job, job.options
        self._holdout = Pile(self.options.out)
        self._positives: tuple[int, int] | None = None  # in training and in all, after a pass
        self._closed = False

    def close(self) -> None:
        self._closed = True
        self._holdout.close()

    def training(self, step: int, advance: Advance = lambda rows: None) -> Iterator[LogBatch]:
        """The batches from `step` to the end of its epoch. `advance` counts the rows read."""
        epoch, done = divmod(step, self.job.steps_per_epoch)
        size, end = self.options.batch_size, self.job.rows_train
        blocks = ahead(self._ordered(epoch, advance), depth=1)
        yield from rebatch(blocks, itertools.chain(range(done * size, end, size), [end]))
        for _ in blocks:  # the holdout may come after the last training row
            pass

    def holdout(self) -> Iterator[LogBatch]:
        if self.job.rows_holdout:
            self._finish_a_pass()
        blocks = (rows for rows, _ in self._holdout)
        return rebatch(blocks, itertools.count(0, self.options.batch_size))

    def rates(self) -> tuple[float, float]:
        """The shares of the training rows and of the holdout whose label is 1."""
        training, every = self._finish_a_pass()
        return training / self.job.rows_train, (every - training) / self.job.rows_holdout

    def _finish_a_pass(self) -> tuple[int, int]:
        if self._positives is None:
            for _ in self._read(0, lambda rows: None):
                pass
        assert self._positives is not None
        return self._positives

    def _ordered(self, epoch: int, advance: Advance) -> Iterator[LogBatch]:
        for _, part in itertools.groupby(self._read(epoch, advance), key=lambda found: found[0]):
            blocks = (block for _, block in part)
            if self.options.shuffle:
                yield from sort_by_key(blocks, self.options.out)
            else:
                yield from (rows for rows, _ in blocks)

    def _read(self, epoch: int, advance: Advance) -> Iterator[tuple[int, Keyed]]:
        """The training rows and their keys, with the number of the part they are shuffled in."""
        job, row, positives, all_positives = self.job, 0, 0, 0
        total, first_pass = job.rows_train + job.rows_holdout, self._positives is None
        end = total if first_pass or self.options.split == "random" else job.rows_train
        random = self._random(_ORDER, epoch)
        logs = job.log.by_file() if self.options.max_rows else [job.log]
        blocks = ((n, b) for n, log in enumerate(logs) for b in log.blocks())
        while row < end:
            part, block = next(blocks, (0, None))
            if self._closed:  # this runs in a thread, for which the process would wait
                raise LogError("training has stopped")
            if block is None:
                raise LogError("the log has lost rows since training began")
            count = min(len(block), end - row)
            held, keys = self._held_out(row, row + count), random.random_raw(count)
            row += count
            all_positives += int(block.labels[:count].sum())
            advance(count)
            if first_pass and len(chosen := np.flatnonzero(held)):
                self._holdout.add(block.take(chosen), keys[chosen])
            if len(chosen := np.flatnonzero(~held)):
                rows = block if len(chosen) == len(block) else block.take(chosen)
                positives += int(rows.labels.sum())
                yield part, (rows, keys[chosen])
        if first_pass:
            self._positives = positives, all_positives

    def _held_out(self, start: int, stop: int) -> np.ndarray:
        """Whether each of these rows of the log is in the holdout."""
        if self.options.split == "last":
            return np.arange(start, stop) >= self.job.rows_train
        held, total = self.job.rows_holdout, self.job.rows_train + self.job.rows_holdout
        windows = []
        for first in range(start - start % _SPLIT_WINDOW, stop, _SPLIT_WINDOW):
            last = min(first + _SPLIT_WINDOW, total)
            ranks = self._random(_SPLIT, first).random_raw(last - first).argsort(kind="stable")
            windows.append(ranks < held * last // total - held * first // total)
        return np.concatenate(windows)[start % _SPLIT_WINDOW :][: stop - start]

    def _random(self, stream: int, number: int) -> np.random.PCG64:
        """NumPy keeps a bit generator's numbers the same in all versions, but not a Generator's."""
        return np.random.PCG64(
            np.random.SeedSequence(self.options.seed, spawn_key=(stream, number))
        )
