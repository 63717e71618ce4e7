"""Ordinary programs before and after `pmt.manage(model)`, which is the only line that changes.

python -m bench.drop_in [tables] [language_model]
"""

from __future__ import annotations

import copy
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import pmt
from bench.processes import PEERS_BEST, in_fresh_process, run_parts
from bench.workloads import Workload

SMALL = Workload(rows=2_000, dim=16, ids_per_bag=1, batch=256)
LARGE = Workload(rows=50_000, dim=16, ids_per_bag=1, batch=4_096)


class Case(NamedTuple):
    work: Workload
    optimizer: str
    target: float | None
    sparse: bool = False
    l2: bool = False
    clip: bool = False

    def __str__(self) -> str:
        options = ", sparse=True" * self.sparse + ", L2 term" * self.l2 + ", clipping" * self.clip
        return f"{self.work.rows:,} rows, batch {self.work.batch:,}, {self.optimizer}{options}"


CASES = [
    Case(SMALL, "Adam", 0.8),
    Case(SMALL, "SGD", 0.8, sparse=True),
    Case(SMALL, "Adam", 0.6, l2=True),
    Case(LARGE, "AdamW", 2.5),
    Case(LARGE, "Adagrad", 2.5, sparse=True),
    Case(LARGE, "SparseAdam", 2.5, sparse=True),
    Case(LARGE, "SGD", 1.0, sparse=True),
    Case(LARGE, "Adam", 0.9, l2=True),
    Case(SMALL, "Adam", None, clip=True),
    Case(LARGE, "Adam", None, clip=True),
]


class Clicks(nn.Module):
    def __init__(self, work: Workload, sparse: bool) -> None:
        super().__init__()
        tables = (nn.Embedding(work.rows, work.dim, sparse=sparse) for _ in range(work.tables))
        self.tables, self.top = nn.ModuleList(tables), nn.Linear(work.tables * work.dim, 1)

    def forward(self, ids: Tensor) -> Tensor:
        rows = [table(ids[:, number]) for number, table in enumerate(self.tables)]
        return self.top(torch.cat(rows, 1))[:, 0]


def trainer(model: Clicks, case: Case) -> Callable[[Tensor], None]:
    kind = getattr(torch.optim, case.optimizer)
    optimizers = [kind(model.parameters(), lr=1e-3)]
    if kind is torch.optim.SparseAdam:  # which takes no dense layer
        optimizers = [kind(model.tables.parameters()), torch.optim.Adam(model.top.parameters())]

    def step(ids: Tensor) -> None:
        loss = F.binary_cross_entropy_with_logits(model(ids), (ids[:, 0] % 2).float())
        if case.l2:
            loss = loss + 1e-5 * sum(w.square().sum() for w in model.tables.parameters())
        loss.backward()
        if case.clip:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return step


def race(steps: Sequence[Callable[[Any], Any]], turns: Sequence[Any]) -> list[float]:
    """Median milliseconds of each function. They take turns, whose first call is not timed."""
    samples: list[list[float]] = [[] for _ in steps]
    for inputs in turns:
        for step, own in zip(steps, samples, strict=True):
            step(inputs[0])
            for each in inputs[1:]:
                start = time.perf_counter()
                step(each)
                own.append(1000 * (time.perf_counter() - start))
    return [statistics.median(own) for own in samples]


def gap_between(plain: nn.Module, managed: nn.Module) -> float:
    pairs = zip(plain.parameters(), pmt.unmanage(managed).parameters(), strict=True)
    gap = max(float((a - b).detach().abs().max()) for a, b in pairs)
    if not gap < 1e-4:
        raise pmt.Error(f"the plain and the managed model's weights differ by {gap:.1e}")
    return gap


def compare(case: Case) -> tuple[float, ...]:
    torch.sparse.check_sparse_tensor_invariants.disable()
    torch.manual_seed(0)
    plain = Clicks(case.work, case.sparse)
    managed = pmt.manage(copy.deepcopy(plain))
    rounds = 20 if case.work is SMALL else 5
    batches = (case.work.batches(7, seed) for seed in range(rounds))
    turns = [[ids[..., 0].T.contiguous() for ids in turn] for turn in batches]
    times = race([trainer(plain, case), trainer(managed, case)], turns)
    return *times, gap_between(plain, managed)


def report(name: object, target: float | None, plain: float, managed: float, gap: float) -> None:
    print(
        f"  {name!s:52} plain {plain:7.2f} ms, managed {managed:7.2f} ms = {plain / managed:5.2f}x"
        f"{f' (target {target}x)' * bool(target)}; weights within {gap:.0e}",
        flush=True,
    )


def tables() -> None:
    """A step of 26 nn.Embedding modules of width 16 and a linear layer, with a stock optimizer."""
    for case in CASES:
        report(case, case.target, *in_fresh_process(compare, case, **PEERS_BEST))


def tied_model() -> Any:
    from transformers import GPT2Config, GPT2LMHeadModel

    dropouts: Any = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    return GPT2LMHeadModel(GPT2Config(n_embd=256, n_layer=4, n_head=4, **dropouts))


def compare_language_models() -> tuple[list[float], list[float], float]:
    torch.manual_seed(0)
    models = [plain := tied_model(), pmt.manage(copy.deepcopy(plain))]
    turns = list(torch.randint(50_000, (4, 4, 4, 64)))

    def generator(model: Any) -> Callable[[Tensor], Any]:
        options = {"max_new_tokens": 32, "min_new_tokens": 32, "pad_token_id": 0}
        return lambda tokens: model.eval().generate(tokens[:1, :8], **options)

    def tuner(model: Any) -> Callable[[Tensor], None]:
        optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-5)

        def step(tokens: Tensor) -> None:
            model(tokens, labels=tokens).loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

        return step

    times = [race(list(map(job, models)), turns) for job in (generator, tuner)]
    return times[0], times[1], gap_between(*models)


def language_model() -> None:
    """A GPT-2 of four layers of width 256, whose output layer is tied to its 50,257 rows."""
    generating, tuning, gap = in_fresh_process(compare_language_models, **PEERS_BEST)
    report("generating 32 tokens", 0.9, generating[0], generating[1], gap)
    report("a step of AdamW on 256 tokens, with clipping", 0.9, tuning[0], tuning[1], gap)


if __name__ == "__main__":
    run_parts(tables, language_model)
