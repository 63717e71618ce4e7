"""A lazy table over many days: memory and time under eviction, admission, and delta checkpoints.

    python -m bench.lifecycle [days] [admission] [delta]

It needs Linux, and for the delta 6 GB of free memory and of disk.
"""

from __future__ import annotations

import functools
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

import pmt
from bench.checkpoint import measure
from bench.processes import in_fresh_process, memory, run_parts

ROWS, DIM, LR = 2**48, 64, 0.01
DAYS, NEW_IDS, STEPS, BAG = 30, 300_000, 30, 10


class Learner:
    def __init__(self, admit_after: int = 1) -> None:
        self.model = pmt.EmbeddingBag(ROWS, DIM, storage=pmt.Host(lazy=True))
        parameters = self.model.parameters()
        self.optimizer = pmt.optim.RowWiseAdagrad(parameters, LR, admit_after=admit_after)

    def step(self, ids: Tensor) -> float:
        """Gives the milliseconds that it took."""
        start = time.perf_counter()
        self.model(ids.view(-1, BAG)).sum().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return 1000 * (time.perf_counter() - start)

    def live(self, day: int) -> list[float]:
        times = [self.step(ids) for ids in batches_of(day)]
        pmt.evict(self.model, self.optimizer, keep=NEW_IDS)
        return times


def batches_of(day: int) -> Iterator[Tensor]:
    """Each step has its share of the day's new ids, and as many that the day has had before."""
    generator = torch.Generator().manual_seed(day)
    new, share = torch.randint(ROWS, (NEW_IDS,), generator=generator), NEW_IDS // STEPS
    for end in range(share, NEW_IDS + 1, share):
        again = new[torch.randint(end, (share,), generator=generator)]
        yield torch.cat([new[end - share : end], again])[torch.randperm(2 * share)]


def memory_by_day(admit_after: int) -> list[int]:
    learner, sizes = Learner(admit_after), []
    for day in range(DAYS):
        learner.live(day)
        sizes.append(memory())
    return sizes


def days() -> None:
    """30 days of 300,000 new ids, with keep=300_000 after each"""
    for admit_after in 1, 2:
        sizes = in_fresh_process(memory_by_day, admit_after)
        early, late = sizes[3] / 2**20, sizes[-1] / 2**20
        change = f"{early:.0f} MiB after day 4, {late:.0f} after day 30 = {late / early:.2f}x"
        print(f"  memory with {admit_after=}: {change}")
    # The machine's speed drifts, so a table of each age takes turns with the other.
    young, old = Learner(), Learner()
    for day in range(DAYS):
        for learner in (young, old) if day < 4 else (old,):
            learner.live(day)
    first, last = take_turns(young, old, range(DAYS, DAYS + 2))
    print(f"  a step: {first:.2f} ms after day 4, {last:.2f} after day 30 = {last / first:.2f}x")


def take_turns(a: Learner, b: Learner, span: range) -> tuple[float, float]:
    times: list[tuple[float, float]] = []
    for day in span:
        times += [(a.step(ids), b.step(ids)) for ids in batches_of(day)]
        for learner in a, b:
            pmt.evict(learner.model, learner.optimizer, keep=NEW_IDS)
    return statistics.median(x for x, _ in times), statistics.median(y for _, y in times)


def admission() -> None:
    """The same days with admit_after=2, and without"""
    plain, admitting = take_turns(Learner(), Learner(admit_after=2), range(8))
    print(f"  a step: {plain:.2f} ms without, {admitting:.2f} with = {admitting / plain:.2f}x")
    learner, sizes = Learner(admit_after=2), []
    for step in range(300):
        learner.step(torch.randint(ROWS, (10_000,)))
        [counters] = pmt.stats(learner.optimizer.state[learner.model.weight]["waiting"])
        sizes += [counters.bytes / counters.rows] * (step >= 30)
    print(f"  bytes for each of 0.3 to 3 million waiting ids: {min(sizes):.0f} to {max(sizes):.0f}")


def delta() -> None:
    """A delta after 1% of the rows of a 4 GB lazy table have changed"""
    learner, ids = Learner(), torch.randint(ROWS, (4 * 10**9 // (4 * DIM),))
    for own in ids.split(250_000):
        learner.step(own)
    with tempfile.TemporaryDirectory() as folder:
        save = functools.partial(pmt.save, model=learner.model, optimizer=learner.optimizer)
        full, _ = measure(lambda: save(Path(folder, "0")))
        print(f"  a full save: {full:.2f} s")
        for link in range(1, 4):
            learner.step(ids[torch.randperm(len(ids))[: len(ids) // (100 * BAG) * BAG]])
            paths = Path(folder, str(link)), Path(folder, str(link - 1))
            seconds, _ = measure(functools.partial(save, paths[0], base=paths[1]))
            print(f"  delta {link}: {seconds:.2f} s = {seconds / full:.1%}")


if __name__ == "__main__":
    run_parts(days, admission, delta)
