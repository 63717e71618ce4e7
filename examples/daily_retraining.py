"""A model that is retrained every day in bounded memory, and a server that follows it.

One process trains: each day it continues from the checkpoint, admits only ids that recur, evicts
old ones, and publishes an export of what has changed. The other answers requests all the while,
and takes each export without a pause.

    python examples/daily_retraining.py run    # a new folder, or a URL such as s3://bucket/run
"""

import argparse
import multiprocessing
import time
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import pmt
from pmt.files import Location, location_of

ROWS, MAX_ROWS = 2**40, 1200
DAYS, FULL_EVERY = 6, 2  # a real job might write a full export once a week


def make_batch(day: int, size: int = 256) -> tuple[Tensor, Tensor]:
    """Made-up ids and labels. Of the 1,000 items on offer, 200 are replaced each day."""
    items = torch.randint(1000, (size, 1)) + 200 * day
    return pmt.hash_ids(items, ROWS), (items % 2).float()


def published(exports: Location) -> list[int]:
    """The days whose export is complete."""
    names = filter(str.isdigit, exports.names())
    return sorted(int(name) for name in names if pmt.serving.is_export(exports / name))


def retrain(run: Location, day: int) -> None:
    """One day's job. All that it needs from earlier days is in the folder."""
    torch.manual_seed(day)
    table = pmt.EmbeddingBag(ROWS, 8, storage=pmt.Host(lazy=True))
    nn.init.normal_(table.weight, std=0.01)
    model = nn.Sequential(table, nn.Linear(8, 1))
    optimizer = pmt.optim.RowWiseAdagrad(model.parameters(), lr=0.1, admit_after=2)
    if day:
        pmt.load(run / "checkpoint", model, optimizer)

    for _ in range(50):
        ids, labels = make_batch(day)
        F.binary_cross_entropy_with_logits(model(ids), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    evicted = pmt.evict(model, optimizer, keep=MAX_ROWS)
    pmt.save(run / "checkpoint", model, optimizer)

    exports, last_full = run / "exports", day - day % FULL_EVERY
    base = None if day == last_full else exports / str(day - 1)
    pmt.export(model, (ids,), exports / str(day), base=base, extra={"day": day})
    # A delta needs its bases, so a full export is removed only together with its deltas.
    exports.remove(str(old) for old in published(exports) if old < last_full - FULL_EVERY)
    print(f"trained day {day}: {len(pmt.held_ids(table.weight))} rows, {evicted} evicted")


def retrain_daily(run: Location) -> None:
    for day in range(DAYS):
        retrain(run, day)


def follow(served: pmt.serving.Exported, exports: Location, training: Future[None]) -> None:
    """Take each new export, in order, until training has ended."""
    finished = False
    while not finished:
        time.sleep(0.1)
        finished = training.done()
        try:
            for day in published(exports):
                if day > served.extra["day"]:
                    served.update(exports / str(day))  # a request sees the old model or the new one
        except pmt.CheckpointError as error:  # it is damaged, or was removed just now
            print(f"still serving day {served.extra['day']}: {error}")


def serve(exports: Location, training: Future[None]) -> None:
    """Answer requests for the last day's items, which each export knows better than the last."""
    while not training.done() and not published(exports):
        time.sleep(0.1)
    served = pmt.load_exported(exports / "0", warm=True)
    ids, labels = make_batch(DAYS - 1, size=2000)

    def answer() -> float:
        return ((served(ids) > 0) == labels).float().mean().item()

    accuracies = [answer()]
    with ThreadPoolExecutor(1) as thread:
        following = thread.submit(follow, served, exports, training)
        while not following.done():
            accuracies.append(answer())
            time.sleep(0.01)
        following.result()
    print(f"answered {len(accuracies)} requests while it updated to day {served.extra['day']}")
    print(f"accuracy: {accuracies[0]:.2f} at first, {answer():.2f} now")


def main(folder: str) -> None:
    run = location_of(folder)
    if run.names():
        raise SystemExit(f"{run} is not empty; choose another folder")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as trainer:
        training = trainer.submit(retrain_daily, run)
        try:
            serve(run / "exports", training)
        finally:
            training.result()  # raises the trainer's error, if it had one


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Retrain every day, and serve meanwhile.")
    parser.add_argument("folder", help="a new folder or a URL")
    main(parser.parse_args().folder)
