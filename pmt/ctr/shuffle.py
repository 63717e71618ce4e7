"""Shuffles any number of rows in bounded memory, by sorting them on random keys."""

import contextlib
import itertools
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

import pmt
from pmt.ctr.batch import LogBatch, join

CHUNK_BYTES = 6 << 20  # of rows that are sorted or scattered at once, which changes no order
_PILE_BITS = 6  # each level of scattering has a file open for each value of this many bits

Keyed = tuple[LogBatch, np.ndarray]
"""Rows, and a uint64 for each."""


class Pile:
    """Rows in a file without a name, which is gone however the process ends."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._parts = folder, 0
        with self._writing():
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

    def add(self, rows: LogBatch, keys: np.ndarray) -> None:
        lengths = rows.lengths()
        lengths = lengths.astype(np.min_scalar_type(lengths.max(initial=0)))
        with self._writing():
            pickle.dump((rows.labels, rows.dense, rows.ids, lengths, keys), self._file, protocol=5)
            self._file.flush()
        self._parts += 1

    def __iter__(self) -> Iterator[Keyed]:
        self._file.seek(0)
        for _ in range(self._parts):
            labels, dense, ids, lengths, keys = pickle.load(self._file)
            yield LogBatch.from_lengths(labels, dense, [ids], lengths), keys

    def close(self) -> None:
        with contextlib.suppress(OSError):  # it would try a failed write again
            self._file.close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise pmt.Error(
                f"cannot keep the parsed rows in {self._folder}: {error.strerror}; shuffling and "
                "the holdout need about as much room there as the log takes uncompressed"
            ) from None


def sort_by_key(blocks: Iterable[Keyed], folder: Path, bits: int = 64) -> Iterator[LogBatch]:
    """The rows in the order of their keys, which are uniform and differ only in their low `bits`.

    Rows that do not fit in one chunk are scattered into piles by the highest of those bits, and
    each pile is then sorted in the same way.
    """
    chunks = _chunks(blocks)
    head = list(itertools.islice(chunks, 2))
    if len(head) < 2:
        yield from (rows.take(keys.argsort(kind="stable")) for rows, keys in head)
        return
    bits -= _PILE_BITS
    with contextlib.ExitStack() as stack:
        piles = [
            stack.enter_context(contextlib.closing(Pile(folder))) for _ in range(2**_PILE_BITS)
        ]
        while head:
            _scatter(*head.pop(0), piles, bits)
        for chunk in chunks:
            _scatter(*chunk, piles, bits)
        for pile in piles:
            yield from sort_by_key(pile, folder, bits)
            pile.close()


def _scatter(rows: LogBatch, keys: np.ndarray, piles: list[Pile], shift: int) -> None:
    places = (keys >> np.uint64(shift)).astype(np.uint8) % len(piles)
    for place, pile in enumerate(piles):
        if len(chosen := np.flatnonzero(places == place)):
            pile.add(rows.take(chosen), keys[chosen])


def _chunks(blocks: Iterable[Keyed]) -> Iterator[Keyed]:
    held: list[Keyed] = []

    def joined() -> Keyed:
        batches, keys = zip(*held, strict=True)
        held.clear()
        return join([(rows, 0, len(rows)) for rows in batches]), np.concatenate(keys)

    size = 0
    for rows, keys in blocks:
        held.append((rows, keys))
        if (size := size + rows.nbytes) >= CHUNK_BYTES:
            yield joined()
            size = 0
    if held:
        yield joined()
