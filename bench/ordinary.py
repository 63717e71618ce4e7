"""The steps of ordinary programs, each as a multiple of its peer's time, and against a target.

python -m bench.ordinary [clipping] [modules] [small] [lazy] [sasrec] [sequence] [first]

`sasrec` reads MovieLens's ratings.csv if MOVIELENS names it, and else makes up ids of its shape.
"""

from __future__ import annotations

import copy
import csv
import os
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import pmt
from bench import cold, drop_in, sequences
from bench.processes import PEERS_BEST, in_fresh_process, run_parts
from bench.workloads import WORKLOADS, Workload, collection, fbgemm, race, turns_of

HISTORY, WIDTH = 50, 64


def show(name: str, target: float, ours: float, peer: float) -> None:
    figures = f"{ours:8.2f} ms against {peer:8.2f} = {ours / peer:4.2f}x"
    print(f"  {name:44} {figures} (at most {target}x)", flush=True)


def report(name: str, target: float, measure: Callable[..., Any], *args: Any) -> None:
    """`measure` gives the milliseconds of pmt's step and of its peer's."""
    show(name, target, *in_fresh_process(measure, *args, **PEERS_BEST))


def _steps(timings: Any) -> list[float]:
    return [timing.step for timing in timings.values()]


def _clipping() -> list[float]:
    work = WORKLOADS["one-hot"]
    return _steps(race({"with": collection(work, clip=True), "without": collection(work)}, work))


def clipping() -> None:
    """The one-hot collection with clip_grad_norm_, against the same without"""
    report("row-wise Adagrad", 1.8, _clipping)


def _modules(case: drop_in.Case) -> tuple[float, float]:
    plain, managed, _ = drop_in.compare(case)
    return managed, plain


def modules() -> None:
    """26 small nn.Embedding modules after manage, against plain torch"""
    report(
        "Adam with clipping", 1.1, _modules, drop_in.Case(drop_in.SMALL, "Adam", None, clip=True)
    )
    report("sparse SGD", 1.3, _modules, drop_in.Case(drop_in.SMALL, "SGD", None, sparse=True))


def _small() -> list[float]:
    work = WORKLOADS["small"]
    contenders = {"pmt": collection(work, sgd=True), "FBGEMM": fbgemm(work, sgd=True)}
    return _steps(race(contenders, work, rounds=20))


def small() -> None:
    """The small collection, against FBGEMM"""
    report("SGD", 1.15, _small)


def _lazy() -> list[list[float]]:
    work = WORKLOADS["multi-hot"]
    contenders = {"lazy": collection(work, storage=pmt.Host(lazy=True)), "dense": collection(work)}
    turns = turns_of(work)
    return [_steps(race(contenders, work, turns=turns)) for _ in range(2)]


def lazy() -> None:
    """The multi-hot collection on lazy tables, against dense ones"""
    gaining, written = in_fresh_process(_lazy, **PEERS_BEST)
    show("while it gains rows", 1.6, *gaining)
    show("once its rows are written", 1.2, *written)


class SASRec(nn.Module):
    """As in Kang and McAuley's paper: two blocks, and one negative item for each position."""

    def __init__(self, items: int) -> None:
        super().__init__()
        self.items = nn.Embedding(items, WIDTH, padding_idx=0)
        self.positions = nn.Embedding(HISTORY, WIDTH)
        block = nn.TransformerEncoderLayer(WIDTH, 1, WIDTH, dropout=0.0, batch_first=True)
        self.blocks = nn.TransformerEncoder(block, 2, enable_nested_tensor=False)

    def forward(self, seen: Tensor, following: Tensor, negative: Tensor) -> Tensor:
        causal = nn.Transformer.generate_square_subsequent_mask(HISTORY)
        inputs = self.items(seen) + self.positions(torch.arange(HISTORY))
        states = self.blocks(inputs, causal, is_causal=True)
        good, bad = ((states * self.items(ids)).sum(2) for ids in (following, negative))
        return (F.softplus(-good) + F.softplus(bad))[seen != 0].mean()


def _histories() -> Tensor:
    """Each user's last items, numbered from 1, with padding in front."""
    if not (path := os.environ.get("MOVIELENS")):
        ids = Workload(tables=1, rows=9_724, ids_per_bag=HISTORY + 1, batch=610).batches(1)[0][0]
        return (ids + 1) * (torch.arange(HISTORY + 1) >= torch.randint(-30, 30, (610, 1)))
    users, numbers = defaultdict(list), dict[str, int]()
    with open(path, newline="") as file:
        for row in sorted(csv.DictReader(file), key=lambda row: int(row["timestamp"])):
            users[row["userId"]].append(numbers.setdefault(row["movieId"], len(numbers) + 1))
    return torch.tensor([([0] * HISTORY + own)[-HISTORY - 1 :] for own in users.values()])


def _sasrec() -> list[float]:
    torch.manual_seed(0)
    histories = _histories()
    plain = SASRec(items := int(histories.max()) + 1)

    def trainer(model: nn.Module) -> Callable[[Any], None]:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

        def step(batch: Any) -> None:
            model(*batch).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

        return step

    def batch() -> tuple[Tensor, ...]:
        own = histories[torch.randint(len(histories), (64,))]
        return own[:, :-1], own[:, 1:], torch.randint(1, items, (len(own), HISTORY))

    managed = pmt.manage(copy.deepcopy(plain))
    turns = [[batch() for _ in range(6)] for _ in range(8)]
    return drop_in.race([trainer(managed), trainer(plain)], turns)


def sasrec() -> None:
    """SASRec at batch 64 after manage, against plain torch"""
    report("AdamW with clipping", 1.1, _sasrec)


def sequence() -> None:
    """The unpooled collection on histories of 200, against TorchRec's fastest"""
    report("Adagrad", 0.5, sequences.compare)


def first() -> None:
    """The first step of a process with no compiled kernels, against an earlier release's"""
    show("with compilation", 0.6, *(1000 * seconds for seconds in cold.compare()))


if __name__ == "__main__":
    run_parts(clipping, modules, small, lazy, sasrec, sequence, first)
